//! A Firecracker that sbx launched. It ends when this value is dropped, or when sbx is killed.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::api::Api;
use super::program::{self, Program};
use super::root::{Isolation, JAIL_ID, OWN_DIR, Root};
use super::spawn;
use crate::error::{Context, Error, Result};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a Firecracker that has failed is given to say why.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// What a process starts with.
pub(crate) struct Launch<'a> {
    pub program: &'a Program,
    pub args: Vec<String>,
    pub netns: Option<&'a Path>,
    /// The file that `args` send its log to.
    pub log: PathBuf,
    pub console_input: File,
    pub console_output: File,
}

pub(crate) struct Process {
    child: Child,
    socket: PathBuf,
    log: PathBuf,
    /// Reading this kills the process, so it is read only afterwards.
    stderr: PipeReader,
}

impl Process {
    /// Starts the process and returns at once; [`Self::connect`] waits for it.
    pub fn spawn(root: &Root, launch: Launch<'_>) -> Result<Self> {
        let program = &launch.program.path;
        let (socket, socket_seen_as) = root.own("api.sock");
        let mut command = match &root.isolation {
            Isolation::None => Command::new(program),
            Isolation::Private => {
                let name = program.file_name().unwrap_or_default();
                Command::new(Path::new("/").join(OWN_DIR).join(name))
            }
            Isolation::Jailed { jailer, base } => {
                let mut command = Command::new(program::locate(&jailer.program)?);
                command.args(["--id", JAIL_ID, "--exec-file"]).arg(program);
                command.args(["--uid", &jailer.uid.to_string()]);
                command.args(["--gid", &jailer.gid.to_string()]);
                command.arg("--chroot-base-dir").arg(base);
                command.args(&jailer.args).arg("--");
                command
            }
        };
        let (stderr, lifeline) = io::pipe().doing("make a pipe")?;
        command
            .args(["--api-sock", &socket_seen_as])
            .args(&launch.args)
            .current_dir(&root.dir)
            .stdin(launch.console_input)
            .stdout(launch.console_output)
            .stderr(lifeline.try_clone().doing("make a pipe")?)
            // Ctrl-C at the server must reach the server alone, which then suspends its VMs.
            .process_group(0);
        let netns = launch.netns.map(|path| File::open(path).at("open", path));
        spawn::confine(&mut command, root, netns.transpose()?).doing("prepare a launch")?;
        let action = match (&root.isolation, launch.netns) {
            (Isolation::None, None) => "run",
            _ => "set up namespaces (which takes root, or user namespaces) and run",
        };
        let process =
            Self { child: command.spawn().at(action, program)?, socket, log: launch.log, stderr };
        spawn::kill_with_reader(&lifeline, process.pid()).doing("tie Firecracker to sbx")?;
        Ok(process)
    }

    /// Waits until the API socket accepts.
    pub fn connect(&mut self) -> Result<Api> {
        let started = Instant::now();
        loop {
            match Api::connect(&self.socket) {
                Ok(api) => return Ok(api),
                Err(error) if self.exit_status().is_some() || started.elapsed() > START_TIMEOUT => {
                    return Err(self.explain(error));
                }
                Err(_) => std::thread::sleep(Duration::from_micros(100) + started.elapsed() / 32),
            }
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Readable once the process has ended, and safe to signal even then.
    pub fn pidfd(&self) -> Result<OwnedFd> {
        pidfd_open(self.pid(), PidfdFlags::empty()).doing("watch Firecracker")
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Replaces a lost connection with the reason why the process ended, if it did.
    pub fn explain(&mut self, error: Error) -> Error {
        if !matches!(error, Error::NoAnswer { .. } | Error::Io { .. }) {
            return error;
        }
        let started = Instant::now();
        while started.elapsed() < EXIT_TIMEOUT {
            if let Some(status) = self.exit_status() {
                return self.last_words(status);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        error
    }

    pub fn last_words(&mut self, status: ExitStatus) -> Error {
        let mut bytes = Vec::new();
        if rustix::io::ioctl_fionbio(&self.stderr, true).is_ok() {
            // Whatever was read before an error is all there is to report.
            let _ = (&self.stderr).take(4096).read_to_end(&mut bytes);
        }
        let last_words = match bytes.trim_ascii() {
            [] => self.end_of_log().unwrap_or("it left no message".into()),
            bytes => String::from_utf8_lossy(bytes).into_owned(),
        };
        let status = status.to_string();
        Error::Exited { status, last_words }
    }

    /// A panic is reported only there.
    fn end_of_log(&self) -> Option<String> {
        let mut log = File::open(&self.log).ok()?;
        let length = log.metadata().ok()?.len();
        log.seek(SeekFrom::Start(length.saturating_sub(400))).ok()?;
        let mut bytes = Vec::new();
        log.take(400).read_to_end(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        // Each record starts with a time and "[instance:thread] ".
        let (_, last) = text.rsplit_once("] ")?;
        Some(format!("its log ends with: {last}"))
    }

    /// Sends SIGKILL without waiting: tearing a VM down takes longer than starting the next.
    pub fn kill(&mut self) {
        if let Err(error) = self.child.kill() {
            tracing::warn!(%error, "cannot kill Firecracker");
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if let Err(error) = self.child.wait() {
            tracing::warn!(%error, "cannot wait for Firecracker");
        }
    }
}

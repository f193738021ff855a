//! A Firecracker that sbx launched. The holder keeps it while no server runs, and it ends when this
//! value is dropped.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use sbx_holder::Holder;

use super::api::Api;
use super::program::{self, Program};
use super::root::{Isolation, OWN_DIR, Root};
use super::spawn;
pub(crate) use super::spawn::Netns;
use crate::error::{Context, Error, Result};
use crate::files;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a Firecracker that has failed is given to say why.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const API_SOCKET: &str = "api.sock";

/// What a process starts with.
pub(crate) struct Launch<'a> {
    /// The holder's name for it.
    pub name: String,
    pub program: &'a Program,
    pub args: Vec<String>,
    pub netns: Netns,
    pub logs: Logs,
    pub console_input: File,
    pub console_output: File,
}

pub(crate) struct Logs {
    /// The file that its arguments send its log to.
    pub log: PathBuf,
    pub stderr: PathBuf,
}

pub(crate) struct Process {
    pub held: sbx_holder::Process,
    pub logs: Logs,
}

impl Process {
    /// Starts the process and returns at once; [`Self::connect`] waits for it.
    pub fn spawn(holder: &std::sync::Arc<Holder>, root: &Root, launch: Launch<'_>) -> Result<Self> {
        let program = &launch.program.path;
        let mut command = match &root.isolation {
            Isolation::None => Command::new(program),
            Isolation::Private => {
                let name = program.file_name().unwrap_or_default();
                Command::new(Path::new("/").join(OWN_DIR).join(name))
            }
            Isolation::Jailed { jailer, base, id } => {
                let mut command = Command::new(program::locate(&jailer.program)?);
                command.args(["--id", id, "--exec-file"]).arg(program);
                command.args(["--uid", &jailer.uid.to_string()]);
                command.args(["--gid", &jailer.gid.to_string()]);
                command.arg("--chroot-base-dir").arg(base);
                command.args(&jailer.args).arg("--");
                command
            }
        };
        let Launch { name, netns, logs, .. } = launch;
        command
            .args(["--api-sock", &root.own(API_SOCKET).1])
            .args(&launch.args)
            .current_dir(&root.dir)
            .stdin(launch.console_input)
            .stdout(launch.console_output)
            .stderr(File::create(&logs.stderr).at("create", &logs.stderr)?);
        let is_plain = matches!((&root.isolation, &netns), (Isolation::None, Netns::Ours));
        spawn::confine(&mut command, root, netns).doing("prepare a launch")?;
        let held = holder.spawn(&name, &mut command).map_err(|error| match error {
            sbx_store::Error::Io { source, .. } if !is_plain => Error::Io {
                action: "set up namespaces (which takes root, or user namespaces) and run",
                path: program.clone(),
                source,
            },
            error => error.into(),
        })?;
        Ok(Self { held, logs })
    }

    /// Waits until the API socket accepts, and then removes its name: a snapshot that anyone else
    /// took would clear the record of dirty pages, and leave them out of the next commit.
    pub fn connect(&self, root: &Root) -> Result<Api> {
        let (socket, started) = (root.own(API_SOCKET).0, Instant::now());
        let api = loop {
            match Api::connect(&socket) {
                Ok(api) => break api,
                Err(error) if self.held.has_ended() || started.elapsed() > START_TIMEOUT => {
                    return Err(self.explain(error));
                }
                Err(_) => std::thread::sleep(Duration::from_micros(100) + started.elapsed() / 32),
            }
        };
        files::discard(&socket);
        self.held.keep(API_SOCKET, api.socket())?;
        Ok(api)
    }

    /// The API of a process that an earlier server launched.
    pub fn reconnect(&self) -> Result<Api> {
        Api::through(self.kept(API_SOCKET)?).doing("connect to Firecracker")
    }

    pub fn kept(&self, label: &str) -> Result<OwnedFd> {
        let lost = || Error::Unsupported(format!("the holder no longer has the VM's {label}"));
        self.held.kept(label)?.ok_or_else(lost)
    }

    pub fn pid(&self) -> Pid {
        self.held.pid()
    }

    /// Readable once the process has ended, and safe to signal even then.
    pub fn pidfd(&self) -> Result<OwnedFd> {
        self.held.as_fd().try_clone_to_owned().doing("watch Firecracker")
    }

    /// Whether one that has ended did so because its guest shut down. Only its parent gets a status.
    pub fn ended_well(&self) -> bool {
        let says_so = || end_of(&self.logs.log, 400).contains("exiting successfully");
        self.held.status().map_or_else(says_so, |status| status.success())
    }

    /// Replaces a lost connection with the reason why the process ended, if it did.
    pub fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::NoAnswer { .. } | Error::Io { .. }) {
            return error;
        }
        let started = Instant::now();
        while started.elapsed() < EXIT_TIMEOUT {
            if self.held.has_ended() {
                return self.last_words();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        error
    }

    pub fn last_words(&self) -> Error {
        let mut last_words = end_of(&self.logs.stderr, 4096);
        if last_words.trim().is_empty() {
            // A panic is reported only in the log, whose records start with "TIME [instance:thread] ".
            last_words = match end_of(&self.logs.log, 400).rsplit_once("] ") {
                Some((_, last)) => format!("its log ends with: {last}"),
                None => "it left no message".into(),
            };
        }
        let status = self.held.status().map_or("status unknown".into(), |it| it.to_string());
        Error::Exited { status, last_words }
    }

    /// The cgroups that a jailer made for it under the name `id`, and leaves behind.
    pub fn cgroups(&self, id: &str) -> Vec<PathBuf> {
        let list = fs::read_to_string(format!("/proc/{}/cgroup", self.pid().as_raw_pid()));
        let dir = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            Some(PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}")))
        };
        list.unwrap_or_default().lines().filter_map(dir).filter(|dir| dir.ends_with(id)).collect()
    }
}

/// The last `bytes` of a log, or as much as can be read.
pub(crate) fn end_of(path: &Path, bytes: u64) -> String {
    let mut text = Vec::new();
    let _ = File::open(path).and_then(|mut log| {
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(bytes)))?;
        log.take(bytes).read_to_end(&mut text)
    });
    String::from_utf8_lossy(&text).into_owned()
}

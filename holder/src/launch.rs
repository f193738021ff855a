//! Starting a server or a holder, which outlives the process that starts it.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A longer log is set aside at the next start.
const MAX_LOG_BYTES: u64 = 8 << 20;

pub struct Launched {
    /// Reaps the process, should this one outlive it.
    waiter: Option<JoinHandle<io::Result<ExitStatus>>>,
    pub log: PathBuf,
}

impl Launched {
    /// A server that leaves when nothing needs it.
    pub fn server(program: &Path, store_dir: &Path) -> io::Result<Self> {
        Self::start(Command::new(program).args(["serve", "--on-demand"]), store_dir, "server.log")
    }

    /// The holder is this very build, even if a newer one has taken its place on the disk.
    pub(crate) fn holder(store_dir: &Path) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        Self::start(command.arg0("sbx").arg("holder"), store_dir, "holder.log")
    }

    fn start(command: &mut Command, store_dir: &Path, log: &str) -> io::Result<Self> {
        let log = store_dir.join(log);
        if fs::metadata(&log).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
            fs::rename(&log, log.with_extension("log.old"))?;
        }
        // The log is not worth failing for, on a full disk least of all.
        let stderr = OpenOptions::new().create(true).append(true).open(&log);
        let mut child = command
            .arg("--store")
            .arg(store_dir)
            // A line for each call would make the log grow without end.
            .env("SBX_LOG", std::env::var_os("SBX_LOG").unwrap_or("warn".into()))
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr.map_or_else(|_| Stdio::null(), Stdio::from))
            .spawn()?;
        Ok(Self { waiter: Some(thread::Builder::new().spawn(move || child.wait())?), log })
    }

    /// Says once how it ended. It leaves in good order on finding that another came first.
    pub fn take_status(&mut self) -> Option<ExitStatus> {
        let waiter = self.waiter.take_if(|waiter| waiter.is_finished())?;
        Some(waiter.join().ok().and_then(Result::ok).unwrap_or_default())
    }
}

/// The path of this program, where an upgrade may have put another by now.
pub fn own_program() -> io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    let replaced = path.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
    Ok(replaced.map_or(path.clone(), PathBuf::from))
}

/// Lets go of the terminal and of inherited descriptors, whose other ends may wait for them to
/// close. For a process that has not opened a file of its own yet.
pub fn detach() {
    let _ = rustix::process::setsid();
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        let _ = nix::unistd::close(descriptor);
    }
}

/// Whether `descriptor` is readable, or closed at the other end, within `timeout`. A pidfd is once
/// its process has ended.
pub fn is_ready(descriptor: impl AsFd, timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let wait = || poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref());
    rustix::io::retry_on_intr(wait).is_ok_and(|ready| ready > 0)
}

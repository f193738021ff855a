//! A real `sbx serve`.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{Call, Outcome, Running, wait_until};

/// Dropping it stops the server, and shows its log if the test has failed.
pub struct Server {
    process: Option<Running>,
    socket: PathBuf,
}

impl Server {
    /// Runs `serve`, and waits for the socket of `store`.
    #[track_caller]
    pub fn start(serve: Call, store: &Path) -> Self {
        let mut process = serve.spawn();
        wait_until("the server to listen", || process.has_exited() || connect(store).is_some());
        let Some((socket, _)) = connect(store) else {
            panic!("the server did not start: {}", process.wait());
        };
        let process = Some(process);
        Self { process, socket }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().pid()
    }

    /// SIGTERM. The server's log is the outcome's stderr.
    pub fn stop(mut self) -> Outcome {
        self.end(Signal::TERM).unwrap()
    }

    /// SIGKILL.
    pub fn kill(mut self) -> Outcome {
        self.end(Signal::KILL).unwrap()
    }

    fn end(&mut self, signal: Signal) -> Option<Outcome> {
        let mut process = self.process.take()?;
        process.signal(signal);
        Some(process.wait())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(outcome) = self.end(Signal::TERM)
            && std::thread::panicking()
        {
            eprintln!("{outcome}");
        }
    }
}

fn connect(store: &Path) -> Option<(PathBuf, UnixStream)> {
    std::fs::read_dir(store)
        .ok()?
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()))
        .find_map(|entry| Some((entry.path(), UnixStream::connect(entry.path()).ok()?)))
}

/// Stops the server that a mount or a VM started for this test's store, if there is one.
pub(super) fn stop_on_demand(store: &Path) -> Option<()> {
    let pid = socket_peercred(connect(store)?.1).ok()?.pid;
    if pid == rustix::process::getpid() {
        return None;
    }
    let process = pidfd_open(pid, PidfdFlags::empty()).ok()?;
    let grace = Timespec { tv_sec: 30, tv_nsec: 0 };
    for signal in [Signal::TERM, Signal::KILL] {
        pidfd_send_signal(&process, signal).ok()?;
        poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&grace)).ok()?;
    }
    Some(())
}

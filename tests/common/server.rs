//! A real `sbx serve`.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{Call, Outcome, Running, mount, wait_until};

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
        let (socket, pid) = (store.join("sbx.sock"), Pid::from_raw(process.pid() as i32));
        // One that started on demand may have the socket at first.
        wait_until("the server to listen", || process.has_exited() || listener(&socket) == pid);
        assert!(!process.has_exited(), "the server did not start: {}", process.wait());
        Self { process: Some(process), socket }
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

fn listener(socket: &Path) -> Option<Pid> {
    Some(socket_peercred(UnixStream::connect(socket).ok()?).ok()?.pid)
}

impl Server {
    /// The process that serves `store` now, whoever started it.
    pub fn of(store: &Path) -> Option<Pid> {
        listener(&store.join("sbx.sock"))
    }

    /// The process that keeps the mounts and sandboxes of `store`.
    pub fn holder_of(store: &Path) -> Option<Pid> {
        listener(&store.join("holder/requests.sock"))
    }

    /// Signals a process of this test's store, and says whether it then ended in good time.
    pub fn end_process(pid: Pid, signal: Signal) -> bool {
        let Ok(process) = pidfd_open(pid, PidfdFlags::empty()) else { return true };
        let _ = pidfd_send_signal(&process, signal);
        let grace = Timespec { tv_sec: 60, tv_nsec: 0 };
        poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&grace)) == Ok(1)
    }
}

/// Stops the holder and the server that sbx started for this test's store, and frees the
/// directories of its lazy workspaces.
pub(super) fn stop_on_demand(store: &Path) {
    for find in [Server::holder_of, Server::of] {
        if let Some(pid) = find(store).filter(|pid| *pid != rustix::process::getpid())
            && !Server::end_process(pid, Signal::TERM)
        {
            Server::end_process(pid, Signal::KILL);
        }
    }
    let folders = std::fs::read_dir(store.join("lazy")).into_iter().flatten().flatten();
    folders
        .flat_map(|folder| folder.path().join("dir").read_link())
        .for_each(|dir| mount::free(&dir));
}

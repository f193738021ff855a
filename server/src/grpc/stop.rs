//! Stopping the server and the holder of a store, from another process.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sbx_holder::launch::is_ready;

use crate::{Error, Result, socket};

/// The process behind a socket.
pub(super) struct Listener {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Listener {
    pub fn at(path: &Path) -> Result<Option<Self>> {
        let Ok(stream) = socket::connect(path) else { return Ok(None) };
        let pid = socket::peer(&stream).ok_or_else(|| {
            Error::refused(format!("a process of another pid namespace owns {}", path.display()))
        })?;
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Some(Self { pid, pidfd })),
            Err(Errno::SRCH | Errno::INVAL) => Ok(None),
            Err(errno) => Err(cannot_stop(pid, errno)),
        }
    }

    /// Whether a user started it. One that has just ended has no arguments left.
    pub fn is_here_to_stay(&self) -> bool {
        let line = std::fs::read(format!("/proc/{}/cmdline", self.pid.as_raw_nonzero()));
        let line = line.unwrap_or_default();
        !line.is_empty() && !line.split(|byte| *byte == 0).any(|word| word == b"--on-demand")
    }

    /// Returns once it has ended.
    pub fn stop(&self) -> Result<()> {
        match pidfd_send_signal(&self.pidfd, Signal::TERM) {
            Ok(()) | Err(Errno::SRCH) => is_ready(&self.pidfd, None),
            Err(errno) => return Err(cannot_stop(self.pid, errno)),
        };
        Ok(())
    }
}

fn cannot_stop(pid: Pid, errno: Errno) -> Error {
    Error::failed(format!("cannot stop process {}: {errno}", pid.as_raw_nonzero()))
}

/// Stops the store's server, and with `everything` also its mounts and sandboxes, which are
/// suspended first. Returns whether anything was running.
pub fn stop(store_dir: &Path, everything: bool) -> Result<bool> {
    let holder = match everything {
        true => Listener::at(&sbx_holder::requests_socket(store_dir))?,
        false => None,
    };
    holder.iter().try_for_each(Listener::stop)?;
    let server = Listener::at(&socket::of_store(store_dir))?;
    server.iter().try_for_each(Listener::stop)?;
    Ok(holder.is_some() || server.is_some())
}

//! A pipe that has the kernel kill a process group when it is written to, or either end is closed.
//!
//! A sandbox must not run on after the holder that serves its files. `PR_SET_PDEATHSIG` would not
//! do: the parent is the server, and the signal is cleared by a change of user. Nor would `kill`
//! from a later server, to which the group's number may by then mean another.
#![expect(unsafe_code, reason = "no safe wrapper sets a descriptor's owner and signal")]

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Starts `command` in a group of its own, on a new lifeline. The child arms that before it runs
/// the program, so there is no moment at which the caller's death would leave it running.
pub(super) fn spawn(command: &mut Command) -> io::Result<(Child, PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    let ends = [reader.as_raw_fd(), writer.as_raw_fd()];
    // SAFETY: `arm` makes system calls alone, and allocates nothing.
    unsafe { command.process_group(0).pre_exec(move || ends.into_iter().try_for_each(arm)) };
    Ok((command.spawn()?, reader, writer))
}

fn arm(end: RawFd) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    for (command, argument) in [
        (libc::F_SETOWN, -rustix::process::getpid().as_raw_pid()),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
    ] {
        // SAFETY: the descriptor is open, and each of these commands takes one integer.
        if unsafe { libc::fcntl(end, command, argument) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

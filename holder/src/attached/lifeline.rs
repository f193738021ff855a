//! A pipe that has the kernel kill a process group when it is written to, or either end is closed.
//!
//! A sandbox must not run on after the holder that serves its files. `PR_SET_PDEATHSIG` would not
//! do: the parent is the server, and the signal is cleared by a change of user. Nor would `kill`
//! from a later server, to which the group's number may by then mean another.
#![expect(unsafe_code, reason = "no safe wrapper sets a descriptor's owner and signal")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Pid;

pub(super) fn arm(end: BorrowedFd, group: Pid) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    for (command, argument) in [
        (libc::F_SETOWN, -group.as_raw_nonzero().get()),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
    ] {
        // SAFETY: the descriptor is open, and each of these commands takes one integer.
        if unsafe { libc::fcntl(end.as_raw_fd(), command, argument) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

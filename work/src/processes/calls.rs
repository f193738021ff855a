//! Leases, `ptrace`, fanotify and signal-driven I/O, which neither std nor rustix wraps.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;

const F_SETSIG: libc::c_int = 10;

fn fcntl(file: impl AsFd, command: libc::c_int, number: libc::c_int) -> io::Result<()> {
    // SAFETY: each command used here takes a number, and `file` keeps the descriptor open.
    let result = unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, number) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[derive(Clone, Copy)]
pub(crate) enum Openers {
    Writers,
    Any,
}

/// Whether the file is open or mapped anywhere else, in whatever namespace: the kernel grants a
/// lease only if it is not. `None` if it does not say, as for another user's file.
pub(crate) fn is_open(file: impl AsFd, by: Openers) -> Option<bool> {
    let lease = match by {
        Openers::Writers => libc::F_RDLCK,
        Openers::Any => libc::F_WRLCK,
    };
    // An open during the lease's moment signals this process, by default fatally.
    fcntl(&file, F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(&file, libc::F_SETLEASE, lease) {
        Ok(()) => fcntl(&file, libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
        Err(error) => (error.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}

/// Stops `thread` until the calling thread ends. Its parent is not told.
pub(super) fn seize(thread: Pid) -> io::Result<()> {
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT].into_iter().try_for_each(|request| {
        // SAFETY: with no options, neither request reads or writes memory.
        let result =
            unsafe { libc::ptrace(request, thread.as_raw_nonzero().get(), 0usize, 0usize) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    })
}

/// A pipe whose closing makes the kernel continue `process`, even if this one was killed.
pub(super) fn continue_on_close(process: Pid) -> io::Result<[OwnedFd; 2]> {
    let ends: [OwnedFd; 2] = pipe_with(PipeFlags::CLOEXEC)?.into();
    // Whichever end closes first, the other signals.
    for end in &ends {
        fcntl(end, libc::F_SETOWN, process.as_raw_nonzero().get())?;
        fcntl(end, F_SETSIG, libc::SIGCONT)?;
        rustix::fs::fcntl_setfl(end, OFlags::ASYNC)?;
    }
    Ok(ends)
}

/// Events of change at `paths`, for [`writers_in`]. Fails unless they would name their process.
pub(super) fn report_writers(paths: &[PathBuf]) -> io::Result<OwnedFd> {
    // An unlimited queue takes the same privilege as the names do.
    let flags =
        libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_FID | libc::FAN_UNLIMITED_QUEUE;
    // SAFETY: the call takes no pointer, and nothing else owns the descriptor that it makes.
    let events = unsafe {
        match libc::fanotify_init(flags, 0) {
            ..0 => return Err(io::Error::last_os_error()),
            events => OwnedFd::from_raw_fd(events),
        }
    };
    let of_any = libc::FAN_MODIFY | libc::FAN_ATTRIB;
    let of_dirs = libc::FAN_CREATE
        | libc::FAN_DELETE
        | libc::FAN_MOVE
        | libc::FAN_EVENT_ON_CHILD
        | libc::FAN_ONDIR;
    let mark = |path: &PathBuf| {
        let Ok(name) = CString::new(path.as_os_str().as_bytes()) else { return false };
        let (how, mask) = (
            libc::FAN_MARK_ADD | libc::FAN_MARK_DONT_FOLLOW,
            if path.is_dir() { of_any | of_dirs } else { of_any },
        );
        // SAFETY: `name` ends in a zero, and outlives the call.
        unsafe {
            libc::fanotify_mark(events.as_raw_fd(), how, mask, libc::AT_FDCWD, name.as_ptr()) == 0
        }
    };
    let marked = paths.iter().filter(|path| mark(path)).count();
    if marked == 0 { Err(io::Error::last_os_error()) } else { Ok(events) }
}

pub(super) fn writers_in(mut events: &[u8]) -> impl Iterator<Item = Pid> {
    const PID: usize = std::mem::offset_of!(libc::fanotify_event_metadata, pid);
    let next = move || {
        let event = events.split_off(..u32::from_ne_bytes(*events.first_chunk()?) as usize)?;
        Some(i32::from_ne_bytes(*event.get(PID..)?.first_chunk()?))
    };
    std::iter::from_fn(next).filter_map(|pid| Pid::from_raw(pid.max(0)))
}

//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};

use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Gid, Uid};
use rustix::thread::{UnshareFlags, set_thread_gid, set_thread_groups, set_thread_uid};

use super::users::User;

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn listen_on_vsock(port: u32) -> io::Result<OwnedFd> {
    let (family, flags) = (AddressFamily::VSOCK, SocketFlags::CLOEXEC);
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address) as _;
    // SAFETY: the address is of the socket's family, and has that length.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    rustix::net::listen(&socket, 128)?;
    Ok(socket)
}

/// The agent's side and the command's. No other command starts meanwhile, to inherit them.
pub fn open_terminal() -> io::Result<(File, File)> {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the last three arguments may be null, and on success both descriptors are new.
    let (ours, theirs) = unsafe {
        check(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()))?;
        (File::from_raw_fd(ours), File::from_raw_fd(theirs))
    };
    fcntl_setfd(&ours, FdFlags::CLOEXEC).and(fcntl_setfd(&theirs, FdFlags::CLOEXEC))?;
    Ok((ours, theirs))
}

/// A container of a user other than root has a single id, of which others can only be new names.
pub fn has_one_id() -> bool {
    fs::read("/proc/self/setgroups").is_ok_and(|it| it.starts_with(b"deny"))
}

pub fn filter_calls(filter: &mut [libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which points to that many instructions.
    check(unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER as libc::c_ulong,
            &raw const program,
        )
    })
}

/// Has `command` start in a session of its own, as `user`.
pub fn prepare(command: &mut Command, user: Option<&User>, has_terminal: bool) {
    let has_one_id = has_one_id();
    let renamed = user.filter(|user| has_one_id && (user.uid, user.gid) != (0, 0));
    let maps = renamed.map(|user| [user.uid, user.gid].map(|id| format!("{id} 0 1")));
    let ids = user.filter(|_| !has_one_id).map(|user| {
        let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
        (Uid::from_raw_unchecked(user.uid), Gid::from_raw_unchecked(user.gid), groups)
    });
    let in_child = move || {
        rustix::process::setsid()?;
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        reset_signals();
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // When memory runs out, the kernel is to end a command rather than the agent.
        let _ = write(c"/proc/self/oom_score_adj", "500");
        if let Some([users, groups]) = &maps {
            // SAFETY: this leaves the table of descriptors alone.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
            write(c"/proc/self/uid_map", users).and(write(c"/proc/self/gid_map", groups))?;
        }
        if let Some((uid, gid, groups)) = &ids {
            set_thread_groups(groups)?;
            set_thread_gid(*gid)?;
            set_thread_uid(*uid)?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(in_child) };
}

/// The agent has whatever the host's programs had blocked or ignored.
fn reset_signals() {
    // SAFETY: an all-zero set is the empty one, and the default action has no handler to be unsound.
    unsafe {
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), null_mut());
        for signal in 1..32 {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}

fn write(path: &CStr, text: &str) -> rustix::io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes()).map(drop)
}

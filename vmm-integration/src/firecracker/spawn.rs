//! The two steps of a launch that safe Rust cannot express.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, Pid};

use super::root::{Isolation, Root};

/// Has the child join `netns` and mount `root` before it runs the program.
pub(super) fn confine(command: &mut Command, root: &Root, netns: Option<File>) -> io::Result<()> {
    if root.binds.is_empty() && netns.is_none() {
        // With no hook, the standard library starts the child without copying our page tables.
        return Ok(());
    }
    let c_path = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let mut binds = Vec::new();
    for (source, target) in &root.binds {
        binds.push((c_path(source)?, c_path(target)?));
    }
    let new_root = matches!(root.isolation, Isolation::Private).then_some(c_path(&root.dir)?);
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let id_maps = (uid != 0).then(|| (format!("{uid} {uid} 1"), format!("{gid} {gid} 1")));

    let enter = move || -> io::Result<()> {
        if let Some(netns) = &netns {
            setns(netns.as_fd(), CloneFlags::CLONE_NEWNET)?;
        }
        if binds.is_empty() {
            return Ok(());
        }
        if let Some((uids, gids)) = &id_maps {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", uids)?;
            write(c"/proc/self/gid_map", gids)?;
        }
        unshare(CloneFlags::CLONE_NEWNS)?;
        let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        mount::mount_change(c"/", one_way)?;
        for (source, target) in &binds {
            mount::mount_bind_recursive(source.as_c_str(), target.as_c_str())?;
        }
        if let Some(dir) = new_root.as_deref() {
            mount::mount_bind_recursive(dir, dir)?;
            process::chdir(dir)?;
            process::pivot_root(c".", c".")?;
            mount::unmount(c".", UnmountFlags::DETACH)?;
            process::chdir(c"/")?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the hook only makes system calls, on strings that were built
    // beforehand. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}

/// Has the kernel kill `child`, which holds `pipe` too, when the pipe's reader is closed or read.
///
/// A VM must not run on after the server that serves its memory and disks. `PR_SET_PDEATHSIG`
/// would not do: it follows the spawning thread, and is cleared when the jailer changes user.
pub(super) fn kill_with_reader(pipe: &PipeWriter, child: Pid) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    for (command, argument) in [
        (libc::F_SETOWN, child.as_raw_nonzero().get()),
        (F_SETSIG, libc::SIGKILL),
        (libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK),
    ] {
        // SAFETY: the descriptor is open, and each of these commands takes one integer.
        if unsafe { libc::fcntl(pipe.as_raw_fd(), command, argument) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_child_dies_with_the_reader_of_its_pipe() {
        let (reader, writer) = io::pipe().unwrap();
        let mut sleep = Command::new("sleep");
        sleep.arg("20").stderr(writer.try_clone().unwrap());
        let mut child = sleep.spawn().unwrap();
        kill_with_reader(&writer, Pid::from_child(&child)).unwrap();
        drop((sleep, writer, reader));
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

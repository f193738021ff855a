//! The step of a launch that safe Rust cannot express.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use rustix::process;

use super::root::{Isolation, Root};

/// The network namespace that a process runs in.
pub(crate) enum Netns {
    Ours,
    Join(File),
    Empty,
}

/// Has the child enter `netns` and mount `root` before it runs the program.
pub(super) fn confine(command: &mut Command, root: &Root, netns: Netns) -> io::Result<()> {
    if root.binds.is_empty() && matches!(netns, Netns::Ours) {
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
        if let Netns::Join(netns) = &netns {
            setns(netns.as_fd(), CloneFlags::CLONE_NEWNET)?;
        }
        let needs_netns = matches!(netns, Netns::Empty);
        if let Some((uids, gids)) = id_maps.as_ref().filter(|_| needs_netns || !binds.is_empty()) {
            unshare(CloneFlags::CLONE_NEWUSER)?;
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", uids)?;
            write(c"/proc/self/gid_map", gids)?;
        }
        if needs_netns {
            unshare(CloneFlags::CLONE_NEWNET)?;
        }
        if binds.is_empty() {
            return Ok(());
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

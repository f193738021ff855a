//! Lets a killed holder die although it was using its own mount.
//!
//! A thread that waits for a FUSE reply cannot be killed, and it keeps the process's descriptors
//! open: `/dev/fuse`, whose closing would release it, and the holder's lock. So a small process
//! outside aborts the connection as soon as the thread that serves the mount is gone.
#![expect(unsafe_code, reason = "a parent-death signal can only be set between fork and exec")]

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Its input is a pipe that stays silent, and its output is the connection's `abort` file.
const SCRIPT: &str = "trap 'echo 1; exit' USR1; read -r _";

pub(super) struct Watchdog(Child);

impl Watchdog {
    /// Watches the calling thread, for the FUSE connection with this number.
    pub fn start(connection: u32) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "sbx-mount-watchdog"]).env_clear().current_dir("/");
        command.stdin(Stdio::piped()).stdout(abort_file(connection)?).stderr(Stdio::null());
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::USR1))?)) };
        command.process_group(0).spawn().map(Self)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn abort_file(connection: u32) -> io::Result<OwnedFd> {
    let (name, flags) = (format!("{connection}/abort"), OFlags::WRONLY | OFlags::CLOEXEC);
    let usual = format!("/sys/fs/fuse/connections/{name}");
    if let Ok(file) = rustix::fs::open(usual, flags, Mode::empty()) {
        return Ok(file);
    }
    // Containers seldom have the control filesystem mounted, but root can reach it anyway.
    let control = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&control)?;
    let root = fsmount(&control, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(rustix::fs::openat(root, name, flags, Mode::empty())?)
}

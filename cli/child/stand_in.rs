//! Starting a command that finds its fork at the paths of the originals too, so that a program with
//! such a path built in neither reads nor changes them.

use std::ffi::{CStr, CString, OsStr};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountPropagationFlags, mount_bind_recursive, mount_change};
use rustix::process::{getegid, geteuid};
use sbx_proto::Workspace;

#[derive(Clone, Default)]
pub struct StandIn {
    fork: CString,
    originals: Vec<CString>,
}

impl StandIn {
    pub fn of(workspace: &Workspace) -> Self {
        let path = |bytes| Path::new(OsStr::from_bytes(bytes));
        // Where one holds the other, the mount would hide the fork or a part of it.
        let is_apart = |original: &&Vec<u8>| {
            let (fork, original) = (path(&workspace.dir), Path::new(OsStr::from_bytes(original)));
            !fork.starts_with(original) && !original.starts_with(fork)
        };
        let c_string = |bytes: &Vec<u8>| CString::new(bytes.clone()).unwrap_or_default();
        let originals = workspace.originals.iter().filter(is_apart).map(c_string).collect();
        Self { fork: c_string(&workspace.dir), originals }
    }

    /// Gives `start` the command, in a mount namespace of its own where this user may have one.
    pub fn spawn<T>(
        &self,
        command: impl Fn() -> Command,
        start: impl Fn(Command) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(original) = self.originals.first() else { return start(command()) };
        let (mut mounted, this) = (command(), self.clone());
        let maps = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
        // SAFETY: the closure makes only system calls, on strings that were built before the fork.
        #[allow(unsafe_code)]
        unsafe {
            mounted.pre_exec(move || this.enter(&maps))
        };
        start(mounted).or_else(|error| {
            let child = start(command())?;
            let _ = writeln!(
                io::stderr(),
                "warning: the command can reach {original:?}, since the fork cannot be mounted there: {error}"
            );
            Ok(child)
        })
    }

    fn enter(&self, [uid_map, gid_map]: &[String; 2]) -> io::Result<()> {
        if unshare(CloneFlags::CLONE_NEWNS).is_err() {
            unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
            let write = |file: &CStr, text: &str| {
                let file = rustix::fs::open(file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
                rustix::io::write(file, text.as_bytes())
            };
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", uid_map)?;
            write(c"/proc/self/gid_map", gid_map)?;
        }
        mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let cover = |original: &CString| mount_bind_recursive(&*self.fork, &**original);
        Ok(self.originals.iter().try_for_each(cover)?)
    }
}

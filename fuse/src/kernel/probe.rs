//! What this host and this user can mount.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::mount::{FsOpenFlags, fsopen};
use sbx_store::Result;

use crate::error::MountError;

/// What puts a writable layer over a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverlayDriver {
    Kernel,
    /// The holder serves it.
    Fuse,
}

impl fmt::Display for OverlayDriver {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Kernel => "kernel overlay",
            Self::Fuse => "FUSE overlay",
        })
    }
}

/// Whether this process may call `mount` itself.
pub(crate) fn may_mount() -> bool {
    fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).is_ok()
}

/// Whether this is root of the host, and not only of a user namespace.
fn is_host_root() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map");
    may_mount() && map.map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Looks along `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    let mut places = std::env::split_paths(&path).map(|dir| dir.join(name));
    places.find(|file| file.is_absolute() && rustix::fs::access(file, Access::EXEC_OK).is_ok())
}

/// Fails, saying what is missing, unless a FUSE filesystem can be mounted.
pub fn fuse_available() -> Result<()> {
    File::options().read(true).write(true).open("/dev/fuse").map_err(MountError::NoDevice)?;
    if !may_mount() && find_program("fusermount3").is_none() {
        return Err(MountError::NoFusermount.into());
    }
    Ok(())
}

/// What a new lazy workspace with its upper at `path` would use, or what is missing.
pub(crate) fn overlay_driver_for(path: &Path) -> Result<OverlayDriver> {
    fuse_available()?;
    let kind = path.ancestors().find_map(|dir| rustix::fs::statfs(dir).ok()).map(|fs| fs.f_type);
    let takes_upper = !matches!(kind, Some(libc::OVERLAYFS_SUPER_MAGIC | libc::FUSE_SUPER_MAGIC));
    let has_overlay = || is_host_root() && fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC).is_ok();
    Ok(if takes_upper && has_overlay() { OverlayDriver::Kernel } else { OverlayDriver::Fuse })
}

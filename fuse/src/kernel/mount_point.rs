//! The directory under a writable mount, where a write would be hidden by the next mount.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use sbx_store::{IoContext, Result};

use crate::error::MountError;

const OWNER_WRITES: u32 = 0o200;

/// Each of its two locks fails for some users and filesystems. Root minds only the immutable flag,
/// and others can change only the mode.
pub(crate) struct MountPoint(File);

impl MountPoint {
    /// Runs `mount`, and leaves the directory under it refusing writes, also after a reboot.
    pub fn cover<T>(dir: &Path, mount: impl FnOnce() -> Result<T>) -> Result<T> {
        if dir.read_dir().context("list", dir)?.next().is_some() {
            return Err(MountError::WouldHide(dir.into()).into());
        }
        let point = Self(File::open(dir).context("open", dir)?);
        point.set_immutable(true);
        // fusermount3 mounts only where its user may write.
        point.set_writable(true);
        let mounted = mount();
        point.set_writable(false);
        mounted
    }

    /// Makes it an ordinary directory again.
    pub fn release(dir: &Path) {
        if let Ok(point) = File::open(dir).map(Self) {
            point.set_immutable(false);
            point.set_writable(true);
        }
    }

    fn set_immutable(&self, is: bool) {
        let _ = ioctl_getflags(&self.0).and_then(|mut flags| {
            flags.set(IFlags::IMMUTABLE, is);
            ioctl_setflags(&self.0, flags)
        });
    }

    fn set_writable(&self, is: bool) {
        let _ = self.0.metadata().and_then(|found| {
            let mode = found.permissions().mode() & !OWNER_WRITES;
            self.0.set_permissions(Permissions::from_mode(if is {
                mode | OWNER_WRITES
            } else {
                mode
            }))
        });
    }
}

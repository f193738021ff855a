//! Making and removing mounts, with or without the privilege.

mod mount_point;
mod probe;
mod replies;
mod session;
mod watchdog;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub(crate) use mount_point::MountPoint;
pub use probe::{OverlayDriver, find_program, fuse_available};
pub(crate) use probe::{may_mount, overlay_driver_for};
pub(crate) use replies::{FOREVER, blocks, reply_seek, reply_statfs, reply_xattr};
use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use sbx_store::{IoContext, Result, Store};
use sbx_work::host::mounts::{self, Mount};
pub(crate) use session::{Access, Session};

use crate::error::MountError;

/// What the mount table shows as the source of our mounts.
pub(crate) const SOURCE: &str = "sbx";
/// The store's folder of mounts that users do not see.
const PRIVATE: &str = "mounts";

/// Asks no filesystem, so it also works on a mount whose server is gone.
fn cached_stat(path: &Path) -> rustix::io::Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(CWD, path, flags, StatxFlags::MNT_ID)
}

/// The id of the mount whose root is at `path`.
pub(crate) fn mount_at(path: &Path) -> Option<u64> {
    let stat = cached_stat(path).ok()?;
    stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT).then_some(stat.stx_mnt_id)
}

/// Takes the mount at `path` out of the namespace. Programs that are using it may go on.
pub(crate) fn detach(path: &Path) -> Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Err(Errno::PERM) => run("fusermount3", |command| command.arg("-uz").arg("--").arg(path)),
        detached => detached.context("unmount", path),
    }
}

/// Removes what a killed holder left mounted at `path`, and no one else's mount.
pub(crate) fn clear_stale(path: &Path) -> Result<()> {
    while let Some(id) = mount_at(path) {
        // Earlier releases mounted lazy workspaces with that program.
        let is_ours =
            |it: &Mount| it.id == id && (it.source == SOURCE || it.source == "fuse-overlayfs");
        if !mounts::table()?.iter().any(is_ours) {
            break;
        }
        detach(path)?;
    }
    Ok(())
}

/// Runs a helper to its end.
pub(crate) fn run(
    program: &'static str,
    with: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<()> {
    let mut command = Command::new(probe::find_program(program).unwrap_or(program.into()));
    let output = with(&mut command).stdin(Stdio::null()).output().context("run", program)?;
    if output.status.success() {
        return Ok(());
    }
    let message = String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ");
    Err(MountError::Helper { program, message }.into())
}

/// An empty directory in the store that only its owner can reach.
pub(crate) fn private_mount_point(store_dir: &Path, name: &str) -> Result<PathBuf> {
    let dir = store_dir.join(PRIVATE).join(name);
    clear_stale(&dir)?;
    DirBuilder::new().recursive(true).mode(0o700).create(&dir).context("create", &dir)?;
    Ok(dir)
}

/// For a store that has no holder.
pub(crate) fn clear_private_mounts(store: &Store) -> Result<()> {
    let mut points = std::fs::read_dir(store.path().join(PRIVATE)).into_iter().flatten().flatten();
    points.try_for_each(|point| clear_stale(&point.path()))
}

/// Makes the canonical path `dir` a directory with none of our mounts on it.
pub(crate) fn prepare_mount_point(dir: &Path) -> Result<()> {
    // A link on the way would put the mount where nobody has allowed it.
    if Store::canonical(dir)? != dir {
        return Err(MountError::Diverted(dir.into()).into());
    }
    clear_stale(dir)?;
    std::fs::create_dir_all(dir).context("create", dir)
}

/// The name that an overlay shows as `name`, and does not obey.
pub(crate) fn escape_overlay_xattr(name: &[u8]) -> Vec<u8> {
    const PREFIX: &[u8] = b"trusted.overlay.";
    name.strip_prefix(PREFIX).map_or(name.to_vec(), |rest| [PREFIX, b"overlay.", rest].concat())
}

//! A writable overlay on a commit.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use sbx_store::content::Dialect;
use sbx_store::history::{Held, Overlay};
use sbx_store::objects::Meta;
use sbx_store::{IoContext, Result};

use super::{ALLOW_OTHER, Folder, UPPER};
use crate::error::MountError;
use crate::kernel::{self, OverlayDriver, SOURCE};
use crate::view::Lower;

/// With an index or metadata-only copies the upper would not tell the whole story. Redirects let
/// programs rename directories, and `xino` gives all files one device, as on any filesystem.
const KERNEL_OPTIONS: &str = "index=off,metacopy=off,redirect_dir=on,xino=on";

/// What the filesystem around a workspace forbids, the workspace forbids too, as a copy would.
const INHERITED: [(StatVfsMountFlags, MountFlags, &str); 3] = [
    (StatVfsMountFlags::NOSUID, MountFlags::NOSUID, ",nosuid"),
    (StatVfsMountFlags::NODEV, MountFlags::NODEV, ",nodev"),
    (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC, ",noexec"),
];

pub(super) fn plan(folder: &Folder, base: &Held) -> Result<Overlay> {
    let dialect = match kernel::overlay_driver_for(&folder.0)? {
        OverlayDriver::Kernel => Dialect::Kernel,
        OverlayDriver::FuseOverlayfs => Dialect::FuseOverlayfs,
    };
    let upper = folder.0.join(UPPER).as_os_str().as_bytes().into();
    Ok(Overlay { upper, base: base.id, dialect, lowers: Vec::new() })
}

pub(super) fn mount(folder: &Folder, lower: &Lower, dialect: Dialect, dir: &Path) -> Result<()> {
    let (upper, work) = (folder.0.join(UPPER), folder.0.join("work"));
    if !upper.exists() {
        fs::create_dir(&upper).context("create", &upper)?;
        dress_root(&upper, &lower.commit.tree.meta)?;
    }
    fs::create_dir_all(&work).context("create", &work)?;
    let around = rustix::fs::statvfs(dir).context("inspect", dir)?.f_flag;
    let inherited = INHERITED.into_iter().filter(|(found, ..)| around.contains(*found));
    if dialect == Dialect::Kernel {
        let flags = inherited.fold(MountFlags::NOATIME, |all, (_, flag, _)| all | flag);
        return mount_in_kernel([&lower.dir, &upper, &work], flags, dir);
    }
    // Relative paths, since it has no way to escape a colon in the store's.
    let store = folder.0.ancestors().nth(2).unwrap_or(&folder.0);
    let lower = Path::new("../..").join(lower.dir.strip_prefix(store).unwrap_or(&lower.dir));
    let mut options = format!("lowerdir={},upperdir={UPPER},workdir=work", lower.display());
    options.extend(folder.flag(ALLOW_OTHER).then_some(",allow_other"));
    options.extend(inherited.map(|(.., option)| option));
    kernel::run("fuse-overlayfs", |command| {
        command.current_dir(&folder.0).arg("-o").arg(options).arg(dir)
    })
}

fn mount_in_kernel(layers: [&Path; 3], flags: MountFlags, dir: &Path) -> Result<()> {
    let mut options = KERNEL_OPTIONS.as_bytes().to_vec();
    for (name, layer) in [",lowerdir=", ",upperdir=", ",workdir="].into_iter().zip(layers) {
        options.extend(name.as_bytes());
        for byte in layer.as_os_str().as_bytes() {
            options.extend(b"\\,:".contains(byte).then_some(b'\\'));
            options.push(*byte);
        }
    }
    let options = CString::new(options).context("mount", dir)?;
    match rustix::mount::mount(SOURCE, dir, "overlay", flags, options.as_c_str()) {
        Err(Errno::INVAL) => Err(MountError::UpperRefused(layers[1].into()).into()),
        mounted => mounted.context("mount an overlay at", dir),
    }
}

/// An overlay's root shows the upper's own attributes, so these must be the commit's.
fn dress_root(upper: &Path, meta: &Meta) -> Result<()> {
    let root = File::open(upper).context("open", upper)?;
    // As in a checkout, what this user may not set is left out.
    let _ = fchown(&root, Some(meta.uid), Some(meta.gid));
    for (name, value) in &meta.xattrs {
        let name = kernel::escape_overlay_xattr(name);
        let _ = rustix::fs::fsetxattr(&root, name.as_slice(), value, XattrFlags::empty());
    }
    root.set_permissions(Permissions::from_mode(meta.mode)).context("set the mode of", upper)?;
    let time = Timespec { tv_sec: meta.mtime.seconds, tv_nsec: meta.mtime.nanos.into() };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::futimens(&root, &times).context("set the time of", upper)
}

//! A writable overlay on a commit.

use std::ffi::{CString, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{
    CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags, MountFlags};
use rustix::process::geteuid;
use sbx_holder::Handle;
use sbx_holder::protocol::{FileAction, Layers};
use sbx_store::content::Dialect;
use sbx_store::history::{Held, Kind, Overlay, Workspace};
use sbx_store::objects::Meta;
use sbx_store::{IoContext, Result};
use sbx_work::processes::{InUse, writers_of_dir};

use super::{ALLOW_OTHER, Folder, Host, UNPRIVILEGED, UPPER};
use crate::error::MountError;
use crate::kernel::{self, MountPoint, OverlayDriver, SOURCE};

/// With an index or metadata-only copies the upper would not tell the whole story. Redirects let
/// programs rename directories, and `xino` gives all files one device, as on any filesystem.
const KERNEL_OPTIONS: &str = "index=off,metacopy=off,redirect_dir=on,xino=on";

const RESTRICTIONS: [(StatVfsMountFlags, MountFlags); 3] = [
    (StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
    (StatVfsMountFlags::NODEV, MountFlags::NODEV),
    (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
];

pub(super) fn plan(folder: &Folder, base: &Held) -> Result<Overlay> {
    let dialect = match kernel::overlay_driver_for(&folder.0)? {
        OverlayDriver::Kernel => Dialect::Kernel,
        OverlayDriver::Fuse => Dialect::FuseOverlayfs,
    };
    let upper = folder.0.join(UPPER).as_os_str().as_bytes().into();
    Ok(Overlay { upper, base: base.id, dialect, lowers: Vec::new() })
}

pub(crate) struct MountedOverlay {
    dir: PathBuf,
    mount: Option<u64>,
    is_in_kernel: bool,
    /// The lower of the kernel's overlay, or else the whole overlay.
    held: Handle,
}

impl MountedOverlay {
    /// The holder is asked only once stale mounts are cleared. So if it has this workspace's commit,
    /// what is mounted at the directory stands on that.
    pub(super) fn adopt(
        host: &Host,
        workspace: &Workspace,
        folder: &Folder,
        plan: &Overlay,
    ) -> Result<Option<Self>> {
        let held = host.holder.inherit(&folder.lower_name(plan.base));
        let found = held.map(|held| Self::at(&workspace.dir, plan, held));
        let found = found.filter(|found| found.mount.is_some() && found.is_alive());
        found.iter().try_for_each(Self::allow_writes).map(|()| found)
    }

    fn at(dir: &Path, plan: &Overlay, held: Handle) -> Self {
        let is_in_kernel = plan.dialect == Dialect::Kernel;
        Self { dir: dir.into(), mount: kernel::mount_at(dir), is_in_kernel, held }
    }

    pub(super) fn mount(
        host: &Host,
        workspace: &Workspace,
        folder: &Folder,
        plan: &Overlay,
    ) -> Result<Self> {
        let (dir, is_sandbox) = (&workspace.dir, workspace.kind() != Kind::Lazy);
        let (upper, work) = (folder.0.join(UPPER), folder.0.join("work"));
        if !upper.exists() {
            fs::create_dir(&upper).context("create", &upper)?;
            dress_root(&upper, &host.store.hold(plan.base)?.tree.meta)?;
        }
        fs::create_dir_all(&work).context("create", &work)?;
        let mut forbidden = StatVfsMountFlags::empty();
        if !is_sandbox {
            // What the filesystem around it forbids, as for a copy.
            forbidden = rustix::fs::statvfs(dir).context("inspect", dir)?.f_flag;
        }
        if is_sandbox || folder.flag(UNPRIVILEGED) {
            // Its user can make set-uid programs and devices, which must be neither on the host.
            forbidden |= StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV;
        }
        let held = MountPoint::cover(dir, || {
            if plan.dialect == Dialect::Kernel {
                let restrictions = RESTRICTIONS.into_iter().filter(|it| forbidden.contains(it.0));
                let flags = restrictions.fold(MountFlags::NOATIME, |all, (_, flag)| all | flag);
                let lower = host.lower(folder, plan.base)?;
                return mount_in_kernel([&lower.dir, &upper, &work], flags, dir)
                    .map(|()| lower.handle);
            }
            let is_privileged = kernel::may_mount();
            let layers = Layers {
                dir: dir.into(),
                upper: upper.into(),
                work: work.into(),
                has_one_user: is_sandbox && !geteuid().is_root(),
                allow_other: is_privileged || folder.flag(ALLOW_OTHER),
                allow_set_id: is_privileged && !forbidden.contains(StatVfsMountFlags::NOSUID),
                allow_devices: is_privileged && !forbidden.contains(StatVfsMountFlags::NODEV),
                forbid_programs: forbidden.contains(StatVfsMountFlags::NOEXEC),
            };
            let held = host.holder.claim(folder.lower_name(plan.base))?;
            held.call(FileAction::Overlay(plan.base, layers)).map(|()| held)
        })?;
        Ok(Self::at(dir, plan, held))
    }

    fn is_in_place(&self) -> bool {
        kernel::mount_at(&self.dir) == self.mount
    }

    pub(super) fn is_alive(&self) -> bool {
        self.is_in_place() && self.held.is_alive()
    }

    /// Brings into the upper what programs have stored through `mmap`, as a `close` does. The
    /// kernel's overlay shares its pages with the upper.
    pub(super) fn flush_mappings(&self) -> Result<()> {
        if !self.is_in_kernel {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            for file in self.held.call::<Vec<OsString>>(FileAction::BeingWritten)? {
                let _ =
                    rustix::fs::openat2(CWD, file, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
            }
        }
        Ok(())
    }

    /// Unmounting would not do: programs go on in a detached mount, and in their own namespaces.
    pub(super) fn stop_writes(&self) -> Result<()> {
        let has_stopped = match self.is_in_kernel {
            false => !self.held.is_alive() || self.held.call(FileAction::StopWrites)?,
            true => match self.is_in_place().then(|| self.reconfigure("ro")) {
                Some(Err(Errno::BUSY)) => false,
                done => {
                    done.unwrap_or(Ok(())).context("stop writes to", &self.dir).map(|()| true)?
                }
            },
        };
        let in_use = || InUse::new(self.dir.as_os_str().as_bytes(), writers_of_dir(&self.dir));
        if has_stopped { Ok(()) } else { Err(in_use().into()) }
    }

    pub(super) fn allow_writes(&self) -> Result<()> {
        if !self.is_in_kernel {
            return self.held.call(FileAction::AllowWrites);
        }
        let is_read_only = |flags: StatVfsMountFlags| flags.contains(StatVfsMountFlags::RDONLY);
        if rustix::fs::statvfs(&self.dir).is_ok_and(|it| is_read_only(it.f_flag)) {
            self.reconfigure("rw").context("allow writes to", &self.dir)?;
        }
        Ok(())
    }

    fn reconfigure(&self, flag: &str) -> rustix::io::Result<()> {
        let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_SYMLINK_NOFOLLOW;
        let filesystem = mount::fspick(CWD, &self.dir, flags)?;
        mount::fsconfig_set_flag(&filesystem, flag)?;
        mount::fsconfig_reconfigure(&filesystem)
    }

    pub(super) fn unmount(&self) -> Result<()> {
        if self.is_in_place() { kernel::detach(&self.dir) } else { Ok(()) }
    }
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
    match mount::mount(SOURCE, dir, "overlay", flags, options.as_c_str()) {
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

//! A writable overlay on a commit.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{CWD, StatVfsMountFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags, MountFlags};
use rustix::process::{getegid, geteuid};
use sbx_holder::launch::is_ready;
use sbx_holder::{Handle, Process};
use sbx_store::content::Dialect;
use sbx_store::history::{Held, Kind, Overlay, Workspace};
use sbx_store::objects::Meta;
use sbx_store::{IoContext, Result};

use super::{ALLOW_OTHER, Folder, Host, UPPER};
use crate::error::MountError;
use crate::kernel::{self, MountPoint, OverlayDriver, SOURCE};

const HELPER: &str = "fuse-overlayfs";
/// With the kernel's write-back cache, the upper would lack writes that have returned, and the
/// mount would show other mtimes than the upper has.
const HELPER_OPTIONS: &str = "upperdir=upper,workdir=work,writeback=0";

/// With an index or metadata-only copies the upper would not tell the whole story. Redirects let
/// programs rename directories, and `xino` gives all files one device, as on any filesystem.
const KERNEL_OPTIONS: &str = "index=off,metacopy=off,redirect_dir=on,xino=on";

const RESTRICTIONS: [(StatVfsMountFlags, MountFlags, &str); 3] = [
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

pub(crate) struct MountedOverlay {
    dir: PathBuf,
    mount: Option<u64>,
    /// Its fuse-overlayfs, unless the kernel does the work.
    helper: Option<Process>,
    lower: Handle,
}

fn helper_name(workspace: &Workspace) -> String {
    format!("overlay/{:016x}", workspace.tie.id)
}

impl MountedOverlay {
    /// The lower is asked for only once stale mounts are cleared. So if the holder has it, what is
    /// mounted at the directory stands on it.
    pub(super) fn adopt(
        host: &Host,
        workspace: &Workspace,
        folder: &Folder,
        plan: &Overlay,
    ) -> Result<Option<Self>> {
        let Some(lower) = host.holder.inherit(&folder.lower_name(plan.base)) else {
            return Ok(None);
        };
        let (dir, helper) =
            (workspace.dir.clone(), host.holder.adopt(&helper_name(workspace))?.pop());
        let found = Self { mount: kernel::mount_at(&dir), dir, helper, lower };
        let is_whole =
            found.mount.is_some() && (found.helper.is_some() || plan.dialect == Dialect::Kernel);
        let found = (is_whole && found.is_alive()).then_some(found);
        found.iter().try_for_each(Self::allow_writes).map(|()| found)
    }

    pub(super) fn mount(
        host: &Host,
        workspace: &Workspace,
        folder: &Folder,
        plan: &Overlay,
    ) -> Result<Self> {
        let (dir, is_sandbox) = (&workspace.dir, workspace.kind() != Kind::Lazy);
        let (upper, work) = (folder.0.join(UPPER), folder.0.join("work"));
        let lower = host.lower(folder, plan.base)?;
        if !upper.exists() {
            fs::create_dir(&upper).context("create", &upper)?;
            dress_root(&upper, &host.store.hold(plan.base)?.tree.meta)?;
        }
        fs::create_dir_all(&work).context("create", &work)?;
        let forbidden = match is_sandbox {
            // Its root can make set-uid programs and devices, which must be neither on the host.
            true => StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV,
            // What the filesystem around it forbids, as for a copy.
            false => rustix::fs::statvfs(dir).context("inspect", dir)?.f_flag,
        };
        let restrictions = RESTRICTIONS.into_iter().filter(|(flag, ..)| forbidden.contains(*flag));
        let helper = MountPoint::cover(dir, || {
            if plan.dialect == Dialect::Kernel {
                let flags = restrictions.fold(MountFlags::NOATIME, |all, (_, flag, _)| all | flag);
                return mount_in_kernel([&lower.dir, &upper, &work], flags, dir).map(|()| None);
            }
            // Relative paths, since it has no way to escape a colon in the store's.
            let lower = lower.dir.strip_prefix(host.store.path()).unwrap_or(&lower.dir);
            let mut options = format!("lowerdir=../../{},{HELPER_OPTIONS}", lower.display());
            options.extend(folder.flag(ALLOW_OTHER).then_some(",allow_other"));
            options.extend(restrictions.map(|(.., option)| option));
            if is_sandbox && !geteuid().is_root() {
                // The image's files are root's, and the sandbox has this one user.
                let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
                options += &format!(",squash_to_uid={uid},squash_to_gid={gid}");
            }
            start_helper(host, workspace, folder, &options).map(Some)
        })?;
        Ok(Self { dir: dir.clone(), mount: kernel::mount_at(dir), helper, lower: lower.handle })
    }

    fn is_in_place(&self) -> bool {
        kernel::mount_at(&self.dir) == self.mount
    }

    pub(super) fn is_alive(&self) -> bool {
        self.is_in_place()
            && self.lower.is_alive()
            && !self.helper.as_ref().is_some_and(Process::has_ended)
    }

    /// Unmounting would not do: programs go on in a detached mount, and in their own namespaces.
    pub(super) fn stop_writes(&self) -> Result<()> {
        if let Some(helper) = &self.helper {
            // Brings what was stored through `mmap`.
            let _ = File::open(&self.dir).and_then(|dir| Ok(rustix::fs::syncfs(dir)?));
            helper.kill();
            is_ready(helper, None);
            return Ok(());
        }
        match self.is_in_place().then(|| self.reconfigure("ro")) {
            Some(Err(Errno::BUSY)) => Err(MountError::StillWritten(self.dir.clone()).into()),
            done => done.unwrap_or(Ok(())).context("stop writes to", &self.dir),
        }
    }

    pub(super) fn allow_writes(&self) -> Result<()> {
        let is_read_only = |flags: StatVfsMountFlags| flags.contains(StatVfsMountFlags::RDONLY);
        if self.helper.is_none()
            && rustix::fs::statvfs(&self.dir).is_ok_and(|it| is_read_only(it.f_flag))
        {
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

/// Returns once it has mounted. It is held, so that it ends with the lower that it stands on.
fn start_helper(
    host: &Host,
    workspace: &Workspace,
    folder: &Folder,
    options: &str,
) -> Result<Process> {
    let log = folder.0.join("helper.log");
    let mut command = Command::new(kernel::find_program(HELPER).ok_or(MountError::NoOverlay)?);
    command.current_dir(&folder.0).args(["-f", "-o", options]).arg(&workspace.dir);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command.stderr(File::create(&log).context("create", &log)?);
    let below = kernel::mount_at(&workspace.dir);
    let helper = host.holder.spawn(&helper_name(workspace), &mut command)?;
    while kernel::mount_at(&workspace.dir) == below {
        if is_ready(&helper, Some(Duration::from_micros(300))) {
            return Err(kernel::helper_failure(HELPER, &fs::read(&log).unwrap_or_default()));
        }
    }
    Ok(helper)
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

//! Workspaces that are mounted instead of copied.
//!
//! Each has a folder in the store, `lazy/ID`, for what was written there: an overlay's `upper` and
//! `work`, or a VM's `disks/`.

mod overlay;
mod vm_copy;
mod vm_files;

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_store::history::{Held, Kind, Tie, Workspace};
use sbx_store::{IoContext, Result, Store};

pub use self::vm_copy::VmCopy;
use self::vm_files::{VmFiles, is_vm};
use crate::images::Images;
use crate::kernel;
use crate::view::{Lower, Lowers};

const FOLDERS: &str = "lazy";
const UPPER: &str = "upper";
const ALLOW_OTHER: &str = "allow-other";
const MADE_DIR: &str = "made-dir";
/// A link to the workspace, for cleaning up when it has no record.
const DIR: &str = "dir";

/// The lazy workspace whose upper is at this canonical path, if there is one.
pub fn workspace_of_upper(store_dir: &Path, path: &Path) -> Option<PathBuf> {
    let folder = path.parent().filter(|_| path.ends_with(UPPER))?;
    (folder.parent()? == store_dir.join(FOLDERS)).then(|| Folder(folder.into()).dir())?
}

/// What all lazy workspaces of a store share.
pub(crate) struct Host {
    pub store: Arc<Store>,
    pub images: Images,
    pub lowers: Lowers,
}

pub(crate) struct Folder(PathBuf);

impl Folder {
    pub fn parent(store: &Store) -> PathBuf {
        store.path().join(FOLDERS)
    }

    pub fn of(store: &Store, workspace_id: u64) -> Self {
        Self(Self::parent(store).join(format!("{workspace_id:016x}")))
    }

    /// The ids of the workspaces that have one.
    pub fn ids(store: &Store) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(Self::parent(store)).into_iter().flatten().flatten();
        entries.filter_map(|entry| u64::from_str_radix(entry.file_name().to_str()?, 16).ok())
    }

    fn create(&self) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).context("create", &self.0)
    }

    fn flag(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    fn set_flag(&self, name: &str, value: bool) -> Result<()> {
        let path = self.0.join(name);
        if value { fs::write(&path, "").context("create", &path) } else { Ok(()) }
    }

    fn dir(&self) -> Option<PathBuf> {
        fs::read_link(self.0.join(DIR)).ok()
    }

    /// Removes the mounts and links that a killed server left for it.
    pub fn clear_stale(&self, store: &Store) -> Result<()> {
        let Some(dir) = self.dir() else { return Ok(()) };
        kernel::clear_stale(&dir)?;
        if self.flag(UPPER) { Ok(()) } else { vm_files::clear_stale(store, self, &dir) }
    }

    /// Removes it, and the workspace's directory if that is empty and was made for it.
    pub fn remove(&self) -> Result<()> {
        if let Some(dir) = self.dir().filter(|_| self.flag(MADE_DIR)) {
            let _ = fs::remove_dir(dir);
        }
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                // An upper may hold read-only directories, to any depth.
                kernel::run("chmod", |command| command.args(["-R", "u+rwX"]).arg(&self.0))?;
                fs::remove_dir_all(&self.0).context("remove", &self.0)
            }
            removed => removed.context("remove", &self.0),
        }
    }
}

/// A lazy workspace while it is mounted. Dropping it unmounts.
pub(crate) enum Mounted {
    Overlay { dir: PathBuf, mount: Option<u64>, _lower: Lower },
    Vm(Arc<Mutex<VmFiles>>),
}

impl Host {
    /// The tie for a new lazy workspace at `commit`.
    pub fn tie(&self, repo: &str, commit: &Held) -> Result<Tie> {
        let mut tie = Tie { manager: Some(Kind::Lazy), ..Tie::new(repo, None) };
        if !is_vm(self.store.objects().as_ref(), &commit.tree)? {
            tie.overlay = Some(overlay::plan(&Folder::of(&self.store, tie.id), commit)?);
        }
        Ok(tie)
    }

    /// Makes the folder of a workspace that is about to be mounted for the first time.
    pub fn prepare(&self, workspace: &Workspace, allow_other: bool) -> Result<()> {
        let folder = Folder::of(&self.store, workspace.tie.id);
        folder.create()?;
        symlink(&workspace.dir, folder.0.join(DIR)).context("write to", &folder.0)?;
        folder.set_flag(ALLOW_OTHER, allow_other)?;
        folder.set_flag(MADE_DIR, !workspace.dir.exists())
    }

    /// Mounts `workspace` with whatever its folder holds, and clears what a killed server left.
    pub fn mount(self: &Arc<Self>, workspace: &Workspace) -> Result<Mounted> {
        let (dir, folder) = (&workspace.dir, Folder::of(&self.store, workspace.tie.id));
        kernel::prepare_mount_point(dir)?;
        folder.create()?;
        let Some(plan) = &workspace.tie.overlay else {
            let files = VmFiles::mount(Arc::clone(self), workspace, folder)?;
            return Ok(Mounted::Vm(Arc::new(Mutex::new(files))));
        };
        let lower = self.lowers.add(&self.store, &self.store.hold(plan.base)?)?;
        overlay::mount(&folder, &lower, plan.dialect, dir)?;
        Ok(Mounted::Overlay { dir: dir.clone(), mount: kernel::mount_at(dir), _lower: lower })
    }
}

impl Mounted {
    /// False once something else has unmounted it.
    pub fn is_alive(&self) -> bool {
        match self {
            Self::Overlay { dir, mount, .. } => kernel::mount_at(dir) == *mount,
            // One that is locked is in use.
            Self::Vm(files) => files.try_lock().is_none_or(|files| files.is_alive()),
        }
    }

    /// Unmounts an overlay that no program is using, so that nothing more is written to it.
    pub fn unmount_if_idle(&self) {
        if let Self::Overlay { dir, .. } = self
            && self.is_alive()
        {
            let _ = kernel::unmount_if_idle(dir);
        }
    }

    /// A disk's unsynced writes would not outlast a reboot, however orderly.
    pub fn sync(&self) -> Result<()> {
        let Self::Vm(files) = self else { return Ok(()) };
        let files = files.lock();
        files.disks().try_for_each(|(_, disk)| disk.flush_mappings().and(disk.disk.sync()))
    }

    pub fn vm_copy(&self) -> Option<VmCopy> {
        if let Self::Vm(files) = self { Some(VmCopy::new(Arc::clone(files))) } else { None }
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let unmounted = match &*self {
            Self::Overlay { dir, .. } if self.is_alive() => kernel::detach(dir),
            Self::Overlay { .. } => Ok(()),
            Self::Vm(files) => files.lock().unmount(),
        };
        if let Err(error) = unmounted {
            tracing::warn!("a lazy workspace stays mounted: {error}");
        }
    }
}

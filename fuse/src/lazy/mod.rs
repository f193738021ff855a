//! Workspaces that are mounted instead of copied.
//!
//! Each has a folder in the store, `lazy/ID`, for what was written there: an overlay's `upper` and
//! `work`, or a VM's `disks/`.

mod overlay;
mod vm_copy;
mod vm_files;

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_holder::protocol::{FileAction, Name};
use sbx_holder::{Handle, Holder};
use sbx_store::history::{Held, Kind, Tie, Workspace};
use sbx_store::objects::CommitId;
use sbx_store::{IoContext, Result, Store, Task};

use self::overlay::MountedOverlay;
pub use self::vm_copy::VmCopy;
use self::vm_files::{VmFiles, is_vm};
use crate::handles::{Images, name_at};
use crate::kernel::{self, MountPoint};

const FOLDERS: &str = "lazy";
const UPPER: &str = "upper";
const ALLOW_OTHER: &str = "allow-other";
/// A token made it, so it is mounted `nosuid,nodev`.
const UNPRIVILEGED: &str = "unprivileged";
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
    pub holder: Arc<Holder>,
}

/// A directory that shows a commit.
struct Lower {
    handle: Handle,
    dir: PathBuf,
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

    /// What the holder calls this workspace's use of `commit`.
    fn lower_name(&self, commit: CommitId) -> Name {
        name_at("lower", &self.0.join(commit.to_string()))
    }

    /// Leaves its directory alone from now on, if `is_taken` says that this is another's.
    pub fn disown_if(&self, is_taken: impl FnOnce(&Path) -> bool) -> Result<()> {
        let link = self.dir().filter(|dir| is_taken(dir)).map(|_| self.0.join(DIR));
        link.map_or(Ok(()), |link| fs::remove_file(&link).context("remove", &link))
    }

    /// Removes the mounts and links that a killed server left for it.
    pub fn clear_stale(&self, store: &Store) -> Result<()> {
        let Some(dir) = self.dir() else { return Ok(()) };
        kernel::clear_stale(&dir)?;
        if self.flag(UPPER) { Ok(()) } else { vm_files::clear_stale(store, self, &dir) }
    }

    /// Removes it, and the workspace's directory if that is empty and was made for it.
    pub fn remove(&self) -> Result<()> {
        if let Some(dir) =
            self.dir().filter(|dir| dir.canonicalize().is_ok_and(|real| real == *dir))
        {
            MountPoint::release(&dir);
            if self.flag(MADE_DIR) {
                let _ = fs::remove_dir(dir);
            }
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
    Overlay(MountedOverlay),
    Vm(Arc<Mutex<VmFiles>>),
}

impl Host {
    /// The tie for a new workspace at `commit`. Any other kind than `Lazy` is a sandbox's root.
    pub fn tie(&self, repo: &str, commit: &Held, kind: Kind) -> Result<Tie> {
        let mut tie = Tie { manager: Some(kind), ..Tie::new(repo, None) };
        if kind != Kind::Lazy || !is_vm(self.store.objects().as_ref(), &commit.tree)? {
            tie.overlay = Some(overlay::plan(&Folder::of(&self.store, tie.id), commit)?);
        }
        Ok(tie)
    }

    /// Makes the folder of a workspace that is about to be mounted for the first time.
    pub fn prepare(&self, task: &Task, workspace: &Workspace, allow_other: bool) -> Result<()> {
        let folder = Folder::of(&self.store, workspace.tie.id);
        folder.create()?;
        symlink(&workspace.dir, folder.0.join(DIR)).context("write to", &folder.0)?;
        folder.set_flag(ALLOW_OTHER, allow_other)?;
        folder.set_flag(UNPRIVILEGED, !task.may_make_privileged())?;
        folder.set_flag(MADE_DIR, !workspace.dir.exists())
    }

    /// Adopts `workspace` as an earlier server left it, or mounts it with what its folder holds.
    pub fn mount(self: &Arc<Self>, workspace: &Workspace) -> Result<Mounted> {
        let (dir, folder) = (&workspace.dir, Folder::of(&self.store, workspace.tie.id));
        let plan = workspace.tie.overlay.as_ref();
        if let Some(plan) = plan
            && let Some(overlay) = MountedOverlay::adopt(self, workspace, &folder, plan)?
        {
            return Ok(Mounted::Overlay(overlay));
        }
        kernel::prepare_mount_point(dir)?;
        folder.create()?;
        Ok(match plan {
            Some(plan) => Mounted::Overlay(MountedOverlay::mount(self, workspace, &folder, plan)?),
            None => Mounted::Vm(Arc::new(Mutex::new(VmFiles::mount(
                Arc::clone(self),
                workspace,
                folder,
            )?))),
        })
    }

    fn lower(&self, folder: &Folder, commit: CommitId) -> Result<Lower> {
        let handle = self.holder.claim(folder.lower_name(commit))?;
        let dir: OsString = handle.call(FileAction::Lower(commit))?;
        Ok(Lower { handle, dir: dir.into() })
    }
}

impl Mounted {
    /// False once something else has unmounted it, or what served it has died.
    pub fn is_alive(&self) -> bool {
        match self {
            Self::Overlay(overlay) => overlay.is_alive(),
            // One that is locked is in use.
            Self::Vm(files) => files.try_lock().is_none_or(|files| files.is_alive()),
        }
    }

    /// For a capture, which reads the upper.
    pub fn flush_mappings(&self) -> Result<()> {
        if let Self::Overlay(overlay) = self { overlay.flush_mappings() } else { Ok(()) }
    }

    /// Makes every later write fail, so that none is missed by the capture that follows.
    pub fn stop_writes(&self) -> Result<()> {
        match self {
            Self::Overlay(overlay) => overlay.stop_writes(),
            Self::Vm(files) => files.lock().close_disks(),
        }
    }

    /// Undoes [`stop_writes`](Self::stop_writes) for one that is still alive.
    pub fn allow_writes(&self) -> Result<()> {
        if let Self::Overlay(overlay) = self { overlay.allow_writes() } else { Ok(()) }
    }

    /// A disk's unsynced writes would not outlast a reboot, however orderly.
    pub fn sync(&self) -> Result<()> {
        let Self::Vm(files) = self else { return self.flush_mappings() };
        files.lock().disks().try_for_each(|(_, disk)| disk.sync())
    }

    pub fn vm_copy(&self) -> Option<VmCopy> {
        if let Self::Vm(files) = self { Some(VmCopy::new(Arc::clone(files))) } else { None }
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let unmounted = match &*self {
            Self::Overlay(overlay) => overlay.unmount(),
            Self::Vm(files) => files.lock().unmount(),
        };
        if let Err(error) = unmounted {
            tracing::warn!("a lazy workspace stays mounted: {error}");
        }
    }
}

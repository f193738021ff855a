//! Host directories as sources and as working copies.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sbx_store::content::{Dialect, apply_layer, dir, path};
use sbx_store::history::{Held, Identity, Overlay, Validity, Workspace, WorkspaceError};
use sbx_store::objects::{CommitId, Tree, VMSTATE};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Error, IoContext, Result, Store, Task, unless_lost};

use super::{Capture, Captured, Goal, RestoreOptions, WorkingCopy};
use crate::host::{self, Applied, ApplyOptions, Mounted, Owners, ScanOptions, Settling, StatCache};

/// Any directory, with the stat cache that makes reading it again cheap.
pub struct DirectorySource<'a> {
    store: &'a Store,
    dir: PathBuf,
    lossy: bool,
    cache: Option<Cached>,
}

struct Cached {
    file: PathBuf,
    validity: Validity,
    contents: StatCache,
    is_saved: bool,
}

impl<'a> DirectorySource<'a> {
    pub fn new(store: &'a Store, dir: &Path) -> Self {
        Self { store, dir: dir.into(), lossy: false, cache: None }
    }

    /// Reads the directory as it lies, with `previous` as what it held before.
    pub(super) fn scan(
        &mut self,
        writer: &Writer,
        goal: &Goal,
        previous: Option<&Tree>,
        below: Option<&Tree>,
    ) -> Result<Captured> {
        let mut cached = self.cached(&goal.owners, previous.filter(|_| goal.reusable))?;
        let options = ScanOptions {
            previous,
            reusable: goal.reusable,
            target: goal.target.as_ref().map(|target| &target.tree),
            below,
            use_ignore_files: !goal.exact,
            allow_changing: goal.allow_changing,
            discarding: goal.discarding,
            lossy: self.lossy,
            owners: &goal.owners,
            store: self.store.path(),
        };
        if goal.parent.is_none() {
            writer.hurry();
        }
        writer.task().begin("reading", 0);
        let scanned = host::scan(writer, &self.dir, &cached.contents, options)?;
        cached.is_saved = cached.contents == scanned.cache;
        cached.contents = scanned.cache;
        self.cache = Some(cached);
        Ok(Captured { unsettled: scanned.unsettled, ..scanned.tree.into() })
    }

    /// Reads it as one layer of an overlay, and lays that over `base`.
    pub(super) fn layer(
        &mut self,
        writer: &Writer,
        goal: &Goal,
        base: Option<&Tree>,
        dialect: Dialect,
    ) -> Result<Captured> {
        host::check_readable(dialect)?;
        // The parent may have files that are gone from the layer, which does no harm to a hint.
        let previous = goal.parent.as_ref().map(|parent| &parent.tree).filter(|_| !self.lossy);
        let layer = self.scan(writer, goal, previous, base)?;
        Ok(Captured { tree: apply_layer(writer, base, &layer.tree, dialect)?, ..layer })
    }

    fn cached(&self, owners: &Owners, alive: Option<&Tree>) -> Result<Cached> {
        let name = format!(
            "{:?} {} {owners:?}",
            self.dir.canonicalize().context("open", &self.dir)?,
            Identity::of(&self.dir)?.key()
        );
        let file = self
            .store
            .path()
            .join(format!("cache/{}.stat", &blake3::hash(name.as_bytes()).to_hex()[..32]));
        let validity = self.store.validity()?;
        let contents = StatCache::load(&file, validity, alive.map(|tree| tree.root));
        Ok(Cached { file, validity, contents, is_saved: true })
    }

    /// Call it only once all that the last scan made is in the store.
    pub(super) fn save_cache(&mut self) {
        if let Some(cached) = self.cache.as_mut().filter(|cached| !cached.is_saved) {
            cached.contents.save(&cached.file, cached.validity);
            cached.is_saved = true;
        }
    }

    pub(super) fn forget_cache(&self) {
        if let Ok(cached) = self.cached(&Owners::default(), None) {
            let _ = std::fs::remove_file(cached.file);
        }
    }
}

impl Capture for DirectorySource<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let previous = goal.parent.as_ref().map(|parent| &parent.tree);
        let captured = self.scan(writer, goal, previous, None)?;
        if goal.reusable && previous.is_some_and(|tree| tree.root == captured.tree.root) {
            self.save_cache();
        }
        Ok(captured)
    }

    fn stored(&mut self, _: CommitId) {
        self.save_cache();
    }
}

/// The files of a directory or overlay workspace.
pub struct HostCopy<'a> {
    dir: PathBuf,
    /// The directory itself, or the overlay's upper.
    source: DirectorySource<'a>,
    overlay: Option<(Held, Dialect)>,
    /// Kept to the end, so that logging the operation fills most of the wait.
    settling: Option<Settling>,
}

pub(crate) fn host_copy<'a>(store: &'a Store, workspace: &Workspace) -> Result<HostCopy<'a>> {
    let Workspace { dir, tie, .. } = workspace;
    let (source, overlay) = match (&tie.overlay, &tie.manager) {
        (None, Some(manager)) => {
            return Err(
                WorkspaceError::Managed { dir: dir.clone(), manager: manager.clone() }.into()
            );
        }
        (None, None) => {
            (DirectorySource { lossy: tie.lossy, ..DirectorySource::new(store, dir) }, None)
        }
        (Some(overlay), manager) => {
            if manager.is_none() && !is_mounted(dir, overlay) {
                return Err(WorkspaceError::NotMounted(dir.clone()).into());
            }
            (
                DirectorySource::new(store, path::as_host(&overlay.upper)),
                Some((store.hold(overlay.base)?, overlay.dialect)),
            )
        }
    };
    Ok(HostCopy { dir: dir.clone(), source, overlay, settling: None })
}

/// Runs `work` on `copy`, or if there is none on the workspace's own files.
pub(crate) fn with_copy<T>(
    store: &Store,
    workspace: &Workspace,
    copy: Option<&mut dyn WorkingCopy>,
    work: impl FnOnce(&mut dyn WorkingCopy) -> Result<T>,
) -> Result<T> {
    match copy {
        Some(copy) => work(copy),
        None => work(&mut host_copy(store, workspace)?),
    }
}

/// Fails unless every object of `base` is in the store.
pub fn check_base(store: &Store, base: &Held) -> Result<()> {
    if store.is_reusable(base)? {
        return Ok(());
    }
    Err(Error::DamagedObject {
        id: base.id.0,
        reason: "it lacks data, so nothing can be laid over it",
    })
}

fn is_mounted(dir: &Path, overlay: &Overlay) -> bool {
    let Some(Mounted::Overlay { upper, lowers, .. }) = host::overlay_at(dir) else { return false };
    let lowers = lowers.iter().map(|lower| Identity::of(lower).ok());
    upper == path::as_host(&overlay.upper) && lowers.eq(overlay.lowers.iter().copied().map(Some))
}

impl HostCopy<'_> {
    pub(super) fn forget_cache(&self) {
        self.source.forget_cache();
    }
}

impl Capture for HostCopy<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let Some((base, dialect)) = &self.overlay else {
            let captured = self.source.capture(writer, goal)?;
            // A VM checked out as files stays that VM while its device state does.
            let vmstate = |tree: &Tree| {
                dir::find(writer, tree.root, VMSTATE.as_bytes())
                    .map(|entry| entry.map(|entry| entry.body))
            };
            let machine = match goal.parent.as_ref().filter(|parent| parent.machine.is_some()) {
                Some(parent)
                    if unless_lost(vmstate(&parent.tree), !goal.reusable)?
                        == Some(vmstate(&captured.tree)?) =>
                {
                    parent.machine.clone()
                }
                _ => None,
            };
            return Ok(Captured { machine, ..captured });
        };
        check_base(&self.source.store, base)?;
        self.source.layer(writer, goal, Some(&base.tree), *dialect)
    }

    fn stored(&mut self, _: CommitId) {
        self.source.save_cache();
    }
}

impl WorkingCopy for HostCopy<'_> {
    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        let options = ApplyOptions { touch: options.touch, discard: options.discard };
        task.begin("writing", 0);
        if self.overlay.is_some() {
            let device = |dir: &Path| dir.metadata().map(|meta| meta.dev()).context("open", dir);
            if device(&self.dir)? == device(&self.dir.join(".."))? {
                return Err(WorkspaceError::NotMounted(self.dir.clone()).into());
            }
            let cache = &mut StatCache::default();
            let applied = host::apply(objects, task, &self.dir, from, &to.tree, cache, options)?;
            return Ok(applied.is_complete);
        }
        let mut cached = self
            .source
            .cache
            .take()
            .map_or_else(|| self.source.cached(&Owners::default(), None), Ok)?;
        if from.is_none() {
            cached.contents = StatCache::default();
        }
        let Applied { is_complete, settling } =
            host::apply(objects, task, &self.dir, from, &to.tree, &mut cached.contents, options)?;
        self.settling = Some(settling);
        cached.is_saved &= from == Some(&to.tree);
        self.source.cache = Some(cached);
        if self.source.store.is_reusable(to)? {
            self.source.save_cache();
        }
        Ok(is_complete)
    }
}

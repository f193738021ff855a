//! The files of a directory or an overlay, as a working copy.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sbx_store::content::{Dialect, diff, dir, path};
use sbx_store::history::{Held, Identity, Overlay, Workspace, WorkspaceError};
use sbx_store::objects::{CommitId, Timestamp, Tree, VMSTATE};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{IoContext, Result, Store, Task, unless_lost};

use super::{RestoreOptions, Times, WorkingCopy};
use crate::builds::{Retimed, Rewriting};
use crate::capture::{Capture, Captured, DirectorySource, Goal, check_base};
use crate::host::{self, Applied, ApplyOptions, Flush, Mounted, Rewrite, Settling, StatCache, Way};

/// The files of a directory or overlay workspace.
pub struct HostCopy<'a> {
    dir: PathBuf,
    /// The directory itself, or the overlay's upper.
    source: DirectorySource<'a>,
    overlay: Option<(Held, Dialect)>,
    /// Kept to the end, so that logging the operation fills most of the wait.
    settling: Option<Settling>,
    opened: Timestamp,
    way: Way,
    is_own_mount: bool,
    /// As the last capture's goal has it.
    spares_ignored: bool,
}

impl<'a> HostCopy<'a> {
    pub fn open(store: &'a Store, workspace: &Workspace) -> Result<Self> {
        let Workspace { dir, tie, .. } = workspace;
        let (mut source, mut overlay) = (DirectorySource::new(store, dir), None);
        source.lossy = tie.lossy;
        if let Some(mounted) = &tie.overlay {
            source = DirectorySource::new(store, path::as_host(&mounted.upper));
            source.seen_at = dir.clone();
            overlay = Some((store.hold(mounted.base)?, mounted.dialect));
        }
        let (opened, way) = (Timestamp::now(), Way::default());
        let is_own_mount = tie.manager.is_some() && overlay.is_some();
        let (dir, settling, spares_ignored) = (dir.clone(), None, false);
        Ok(Self { dir, source, overlay, settling, opened, way, is_own_mount, spares_ignored })
    }

    /// For an overlay whose programs do not map the upper's own pages: `flush` writes theirs out.
    pub fn flushing_with(mut self, flush: Flush<'a>) -> Self {
        self.source.flush = flush;
        self
    }

    pub fn forget_cache(&self) {
        self.source.forget_cache();
    }
}

pub(super) fn is_mounted(dir: &Path, overlay: &Overlay) -> bool {
    let Some(Mounted::Overlay { upper, lowers, .. }) = host::overlay_at(dir) else { return false };
    let lowers = lowers.iter().map(|lower| Identity::of(lower).ok());
    upper == path::as_host(&overlay.upper) && lowers.eq(overlay.lowers.iter().copied().map(Some))
}

impl Capture for HostCopy<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        self.spares_ignored = goal.spares_ignored();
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
        check_base(self.source.store, base)?;
        self.source.layer(writer, goal, Some(&base.tree), *dialect)
    }

    fn stored(&mut self, _: CommitId) {
        self.source.save_cache();
    }
}

impl WorkingCopy for HostCopy<'_> {
    fn make_way(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: &Tree,
        to: &Tree,
    ) -> Result<()> {
        let mut changes = diff::trees(objects, Some(from), to, &[])?;
        let ignored = self.spares_ignored.then(|| host::newly_ignored(objects, to, &changes));
        let ignored = ignored.transpose()?.unwrap_or_default();
        changes.retain(|change| !ignored.contains(&change.path));
        self.source.has_ignored |= !ignored.is_empty();
        let (changes, can_probe) = (&changes, self.overlay.is_none());
        let way =
            Rewrite { task, dir: &self.dir, changes, can_probe, is_removal: false }.find_way()?;
        self.way = Way { ignored, ..way };
        Ok(())
    }

    fn secure(&mut self, task: &Task, stored: &Tree, to: Option<&Tree>) -> Result<()> {
        let DirectorySource { store, dir, .. } = &self.source;
        let base = self.overlay.as_ref().map(|(base, _)| &base.tree);
        let changes = diff::trees(store.objects().as_ref(), to.or(base), stored, &[]);
        // With nothing to compare, what is lost is part of the copy that was to be read back.
        let changes = unless_lost(changes, to.or(base).is_some())?;
        let doomed = changes.into_iter().flatten().filter_map(|change| {
            let content = change.new?.content()?;
            // What an overlay only shows from below is hidden, not destroyed.
            let is_here = || dir.join(path::as_host(&change.path)).symlink_metadata().is_ok();
            let is_kept = change.old.and_then(|old| old.content()) == Some(content);
            (!is_kept && (base.is_none() || is_here())).then_some((change.path, content))
        });
        host::secure(store, task, dir, doomed.collect())
    }

    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        let way = std::mem::take(&mut self.way);
        let times = match options.times {
            Times::Whole if self.source.has_ignored || !way.mounts.is_empty() => Times::Edited,
            times => times,
        };
        let retimed = from.map_or(Ok(Retimed::new()), |from| {
            Rewriting { objects, from, to: &to.tree, began: self.opened }.times(times)
        })?;
        let options = ApplyOptions {
            discard: options.discard,
            way,
            retimed,
            is_own_mount: self.is_own_mount,
        };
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
        let Applied { is_complete, settling } =
            self.source.apply(task, objects, from, to, options)?;
        self.settling = Some(settling);
        Ok(is_complete)
    }
}

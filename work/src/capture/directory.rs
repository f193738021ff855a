//! A host directory as a source.

use std::path::{Path, PathBuf};

use bstr::BString;
use foldhash::HashMap;
use sbx_store::content::{Dialect, apply_layer};
use sbx_store::history::{Held, Identity, Validity};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{IoContext, Result, Store, Task};

use super::{Capture, Captured, Goal};
use crate::host::{self, Applied, ApplyOptions, Flush, Owners, ScanOptions, StatCache, Way};

/// Any directory, with the stat cache that makes reading it again cheap.
pub struct DirectorySource<'a> {
    pub(crate) store: &'a Store,
    pub(crate) dir: PathBuf,
    /// Where programs see its files.
    pub(crate) seen_at: PathBuf,
    pub(crate) lossy: bool,
    /// Whether the last scan left out ignored files.
    pub(crate) has_ignored: bool,
    pub(crate) flush: Flush<'a>,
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
        let (dir, seen_at) = (dir.into(), dir.into());
        let (lossy, has_ignored, cache) = Default::default();
        Self { store, dir, seen_at, lossy, has_ignored, flush: &|| Ok(()), cache }
    }

    /// Reads the directory as it lies, with `previous` as what it held before.
    pub(crate) fn scan(
        &mut self,
        writer: &Writer,
        goal: &Goal,
        previous: Option<&Tree>,
    ) -> Result<Captured> {
        minding_target(writer, goal, |coming| self.read(writer, goal, coming, previous, None))
    }

    fn read(
        &mut self,
        writer: &Writer,
        goal: &Goal,
        coming_ignore_files: &IgnoreFiles,
        previous: Option<&Tree>,
        below: Option<&Tree>,
    ) -> Result<Captured> {
        let mut cached = self.cached(&goal.owners, previous.filter(|_| goal.reusable))?;
        let options = ScanOptions {
            previous,
            reusable: goal.reusable,
            target: goal.target.as_ref().map(|target| &target.tree),
            undone: goal.undone.as_ref().map(|undone| &undone.tree),
            coming_ignore_files,
            flush: self.flush,
            below,
            use_ignore_files: !goal.exact,
            allow_changing: goal.allow_changing,
            discarding: goal.discarding,
            lossy: self.lossy,
            owners: &goal.owners,
            standstill: goal.standstill.as_deref().filter(|_| !writer.is_dry()),
            store: self.store.path(),
            seen_at: &self.seen_at,
        };
        if goal.parent.is_none() {
            writer.hurry();
        }
        writer.task().begin("reading", 0);
        let scanned = host::scan(writer, &self.dir, &cached.contents, options)?;
        cached.is_saved = cached.contents == scanned.cache;
        cached.contents = scanned.cache;
        self.cache = Some(cached);
        self.has_ignored = scanned.has_ignored;
        Ok(Captured { unsettled: scanned.unsettled, pause: scanned.pause, ..scanned.tree.into() })
    }

    /// Reads it as one layer of an overlay, and lays that over `base`.
    pub(crate) fn layer(
        &mut self,
        writer: &Writer,
        goal: &Goal,
        base: Option<&Tree>,
        dialect: Dialect,
    ) -> Result<Captured> {
        host::check_readable(dialect)?;
        // The parent may have files that are gone from the layer, which does no harm to a hint.
        let previous = goal.parent.as_ref().map(|parent| &parent.tree).filter(|_| !self.lossy);
        minding_target(writer, goal, |coming| {
            let layer = self.read(writer, goal, coming, previous, base)?;
            Ok(Captured { tree: apply_layer(writer, base, &layer.tree, dialect)?, ..layer })
        })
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
    pub(crate) fn save_cache(&mut self) {
        if let Some(cached) = self.cache.as_mut().filter(|cached| !cached.is_saved) {
            cached.contents.save(&cached.file, cached.validity);
            cached.is_saved = true;
        }
    }

    /// Makes the directory hold `to`, and keeps the stat cache in step.
    pub(crate) fn apply(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: ApplyOptions,
    ) -> Result<Applied> {
        let mut cached =
            self.cache.take().map_or_else(|| self.cached(&Owners::default(), None), Ok)?;
        if from.is_none() {
            cached.contents = StatCache::default();
        }
        // For what is left alone, the cache stays as a reading left it that stored nothing.
        let Way { mounts, ignored, .. } = &options.way;
        let is_unstored = options.discard && !(mounts.is_empty() && ignored.is_empty());
        let applied =
            host::apply(objects, task, &self.dir, from, &to.tree, &mut cached.contents, options)?;
        if is_unstored {
            cached.contents = StatCache::default();
        }
        cached.is_saved &= from == Some(&to.tree);
        self.cache = Some(cached);
        if self.store.is_reusable(to)? {
            self.save_cache();
        }
        Ok(applied)
    }

    pub(crate) fn forget_cache(&self) {
        if let Ok(cached) = self.cached(&Owners::default(), None) {
            let _ = std::fs::remove_file(cached.file);
        }
    }
}

/// Their texts, by their directory.
type IgnoreFiles = HashMap<BString, Vec<u8>>;

/// Runs `read` with the ignore files that the goal's target brings.
fn minding_target(
    writer: &Writer,
    goal: &Goal,
    mut read: impl FnMut(&IgnoreFiles) -> Result<Captured>,
) -> Result<Captured> {
    let target = goal.target.as_ref().filter(|_| !goal.exact);
    let coming = |from: Option<&Tree>| match from.zip(target) {
        Some((from, target)) => host::coming_ignore_files(writer, from, &target.tree),
        None => Ok(IgnoreFiles::default()),
    };
    let mut files = coming(goal.parent.as_ref().map(|head| &head.tree))?;
    let (captured, known) = (read(&files)?, files.len());
    // One that was changed or removed since the last commit comes back too.
    files.extend(coming(Some(&captured.tree))?);
    if files.len() > known { read(&files) } else { Ok(captured) }
}

impl Capture for DirectorySource<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let previous = goal.parent.as_ref().map(|parent| &parent.tree);
        let captured = self.scan(writer, goal, previous)?;
        if goal.reusable && previous.is_some_and(|tree| tree.root == captured.tree.root) {
            self.save_cache();
        }
        Ok(captured)
    }

    fn stored(&mut self, _: CommitId) {
        self.save_cache();
    }
}

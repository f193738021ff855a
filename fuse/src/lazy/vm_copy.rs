//! Committing a lazy VM workspace, and putting it at another commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::BString;
use parking_lot::Mutex;
use sbx_store::content::{TreeEditor, dir};
use sbx_store::history::Held;
use sbx_store::objects::{Body, CommitId, Content, Image, MEMORY, Meta, Timestamp, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Error, Result, Task};
use sbx_work::capture::{Capture, Captured, Goal, check_base};
use sbx_work::driver::{RestoreOptions, WorkingCopy};
use sbx_work::processes::check_unwritten;

use super::vm_files::{VmFiles, disk_image, is_vm, parts};
use crate::error::MountError;
use crate::handles::{CowDisk, Sealed, StoredImage};

/// A lazy VM workspace, for the length of one command.
pub struct VmCopy {
    files: Arc<Mutex<VmFiles>>,
    /// Each disk by path, as the last capture found it.
    found: BTreeMap<BString, Found>,
}

struct Found {
    disk: CowDisk,
    image: Image,
    /// How many writes there had been.
    writes: u64,
    sealed: Option<Sealed>,
}

impl VmCopy {
    pub(super) fn new(files: Arc<Mutex<VmFiles>>) -> Self {
        Self { files, found: BTreeMap::new() }
    }

    fn store_disks(&mut self, files: &VmFiles, writer: &Writer) -> Result<()> {
        self.found.clear();
        files.disks().try_for_each(|(_, disk)| disk.flush_mappings())?;
        let disks: Vec<_> = files.disks().map(|(_, disk)| disk).collect();
        // A seal starts a new layer, which a mere look should not.
        let seals = match writer.is_dry() {
            true => disks.iter().map(|disk| disk.look()).collect::<Result<_>>()?,
            false => CowDisk::seal_all(&disks)?,
        };
        let dirty_bytes = seals.iter().map(|sealed| Ok(sealed.stack()?.dirty_bytes()));
        writer.task().begin("reading", dirty_bytes.sum::<Result<_>>()?);
        for ((at, disk), sealed) in files.disks().zip(seals) {
            if !writer.is_dry() {
                check_base(&files.host.store, &sealed.base)?;
            }
            let (disk, image, writes) = (disk.clone(), sealed.store(writer)?, sealed.state.writes);
            self.found.insert(at.clone(), Found { disk, image, writes, sealed: Some(sealed) });
        }
        Ok(())
    }
}

impl Capture for VmCopy {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        if let Some(target) = &goal.target
            && !is_vm(writer, &target.tree)?
        {
            return Err(MountError::NotAVm(target.id).into());
        }
        let files = Arc::clone(&self.files);
        let files = files.lock();
        if !writer.is_dry() {
            check_base(&files.host.store, &files.shown)?;
        }
        if let Some(stray) = files.stray() {
            writer.task().warn(format!("{stray:?} is not stored: here only disks can change"));
        }
        if goal.target.is_some() || goal.exact {
            writer.distrust();
        }
        self.store_disks(&files, writer)?;

        let (shown, parent) = (&files.shown, goal.parent.as_ref().unwrap_or(&files.shown));
        let mut editor = TreeEditor::new(writer, Some(&shown.tree))?;
        let mut has_changed = false;
        for (at, found) in &self.found {
            let body = Body::File(Content::Image(found.image));
            let old = dir::lookup(writer, &shown.tree, at)?;
            if old.as_ref().is_some_and(|old| old.body == body) {
                continue;
            }
            let meta = match dir::lookup(writer, &parent.tree, at)? {
                Some(same) if same.body == body => same.meta,
                _ => {
                    Meta { mtime: Timestamp::now(), ..old.map(|old| old.meta).unwrap_or_default() }
                }
            };
            editor.set(at, meta, body)?;
            has_changed = true;
        }
        let tree = if has_changed { editor.finish()? } else { shown.tree.clone() };
        let same = [parent, shown].into_iter().find(|commit| commit.tree == tree);
        if same.is_none()
            && !writer.is_dry()
            && shown.machine.is_some()
            && dir::find(writer, tree.root, MEMORY.as_bytes())?.is_some()
        {
            writer.task().warn(
                "the disks are newer than the memory, so they are stored with no machine record, and cannot be resumed",
            );
        }
        Ok(Captured { machine: same.and_then(|commit| commit.machine.clone()), ..tree.into() })
    }

    fn stored(&mut self, commit: CommitId) {
        // Without the lease, the blocks just stay dirty.
        let Ok(commit) = self.files.lock().host.store.hold(commit) else {
            return;
        };
        for found in self.found.values_mut() {
            if let Some(sealed) = found.sealed.take() {
                sealed.committed(StoredImage { commit: commit.clone(), image: found.image });
            }
        }
    }
}

impl WorkingCopy for VmCopy {
    fn make_way(&mut self, _: &Task, objects: &dyn Objects, _: &Tree, to: &Tree) -> Result<()> {
        let new = parts(objects, to)?;
        for (at, found) in &self.found {
            if new.get(at).and_then(|new| disk_image(at, new)) != Some(found.image) {
                check_unwritten([(found.disk.path().into(), at.clone())])?;
            }
        }
        Ok(())
    }

    /// A disk that has to change becomes a new file. Whoever opens the old one meanwhile gets errors.
    fn restore(
        &mut self,
        _: &Task,
        objects: &dyn Objects,
        _: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        let mut files = self.files.lock();
        let (old, new) = (parts(objects, &files.shown.tree)?, parts(objects, &to.tree)?);
        let mut kept = Vec::new();
        for (at, found) in std::mem::take(&mut self.found) {
            let is_right = new.get(&at).and_then(|new| disk_image(&at, new)) == Some(found.image);
            if is_right && (!options.discard || found.disk.look()?.state.writes == found.writes) {
                kept.push(at);
            } else if !found
                .disk
                .close_unless_written((!options.discard).then_some(found.writes))?
            {
                return Err(Error::ChangedMeanwhile(at));
            } else if let Some(entry) = new.get(&at) {
                files.show(&at, entry, to, false)?;
                kept.push(at);
            }
        }
        for (at, entry) in &new {
            let is_same = disk_image(at, entry).is_none() && old.get(at) == Some(entry);
            if !is_same && !kept.contains(at) {
                files.show(at, entry, to, false)?;
            }
        }
        files.settle_on(to, &new).map(|()| true)
    }
}

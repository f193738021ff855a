//! Finding out whether a remote still has what its indexes list.

use std::collections::{BTreeSet, HashMap};

use foldhash::HashSet;
use parking_lot::Mutex;
use sbx_store::objects::Kind;
use sbx_store::storage::delta;
use sbx_store::storage::frame::{self, ShortId, Slot};
use sbx_store::{Result, Task};

use super::catalog::{Catalog, FrameAt};
use super::peer::{Peer, Reach, View};
use super::reader::{Fetched, Reader};

/// Bounds the deltas that wait for their bases.
const BATCH_OBJECTS: usize = 1 << 16;

impl Peer {
    /// The frames in use that lie in no pack of the remote, or past a pack's end. They go on record.
    pub(super) fn absent_frames(&self, task: &Task, catalog: &Catalog) -> Result<HashSet<FrameAt>> {
        let packs = catalog.packs();
        let mut sizes = HashMap::new();
        for base in BTreeSet::from_iter(packs.keys().map(|pack| self.bucket.base_of(*pack))) {
            sizes.extend(self.bucket.packs(task, base)?);
        }
        let size = |at: &FrameAt| sizes.get(&at.pack);
        let is_absent = |at: &FrameAt| size(at).is_none_or(|size| at.end() > *size);
        if !packs.values().filter_map(|frames| frames.last()).any(is_absent) {
            return Ok(HashSet::default());
        }
        let mut absent = HashSet::from_iter(catalog.listing().entries.values().map(|it| it.frame));
        absent.retain(is_absent);
        for at in &absent {
            self.folder.doubts().note(size(at).map_or(at.pack.0, |_| at.doubt()));
        }
        Ok(absent)
    }

    /// Downloads the objects, and returns the remote's state with those that are not whole there.
    pub(super) fn confirm(
        &self,
        task: &Task,
        known: &Catalog,
        mut ids: Vec<ShortId>,
    ) -> Result<(View, Vec<ShortId>)> {
        let mut view = self.view(task, known, Reach::AtHand)?;
        loop {
            // A remote with no manifest, such as a directory that is not mounted, has lost it all.
            let catalog = if view.manifest.number == 0 { known } else { &view.catalog };
            let (absent, reader) =
                (self.absent_frames(task, catalog)?, self.reader(catalog).afresh());
            ids.sort_by_cached_key(|id| catalog.find(*id).map(|entry| entry.frame));
            let failed =
                ids.chunks(BATCH_OBJECTS).map(|ids| not_whole(task, &reader, &absent, ids));
            ids = failed.collect::<Result<Vec<_>>>()?.concat();
            if ids.is_empty() {
                return Ok((view, ids));
            }
            // They may be in a cold index, or a gc may have moved them meanwhile.
            let (epoch, was_partial) = (view.manifest.epoch, view.catalog.is_partial);
            view = self.view(task, &view.catalog, Reach::Everything)?;
            if view.manifest.epoch == epoch && !was_partial {
                return Ok((view, ids));
            }
        }
    }
}

fn not_whole(
    task: &Task,
    reader: &Reader,
    absent: &HashSet<FrameAt>,
    ids: &[ShortId],
) -> Result<Vec<ShortId>> {
    let wanted = HashSet::from_iter(ids.iter().copied());
    let (whole, deltas) = (Mutex::new(HashSet::default()), Mutex::new(HashMap::<_, Vec<_>>::new()));
    let check = |at: FrameAt, slot: &Slot, bytes: &[u8]| {
        if slot.kind.id_of(bytes) == slot.id {
            whole.lock().insert(frame::short(slot.id));
        } else {
            reader.doubt(at);
        }
    };
    let frame_of =
        |id: &ShortId| Some(reader.catalog.find(*id)?.frame).filter(|at| !absent.contains(at));
    let holds =
        |fetched: &Fetched, slot: &Slot| frame_of(&frame::short(slot.id)) == Some(fetched.at);
    reader.whole_frames(task, ids.iter().filter_map(frame_of), |fetched| {
        let Fetched { at, frame, raw, .. } = &fetched;
        let slots = frame.slots.iter().filter(|slot| wanted.contains(&frame::short(slot.id)));
        let slots = Vec::from_iter(slots.filter(|slot| holds(&fetched, slot)));
        // What a directory or a node names is looked for next.
        if slots.iter().any(|slot| slot.kind != Kind::Chunk) {
            reader.keep(&fetched);
        }
        for slot in slots {
            match slot.base {
                None => check(*at, slot, &frame.stored(slot)),
                Some(base) => {
                    let delta = (*at, slot.clone(), frame.stored(slot).to_vec());
                    deltas.lock().entry(base).or_default().push(delta);
                }
            }
        }
        task.advance(raw.len() as u64, 0)
    })?;
    let deltas = deltas.into_inner();
    reader.whole_frames(task, deltas.keys().filter_map(frame_of), |fetched| {
        for base in fetched.frame.slots.iter().filter(|slot| slot.base.is_none()) {
            for (at, slot, delta) in deltas.get(&frame::short(base.id)).into_iter().flatten() {
                let bytes = delta::apply(&fetched.frame.stored(base), delta).unwrap_or_default();
                check(*at, slot, &bytes);
            }
        }
        task.check()
    })?;
    let whole = whole.into_inner();
    Ok(ids.iter().filter(|id| !whole.contains(*id)).copied().collect())
}

//! Checking fetched objects and putting them in the store's packs.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use sbx_store::objects::ObjectId;
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::storage::{Added, Filler, ObjectStore};
use sbx_store::{Result, Task};

use super::RemoteError;
use super::catalog::FrameAt;
use super::check::checked_sizes;
use super::packer::{Frames, Packer};
use super::reader::{Fetched, Reader};

/// An interrupted transfer keeps the packs that it has finished.
const PACK_BYTES: u64 = 16 << 20;

/// What is wanted of each frame. A base is known only by the start of its id.
type ByFrame = HashMap<FrameAt, Ids>;
type Ids = BTreeMap<ShortId, Option<ObjectId>>;

/// The objects to install.
#[derive(Default)]
pub(super) struct Wanted(ByFrame);

impl Wanted {
    pub fn add(&mut self, id: ObjectId, at: FrameAt) {
        self.0.entry(at).or_default().insert(frame::short(id), Some(id));
    }

    pub fn merge(mut self, other: Self) -> Self {
        other.0.into_iter().for_each(|(at, ids)| self.0.entry(at).or_default().extend(ids));
        self
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Frames with a wanted delta are put off: no delta may be published before its base.
    Whole,
    Bases,
    Deltas,
}

/// The caller keeps a [`Writer`](sbx_store::storage::Writer) alive meanwhile, which holds off gc.
pub(super) struct Installer<'a> {
    objects: &'a ObjectStore,
    task: &'a Task,
    reader: &'a Reader,
    /// Whether a delta may stand on an object that the store had already.
    trusts_store: bool,
    filler: Filler<'a>,
    added: Mutex<Added>,
    put_off: Mutex<(ByFrame, HashSet<ShortId>)>,
}

impl<'a> Installer<'a> {
    pub fn new(
        objects: &'a ObjectStore,
        task: &'a Task,
        reader: &'a Reader,
        trusts_store: bool,
    ) -> Self {
        Self {
            objects,
            task,
            reader,
            trusts_store,
            filler: Filler::with_pack_bytes(&objects.packs, PACK_BYTES),
            added: Mutex::default(),
            put_off: Mutex::default(),
        }
    }

    pub fn install(self, Wanted(frames): Wanted) -> Result<Added> {
        self.task.begin("downloading", frames.keys().map(|at| u64::from(at.len)).sum());
        self.pass(Pass::Whole, &frames)?;
        let (put_off, bases) = std::mem::take(&mut *self.put_off.lock());
        let mut base_frames = ByFrame::default();
        for base in bases {
            let at = self.reader.base_frame(base);
            let came = |at| {
                !put_off.contains_key(at)
                    && frames.get(at).is_some_and(|ids| ids.contains_key(&base))
            };
            if !(self.objects.is_base(base)? && (self.trusts_store || at.as_ref().is_ok_and(came)))
            {
                base_frames.entry(at?).or_default().insert(base, None);
            }
        }
        self.pass(Pass::Bases, &base_frames)?;
        self.pass(Pass::Deltas, &put_off)?;
        Ok(Added { stored_bytes: self.filler.bytes(), ..self.added.into_inner() })
    }

    fn pass(&self, pass: Pass, frames: &ByFrame) -> Result<()> {
        let crumbs = Mutex::new(Packer::default());
        let result = self.reader.frames(self.task, frames.keys().copied(), |fetched| {
            self.frame(pass, &fetched, &frames[&fetched.at], &crumbs)
        });
        // What was checked is kept even after a failure, so that the next attempt goes on from it.
        let kept = self.append(crumbs.into_inner().finish()?).and_then(|()| self.filler.flush());
        result.and(kept.map(drop))
    }

    fn frame(
        &self,
        pass: Pass,
        fetched: &Fetched,
        ids: &Ids,
        crumbs: &Mutex<Packer>,
    ) -> Result<()> {
        let (Fetched { at, raw, frame, .. }, mut found) = (fetched, BTreeSet::new());
        let mut slots: Vec<_> =
            frame.slots.iter().filter(|slot| pass != Pass::Bases || slot.base.is_none()).collect();
        slots.retain(|slot| {
            ids.get(&frame::short(slot.id)).is_some_and(|id| id.is_none_or(|id| id == slot.id))
                && found.insert(frame::short(slot.id))
        });
        if slots.len() < ids.len() {
            return Err(RemoteError::damaged(
                &self.reader.origin,
                "a frame lacks an object that the index lists",
            ));
        }
        if pass == Pass::Whole && slots.iter().any(|slot| slot.base.is_some()) {
            self.reader.keep(fetched);
            let (frames, bases) = &mut *self.put_off.lock();
            frames.insert(*at, ids.clone());
            bases.extend(slots.iter().filter_map(|slot| slot.base));
            return self.task.advance(raw.len() as u64, 0);
        }
        let (mut new, mut count, mut bytes) = (Vec::new(), 0, 0);
        for (&slot, size) in slots.iter().zip(checked_sizes(self.objects, frame, &slots)) {
            let size = size.ok_or_else(|| self.reader.reject(*at, slot))?;
            let is_there = match pass {
                Pass::Bases => self.objects.is_base(frame::short(slot.id))?,
                // The caller has left out what a trusted store has.
                _ => {
                    !self.trusts_store
                        && self.objects.settled(frame::short(slot.id))?.is_some()
                        && (slot.base.is_some() || self.objects.is_base(frame::short(slot.id))?)
                }
            };
            if is_there {
                continue;
            }
            (count, bytes) = (count + 1, bytes + size as u64);
            // The index would keep a whole copy that is damaged or about to go, since deltas may
            // stand on it. Only another whole one takes its place.
            let known = || self.objects.packs.locate(frame::short(slot.id));
            if slot.base.is_some() && known()?.is_some_and(|known| !known.is_delta) {
                let whole = self.objects.restore(slot, frame.stored(slot))?;
                crumbs.lock().add_whole(slot.id, slot.kind, &whole)?;
            } else {
                new.push(slot);
            }
        }
        {
            let mut added = self.added.lock();
            added.objects += count;
            added.bytes += bytes;
        }
        if new.len() == frame.slots.len() {
            self.append(vec![(raw.clone(), frame.slots.clone())])?;
        } else {
            let mut crumbs = crumbs.lock();
            crumbs.take(raw, frame, &new)?;
            let sealed = crumbs.take_sealed();
            drop(crumbs);
            self.append(sealed)?;
        }
        self.task.advance(if pass == Pass::Whole { raw.len() as u64 } else { 0 }, 0)
    }

    fn append(&self, frames: Frames) -> Result<()> {
        frames.into_iter().try_for_each(|(raw, slots)| self.filler.append(&raw, slots).map(drop))
    }
}

//! Reading objects. Every object is checked against its id before it is returned.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use quick_cache::sync::Cache;

use super::frame::{self, Frame, ShortId, Slot};
use super::packs::{Location, Packs, Placement};
use super::writer::Writers;
use super::{Doubts, Fetch, Standing, delta};
use crate::objects::codec::Malformed;
use crate::objects::{Kind, ObjectId, PAGE_BYTES, page_ids};
use crate::{Error, ErrorKind, Result, unless_damaged};

const CACHE_BYTES: u64 = 128 << 20;
const RECENT_FRAMES: usize = 4;

/// Anything that objects can be read from.
pub trait Objects: Sync {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes>;

    /// Several chunks, which is faster than one by one when they are pages.
    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        ids.iter().map(|id| self.get(*id, Kind::Chunk)).collect()
    }
}

#[derive(Clone)]
struct ByPayload;

impl quick_cache::Weighter<Location, Arc<Frame>> for ByPayload {
    fn weight(&self, _: &Location, frame: &Arc<Frame>) -> u64 {
        (frame.payload.len() + (frame.slots.len() + 2) * size_of::<Slot>()) as u64
    }
}

pub struct ObjectStore {
    pub packs: Packs,
    pub writers: Writers,
    pub fallback: OnceLock<Box<dyn Fetch>>,
    frames: Cache<Location, Arc<Frame>, ByPayload>,
    /// Tells this store's recent frames from another's, and from its own before `forget_frames`.
    era: AtomicU64,
}

thread_local! {
    /// Objects are mostly read in the order they were written, so the last few frames usually
    /// hold the next one, and the index is not asked.
    static RECENT: RefCell<VecDeque<(u64, Arc<Frame>)>> = RefCell::default();
}

fn next_era() -> u64 {
    static ERAS: AtomicU64 = AtomicU64::new(0);
    ERAS.fetch_add(1, Ordering::Relaxed)
}

impl ObjectStore {
    pub(crate) fn new(packs: Packs) -> Self {
        Self {
            packs,
            writers: Writers::default(),
            fallback: OnceLock::new(),
            frames: Cache::with_weighter(2048, CACHE_BYTES, ByPayload),
            era: AtomicU64::new(next_era()),
        }
    }

    /// Makes later reads go to the disk.
    pub(crate) fn forget_frames(&self) {
        self.packs.close_files();
        self.frames.clear();
        self.era.store(next_era(), Ordering::Relaxed);
    }

    pub(crate) fn frame(&self, at: Location) -> Result<Arc<Frame>> {
        self.frames.get_or_insert_with(&at, || self.packs.read_frame(at).map(Arc::new))
    }

    /// Whether the index has a place for `id`.
    pub fn contains(&self, id: ObjectId) -> Result<bool> {
        Ok(self.packs.locate(frame::short(id))?.is_some())
    }

    pub fn doubts(&self) -> &Doubts {
        &self.packs.layout.doubts
    }

    /// The copy in the packs, unless it is known to be damaged or a collection is removing it.
    pub fn settled(&self, id: ShortId) -> Result<Option<Placement>> {
        Ok(self.undoubted(id)?.filter(|at| !self.is_condemned(*at)))
    }

    /// Whether a new delta may stand on `id`.
    pub fn is_base(&self, id: ShortId) -> Result<bool> {
        Ok(self.settled(id)?.is_some_and(|at| !at.is_delta))
    }

    pub(crate) fn undoubted(&self, id: ShortId) -> Result<Option<Placement>> {
        let Some(at) = self.packs.locate(id)? else { return Ok(None) };
        Ok((!self.is_doubted(id, at)?).then_some(at))
    }

    /// Whether this may be the last good copy of an object, although readers do not get it.
    pub(crate) fn is_overlooked(&self, slot: &Slot, frame: Location) -> Result<bool> {
        let id = frame::short(slot.id);
        let Some(at) = self.packs.locate(id)? else { return Ok(true) };
        if at.frame == frame || !self.is_doubted(id, at)? {
            return Ok(false);
        }
        // A doubt may be out of date. The caches are no help, since they may hold this very copy.
        let Some(indexed) = unless_damaged(self.packs.read_frame(at.frame))? else {
            return Ok(true);
        };
        let copy = indexed.slots.iter().find(|copy| copy.id == slot.id && copy.base.is_none());
        Ok(copy.is_none_or(|copy| self.restore(copy, indexed.stored(copy)).is_err()))
    }

    pub(super) fn is_condemned(&self, at: Placement) -> bool {
        self.writers.condemned.read().contains(&at.frame.pack)
    }

    /// Whether the copy at `at`, or the base that it stands on, is known to be damaged.
    pub(super) fn is_doubted(&self, id: ShortId, at: Placement) -> Result<bool> {
        let doubts = self.doubts();
        if doubts.is_empty() || !at.is_delta || doubts.has(at.frame) {
            return Ok(doubts.has(at.frame));
        }
        let table = unless_damaged(self.packs.read_table(at.frame))?.unwrap_or_default();
        let base = table.iter().find(|slot| frame::short(slot.id) == id).and_then(|slot| slot.base);
        let base = base.map(|base| self.packs.locate(base)).transpose()?.flatten();
        Ok(base.is_none_or(|base| base.is_delta || doubts.has(base.frame)))
    }

    /// What is known of `id` outside the packs.
    pub(crate) fn standing(&self, id: ObjectId) -> Result<Standing> {
        let best =
            if self.doubts().has(frame::short(id)) { Standing::Doubted } else { Standing::Listed };
        Ok(self.listing(id)?.min(best))
    }

    /// Whether `id` is listed outside the packs, doubted or not.
    pub(crate) fn is_elsewhere(&self, id: ObjectId) -> Result<bool> {
        Ok(self.listing(id)? != Standing::Absent)
    }

    fn listing(&self, id: ObjectId) -> Result<Standing> {
        self.fallback.get().map_or(Ok(Standing::Absent), |fallback| fallback.standing(self, id))
    }

    /// Records that `id` cannot be had.
    pub(crate) fn note_failure(&self, id: ObjectId) {
        // One doubt about a remote's pack covers its thousands of objects.
        if self.listing(id).ok() != Some(Standing::Doubted) {
            self.doubts().note(frame::short(id));
        }
    }

    /// The object that `slot` and its `stored` bytes stand for, checked.
    pub fn restore(&self, slot: &Slot, stored: Bytes) -> Result<Bytes> {
        let bytes = self.undelta(slot, stored)?;
        if slot.kind.id_of(&bytes) != slot.id {
            return Err(Error::DamagedObject { id: slot.id, reason: "it fails its hash" });
        }
        Ok(bytes)
    }

    /// The same, unchecked.
    pub fn undelta(&self, slot: &Slot, stored: Bytes) -> Result<Bytes> {
        let Some(base) = slot.base else { return Ok(stored) };
        let damaged = |reason| Error::DamagedObject { id: slot.id, reason };
        let (_, base) = self.find(base, true)?.ok_or(damaged("its delta's base is missing"))?;
        Ok(delta::apply(&base, &stored).map_err(|Malformed(reason)| damaged(reason))?.into())
    }

    /// The whole object nearest to `id`, unchecked: itself, or its delta's base. It is one that a
    /// new delta may stand on.
    pub(crate) fn whole_near(&self, id: ObjectId) -> Result<Option<(Slot, Bytes)>> {
        let found = match self.find(frame::short(id), false)? {
            Some((Slot { base: Some(base), .. }, _)) => self.find(base, true)?,
            found => found,
        };
        match found {
            Some((slot, _)) if !self.is_base(frame::short(slot.id))? => Ok(None),
            found => Ok(found),
        }
    }

    /// Reads from the packs alone.
    pub fn get_local(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        let read = || match self.find(frame::short(id), false)? {
            Some((slot, stored)) if slot.id == id && slot.kind == kind => {
                self.restore(&slot, stored)
            }
            _ => Err(Error::MissingObject(id)),
        };
        match read() {
            // A collection may have just stored a delta whole, and dropped its base.
            Err(Error::DamagedObject { .. }) => {
                RECENT.with_borrow_mut(VecDeque::clear);
                let result = read();
                if let Err(Error::DamagedObject { .. }) = result {
                    let found = self.packs.locate(frame::short(id))?;
                    found.into_iter().for_each(|at| self.doubts().note(at.frame));
                }
                result
            }
            result => result,
        }
    }

    /// What is not whole in the packs is left to `plain`, which may fetch it or say what is wrong.
    fn chunks_or_from(&self, plain: &dyn Objects, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        let unchecked = |id: &ObjectId| {
            let (slot, stored) = self.find(frame::short(*id), false).ok()??;
            self.undelta(&slot, stored).ok()
        };
        let found: Vec<_> = ids.iter().map(unchecked).collect();
        let pages: Vec<_> =
            found.iter().flatten().filter_map(|bytes| bytes[..].try_into().ok()).collect();
        let mut page_ids = page_ids(&pages).into_iter();
        let checked = ids.iter().zip(found).map(|(id, bytes)| {
            let hash = |bytes: &Bytes| match bytes.len() {
                PAGE_BYTES => page_ids.next(),
                _ => Some(Kind::Chunk.id_of(bytes)),
            };
            let is_whole = bytes.as_ref().and_then(hash) == Some(*id);
            bytes.filter(|_| is_whole).map_or_else(|| plain.get(*id, Kind::Chunk), Ok)
        });
        checked.collect()
    }

    fn find(&self, id: ShortId, whole_only: bool) -> Result<Option<(Slot, Bytes)>> {
        let pick = |frame: &Frame| {
            let wanted = |slot: &&Slot| {
                slot.id.0.first_chunk() == Some(&id) && !(whole_only && slot.base.is_some())
            };
            frame.slots.iter().find(wanted).map(|slot| (slot.clone(), frame.stored(slot)))
        };
        let era = self.era.load(Ordering::Relaxed);
        let recent = RECENT.with_borrow(|recent| {
            recent.iter().filter(|(of, _)| *of == era).find_map(|(_, frame)| pick(frame))
        });
        if recent.is_some() {
            return Ok(recent);
        }
        let Some(frame) = self.indexed_frame(id)? else { return Ok(None) };
        let found = pick(&frame);
        RECENT.with_borrow_mut(|recent| {
            recent.truncate(RECENT_FRAMES - 1);
            recent.push_front((era, frame));
        });
        Ok(found)
    }

    fn indexed_frame(&self, id: ShortId) -> Result<Option<Arc<Frame>>> {
        let mut placement = self.packs.locate(id)?;
        while let Some(tried) = placement {
            let error = match self.frame(tried.frame) {
                Ok(frame) => return Ok(Some(frame)),
                Err(error) => error,
            };
            // A collection may have moved the object since the look-up.
            placement = self.packs.locate(id)?;
            if placement == Some(tried) {
                if error.kind() == ErrorKind::Damaged {
                    self.doubts().note(tried.frame);
                }
                return Err(error);
            }
        }
        Ok(None)
    }
}

impl Objects for ObjectStore {
    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        self.chunks_or_from(self, ids)
    }

    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        let result = match (self.get_local(id, kind), self.fallback.get()) {
            (Err(error), Some(fallback)) if error.kind() == ErrorKind::Damaged => {
                fallback.fetch(self, id, kind).and_then(|bytes| match bytes.ok_or(error)? {
                    bytes if kind.id_of(&bytes) == id => Ok(bytes),
                    _ => {
                        Err(Error::DamagedObject { id, reason: "the remote's copy fails its hash" })
                    }
                })
            }
            (result, _) => result,
        };
        // Commits are asked for after they were collected, and nothing reuses one.
        result.inspect_err(|error| {
            if error.kind() == ErrorKind::Damaged && kind != Kind::Commit {
                self.note_failure(id);
            }
        })
    }
}

/// The packs alone, for work that must fetch nothing.
pub struct Local<'a>(pub &'a ObjectStore);

impl Objects for Local<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        self.0.get_local(id, kind)
    }

    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        self.0.chunks_or_from(self, ids)
    }
}

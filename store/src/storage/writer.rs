//! Adding objects, from many threads at once and in bounded memory.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::frame::{self, FrameBuilder, ShortId, Slot};
use super::packs::{Listing, PackId};
use super::{Filler, ObjectStore, Objects, delta};
use crate::objects::{Kind, ObjectId};
use crate::{Error, ErrorKind, IoContext, Result, Task, parallel, unless_damaged};

/// Up to here, compressing is too quick to be worth hurrying.
const UNHURRIED_BYTES: u64 = 8 << 20;
/// Image nodes do not compress, and are read one here and one there.
const NODE_FRAME_BYTES: usize = 8 << 10;
/// A frame of this many stored bytes is always worth decoding for a delta's base.
const CHEAP_FRAME_BYTES: usize = 64 << 10;
/// Below this, naming a base costs about what a delta could save.
const MIN_DELTA_BYTES: usize = 128;
/// After this many useless deltas in a row, only one in this many is tried.
const DELTA_PATIENCE: u32 = 16;

/// Objects that are read together share frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    /// Directories, nodes and commits.
    Structure,
    Files,
    Pages,
}

impl Shelf {
    pub fn frame_bytes(self) -> usize {
        match self {
            Self::Structure => 32 << 10,
            // Files are read whole and in order, so they can trade random access for ratio.
            Self::Files => 512 << 10,
            Self::Pages => 64 << 10,
        }
    }
}

/// What a writer added to the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Added {
    pub objects: u64,
    /// Before deltas and compression.
    pub bytes: u64,
    pub stored_bytes: u64,
}

/// The writers at work, which a collection has to respect.
#[derive(Default)]
pub struct Writers {
    /// The next ticket, and those in use.
    tickets: Mutex<(u64, BTreeSet<u64>)>,
    finished: Condvar,
    /// Packs about to be removed. Writers store their objects again rather than rely on them.
    pub condemned: RwLock<HashSet<PackId>>,
}

impl Writers {
    /// Returns once every writer that exists now is gone.
    pub fn wait_for_current(&self) {
        let mut tickets = self.tickets.lock();
        let next = tickets.0;
        self.finished
            .wait_while(&mut tickets, |(_, used)| used.first().is_some_and(|first| *first < next));
    }
}

/// One thread's open frames.
#[derive(Default)]
struct Lane {
    shelves: [FrameBuilder; 3],
    /// The table of the frame that the last look-up found.
    neighbours: Vec<Slot>,
    useless_deltas: u32,
}

/// Keep it until the operation that refers to its objects is logged: a collection waits for it.
pub struct Writer<'a> {
    store: &'a ObjectStore,
    task: &'a Task,
    ticket: u64,
    dry: bool,
    lanes: Vec<Mutex<Lane>>,
    /// Objects taken but not yet published, with the bytes of those that may be read back.
    pending: Mutex<HashMap<ObjectId, Option<Bytes>>>,
    filler: Filler<'a>,
    hurried: AtomicBool,
    wary: AtomicBool,
    /// Set once an object that was taken is lost, so that nothing can be built on it.
    failed: AtomicBool,
    /// Objects, and their bytes.
    added: [AtomicU64; 2],
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a ObjectStore, task: &'a Task) -> Self {
        let mut tickets = store.writers.tickets.lock();
        let ticket = tickets.0;
        tickets.0 += 1;
        tickets.1.insert(ticket);
        Self {
            store,
            task,
            ticket,
            dry: false,
            lanes: (0..parallel::threads()).map(|_| Mutex::default()).collect(),
            pending: Mutex::default(),
            filler: Filler::new(&store.packs),
            hurried: AtomicBool::new(false),
            wary: AtomicBool::new(false),
            failed: AtomicBool::new(false),
            added: Default::default(),
        }
    }

    /// A writer that stores nothing: it computes ids, and can read back all but file data.
    pub fn dry(store: &'a ObjectStore, task: &'a Task) -> Self {
        let mut writer = Self::new(store, task);
        writer.dry = true;
        writer
    }

    pub fn task(&self) -> &'a Task {
        self.task
    }

    pub fn is_dry(&self) -> bool {
        self.dry
    }

    /// Trades a little size for speed, if there turns out to be much to store.
    pub fn hurry(&self) {
        self.hurried.store(true, Relaxed);
    }

    /// Makes it read back what the store has already, and store it again if that fails. This is for
    /// a source that is about to be destroyed, and cannot be read a second time.
    pub fn distrust(&self) {
        if !self.dry && !self.wary.swap(true, Relaxed) {
            self.store.forget_frames();
        }
    }

    /// Whether even what an earlier version holds is to be added, so that it is read back.
    pub(crate) fn is_wary(&self) -> bool {
        self.wary.load(Relaxed)
    }

    /// Adds an object that can be read back at once. `like` names an earlier version of it.
    pub fn put(&self, kind: Kind, bytes: &[u8], like: Option<ObjectId>) -> Result<ObjectId> {
        let id = kind.id_of(bytes);
        if Some(id) != like {
            self.add(Shelf::Structure, id, kind, bytes, || like)?;
        }
        Ok(id)
    }

    /// Adds an object whose id the caller has computed. Off the structure shelf, it can be read
    /// only after [`flush`](Self::flush). `like` is asked only if the object is new.
    pub(crate) fn add(
        &self,
        shelf: Shelf,
        id: ObjectId,
        kind: Kind,
        bytes: &[u8],
        like: impl FnOnce() -> Option<ObjectId>,
    ) -> Result<()> {
        if bytes.len() > frame::MAX_OBJECT_BYTES {
            return Err(Error::limit("the size in bytes of one object", frame::MAX_OBJECT_BYTES));
        }
        let kept = || (shelf == Shelf::Structure).then(|| Bytes::copy_from_slice(bytes));
        if self.dry {
            self.pending.lock().extend(kept().map(|bytes| (id, Some(bytes))));
            return Ok(());
        }
        let lane = rayon::current_thread_index().unwrap_or(0) % self.lanes.len();
        let presence = self.presence(&mut self.lanes[lane].lock(), id)?;
        if presence == Presence::Stored
            && (!self.is_wary() || unless_damaged(self.store.get_local(id, kind))?.is_some())
        {
            return Ok(());
        }
        match self.pending.lock().entry(id) {
            Entry::Occupied(mut taken) => {
                if taken.get().is_none() {
                    taken.insert(kept());
                }
                return Ok(());
            }
            Entry::Vacant(free) => free.insert(kept()),
        };
        self.added[0].fetch_add(1, Relaxed);
        self.added[1].fetch_add(bytes.len() as u64, Relaxed);
        // A replacement is written whole, since deltas may stand on the copy that it replaces.
        let like =
            (presence == Presence::Absent && bytes.len() >= MIN_DELTA_BYTES).then(like).flatten();
        let mut lane = self.lanes[lane].lock();
        let delta = like.and_then(|like| self.delta(&mut lane, shelf, like, bytes));
        let builder = &mut lane.shelves[shelf as usize];
        match &delta {
            Some((base, delta)) => builder.push(id, kind, Some(*base), delta),
            None => builder.push(id, kind, None, bytes),
        }
        let limit = if kind == Kind::ImageNode { NODE_FRAME_BYTES } else { shelf.frame_bytes() };
        if builder.is_full(limit) {
            self.seal(builder).inspect_err(|_| self.failed.store(true, Relaxed))?;
        }
        Ok(())
    }

    /// Makes everything added so far durable and readable. No other call may be running.
    pub fn flush(&self) -> Result<Added> {
        let flush = || {
            for lane in &self.lanes {
                lane.lock()
                    .shelves
                    .iter_mut()
                    .filter(|open| !open.is_empty())
                    .try_for_each(|open| self.seal(open))?;
            }
            self.filler.flush().map(|published| self.forget(&published))
        };
        if self.failed.load(Relaxed) {
            let lost = std::io::Error::other("an earlier write failed");
            return Err(lost).context("write to", &self.store.packs.layout.root);
        }
        flush().inspect_err(|_| self.failed.store(true, Relaxed))?;
        let [objects, bytes] = self.added.each_ref().map(|count| count.load(Relaxed));
        Ok(Added { objects, bytes, stored_bytes: self.filler.bytes() })
    }

    fn presence(&self, lane: &mut Lane, id: ObjectId) -> Result<Presence> {
        if self.store.doubts().is_empty() && lane.neighbours.iter().any(|slot| slot.id == id) {
            return Ok(Presence::Stored);
        }
        let Some(placement) = self.store.packs.locate(frame::short(id))? else {
            return Ok(Presence::Absent);
        };
        if self.store.is_condemned(placement)
            || self.store.is_doubted(frame::short(id), placement)?
        {
            return Ok(Presence::Unreliable);
        }
        lane.neighbours = match self.store.packs.read_table(placement.frame) {
            Err(error) if error.kind() == ErrorKind::Damaged => return Ok(Presence::Unreliable),
            table => table?,
        };
        match lane.neighbours.iter().find(|slot| frame::short(slot.id) == frame::short(id)) {
            Some(slot) if slot.id == id => Ok(Presence::Stored),
            Some(_) => {
                Err(Error::DamagedObject { id, reason: "another object's id starts the same way" })
            }
            None => Ok(Presence::Unreliable),
        }
    }

    fn delta(
        &self,
        lane: &mut Lane,
        shelf: Shelf,
        like: ObjectId,
        bytes: &[u8],
    ) -> Option<(ShortId, Vec<u8>)> {
        // Reading the base is the cost, and memory that was reused for other data never repays it.
        if shelf == Shelf::Pages {
            lane.useless_deltas += 1;
            if lane.useless_deltas > DELTA_PATIENCE
                && !lane.useless_deltas.is_multiple_of(DELTA_PATIENCE)
            {
                return None;
            }
        }
        // A small file's first edit is stored whole, and is then a cheap base for the later ones.
        if shelf == Shelf::Files {
            let frame = self.store.packs.locate(frame::short(like)).ok()??.frame;
            if frame.len > CHEAP_FRAME_BYTES.max(4 * bytes.len()) {
                return None;
            }
        }
        let (base, base_bytes) = self.store.whole_near(like).ok()??;
        // Zeros cost nothing once compressed, so a delta has to beat the other bytes.
        let budget = bytes.iter().filter(|byte| **byte != 0).count() / 2;
        let delta = delta::encode(&base_bytes, bytes, budget)?;
        if base.kind.id_of(&base_bytes) != base.id {
            return None;
        }
        if shelf == Shelf::Pages {
            lane.useless_deltas = 0;
        }
        Some((frame::short(base.id), delta))
    }

    fn seal(&self, builder: &mut FrameBuilder) -> Result<()> {
        let layout = &self.store.packs.layout;
        let is_hurried =
            self.hurried.load(Relaxed) && self.added[1].load(Relaxed) > UNHURRIED_BYTES;
        let sealed = if is_hurried { builder.seal_in_a_hurry() } else { builder.seal() };
        let (frame, slots) = sealed.context("compress for", &layout.root)?;
        self.filler.append(&frame, slots).map(|published| self.forget(&published))
    }

    fn forget(&self, published: &Listing) {
        for (_, slots) in published {
            let mut pending = self.pending.lock();
            slots.iter().for_each(|slot| drop(pending.remove(&slot.id)));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Stored,
    Absent,
    /// In a pack that is damaged or about to go.
    Unreliable,
}

impl Objects for Writer<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        let kept = self.pending.lock().get(&id).cloned().flatten();
        kept.map_or_else(|| self.store.get(id, kind), Ok)
    }

    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        let pending = self.pending.lock();
        let any_pending = ids.iter().any(|id| pending.contains_key(id));
        drop(pending);
        match any_pending {
            true => ids.iter().map(|id| self.get(*id, Kind::Chunk)).collect(),
            false => self.store.get_chunks(ids),
        }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.store.writers.tickets.lock().1.remove(&self.ticket);
        self.store.writers.finished.notify_all();
    }
}

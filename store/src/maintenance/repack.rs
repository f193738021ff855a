//! Writing objects into new packs, and retiring the packs that they came from.

use std::collections::HashSet;
use std::mem;

use crate::content::PAGE_BYTES;
use crate::objects::{Kind, ObjectId};
use crate::storage::frame::{self, FrameBuilder, ShortId, Slot};
use crate::storage::packs::{Listing, PackId, Packs};
use crate::storage::{Filler, Intent, Lookup, Shelf};
use crate::{IoContext, Result, Store, Task};

/// The shelf that the chunks of a frame came from.
pub(super) fn chunk_shelf(slots: &[Slot]) -> Shelf {
    let is_page = |slot: &Slot| slot.base.is_some() || slot.span.len() == PAGE_BYTES;
    if slots.iter().all(is_page) { Shelf::Pages } else { Shelf::Files }
}

/// Sorts objects into frames, and keeps the order in which it is given them.
pub(super) struct Shelves {
    /// One for each shelf, and one for commits, so that walking history reads nothing else.
    open: [FrameBuilder; 4],
    frame_bytes: fn(Shelf) -> usize,
}

impl Shelves {
    pub fn new(frame_bytes: fn(Shelf) -> usize) -> Self {
        Self { open: Default::default(), frame_bytes }
    }

    /// Returns the frame that this has filled.
    pub fn push(
        &mut self,
        chunks: Shelf,
        (id, kind): (ObjectId, Kind),
        base: Option<ShortId>,
        stored: &[u8],
    ) -> Option<FrameBuilder> {
        let shelf = if kind == Kind::Chunk { chunks } else { Shelf::Structure };
        let at = if kind == Kind::Commit { self.open.len() - 1 } else { shelf as usize };
        self.open[at].push(id, kind, base, stored);
        self.open[at].is_full((self.frame_bytes)(shelf)).then(|| mem::take(&mut self.open[at]))
    }

    /// Takes the frames that are not full.
    pub fn rest(&mut self) -> impl Iterator<Item = FrameBuilder> + use<> {
        mem::take(&mut self.open).into_iter().filter(|open| !open.is_empty())
    }
}

pub(super) struct Repacker<'a> {
    pub filler: Filler<'a>,
    shelves: Shelves,
}

impl<'a> Repacker<'a> {
    pub fn new(packs: &'a Packs) -> Self {
        Self { filler: Filler::new(packs), shelves: Shelves::new(Shelf::frame_bytes) }
    }

    pub fn push(
        &mut self,
        chunks: Shelf,
        object: (ObjectId, Kind),
        base: Option<ShortId>,
        stored: &[u8],
    ) -> Result<()> {
        self.shelves.push(chunks, object, base, stored).map_or(Ok(()), |full| self.seal(full))
    }

    /// Whether a frame is large enough to be worth keeping as it is.
    pub fn is_well_filled(slots: &[Slot]) -> bool {
        let is_data = slots.iter().all(|slot| slot.kind == Kind::Chunk);
        let shelf = if is_data { chunk_shelf(slots) } else { Shelf::Structure };
        slots.len() >= frame::MAX_OBJECTS / 2
            || slots.last().is_some_and(|last| last.span.end >= shelf.frame_bytes() / 2)
    }

    fn seal(&self, mut frame: FrameBuilder) -> Result<()> {
        let (frame, slots) = frame.seal().context("compress", "a frame")?;
        self.filler.append(&frame, slots).map(drop)
    }

    /// Makes all that was added durable, and the copy that readers get.
    pub fn publish(&mut self) -> Result<()> {
        self.shelves.rest().try_for_each(|frame| self.seal(frame))?;
        self.filler.flush().map(drop)
    }
}

/// The end of a pack, from which all that is wanted has been copied.
pub(super) struct Vacated {
    pub pack: PackId,
    /// Where that begins; zero for the whole pack.
    pub from: u64,
    pub frames: Listing,
}

impl Store {
    /// The packs that an earlier run condemned and did not remove.
    pub(super) fn condemned(&self) -> Result<HashSet<PackId>> {
        let logged = self.records().get(&Self::CONDEMNED, b"")?.unwrap_or_default().into_iter();
        Ok(logged.filter(|pack| self.objects().packs.path(*pack).exists()).collect())
    }

    /// Returns once no writer relies on `packs`, or on those condemned before, and none will.
    pub(super) fn condemn(
        &self,
        task: &Task,
        command: &str,
        packs: &HashSet<PackId>,
    ) -> Result<()> {
        // What a killed process published or removed must be durable before this is built on it.
        self.sync_packs()?;
        let writers = &self.objects().writers;
        let mut all = self.condemned()?;
        all.extend(packs);
        writers.condemned.write().extend(&all);
        let intent = Intent::new(command, None, format!("rewrite {} pack(s)", all.len()));
        self.records().transact(task, intent, |transaction| {
            Self::advance(transaction, |validity| &mut validity.sweep)?;
            let mut sorted = Vec::from_iter(all.iter().copied());
            sorted.sort_unstable();
            transaction.set(&Self::CONDEMNED, b"", &sorted)
        })?;
        task.begin("waiting for commits", 0);
        writers.wait_for_current();
        // Packs that earlier runs removed stayed in the set for the writers of their time.
        *writers.condemned.write() = all;
        Ok(())
    }

    pub(super) fn retire(&self, vacated: &[Vacated]) -> Result<()> {
        let packs = &self.objects().packs;
        if vacated.is_empty() {
            return Ok(());
        }
        vacated.iter().try_for_each(|part| packs.unindex(&part.frames))?;
        packs.index.sync().or_else(|_| packs.index.abandon())?;
        let removed = vacated.iter().try_for_each(|part| packs.cut(part.pack, part.from));
        self.objects().forget_frames();
        removed.and_then(|()| self.sync_packs())
    }

    pub(super) fn sync_packs(&self) -> Result<()> {
        let folder = self.path().join("packs");
        self.layout().disk.sync_dir(&folder).context("sync", &folder)
    }

    /// Takes the packs that are gone off the record.
    pub(super) fn finish_retiring(&self, task: &Task, command: &str) -> Result<()> {
        let index = &self.objects().packs.index;
        if index.is_abandoned() {
            index.rebuild()?;
        }
        // A killed run may have removed packs and not synced that.
        self.sync_packs()?;
        let mut left = Vec::from_iter(self.condemned()?);
        left.sort_unstable();
        self.records().transact(task, Intent::new(command, None, "removed packs"), |transaction| {
            transaction.remove(&Self::CONDEMNED, b"");
            if left.is_empty() { Ok(()) } else { transaction.set(&Self::CONDEMNED, b"", &left) }
        })
    }
}

//! Compressing packs again, for size.
//!
//! Every object that readers get keeps its stored bytes and only moves, so nothing is marked or
//! condemned. A kill leaves duplicates at worst, which the next run removes.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::gc::{Collected, TIGHT_BYTES};
use super::repack::{Repacker, Shelves, Vacated, chunk_shelf};
use super::sweep;
use crate::objects::Kind;
use crate::storage::frame::{FrameBuilder, Slot};
use crate::storage::packs::{Listing, Location, PackId};
use crate::storage::{Filler, ObjectStore, Shelf};
use crate::{ErrorKind, IoContext, Result, Store, Task, parallel};

/// A round ends with the pack that takes it past either. They bound the space that the copies take,
/// the tables in memory, and how long other maintenance waits.
const ROUND_BYTES: u64 = 32 << 20;
const ROUND_SLOTS: usize = 1 << 16;
/// So much is decompressed at a time.
const WINDOW_BYTES: usize = 16 << 20;
/// A pack is rewritten once one part in this many of it is not compacted.
const SLACK: u64 = 8;

/// Larger frames of pages would be smaller still, but a guest's every fault decodes one.
fn frame_bytes(shelf: Shelf) -> usize {
    shelf.frame_bytes() * if shelf == Shelf::Pages { 2 } else { 1 }
}

impl Store {
    /// The packs after `pack`, oldest first.
    pub(super) fn packs_after(&self, pack: PackId) -> Result<VecDeque<PackId>> {
        Ok(self.objects().packs.list()?.into_iter().filter(|found| *found > pack).collect())
    }

    pub(super) fn compact_all(&self, task: &Task, collected: &mut Collected) -> Result<()> {
        let (packs, before) = (&self.objects().packs, collected.removed_packs);
        let mut waiting = self.packs_after(PackId::default())?;
        task.begin("compacting", waiting.iter().map(|pack| packs.size(*pack)).sum::<Result<_>>()?);
        while !waiting.is_empty() {
            self.compact_some(task, &mut waiting, collected)?;
        }
        if collected.removed_packs > before {
            packs.index.compact();
        }
        Ok(())
    }

    /// One round, on the first of `waiting`. No other maintenance may be running.
    pub(super) fn compact_some(
        &self,
        task: &Task,
        waiting: &mut VecDeque<PackId>,
        collected: &mut Collected,
    ) -> Result<()> {
        let (objects, condemned) = (self.objects(), self.condemned()?);
        // A copy that is dropped here may rely on one that a killed process published.
        self.sync_packs()?;
        let mut output = Compactor::new(objects, task);
        let (mut vacated, mut bytes, mut slots) = (Vec::new(), 0, 0);
        while bytes < ROUND_BYTES
            && slots < ROUND_SLOTS
            && let Some(pack) = waiting.pop_front()
        {
            let frames = match sweep::list(&objects.packs, pack) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                listed => listed?,
            };
            let (mut size, mut loose) = (0, 0);
            for (at, _) in &frames {
                size += at.len as u64;
                loose += if objects.packs.is_compacted(*at)? { 0 } else { at.len as u64 };
            }
            // A start looks past a gap in the numbers only as far as the log has seen.
            let is_due = loose * SLACK >= size && pack.0 <= self.records().end().pack;
            if !is_due || condemned.contains(&pack) || awaits_repair(objects, &frames)? {
                task.advance(size, 0)?;
                continue;
            }
            if self.layout().free_bytes() < size + TIGHT_BYTES {
                task.warn("the disk is too full to compact everything");
                waiting.clear();
                break;
            }
            for (at, table) in &frames {
                output.take(*at, table)?;
                slots += table.len();
            }
            bytes += size;
            vacated.push(Vacated { pack, from: 0, frames });
        }
        if vacated.is_empty() {
            return Ok(());
        }
        let written = output.publish()?;
        // They may have looked up the old places.
        objects.writers.wait_for_current();
        self.retire(&vacated)?;
        collected.removed_packs += vacated.len() as u64;
        collected.written_packs += written.published_packs();
        collected.written_bytes += written.bytes();
        collected.freed_bytes += bytes.saturating_sub(written.bytes());
        self.finish_retiring(task, "gc")
    }
}

fn awaits_repair(objects: &ObjectStore, frames: &Listing) -> Result<bool> {
    for (at, slots) in frames {
        for slot in slots {
            if objects.doubts().has(*at) || objects.is_overlooked(slot, *at)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

struct Compactor<'a> {
    objects: &'a ObjectStore,
    task: &'a Task,
    window: Vec<(Shelf, Slot, Bytes)>,
    window_bytes: usize,
    shelves: Shelves,
    filler: Filler<'a>,
}

impl<'a> Compactor<'a> {
    fn new(objects: &'a ObjectStore, task: &'a Task) -> Self {
        let (shelves, filler) = (Shelves::new(frame_bytes), Filler::new(&objects.packs));
        Self { objects, task, window: Vec::new(), window_bytes: 0, shelves, filler }
    }

    fn take(&mut self, at: Location, slots: &[Slot]) -> Result<()> {
        let (packs, mut moving) = (&self.objects.packs, Vec::new());
        for slot in slots {
            moving.extend(packs.is_indexed_at(slot, at)?.then_some(slot));
        }
        let is_as_wanted = moving.len() == slots.len() && Repacker::is_well_filled(slots);
        if is_as_wanted && packs.is_compacted(at)? {
            self.filler.copy(at, slots)?;
        } else if !moving.is_empty() {
            let (frame, shelf) = (packs.read_frame(at)?, chunk_shelf(slots));
            self.window
                .extend(moving.iter().map(|&slot| (shelf, slot.clone(), frame.stored(slot))));
            self.window_bytes += frame.payload.len();
        }
        if self.window_bytes >= WINDOW_BYTES {
            let full = self.shelve();
            self.seal(full)?;
        }
        self.task.advance(at.len as u64, 0)
    }

    /// Empties the window. Threads wrote its pages in turns, so they are put in their image's order,
    /// where like lies beside like and readers go.
    fn shelve(&mut self) -> Vec<FrameBuilder> {
        let mut ranks = HashMap::new();
        for (_, slot, stored) in self.window.iter().filter(|it| it.1.kind == Kind::ImageNode) {
            let node = self.objects.undelta(slot, stored.clone()).unwrap_or_default();
            for child in node.as_chunks::<32>().0 {
                let next = ranks.len();
                ranks.entry(*child).or_insert(next);
            }
        }
        self.window.sort_by_cached_key(|(shelf, slot, _)| {
            let is_page = *shelf == Shelf::Pages && slot.kind == Kind::Chunk;
            ranks.get(&slot.id.0).filter(|_| is_page).map_or(usize::MAX, |rank| *rank)
        });
        self.window_bytes = 0;
        let full = self.window.drain(..).filter_map(|(shelf, slot, stored)| {
            self.shelves.push(shelf, (slot.id, slot.kind), slot.base, &stored)
        });
        full.collect()
    }

    fn seal(&self, frames: Vec<FrameBuilder>) -> Result<()> {
        let seal = |frame: FrameBuilder| {
            self.task.check()?;
            frame.seal_compacted().context("compress", "a frame")
        };
        for (frame, slots) in parallel::in_spare_time(frames, seal)? {
            self.filler.append(&frame, slots)?;
        }
        Ok(())
    }

    fn publish(mut self) -> Result<Filler<'a>> {
        let mut frames = self.shelve();
        frames.extend(self.shelves.rest());
        self.seal(frames)?;
        self.filler.flush().map(|_| self.filler)
    }
}

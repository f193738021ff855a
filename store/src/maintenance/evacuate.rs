//! Emptying condemned packs, in as little free space as there is.

use super::repack::{Repacker, Vacated, chunk_shelf};
use super::sweep::{self, Plan};
use crate::storage::Shelf;
use crate::storage::frame::{self, ShortId, Slot};
use crate::storage::packs::{Location, PackId};
use crate::{Result, Store, Task};

/// Bounds the tables that are held until their packs are removed.
const WAITING_SLOTS: usize = 1 << 18;
/// Bounds the space that copies take beside what they were made from.
const WAITING_BYTES: u64 = 256 << 20;

pub(super) struct Evacuation<'a> {
    store: &'a Store,
    task: &'a Task,
    plan: Plan<'a>,
    pub output: Repacker<'a>,
    vacated: Vec<Vacated>,
    waiting_slots: usize,
    waiting_bytes: u64,
    /// What may still be copied before space has to be freed.
    room: u64,
}

impl<'a> Evacuation<'a> {
    pub fn new(store: &'a Store, task: &'a Task, plan: Plan<'a>) -> Self {
        let output = Repacker::new(&store.objects().packs);
        let room = store.layout().free_bytes() / 2;
        Self {
            store,
            task,
            plan,
            output,
            vacated: Vec::new(),
            waiting_slots: 0,
            waiting_bytes: 0,
            room,
        }
    }

    pub fn empty(&mut self, pack: PackId) -> Result<()> {
        let packs = &self.store.objects().packs;
        let mut frames = sweep::list(packs, pack)?;
        let costs = frames.iter().map(|(at, slots)| self.cost(*at, slots));
        let mut costs = costs.collect::<Result<Vec<_>>>()?;
        if costs.iter().sum::<u64>() > self.room {
            self.flush()?;
        }
        loop {
            // What does not fit goes from the end, and the pack is cut back after each piece.
            let mut start = frames.len().saturating_sub(1);
            let mut cost = costs.last().copied().unwrap_or(0);
            while start > 0 && cost + costs[start - 1] <= self.room {
                start -= 1;
                cost += costs[start];
            }
            costs.truncate(start);
            let piece = frames.split_off(start);
            for (at, slots) in &piece {
                self.copy(*at, slots)?;
                self.waiting_slots += slots.len();
            }
            self.waiting_bytes += cost;
            self.room = self.room.saturating_sub(cost);
            let from = piece.first().map_or(0, |(at, _)| at.offset);
            self.vacated.push(Vacated { pack, from, frames: piece });
            if frames.is_empty() {
                break;
            }
            // Each sync of the index would take space that the next piece needs.
            packs.index.abandon()?;
            self.flush()?;
        }
        if self.waiting_bytes >= WAITING_BYTES || self.waiting_slots >= WAITING_SLOTS {
            self.flush()?;
        }
        Ok(())
    }

    /// Publishes the copies, and then removes what they were made from.
    pub fn flush(&mut self) -> Result<()> {
        self.output.publish()?;
        self.store.retire(&std::mem::take(&mut self.vacated))?;
        (self.waiting_slots, self.waiting_bytes) = (0, 0);
        self.room = self.store.layout().free_bytes() / 2;
        Ok(())
    }

    fn cost(&self, at: Location, slots: &[Slot]) -> Result<u64> {
        let mut cost = 0;
        for (slot, bytes) in sweep::weigh(at, slots) {
            if self.plan.heirs.contains_key(&frame::short(slot.id)) || self.plan.moves(slot, at)? {
                cost += bytes;
            }
        }
        Ok(cost)
    }

    fn copy(&mut self, at: Location, slots: &[Slot]) -> Result<()> {
        let (packs, shelf) = (&self.store.objects().packs, chunk_shelf(slots));
        let mut moving = Vec::new();
        for slot in slots {
            self.make_heirs_whole(frame::short(slot.id), shelf)?;
            match slot.base.filter(|base| self.plan.heirs.contains_key(base)) {
                Some(base) => self.make_heirs_whole(base, shelf)?,
                None if self.plan.moves(slot, at)? => moving.push(slot),
                None => {}
            }
        }
        if moving.len() == slots.len() && Repacker::is_well_filled(slots) {
            self.output.filler.copy(at, slots)?;
        } else if !moving.is_empty() {
            let frame = packs.read_frame(at)?;
            for slot in moving {
                self.output.push(shelf, (slot.id, slot.kind), slot.base, &frame.stored(slot))?;
            }
        }
        self.task.advance(at.len as u64, 0)
    }

    /// Runs at the base or at the first of its deltas, whichever comes first.
    fn make_heirs_whole(&mut self, base: ShortId, shelf: Shelf) -> Result<()> {
        for (id, kind) in self.plan.heirs.get_mut(&base).map(std::mem::take).unwrap_or_default() {
            let bytes = self.store.objects().get_local(id, kind)?;
            self.output.push(shelf, (id, kind), None, &bytes)?;
        }
        Ok(())
    }
}

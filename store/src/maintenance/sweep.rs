//! Deciding which packs to rewrite, and which of their objects to take along.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::id_map::IdSet;
use super::mark::Marks;
use crate::objects::{Kind, ObjectId};
use crate::storage::ObjectStore;
use crate::storage::frame::{self, ShortId, Slot};
use crate::storage::packs::{Listing, Location, PackId, Packs};
use crate::{Error, Result, Task};

/// Packs below both of these are merged. A full pack is above one, so none is merged for ever.
const SMALL_PACK_BYTES: u64 = 8 << 20;
const SMALL_PACK_OBJECTS: usize = 1 << 12;
/// Dead bytes are left in place up to one part in this many of the live ones.
const SLACK: u64 = 20;
/// About what a slot takes in its frame's table.
const SLOT_BYTES: u64 = 36;
/// Bounds the memory for idle bases that one run replaces. The others stay.
const MAX_IDLE_BASES: usize = 1 << 18;

/// Each slot with its share of the frame's stored bytes.
pub(super) fn weigh(frame: Location, slots: &[Slot]) -> impl Iterator<Item = (&Slot, u64)> {
    let len = frame.len as u64;
    let table = (SLOT_BYTES * slots.len() as u64).min(len);
    let payload = slots.last().map_or(1, |last| last.span.end.max(1)) as u64;
    // By differences, so that the shares add up.
    let before = move |at: usize, offset: usize| {
        table * at as u64 / slots.len() as u64 + (len - table) * offset as u64 / payload
    };
    let slots = slots.iter().enumerate();
    slots.map(move |(at, slot)| (slot, before(at + 1, slot.span.end) - before(at, slot.span.start)))
}

/// A pack's frames. Damage is an error, since it may hide what depends on what.
pub(super) fn list(packs: &Packs, pack: PackId) -> Result<Listing> {
    let (listing, damage) = packs.scan(pack)?;
    damage.map_or(Ok(listing), Err)
}

#[derive(Clone, Copy, Default)]
pub(super) struct Surveyed {
    pub pack: PackId,
    pub bytes: u64,
    pub dead_bytes: u64,
    objects: usize,
    has_deltas: bool,
    /// Readers get some of its objects from another pack.
    has_duplicates: bool,
    /// A delta in it stands on a purged chunk.
    needs_purged: bool,
}

impl Surveyed {
    /// In thousandths.
    pub fn dead_share(&self) -> u64 {
        self.dead_bytes * 1000 / self.bytes.max(1)
    }
}

pub(super) fn survey(objects: &ObjectStore, task: &Task, marks: &Marks) -> Result<Vec<Surveyed>> {
    task.begin("surveying packs", 0);
    let packs = &objects.packs;
    let (all, bases) = (packs.list()?, IdSet::default());
    all.par_iter().try_for_each(|pack| {
        for (frame, slots) in list(packs, *pack)? {
            for slot in &slots {
                if let Some(base) = slot.base.filter(|base| !marks.forbids(base))
                    && marks.wants(slot)?
                    && packs.is_indexed_at(slot, frame)?
                {
                    bases.insert(&base);
                }
            }
        }
        task.advance(0, 1)
    })?;
    let survey = |&pack: &PackId| {
        let mut found = Surveyed { pack, ..Surveyed::default() };
        let is_condemned = objects.writers.condemned.read().contains(&pack);
        for (frame, slots) in list(packs, pack)? {
            found.bytes += frame.len as u64;
            found.objects += slots.len();
            for (slot, bytes) in weigh(frame, &slots) {
                let is_indexed = packs.is_indexed_at(slot, frame)?;
                let is_live = bases.contains(&slot.id.0) || marks.wants(slot)?;
                if is_live && !is_indexed && !is_condemned && objects.is_overlooked(slot, frame)? {
                    let reason = "the index leads to no good copy, and a pack has another";
                    return Err(Error::DamagedObject { id: slot.id, reason });
                }
                if !is_indexed || !is_live {
                    found.dead_bytes += bytes;
                }
                found.has_duplicates |= !is_indexed;
                found.has_deltas |= slot.base.is_some();
                found.needs_purged |= slot.base.is_some_and(|base| marks.forbids(&base));
            }
        }
        task.advance(0, 1).map(|()| found)
    };
    all.par_iter().map(survey).collect()
}

/// The packs worth rewriting: the deadest until little is wasted, and the small ones.
pub(super) fn choose(surveyed: &[Surveyed], thorough: bool, merge: bool) -> HashSet<PackId> {
    let mut packs = surveyed.to_vec();
    packs.sort_by_key(|pack| std::cmp::Reverse(pack.dead_share()));
    let mut dead: u64 = packs.iter().map(|pack| pack.dead_bytes).sum();
    let live = packs.iter().map(|pack| pack.bytes).sum::<u64>() - dead;
    let tolerated = if thorough { 0 } else { live / SLACK };
    let mut chosen = HashSet::new();
    for pack in &packs {
        let is_wasteful = pack.dead_bytes > 0 && (dead > tolerated || pack.dead_share() >= 500);
        if is_wasteful || pack.needs_purged {
            chosen.insert(pack.pack);
            dead -= pack.dead_bytes;
        }
    }
    let small = packs
        .iter()
        .filter(|pack| merge && pack.bytes < SMALL_PACK_BYTES && pack.objects < SMALL_PACK_OBJECTS);
    let small: Vec<_> = small.map(|pack| pack.pack).collect();
    if small.len() > 1 {
        chosen.extend(small);
    }
    chosen
}

/// What has to be copied out of the condemned packs.
pub(super) struct Plan<'a> {
    packs: &'a Packs,
    marks: &'a Marks<'a>,
    /// Objects kept for the sake of others: bases, and what surviving packs list.
    needed: IdSet,
    /// For each base that goes, the deltas to store whole before it does.
    pub heirs: HashMap<ShortId, Vec<(ObjectId, Kind)>>,
}

impl<'a> Plan<'a> {
    /// Every writer that did not know of `condemned` must be gone.
    pub fn new(
        packs: &'a Packs,
        marks: &'a Marks<'a>,
        surveyed: &[Surveyed],
        condemned: &HashSet<PackId>,
        may_grow: bool,
    ) -> Result<Self> {
        let mut plan = Self { packs, marks, needed: IdSet::default(), heirs: HashMap::new() };
        let known: HashMap<_, _> = surveyed.iter().map(|found| (found.pack, found)).collect();
        let is_condemned = |id: ShortId| {
            packs
                .locate(id)
                .map(|found| found.is_some_and(|found| condemned.contains(&found.frame.pack)))
        };
        // Writers rely on any object that a surviving pack lists, so each must stay readable.
        packs.list()?.par_iter().filter(|pack| !condemned.contains(pack)).try_for_each(|pack| {
            let is_plain = |found: &&Surveyed| !found.has_deltas && !found.has_duplicates;
            if known.get(pack).is_some_and(is_plain) {
                return Ok(());
            }
            let may_repeat = known.get(pack).is_none_or(|found| found.has_duplicates);
            for slot in list(packs, *pack)?.iter().flat_map(|(_, slots)| slots) {
                slot.base.iter().for_each(|base| plan.needed.insert(base));
                if may_repeat && is_condemned(frame::short(slot.id))? {
                    plan.needed.insert(&slot.id.0);
                }
            }
            Ok::<_, Error>(())
        })?;
        for found in
            surveyed.iter().filter(|found| found.has_deltas && condemned.contains(&found.pack))
        {
            for (frame, slots) in list(packs, found.pack)? {
                for slot in &slots {
                    let Some(base) = slot.base else { continue };
                    if plan.needed.contains(&base) || !plan.moves(slot, frame)? {
                        continue;
                    }
                    // A base that one delta alone stands on costs more than that delta made whole.
                    let is_idle = may_grow && marks.is_complete() && !marks.has(&base);
                    let is_first =
                        !plan.heirs.contains_key(&base) && plan.heirs.len() < MAX_IDLE_BASES;
                    if marks.forbids(&base) || (is_idle && is_first && is_condemned(base)?) {
                        plan.heirs.entry(base).or_default().push((slot.id, slot.kind));
                    } else {
                        plan.heirs.remove(&base);
                        plan.needed.insert(&base);
                    }
                }
            }
        }
        Ok(plan)
    }

    /// Whether this copy of an object has to be taken along.
    pub fn moves(&self, slot: &Slot, frame: Location) -> Result<bool> {
        let is_wanted = self.needed.contains(&slot.id.0) || self.marks.wants(slot)?;
        Ok(is_wanted && self.packs.is_indexed_at(slot, frame)?)
    }
}

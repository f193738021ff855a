//! Salvaging what is whole from a damaged store, and marking what is lost.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;

use super::repack::{Repacker, Vacated, chunk_shelf};
use super::{Damage, OPERATION_ITEMS, Verified};
use crate::content::walk::{Link, walk};
use crate::objects::{CommitId, Kind, ObjectId};
use crate::storage::frame::{self, Frame, Slot};
use crate::storage::index::Index;
use crate::storage::layout::Layout;
use crate::storage::packs::{Location, PackId};
use crate::storage::{HostDisk, Intent, Lookup, Objects, Shelf, Table, Writer, log_salvage};
use crate::{Result, Store, Task, unless_damaged};

/// By id: objects that commits need and that a repair could not bring back.
pub(super) const LOST: Table<()> = Table::new("lost");

#[derive(Debug, Default)]
pub struct Repaired {
    pub rewrote_log: bool,
    pub lost_operations: u64,
    pub rewritten_packs: u64,
    /// Fetched again from a remote.
    pub fetched_objects: u64,
    pub lost_objects: u64,
    /// Only on a remote that gave no answer.
    pub unchecked_objects: u64,
    /// Commits that the log had no record of. Branches named `recovered/ID` lead to them.
    pub recovered: Vec<CommitId>,
    /// What still lacks data.
    pub damage: Vec<Damage>,
}

impl Store {
    /// Mends what keeps the store at `path` from opening: its format file, its folders, its log.
    /// Returns how many operations are known to be lost. Run [`repair`](Self::repair) afterwards.
    pub fn mend_unopenable(path: &Path) -> Result<u64> {
        let layout = Layout::open_mending(path, Arc::new(HostDisk))?;
        Index::remove(&layout.root.join("index"))?;
        Ok(log_salvage::mend(&layout, 0, || Ok(()))?.map_or(0, |salvaged| salvaged.lost))
    }

    /// With `recover`, or if the log has lost operations, commits that only the packs know of
    /// get branches.
    pub fn repair(&self, task: &Task, recover: bool) -> Result<Repaired> {
        self.maintain(task, || {
            task.begin("rebuilding the index", 0);
            self.objects().packs.claim_all();
            let salvaged = self.records().mend()?;
            let mut repaired = Repaired {
                rewrote_log: salvaged.is_some(),
                lost_operations: salvaged.map_or(0, |salvaged| salvaged.lost),
                ..Repaired::default()
            };
            // Deltas are judged only once every base that can be salvaged has been.
            for check_deltas in [false, true] {
                repaired.rewritten_packs += self.salvage_packs(task, check_deltas)?;
            }
            for feature in &self.features {
                repaired.fetched_objects += (feature.refetch)(self, task)?;
            }
            self.objects().doubts().begin_check();
            self.mark_losses(task, &mut repaired)?;
            self.rescue_refs(task)?;
            let all = recover || repaired.lost_operations > 0;
            if all || self.has_returned_commits()? {
                repaired.recovered = self.recover_commits(task, all)?;
                self.mark_losses(task, &mut repaired)?;
            }
            if repaired.lost_objects > 0 {
                let mut report = Verified::default();
                self.verify_data(task, true, &mut report)?;
                repaired.damage = report.damage;
            }
            self.end_check(task, repaired.unchecked_objects);
            Ok(repaired)
        })
    }

    /// Whether a repair gave the object up, and nothing has brought it back.
    pub(super) fn is_lost(&self, id: ObjectId) -> Result<bool> {
        Ok(self.records().get(&LOST, &id.0)?.is_some() && !self.objects().contains(id)?)
    }

    /// Rewrites each damaged pack from what is whole in it, and returns how many there were.
    fn salvage_packs(&self, task: &Task, check_deltas: bool) -> Result<u64> {
        let objects = self.objects();
        let packs = &objects.packs;
        objects.forget_frames();
        task.begin("checking packs", 0);
        let is_good = |frame: &Frame, slot: &Slot| match slot.base {
            Some(_) if !check_deltas => Ok(true),
            _ => unless_damaged(objects.restore(slot, frame.stored(slot)))
                .map(|found| found.is_some()),
        };
        let is_whole = |(at, slots): &(Location, Vec<Slot>)| -> Result<bool> {
            task.advance(at.len as u64, 0)?;
            if check_deltas && slots.iter().all(|slot| slot.base.is_none()) {
                return Ok(true);
            }
            let Some(frame) = unless_damaged(packs.read_frame(*at))? else { return Ok(false) };
            frame.slots.iter().try_fold(true, |all, slot| Ok(all && is_good(&frame, slot)?))
        };
        let mut damaged = Vec::new();
        for pack in packs.list()? {
            let (listing, damage) = packs.scan(pack)?;
            let whole = listing.par_iter().map(is_whole).collect::<Result<Vec<_>>>()?;
            damaged.extend((damage.is_some() || whole.contains(&false)).then_some(pack));
        }
        if damaged.is_empty() {
            return Ok(0);
        }
        self.condemn(task, "repair", &damaged.iter().copied().collect())?;
        task.begin("salvaging", 0);
        let mut output = Repacker::new(packs);
        for &pack in &damaged {
            let frames = packs.scan(pack)?.0;
            for at in stretches(pack, packs.size(pack)?, frames.iter().map(|(at, _)| *at)) {
                let bytes = unless_damaged(packs.read(at))?.unwrap_or_default();
                let Some(frame) = Frame::salvage(&bytes) else { continue };
                for slot in &frame.slots {
                    if is_good(&frame, slot)? {
                        let (shelf, stored) = (chunk_shelf(&frame.slots), frame.stored(slot));
                        output.push(shelf, (slot.id, slot.kind), slot.base, &stored)?;
                    }
                }
            }
            output.publish()?;
            self.retire(&[Vacated { pack, from: 0, frames }])?;
        }
        // Another pack may have a copy of what was lost here.
        packs.index.rebuild()?;
        self.finish_retiring(task, "repair").map(|()| damaged.len() as u64)
    }

    /// Fetches again what commits lack, and records the rest as lost.
    fn mark_losses(&self, task: &Task, repaired: &mut Repaired) -> Result<()> {
        task.begin("checking commits", 0);
        let objects = self.objects();
        let writer = Writer::new(objects, task);
        let (visited, absent) = (Mutex::new(HashSet::new()), Mutex::new(HashSet::new()));
        let (mut lost, mut unchecked) = (HashSet::new(), 0);
        let store = |id, kind, bytes: &[u8]| {
            let shelf = if kind == Kind::Chunk { Shelf::Files } else { Shelf::Structure };
            writer.add(shelf, id, kind, bytes, || None)
        };
        let enter = |link: Link| {
            let (id, kind) = link.object();
            if !objects.contains(id)? {
                absent.lock().insert(link);
                return Ok(false);
            }
            Ok(kind != Kind::Chunk && visited.lock().insert(frame::short(id)))
        };
        self.for_each_member(|id, _, _| {
            task.advance(0, 1)?;
            if !objects.contains(id.0)? {
                // A remote that cannot be reached has nothing to give.
                let Ok(bytes) = objects.get(id.0, Kind::Commit) else {
                    lost.insert(id.0);
                    return Ok(());
                };
                store(id.0, Kind::Commit, &bytes)?;
            }
            let commit = self.contents(id)?;
            commit.map_or(Ok(()), |commit| walk(objects.as_ref(), Link::of_commit(&commit), &enter))
        })?;
        task.begin("reading remotes", 0);
        let mut absent = Vec::from_iter(absent.into_inner());
        while !absent.is_empty() {
            let found = self.read_all(task, std::mem::take(&mut absent))?;
            unchecked += found.unreached.len() as u64;
            for link in found.lost {
                // What a remote has lost may still lie among the frames that were fetched from it.
                let (id, kind) = link.object();
                match objects.fallback.get().and_then(|remotes| remotes.cached(objects, id, kind)) {
                    Some(bytes) => store(id, kind, &bytes)?,
                    None => {
                        lost.insert(id);
                        continue;
                    }
                }
                absent.extend(unless_damaged(link.children(&writer))?.into_iter().flatten());
            }
        }
        repaired.unchecked_objects = unchecked;
        repaired.fetched_objects += writer.flush()?.objects;
        let lost = Vec::from_iter(lost);
        repaired.lost_objects = lost.len() as u64;
        let intent = Intent::new("repair", None, format!("{} object(s) are lost", lost.len()));
        for batch in lost.chunks(OPERATION_ITEMS) {
            self.records().transact(task, intent.clone(), |transaction| {
                Self::advance(transaction, |validity| &mut validity.epoch)?;
                batch.iter().try_for_each(|id| transaction.set(&LOST, &id.0, &()))
            })?;
        }
        // Stat caches may name objects that were dropped although no commit needed them.
        if lost.is_empty() {
            let intent = Intent::new("repair", None, "nothing is lost");
            self.records().transact(task, intent, |transaction| {
                Self::advance(transaction, |validity| &mut validity.sweep)
            })?;
        }
        Ok(())
    }
}

/// The frames of a pack, and the gaps between them, where a frame's head is damaged.
fn stretches(pack: PackId, size: u64, frames: impl Iterator<Item = Location>) -> Vec<Location> {
    let (mut all, mut end) = (Vec::new(), 0);
    for at in frames.chain([Location { pack, offset: size, len: 0 }]) {
        all.extend([Location { pack, offset: end, len: (at.offset - end) as usize }, at]);
        end = at.offset + at.len as u64;
    }
    all.retain(|at| at.len > 0);
    all
}

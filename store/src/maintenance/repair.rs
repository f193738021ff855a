//! Salvaging what is whole from a damaged store, and marking what is lost.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;

use super::repack::{Repacker, Vacated, chunk_shelf};
use super::{Damage, OPERATION_ITEMS, Verified};
use crate::content::walk::{Link, walk};
use crate::history::{HEADS, REFS, Role, split_ref_key};
use crate::objects::{CommitId, Kind, ObjectId};
use crate::storage::frame::{self, Frame, Slot};
use crate::storage::index::Index;
use crate::storage::layout::Layout;
use crate::storage::packs::{Location, PackId};
use crate::storage::{
    Added, HostDisk, Intent, Lookup, Objects, Shelf, Table, Transaction, Writer, log_salvage,
};
use crate::{ErrorKind, Result, Store, Task};

/// By id: objects that commits need and that a repair could not bring back.
const LOST: Table<()> = Table::new("lost");

#[derive(Debug, Default)]
pub struct Repaired {
    pub rewrote_log: bool,
    pub lost_operations: u64,
    pub rewritten_packs: u64,
    /// Fetched again from a remote.
    pub fetched_objects: u64,
    pub lost_objects: u64,
    /// Commits that the log had no record of. Branches named `recovered/ID` lead to them.
    pub recovered: Vec<CommitId>,
    /// What still lacks data.
    pub damage: Vec<Damage>,
}

/// `None` for damage.
fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
        result => result.map(Some),
    }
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
            let salvaged = self.records().mend()?;
            let mut repaired = Repaired {
                rewrote_log: salvaged.is_some(),
                lost_operations: salvaged.map_or(0, |salvaged| salvaged.lost),
                ..Repaired::default()
            };
            self.objects().packs.close_files();
            // Deltas are judged only once every base that can be salvaged has been.
            for check_deltas in [false, true] {
                repaired.rewritten_packs += self.salvage_packs(task, check_deltas)?;
            }
            self.mark_losses(task, &mut repaired)?;
            self.rescue_refs(task)?;
            if recover || repaired.lost_operations > 0 {
                repaired.recovered = self.recover_commits(task)?;
                self.mark_losses(task, &mut repaired)?;
            }
            if repaired.lost_objects > 0 {
                let mut report = Verified::default();
                self.verify_data(task, &mut report)?;
                repaired.damage = report.damage;
            }
            Ok(repaired)
        })
    }

    /// Whether a repair gave the object up, and nothing has brought it back.
    pub(super) fn is_lost(&self, id: ObjectId) -> Result<bool> {
        Ok(self.records().get(&LOST, &id.0)?.is_some() && !self.objects().contains(id)?)
    }

    /// Has later commits check their parent's data before they rely on it.
    pub(super) fn advance_epoch(&self, transaction: &mut Transaction) -> Result<()> {
        let mut validity = self.validity()?;
        validity.epoch += 1;
        transaction.set(&Self::VALIDITY, b"", &validity)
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
                let Some(frame) = Frame::salvage(&packs.read(at)?) else { continue };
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
        let (visited, lost) = (Mutex::new(HashSet::new()), Mutex::new(HashSet::new()));
        let is_there = |id: ObjectId, kind: Kind| {
            if objects.contains(id)? {
                return Ok(true);
            }
            if kind != Kind::Commit && objects.is_elsewhere(id)? {
                return Ok(false);
            }
            // A remote that cannot be reached has nothing to give.
            let Ok(bytes) = objects.get(id, kind) else {
                lost.lock().insert(id);
                return Ok(false);
            };
            let shelf = if kind == Kind::Chunk { Shelf::Files } else { Shelf::Structure };
            writer.add(shelf, id, kind, &bytes, || None).map(|()| true)
        };
        let enter = |link: Link| {
            let (id, kind) = link.object();
            let is_new = kind == Kind::Chunk || visited.lock().insert(frame::short(id));
            Ok(is_new && is_there(id, kind)?)
        };
        self.for_each_member(|id, _, _| {
            task.advance(0, 1)?;
            let commit = if is_there(id.0, Kind::Commit)? { self.contents(id)? } else { None };
            commit.map_or(Ok(()), |commit| walk(&writer, Link::roots(&commit.tree), &enter))
        })?;
        repaired.fetched_objects += writer.flush()?.objects;
        let lost = Vec::from_iter(lost.into_inner());
        repaired.lost_objects = lost.len() as u64;
        let intent = Intent::new("repair", None, format!("{} object(s) are lost", lost.len()));
        for batch in lost.chunks(OPERATION_ITEMS) {
            self.records().transact(task, intent.clone(), |transaction| {
                self.advance_epoch(transaction)?;
                batch.iter().try_for_each(|id| transaction.set(&LOST, &id.0, &()))
            })?;
        }
        // Stat caches may name objects that were dropped although no commit needed them.
        match lost.is_empty() {
            true => self.records().transact(
                task,
                Intent::new("repair", None, "nothing is lost"),
                |transaction| {
                    let mut validity = self.validity()?;
                    validity.sweep += 1;
                    transaction.set(&Self::VALIDITY, b"", &validity)
                },
            ),
            false => Ok(()),
        }
    }

    /// Moves each ref and workspace whose very commit is lost back to where it was before.
    fn rescue_refs(&self, task: &Task) -> Result<()> {
        let mut stranded = HashSet::new();
        for id in self.anchors()? {
            stranded.extend(self.is_lost(id.0)?.then_some(id));
        }
        if stranded.is_empty() {
            return Ok(());
        }
        let intent = Intent::new("repair", None, "move refs off lost commits");
        self.records().transact(task, intent, |transaction| {
            for (key, id) in
                transaction.list(&REFS, b"")?.into_iter().filter(|(_, id)| stranded.contains(id))
            {
                let earlier =
                    self.earlier_commit(task, REFS.name, &key, |old| REFS.decode(old).map(Some))?;
                transaction.remove(&REFS, &key);
                earlier.map_or(Ok(()), |earlier| transaction.set(&REFS, &key, &earlier))?;
                if let Some((repo, kind, name)) = split_ref_key(&key) {
                    let now = earlier
                        .map_or("deleted".into(), |earlier| format!("back at {}", earlier.short()));
                    task.warn(format!(
                        "commit {} is lost, so {} {name:?} of repo {repo:?} is {now}",
                        id.short(),
                        kind.noun()
                    ));
                }
            }
            for (key, mut head) in transaction.list(&HEADS, b"")? {
                head.merging.take_if(|id| stranded.contains(id));
                if head.commit.is_some_and(|id| stranded.contains(&id)) {
                    head.commit = self.earlier_commit(task, HEADS.name, &key, |old| {
                        Ok(HEADS.decode(old)?.commit)
                    })?;
                }
                transaction.set(&HEADS, &key, &head)?;
            }
            // One that is another's parent stays on record as lost.
            self.for_each_member(|id, _, _| {
                let parents = unless_damaged(self.read_commit(id))?.map(|commit| commit.parents);
                stranded.retain(|id| !parents.iter().flatten().any(|parent| parent == id));
                Ok(())
            })?;
            Self::forget_commits(transaction, &stranded)
        })
    }

    /// The last commit that a record named and that can still be held.
    fn earlier_commit(
        &self,
        task: &Task,
        table: &str,
        key: &[u8],
        decode: impl Fn(&[u8]) -> Result<Option<CommitId>>,
    ) -> Result<Option<CommitId>> {
        for logged in self.operations(task, None, u64::MAX) {
            let changes = logged?.operation.changes.into_iter();
            for old in changes
                .filter(|change| change.table == table && change.key == key)
                .filter_map(|change| change.old)
            {
                if let Some(id) = decode(&old)?.filter(|id| self.hold(*id).is_ok()) {
                    return Ok(Some(id));
                }
            }
        }
        Ok(None)
    }

    /// Puts back in their repos the commits whose operations were lost.
    fn recover_commits(&self, task: &Task) -> Result<Vec<CommitId>> {
        let packs = &self.objects().packs;
        let mut orphans = HashSet::new();
        for pack in packs.list()? {
            for slot in packs.scan(pack)?.0.iter().flat_map(|(_, slots)| slots) {
                let id = CommitId(slot.id);
                if slot.kind == Kind::Commit
                    && !self.is_thinned(id)?
                    && Self::repos_with(self.records(), id)?.is_empty()
                {
                    orphans.extend(
                        unless_damaged(self.read_commit(id))?
                            .map(|commit| (commit.generation, id, commit.parents)),
                    );
                }
            }
        }
        let mut orphans = Vec::from_iter(orphans);
        orphans.sort();
        let intent = Intent::new("repair", None, "recover commits");
        self.records().transact(task, intent, |transaction| {
            // Their data is unchecked, so they join at an epoch that has passed.
            self.advance_epoch(transaction)?;
            for (key, id) in transaction.list(&REFS, b"")? {
                let Some((repo, ..)) = split_ref_key(&key) else { continue };
                for step in self.ancestry(task, vec![id])? {
                    if Self::member(transaction, repo, step.id)?.is_none() {
                        Self::enrol(transaction, repo, step.id, Role::Normal, 0, Added::default())?;
                    }
                }
            }
            let mut recovered = Vec::new();
            for (_, id, parents) in orphans {
                if Self::repos_with(transaction, id)?.is_empty() {
                    let repos = parents
                        .first()
                        .map(|parent| Self::repos_with(transaction, *parent))
                        .transpose()?;
                    let repo = repos.and_then(|repos| repos.into_iter().next());
                    Self::enrol(
                        transaction,
                        repo.as_deref().unwrap_or("recovered"),
                        id,
                        Role::Normal,
                        0,
                        Added::default(),
                    )?;
                    recovered.push((repo.unwrap_or("recovered".into()), id));
                }
            }
            // Each gets a branch, unless another of them leads to it.
            let parents = recovered.iter().map(|(_, id)| Ok(self.read_commit(*id)?.parents));
            let parents: HashSet<_> =
                parents.collect::<Result<Vec<_>>>()?.concat().into_iter().collect();
            for (repo, id) in recovered.iter().filter(|(_, id)| !parents.contains(id)) {
                let name = format!("recovered/{}", id.short());
                self.set_ref(transaction, repo, crate::history::RefKind::Branch, &name, *id)?;
            }
            Ok(recovered.into_iter().map(|(_, id)| id).collect())
        })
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

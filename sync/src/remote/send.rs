//! Choosing what a push or a bundle carries, and making packs of it.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use sbx_store::content::walk::{Levels, Link};
use sbx_store::history::{Held, Thinning};
use sbx_store::objects::{CommitId, Kind, ObjectId, PAGE_BYTES};
use sbx_store::storage::frame::{self, Frame, ShortId};
use sbx_store::storage::packs::Location;
use sbx_store::storage::{ObjectStore, Objects};
use sbx_store::{Result, Store, Task};

use super::check::checked_sizes;
use super::lazy::{prefetch_objects, remote_position};
use super::packer::{Class, Frames, PACK_BYTES, Packer};

/// Objects that are not in the packs go this many to a parcel.
const LOOSE_OBJECTS: usize = 512;

type Wanted = Vec<(ObjectId, Kind)>;

/// Some commits, and the objects of theirs that the receiver lacks.
pub(super) struct Shipment {
    pub objects: HashMap<ShortId, (ObjectId, Kind)>,
    pub thinned: BTreeMap<CommitId, Thinning>,
    _held: Vec<Held>,
}

/// What goes into one pack, by the local frame that it lies in.
#[derive(Default)]
pub(super) struct Parcel {
    parts: Vec<(Option<Location>, Wanted)>,
    pub stored_bytes: u64,
}

impl Shipment {
    pub fn gather(
        store: &Store,
        task: &Task,
        commits: &[CommitId],
        receiver_has: impl Fn(ObjectId) -> bool,
    ) -> Result<Self> {
        let (mut thinned, mut held) = (BTreeMap::new(), Vec::new());
        for &id in commits {
            // Held first: a commit thinned in between is then sent whole, and fails if it cannot be.
            let (holding, thinning) = (store.hold(id), store.thinning(id)?);
            let holding = match &thinning {
                Some(Thinning { remains: None, .. }) => None,
                Some(_) => Some(store.hold(id)?),
                None => Some(holding?),
            };
            held.extend(holding);
            thinned.extend(thinning.map(|thinning| (id, thinning)));
        }
        let roots = held.iter().flat_map(|commit| Link::of_commit(commit)).collect();
        let mut objects = Self::of_trees(store, task, roots, receiver_has)?.objects;
        objects.extend(commits.iter().map(|id| (frame::short(id.0), (id.0, Kind::Commit))));
        Ok(Self { objects, thinned, _held: held })
    }

    /// The caller keeps them from being collected.
    pub fn of_trees(
        store: &Store,
        task: &Task,
        roots: Vec<Link>,
        receiver_has: impl Fn(ObjectId) -> bool,
    ) -> Result<Self> {
        task.begin("counting", 0);
        let mut objects = HashMap::new();
        let prefetch = |ids| prefetch_objects(store, task, ids);
        Levels { prefetch: &prefetch, ..Levels::new(task, store.objects().as_ref()) }.walk(
            roots,
            |link| {
                let (id, kind) = link.object();
                let is_new = !receiver_has(id);
                if is_new {
                    objects.insert(frame::short(id), (id, kind));
                }
                Ok(is_new)
            },
        )?;
        Ok(Self { objects, thinned: BTreeMap::new(), _held: Vec::new() })
    }

    /// Roughly: the frames that it lies in, and a page for each object that is not here.
    pub fn stored_bytes(&self, store: &Store) -> Result<u64> {
        let (mut frames, mut bytes) = (HashSet::new(), 0);
        for id in self.objects.keys() {
            bytes += match store.objects().packs.locate(*id)? {
                Some(placement) if frames.insert(placement.frame) => placement.frame.len,
                Some(_) => 0,
                None => PAGE_BYTES,
            };
        }
        Ok(bytes as u64)
    }
}

/// Cuts objects into parcels, and builds each. Safe to use from many threads.
pub(super) struct Sender<'a> {
    objects: &'a ObjectStore,
    task: &'a Task,
    pub parcels: Vec<Parcel>,
    /// The objects to be sent that are stored whole, and so are sent whole.
    whole: HashSet<ShortId>,
}

impl<'a> Sender<'a> {
    pub fn new(
        store: &'a Store,
        task: &'a Task,
        wanted: impl Iterator<Item = (ObjectId, Kind)>,
    ) -> Result<Self> {
        let objects = store.objects().as_ref();
        let mut sender = Self { objects, task, parcels: Vec::new(), whole: Default::default() };
        let (mut by_frame, mut loose) = (BTreeMap::<_, Wanted>::new(), Vec::new());
        for (id, kind) in wanted {
            task.check()?;
            let Some(placement) = objects.packs.locate(frame::short(id))? else {
                loose.push((id, kind));
                continue;
            };
            sender.whole.extend((!placement.is_delta).then(|| frame::short(id)));
            by_frame
                .entry((Class::of(kind) == Class::Data, placement.frame))
                .or_default()
                .push((id, kind));
        }
        prefetch_objects(store, task, loose.iter().map(|(id, _)| frame::short(*id)).collect())?;
        for ((_, at), wanted) in by_frame {
            if sender.parcels.last().is_none_or(|parcel| parcel.stored_bytes >= PACK_BYTES) {
                sender.parcels.push(Parcel::default());
            }
            if let Some(parcel) = sender.parcels.last_mut() {
                parcel.stored_bytes += at.len as u64;
                parcel.parts.push((Some(at), wanted));
            }
        }
        loose.sort_by_key(|(id, kind)| (Class::of(*kind), remote_position(store, *id)));
        let loose = loose
            .chunks(LOOSE_OBJECTS)
            .map(|wanted| Parcel { parts: vec![(None, wanted.to_vec())], stored_bytes: 0 });
        sender.parcels.extend(loose);
        Ok(sender)
    }

    pub fn stored_bytes(&self) -> u64 {
        self.parcels.iter().map(|parcel| parcel.stored_bytes).sum()
    }

    /// Every object is checked on its way out. A delta stays one only if its base goes too, or
    /// `receiver_has_whole` it: any other base may be another repo's.
    pub fn build(
        &self,
        parcel: &Parcel,
        receiver_has_whole: &dyn Fn(ShortId) -> bool,
    ) -> Result<Frames> {
        let mut packer = Packer::default();
        for (at, wanted) in &parcel.parts {
            self.task.check()?;
            let mut left: HashMap<_, _> = wanted.iter().copied().collect();
            // A frame that has moved or is damaged leaves its objects to be read one by one.
            if let Some((raw, frame)) = at.and_then(|at| self.read(at)) {
                let stands = |base| self.whole.contains(&base) || receiver_has_whole(base);
                let mut slots = Vec::from_iter(frame.slots.iter().filter(|slot| {
                    left.get(&slot.id) == Some(&slot.kind) && slot.base.is_none_or(stands)
                }));
                let mut sizes = checked_sizes(self.objects, &frame, &slots).into_iter();
                slots.retain(|slot| {
                    sizes.next().flatten().is_some() && left.remove(&slot.id).is_some()
                });
                packer.take(&raw, &frame, &slots)?;
                for slot in &frame.slots {
                    if let Some(kind) = left.remove(&slot.id) {
                        packer.add_whole(slot.id, kind, &self.objects.get(slot.id, kind)?)?;
                    }
                }
            }
            for &(id, kind) in wanted.iter().filter(|(id, _)| left.contains_key(id)) {
                packer.add_whole(id, kind, &self.objects.get(id, kind)?)?;
            }
        }
        packer.finish()
    }

    fn read(&self, at: Location) -> Option<(Bytes, Frame)> {
        let raw = self.objects.packs.read(at).ok()?;
        let frame = Frame::decode(&raw).ok()?;
        Some((raw.into(), frame))
    }
}

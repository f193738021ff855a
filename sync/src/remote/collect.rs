//! `gc --remote`: find what refs and leases reach, repack it, retire the rest in a manifest, and
//! delete what has been retired for long enough.
//!
//! A push that lands meanwhile takes the manifest's number, and the search starts again. A push that
//! lands afterwards sees a new epoch, and works out again what the remote has.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sbx_store::content::walk::{Levels, Link};
use sbx_store::history::Thinning;
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::{Result, Store, Task, parallel};

use super::bucket::Listed;
use super::catalog::{Catalog, Entry, FrameAt, Listing};
use super::graph::ancestry;
use super::lazy::is_borrowing;
use super::lease::after_contact;
use super::manifest::check_conditions;
use super::names::Name;
use super::packer::{PACK_BYTES, PackTables, Packer, UPLOADS};
use super::peer::{Peer, View};
use super::reader::{Reader, Reading};
use super::registry::{connect, lock_remote, remote};
use super::{Credentials, RemoteError, Traffic};

/// How long a file is left alone: an unlisted one before it is retired, and then before it is deleted.
const GRACE: Duration = Duration::from_secs(86_400);
const ATTEMPTS: usize = 20;
/// A pack is rewritten when less than this many hundredths of it are in use.
const MIN_USE: u64 = 75;
const SMALL_PACK_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct CollectOptions {
    pub remote: Option<String>,
    /// Waive the grace period, and leave no unused byte. Leases still hold.
    pub now: bool,
    pub dry_run: bool,
    pub credentials: Credentials,
}

#[derive(Clone, Debug, Default)]
pub struct Collected {
    pub remote: String,
    pub commits: u64,
    /// The packs' bytes that refs and leases reach.
    pub live_bytes: u64,
    /// Written again in new packs.
    pub repacked_bytes: u64,
    /// Waiting for the grace period to pass.
    pub retired_bytes: u64,
    pub deleted_bytes: u64,
    pub traffic: Traffic,
}

struct Collecting<'a> {
    store: &'a Store,
    task: &'a Task,
    peer: &'a Peer,
    options: &'a CollectOptions,
    /// New packs from attempts that lost to a push, and the epoch that they are good for.
    repacked: (Name, Listing),
}

pub fn collect_remote(
    store: &Store,
    task: &Task,
    repo: &str,
    options: &CollectOptions,
) -> Result<Collected> {
    let remote = remote(store, task, repo, options.remote.as_deref())?;
    let _guard = lock_remote(store, task, &remote.address)?;
    let peer = connect(store, &remote.address, &options.credentials)?;
    let mut collecting =
        Collecting { store, task, peer: &peer, options, repacked: Default::default() };
    let collected = parallel::run(|| {
        for _ in 0..ATTEMPTS {
            if let Some(collected) = peer.with_view(task, |view| collecting.attempt(view))? {
                return Ok(collected);
            }
        }
        Err(peer.contended())
    });
    if !is_borrowing(store, &remote.address)? {
        peer.folder.remove("frames");
    }
    Ok(Collected { remote: remote.name, traffic: peer.bucket.traffic(), ..collected? })
}

impl Collecting<'_> {
    fn attempt(&mut self, view: &View) -> Result<Option<Collected>> {
        let Self { task, peer, options, .. } = *self;
        if view.manifest.number == 0 {
            return Ok(Some(Collected::default()));
        }
        if self.repacked.0 != view.manifest.epoch {
            self.repacked = (view.manifest.epoch, Listing::default());
        }
        let (reader, (leased, expired)) = (peer.reader(&view.catalog), peer.leases(task)?);
        let (mut live, commits) = self.mark(view, &reader, leased)?;
        let mut collected = Collected {
            commits,
            live_bytes: used_bytes(&live).values().sum(),
            ..Collected::default()
        };
        let rewritten = self.choose(&live);
        let moving = |entry: &Entry| rewritten.contains(&entry.frame.pack);
        collected.repacked_bytes = used_bytes(&live)
            .iter()
            .filter(|(pack, _)| rewritten.contains(pack))
            .map(|(_, bytes)| bytes)
            .sum();
        let mut next = View { manifest: view.manifest.successor()?, catalog: view.catalog.clone() };
        let is_tidy = rewritten.is_empty()
            && view.catalog.0.len() <= 1
            && live.entries == view.catalog.listing().entries;
        if options.dry_run {
            live.entries.retain(|_, entry| !moving(entry));
        } else if !is_tidy {
            self.repack(&reader, &mut live, &rewritten)?;
            let index = live.encode()?;
            peer.bucket.put(task, &index.name.index_file(), index.bytes.clone())?;
            next.catalog = Catalog(vec![Arc::new(index)]);
        }
        next.manifest.indexes = next.catalog.0.iter().map(|index| index.name).collect();
        let packs = live
            .entries
            .values()
            .map(|entry| entry.frame.pack)
            .collect::<HashSet<_>>()
            .into_iter()
            .map(Name::pack_file);
        let kept: HashSet<_> =
            packs.chain(next.manifest.indexes.iter().map(|name| name.index_file())).collect();
        let unused = self.retire(view, &mut next, &kept)?;
        let oldest =
            Timestamp::now().minus(if options.now { Duration::ZERO } else { GRACE }).seconds;
        let (doomed, waiting): (Vec<_>, Vec<_>) = unused
            .into_iter()
            .partition(|listed| options.now || next.manifest.retired[&listed.file] <= oldest);
        collected.deleted_bytes = doomed.iter().map(|listed| listed.bytes).sum();
        collected.retired_bytes = waiting.iter().map(|listed| listed.bytes).sum();
        if options.dry_run {
            return Ok(Some(collected));
        }
        if !is_tidy || next.manifest.retired != view.manifest.retired {
            next.manifest.epoch = Name::random()?;
            check_conditions(&peer.bucket, task, peer.folder.read("probed").is_some())?;
            if !next.manifest.publish(&peer.bucket, task)? {
                return Ok(None);
            }
            peer.folder.keep(&next)?;
            after_contact(self.store, task, peer, &next, &options.credentials);
        }
        task.begin("deleting", 0);
        peer.bucket.delete(
            task,
            &doomed.into_iter().map(|listed| listed.file).chain(expired).collect::<Vec<_>>(),
        )?;
        Ok(Some(collected))
    }

    /// The entries that are in use, and the number of commits.
    fn mark(&self, view: &View, reader: &Reader, leased: Vec<CommitId>) -> Result<(Listing, u64)> {
        let (task, catalog) = (self.task, &view.catalog);
        task.begin("counting", 0);
        let reading = Reading { reader, task, local: Some(self.store.objects()) };
        reading.prefetch(catalog.commits().map(|(id, _)| id))?;
        let tips = view.manifest.tips().chain(leased.into_iter().filter(|id| catalog.has(id.0)));
        let commits = ancestry(task, &reading, tips, |_| Ok(false))?;
        let (mut live, mut roots) =
            (Listing { packs: catalog.packs(), ..Listing::default() }, Vec::new());
        let entry = |id| catalog.find(frame::short(id)).ok_or_else(|| reader.lacks(id));
        let notes = catalog.notes().into_iter().filter(|(id, _)| commits.contains_key(id));
        live.notes.extend(notes.map(|(id, notes)| (id, notes.clone())));
        for (&id, commit) in &commits {
            live.add(frame::short(id.0), entry(id.0)?);
            live.thinned.extend(catalog.thinning(id).map(|thinning| (id, thinning.clone())));
            match catalog.thinning(id) {
                None => roots.extend(Link::roots(&commit.tree)),
                Some(Thinning { remains: None, .. }) => {}
                Some(thinning) => {
                    roots.extend(Link::roots(&thinning.apply(id, commit.clone())?.tree))
                }
            }
        }
        Levels { prefetch: &|ids| reading.prefetch(ids), ..Levels::new(task, &reading) }.walk(
            roots,
            |link| {
                live.add(link.short_id(), Entry { is_bare: false, ..entry(link.object().0)? });
                Ok(true)
            },
        )?;
        // Only a delta's own frame says what it stands on. Whole copies alone can be bases, so with
        // none of them unused there is no need to look.
        if catalog
            .listing()
            .entries
            .iter()
            .any(|(id, entry)| !entry.is_delta && !live.entries.contains_key(id))
        {
            let bases = Mutex::new(HashSet::new());
            let frames =
                live.entries.values().filter(|entry| entry.is_delta).map(|entry| entry.frame);
            reader.frames(task, frames, |fetched| {
                reader.keep(&fetched);
                let is_live = |id| {
                    live.entries
                        .get(&frame::short(id))
                        .is_some_and(|entry| entry.frame == fetched.at)
                };
                bases.lock().extend(
                    fetched
                        .frame
                        .slots
                        .iter()
                        .filter(|slot| is_live(slot.id))
                        .filter_map(|slot| slot.base),
                );
                Ok(())
            })?;
            for base in bases.into_inner() {
                live.add(
                    base,
                    Entry {
                        frame: reader.base_frame(base)?,
                        is_delta: false,
                        is_commit: false,
                        is_bare: true,
                    },
                );
            }
        }
        Ok((live, commits.len() as u64))
    }

    /// The packs to write again: those with much waste, and small ones if there are several.
    fn choose(&self, live: &Listing) -> HashSet<Name> {
        let size = |pack: &Name| live.packs[pack].last().map_or(0, |frame| frame.end());
        let min_use = if self.options.now { 100 } else { MIN_USE };
        let used = used_bytes(live);
        let small = used.keys().filter(|pack| size(pack) < SMALL_PACK_BYTES).count();
        let is_due = |pack: &Name, bytes: u64| {
            bytes * 100 < size(pack) * min_use || (small > 1 && size(pack) < SMALL_PACK_BYTES)
        };
        used.iter().filter(|(pack, bytes)| is_due(pack, **bytes)).map(|(pack, _)| *pack).collect()
    }

    /// Moves the entries that lie in `rewritten` to new packs.
    fn repack(
        &mut self,
        reader: &Reader,
        live: &mut Listing,
        rewritten: &HashSet<Name>,
    ) -> Result<()> {
        let (task, peer, repacked) = (self.task, self.peer, &mut self.repacked.1);
        let mut frames = BTreeMap::<FrameAt, HashSet<ShortId>>::new();
        for (id, entry) in
            live.entries.iter().filter(|(_, entry)| rewritten.contains(&entry.frame.pack))
        {
            // A delta that was moved before may stand on a base that nothing keeps now.
            if entry.is_delta || repacked.entries.get(id).is_none_or(|moved| moved.is_delta) {
                repacked.entries.remove(id);
                frames.entry(entry.frame).or_default().insert(*id);
            }
        }
        let (mut parcels, mut bytes) = (Vec::<Vec<FrameAt>>::new(), PACK_BYTES);
        for (at, ids) in &frames {
            if bytes >= PACK_BYTES {
                parcels.push(Vec::new());
                bytes = 0;
            }
            bytes += share(*at, ids.len() as u64);
            parcels.last_mut().into_iter().for_each(|parcel| parcel.push(*at));
        }
        task.begin("repacking", 0);
        let packs = fan_out(&parcels, UPLOADS / 2, |parcel| {
            let fetched = Mutex::new(BTreeMap::new());
            reader.frames(task, parcel.iter().copied(), |frame| {
                fetched.lock().insert(frame.at, frame);
                Ok(())
            })?;
            let mut packer = Packer::default();
            for (at, fetched) in fetched.into_inner() {
                let slots: Vec<_> = fetched
                    .frame
                    .slots
                    .iter()
                    .filter(|slot| frames[&at].contains(&frame::short(slot.id)))
                    .collect();
                packer.take(&fetched.raw, &fetched.frame, &slots)?;
            }
            let mut tables = PackTables::new(Name::random()?);
            let bytes = tables.append(packer.finish()?);
            peer.bucket.put(task, &tables.name.pack_file(), bytes)?;
            task.advance(tables.len(), 0).map(|()| tables)
        })?;
        packs.iter().for_each(|pack| pack.list(repacked));
        live.packs.extend(repacked.packs.clone());
        for (id, entry) in
            live.entries.iter_mut().filter(|(_, entry)| rewritten.contains(&entry.frame.pack))
        {
            let moved = repacked.entries.get(id).filter(|moved| moved.is_delta == entry.is_delta);
            let lacking = || {
                RemoteError::damaged(&reader.origin, "a frame lacks an object that the index lists")
            };
            entry.frame = moved.ok_or_else(lacking)?.frame;
        }
        Ok(())
    }

    /// Sets the retired files of `next`, and returns them.
    fn retire(&self, view: &View, next: &mut View, kept: &HashSet<String>) -> Result<Vec<Listed>> {
        let now = Timestamp::now();
        let packs = view.catalog.packs().into_keys().map(Name::pack_file);
        let was_listed: HashSet<_> =
            packs.chain(view.manifest.indexes.iter().map(|name| name.index_file())).collect();
        let mut unused = Vec::new();
        for folder in ["packs", "indexes", "probes"] {
            let mut files = self.peer.bucket.list(self.task, folder)?;
            files.retain(|Listed { file, modified, .. }| {
                // A young file that no manifest lists may be part of a push under way.
                let is_settled = self.options.now
                    || *modified <= now.minus(GRACE).seconds
                    || was_listed.contains(file)
                    || view.manifest.retired.contains_key(file);
                is_settled
                    && !kept.contains(file)
                    && file.split_once('/').and_then(|(_, name)| Name::parse(name)).is_some()
            });
            unused.extend(files);
        }
        let since = |file: &String| view.manifest.retired.get(file).copied().unwrap_or(now.seconds);
        next.manifest.retired =
            unused.iter().map(|listed| (listed.file.clone(), since(&listed.file))).collect();
        Ok(unused)
    }
}

/// A frame's bytes are taken to be shared evenly by its objects.
fn share(frame: FrameAt, objects: u64) -> u64 {
    u64::from(frame.len) * objects / u64::from(frame.objects).max(objects).max(1)
}

fn used_bytes(live: &Listing) -> HashMap<Name, u64> {
    let (mut objects, mut packs) = (HashMap::<FrameAt, u64>::new(), HashMap::new());
    live.entries.values().for_each(|entry| *objects.entry(entry.frame).or_default() += 1);
    objects
        .into_iter()
        .for_each(|(frame, count)| *packs.entry(frame.pack).or_default() += share(frame, count));
    packs
}

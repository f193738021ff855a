//! `gc --remote`: find what refs and leases reach, repack it, retire the rest in a manifest, and
//! delete what has been retired for long enough.
//!
//! A push that lands meanwhile takes the manifest's number, and the search starts again. A push that
//! lands afterwards sees a new epoch, and works out again what the remote has.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sbx_store::content::walk::{Levels, Link};
use sbx_store::objects::{Commit, CommitId, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::{Result, Store, Task, parallel};

use super::backend::Listed;
use super::catalog::{Catalog, Entry, FrameAt, Listing};
use super::graph::{ancestry, roots_as};
use super::lazy::{is_borrowing, is_pool_borrowed};
use super::lease::{Leases, after_contact, refresh_lease};
use super::manifest::Manifest;
use super::names::Name;
use super::packer::{PACK_BYTES, PackTables, Packer, UPLOADS};
use super::peer::{Peer, Reach, View};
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
    /// Waive the grace period and the undo window, and leave no unused byte. Leases still hold.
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

pub(super) struct Collecting<'a> {
    store: &'a Store,
    task: &'a Task,
    peer: &'a Peer,
    options: &'a CollectOptions,
    /// New packs from attempts that lost to a push, and the epoch that they are good for.
    repacked: (Name, Listing),
    /// The chunks of a purge, which stay neither as bases nor under a lease.
    erased: BTreeSet<ShortId>,
    /// Where some of them are all the same.
    pub unerased: BTreeSet<String>,
}

/// What is in use.
struct Marked {
    live: Listing,
    commits: u64,
    /// Packs with deltas that are listed as whole, and have yet to be made so.
    unsettled: HashSet<Name>,
}

pub fn collect_remote(
    store: &Store,
    task: &Task,
    repo: &str,
    options: &CollectOptions,
) -> Result<Collected> {
    let remote = remote(store, task, repo, options.remote.as_deref())?;
    let _guard = lock_remote(store, task, &remote.address)?;
    let peer = connect(store, task, &remote.address, &options.credentials)?;
    let collected = Collecting::new(store, task, &peer, options, BTreeSet::new()).run();
    if !is_borrowing(store, &remote.address)? {
        peer.folder.forget_frames(!is_pool_borrowed(store, &remote.address)?);
    }
    Ok(Collected { remote: remote.name, traffic: peer.traffic(), ..collected? })
}

impl<'a> Collecting<'a> {
    pub fn new(
        store: &'a Store,
        task: &'a Task,
        peer: &'a Peer,
        options: &'a CollectOptions,
        erased: BTreeSet<ShortId>,
    ) -> Self {
        Self {
            store,
            task,
            peer,
            options,
            repacked: Default::default(),
            erased,
            unerased: BTreeSet::new(),
        }
    }

    pub fn run(&mut self) -> Result<Collected> {
        let Self { task, peer, .. } = *self;
        parallel::run(|| {
            for _ in 0..ATTEMPTS {
                if let Some(collected) =
                    peer.with_view(task, Reach::Everything, |view| self.attempt(view))?
                {
                    return Ok(collected);
                }
            }
            Err(peer.contended())
        })
    }

    fn attempt(&mut self, view: &View) -> Result<Option<Collected>> {
        let Self { store, task, peer, options, .. } = *self;
        if view.manifest.number == 0 {
            return Ok(Some(Collected::default()));
        }
        if self.repacked.0 != view.manifest.epoch {
            self.repacked = (view.manifest.epoch, Listing::default());
        }
        if !options.dry_run {
            refresh_lease(store, task, peer, view)?;
        }
        let (mut next, reader, leases) =
            (view.successor()?, peer.reader(&view.catalog), peer.leases(task)?);
        // At once, since their stores may come back and write them again.
        if !options.dry_run {
            peer.bucket.delete(task, &leases.expired)?;
        }
        if options.now && self.erased.is_empty() {
            (next.manifest.jumps, next.manifest.jump_files) = Default::default();
        }
        let Marked { mut live, commits, unsettled } =
            self.mark(&next.manifest, &reader, &leases)?;
        let used = used_bytes(&live);
        let leaving = self.bases_to_leave(&view.manifest, &used)?;
        let is_left =
            |pack: Name| peer.bucket.base_of(pack).is_some_and(|base| leaving.contains(&base));
        let mut rewritten = self.choose(&live, &used);
        rewritten.extend(used.keys().copied().filter(|pack| is_left(*pack)).chain(unsettled));
        let mut collected = Collected {
            commits,
            live_bytes: used.values().sum(),
            repacked_bytes: rewritten.iter().map(|pack| used[pack]).sum(),
            ..Collected::default()
        };
        match view.catalog.base.as_ref().zip(view.manifest.base) {
            Some((index, reference))
                if index.is_worth_keeping(&live.entries)
                    && !leaving.contains(&reference.base)
                    && !index
                        .packs()
                        .any(|(pack, _)| is_left(pack) || rewritten.contains(&pack)) =>
            {
                index.take_from(&mut live.entries);
            }
            _ => next.drop_reference(),
        }
        let is_tidy = rewritten.is_empty()
            && view.catalog.hot.len().max(view.catalog.cold.len()) <= 1
            && next.manifest.base == view.manifest.base
            && live.entries == Catalog { base: None, ..view.catalog.clone() }.listing().entries;
        if options.dry_run {
            live.entries.retain(|_, entry| !rewritten.contains(&entry.frame.pack));
        } else if !is_tidy {
            self.repack(&reader, &mut live, &rewritten)?;
            let index = Arc::new(live.encode()?);
            next.replace_indexes(Arc::clone(&index));
            if !peer.split(store, task, &mut next)? {
                peer.bucket.put(task, &index.name.index_file(), index.bytes.clone())?;
            }
            next.name_indexes();
        }
        let mut packs: HashSet<_> = live.entries.values().map(|entry| entry.frame.pack).collect();
        // A split may have listed more of a base than is in use.
        let listed =
            Catalog::of(next.catalog.indexes().filter(|_| !options.dry_run).cloned().collect());
        packs.extend(listed.packs().into_keys());
        packs
            .extend(next.catalog.base.iter().flat_map(|index| index.packs()).map(|(pack, _)| pack));
        let bases = packs.iter().filter_map(|pack| pack.base());
        let bases = HashSet::<_>::from_iter(bases.chain(next.manifest.base.map(|it| it.base)));
        next.manifest.pins.retain(|pin| pin.base().is_some_and(|base| bases.contains(&base)));
        let kept = files_of(&next.manifest, packs);
        let unused = self.retire(view, &mut next, &kept)?;
        let oldest =
            Timestamp::now().minus(if options.now { Duration::ZERO } else { GRACE }).seconds;
        let (doomed, waiting): (Vec<_>, Vec<_>) = unused
            .into_iter()
            .partition(|listed| options.now || next.manifest.retired[&listed.file] <= oldest);
        collected.retired_bytes = self.bytes_freed_by(&waiting)?;
        if options.dry_run {
            return Ok(Some(Collected {
                deleted_bytes: self.bytes_freed_by(&doomed)?,
                ..collected
            }));
        }
        let (old, new) = (&view.manifest, &next.manifest);
        if !is_tidy
            || (&new.retired, &new.pins, &new.jumps, &new.jump_files)
                != (&old.retired, &old.pins, &old.jumps, &old.jump_files)
        {
            next.manifest.epoch = Name::random()?;
            if !peer.publish(store, task, &mut next)? {
                return Ok(None);
            }
            after_contact(store, task, peer, &next, &options.credentials);
        }
        task.begin("deleting", 0);
        let mut files = Vec::new();
        for Listed { file, bytes, .. } in doomed {
            collected.deleted_bytes += bytes;
            match pin_in(&file) {
                Some(pin) => collected.deleted_bytes += peer.unpin(task, pin)?,
                None => files.push(file),
            }
        }
        peer.bucket.delete(task, &files)?;
        if let left @ 1.. =
            self.erased.iter().filter(|id| next.catalog.find(**id).is_some()).count()
        {
            self.unerased.insert(format!(
                "{left} piece(s) stay on the remote: other files hold the same bytes, or a push has just added them again"
            ));
        }
        Ok(Some(collected))
    }

    /// A base goes with the last of its pins.
    fn bytes_freed_by(&self, files: &[Listed]) -> Result<u64> {
        let pins = HashSet::<_>::from_iter(files.iter().filter_map(|listed| pin_in(&listed.file)));
        let size = |files: &[Listed]| files.iter().map(|listed| listed.bytes).sum::<u64>();
        let mut bytes = size(files);
        for base in BTreeSet::from_iter(pins.iter().filter_map(|pin| pin.base())) {
            if self.peer.pins(self.task, base)?.iter().all(|pin| pins.contains(pin)) {
                bytes += size(&self.peer.bucket.list(self.task, &format!("bases/{base}"))?);
            }
        }
        Ok(bytes)
    }

    fn mark(&self, manifest: &Manifest, reader: &Reader, leases: &Leases) -> Result<Marked> {
        let (task, catalog) = (self.task, &reader.catalog);
        task.begin("counting", 0);
        let reading = Reading { reader, task, local: Some(self.store.objects()) };
        reading.prefetch(catalog.commits().map(|(id, _)| id))?;
        let left = self.peer.jumps(task, manifest)?.into_iter().map(|jump| jump.from.0);
        let others = left.chain(leases.tips.iter().copied()).filter(|id| catalog.has(id.0));
        let commits = ancestry(task, &reading, manifest.tips().chain(others), |_| Ok(false))?;
        let (mut live, mut roots) =
            (Listing { packs: catalog.packs(), ..Listing::default() }, Vec::new());
        let entry = |id| catalog.find(frame::short(id)).ok_or_else(|| reader.lacks(id));
        let notes = catalog.notes().into_iter().filter(|(id, _)| commits.contains_key(id));
        live.notes.extend(notes.map(|(id, notes)| (id, notes.clone())));
        for (&id, commit) in &commits {
            live.add(frame::short(id.0), entry(id.0)?);
            live.thinned.extend(catalog.thinning(id).map(|thinning| (id, thinning.clone())));
            roots.extend(roots_as(id, commit, catalog.thinning(id))?);
        }
        Levels { prefetch: &|ids| reading.prefetch(ids), ..Levels::new(task, &reading) }.walk(
            roots,
            |link| {
                live.add(link.short_id(), Entry { is_bare: false, ..entry(link.object().0)? });
                Ok(true)
            },
        )?;
        self.mark_leased(&reading, leases, &commits, &mut live)?;
        let unsettled = self.mark_bases(reader, &mut live)?;
        Ok(Marked { live, commits: commits.len() as u64, unsettled })
    }

    /// Keeps what is left of the trees that were thinned here, and that a store still reads.
    fn mark_leased(
        &self,
        reading: &Reading,
        leases: &Leases,
        commits: &HashMap<CommitId, Commit>,
        live: &mut Listing,
    ) -> Result<()> {
        let (catalog, mut roots) = (&reading.reader.catalog, Vec::new());
        for (id, form) in leases.trees(self.task, reading)? {
            if let Some(commit) = commits.get(&id).filter(|_| catalog.thinning(id) != form.as_ref())
            {
                roots.extend(roots_as(id, commit, form.as_ref())?);
            }
        }
        let (promised, others): (Vec<Link>, _) =
            roots.into_iter().partition(|it| catalog.has(it.object().0));
        for (roots, mut is_whole) in [(promised, true), (others, false)] {
            let mut kept = Vec::new();
            let levels = Levels {
                prefetch: &|ids| reading.prefetch(ids),
                ..Levels::new(self.task, reading)
            };
            levels.walk(roots, |link| {
                let id = link.short_id();
                if live.entries.contains_key(&id) {
                    return Ok(false);
                }
                let entry = catalog.find(id).filter(|_| !self.erased.contains(&id));
                is_whole &= entry.is_some();
                kept.extend(entry.map(|entry| (id, entry)));
                Ok(entry.is_some())
            })?;
            kept.into_iter()
                .for_each(|(id, entry)| live.add(id, Entry { is_bare: !is_whole, ..entry }));
        }
        Ok(())
    }

    fn mark_bases(&self, reader: &Reader, live: &mut Listing) -> Result<HashSet<Name>> {
        // Whole copies alone can be bases, so with none of them unused there is no need to look.
        let mut entries = reader.catalog.indexes().flat_map(|index| index.entries());
        let mut unsettled = HashSet::new();
        if !entries.any(|(id, entry)| !entry.is_delta && !live.entries.contains_key(&id)) {
            return Ok(unsettled);
        }
        for (id, base) in reader.deltas(self.task, &live.entries)? {
            if !self.erased.contains(&base) || live.entries.contains_key(&base) {
                let frame = reader.base_frame(base)?;
                live.add(base, Entry { frame, is_delta: false, is_commit: false, is_bare: true });
            } else if let Some(entry) = live.entries.get_mut(&id) {
                entry.is_delta = false;
                unsettled.insert(entry.frame.pack);
            }
        }
        Ok(unsettled)
    }

    /// The bases to copy the repo's data out of: those that hold something purged, and those that
    /// are more than half unused and that no other repo has.
    fn bases_to_leave(
        &mut self,
        manifest: &Manifest,
        used: &HashMap<Name, u64>,
    ) -> Result<HashSet<Name>> {
        let Self { task, peer, .. } = *self;
        let mut leaving = HashSet::new();
        for base in BTreeSet::from_iter(manifest.pins.iter().filter_map(|pin| pin.base())) {
            let is_alone = || {
                peer.pins(task, base).map(|pins| pins.iter().all(|it| manifest.pins.contains(it)))
            };
            if !self.erased.is_empty() && peer.may_hold(task, base, &self.erased)? {
                peer.close(task, base)?;
                leaving.insert(base);
                let others = "other repos on the remote share the data, which goes once it is purged from them too";
                self.unerased.extend((!is_alone()?).then(|| others.to_owned()));
                continue;
            }
            let packs = peer.bucket.packs(task, Some(base))?;
            let in_use: u64 = packs.iter().filter_map(|(pack, _)| used.get(pack)).sum();
            if 2 * in_use < packs.iter().map(|(_, bytes)| bytes).sum::<u64>() && is_alone()? {
                leaving.insert(base);
            }
        }
        Ok(leaving)
    }

    /// The repo's own packs to write again: those with much waste, and small ones if there are several.
    fn choose(&self, live: &Listing, used: &HashMap<Name, u64>) -> HashSet<Name> {
        let size = |pack: &Name| live.packs[pack].last().map_or(0, |frame| frame.end());
        let min_use = if self.options.now { 100 } else { MIN_USE };
        let mut used = used.clone();
        used.retain(|pack, _| self.peer.bucket.base_of(*pack).is_none());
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
                let (unsettled, slots): (Vec<_>, Vec<_>) = slots.into_iter().partition(|slot| {
                    slot.base.is_some() && !live.entries[&frame::short(slot.id)].is_delta
                });
                packer.take(&fetched.raw, &fetched.frame, &slots)?;
                for slot in unsettled {
                    packer.add_whole(
                        slot.id,
                        slot.kind,
                        &reader.get(task, slot.id, slot.kind, None)?,
                    )?;
                }
            }
            let mut tables = PackTables::new(Name::random()?);
            let bytes = tables.append(packer.finish()?);
            peer.bucket.put_pack(task, tables.name, bytes)?;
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
        let was_listed = files_of(&view.manifest, view.catalog.packs().into_keys());
        let mut unused = Vec::new();
        let pins = self.peer.address.repo.as_ref().map(|_| "pins");
        for folder in ["packs", "indexes", "probes", "jumps"].into_iter().chain(pins) {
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

fn pin_in(file: &str) -> Option<Name> {
    file.strip_prefix("pins/").and_then(Name::parse)
}

fn files_of(manifest: &Manifest, packs: impl IntoIterator<Item = Name>) -> HashSet<String> {
    let mut files: HashSet<_> = packs.into_iter().map(Name::pack_file).collect();
    files.extend(manifest.indexes.iter().map(|name| name.index_file()));
    files.extend(manifest.jump_files.keys().map(|name| name.jumps_file()));
    files.extend(manifest.pins.iter().map(|name| name.pin_file()));
    files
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

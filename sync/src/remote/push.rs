//! `push`: packs, then their index, then the next manifest.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use sbx_store::history::{Held, RefKind};
use sbx_store::objects::CommitId;
use sbx_store::parallel::fan_out;
use sbx_store::storage::{Intent, Lookup, frame};
use sbx_store::{Error, Result, Store, Task, parallel};

use super::bucket::Bucket;
use super::catalog::{Catalog, Entry, FrameAt, Index, Listing};
use super::graph::{ancestry, contains};
use super::lease::after_contact;
use super::manifest::{ATTEMPTS, Manifest, check_conditions};
use super::names::{Name, Tip};
use super::notes::{Outgoing, outgoing_notes};
use super::packer::UPLOADS;
use super::peer::{Peer, View};
use super::registry::{TRACKED, connect, lock_remote, remote, tracked_key};
use super::send::{Sender, Shipment};
use super::working_set::send_working_set;
use super::{Credentials, Moved, RemoteError, Transferred};

/// With more indexes than this, the newest are merged.
const INDEXES: usize = 12;

#[derive(Clone, Debug, Default)]
pub struct PushOptions {
    /// The repo's only remote, or `origin`, by default.
    pub remote: Option<String>,
    /// Every branch if there are none.
    pub branches: Vec<String>,
    /// Move a branch anywhere, provided that it is where this store last saw it.
    pub force_with_lease: bool,
    /// Remove these branches or tags from the remote instead.
    pub delete: bool,
    pub credentials: Credentials,
}

struct Pushing<'a> {
    store: &'a Store,
    task: &'a Task,
    repo: &'a str,
    remote: &'a str,
    peer: &'a Peer,
    options: &'a PushOptions,
    /// `None` to delete.
    tips: Vec<(String, Option<Held>)>,
}

/// What is uploaded and waits for a manifest.
#[derive(Default)]
struct Staged {
    index: Option<Arc<Index>>,
    commits: u64,
    /// Its entries take the place of others, whose copies are lost.
    mends: bool,
}

pub fn push(store: &Store, task: &Task, repo: &str, options: &PushOptions) -> Result<Transferred> {
    let mut names = options.branches.clone();
    if names.is_empty() && !options.delete {
        names.extend(
            store
                .refs(repo, RefKind::Branch, "", "", usize::MAX)?
                .into_iter()
                .map(|(name, _)| name),
        );
    }
    push_branches(store, task, repo, names, options)
}

/// With no `names`, tags and annotations still travel.
pub(super) fn push_branches(
    store: &Store,
    task: &Task,
    repo: &str,
    names: Vec<String>,
    options: &PushOptions,
) -> Result<Transferred> {
    let remote = remote(store, task, repo, options.remote.as_deref())?;
    let _guard = lock_remote(store, task, &remote.address)?;
    let tip = |name: &str| match store.read_ref(repo, RefKind::Branch, name)? {
        _ if options.delete => Ok(None),
        Some(id) => store.hold(id).map(Some),
        None => Err(Error::not_found("branch", name)),
    };
    let tips =
        names.into_iter().map(|name| tip(&name).map(|tip| (name, tip))).collect::<Result<_>>()?;
    Bucket::prepare(&remote.address)?;
    let peer = connect(store, &remote.address, &options.credentials)?;
    let pushing = Pushing { store, task, repo, remote: &remote.name, peer: &peer, options, tips };
    let (view, notes, mut pushed) = parallel::run(|| pushing.run())?;
    store.records().transact(
        task,
        Intent::new("push", Some(repo), &remote.name),
        |transaction| {
            for (name, tip) in &pushing.tips {
                let key = tracked_key(repo, &remote.name, name);
                transaction.remove(&TRACKED, &key);
                tip.iter().try_for_each(|tip| transaction.set(&TRACKED, &key, &tip.id))?;
            }
            notes.track(transaction, repo, &remote.name)
        },
    )?;
    after_contact(store, task, &peer, &view, &options.credentials);
    send_working_set(store, task, repo, &peer);
    pushed.traffic = peer.bucket.traffic();
    Ok(Transferred { remote: remote.name.clone(), ..pushed })
}

impl Pushing<'_> {
    fn run(&self) -> Result<(View, Outgoing, Transferred)> {
        let Self { task, peer, .. } = *self;
        let mut view = peer.view(task, &Catalog::default())?;
        let first = view.manifest.clone();
        let mut staged: Option<(_, Staged)> = None;
        for attempt in 0..ATTEMPTS {
            let mut next =
                View { manifest: view.manifest.successor()?, catalog: view.catalog.clone() };
            self.move_branches(&mut next.manifest, attempt > 0)?;
            // What was left out because the remote had it is safe until gc runs.
            let (_, ready) = match staged.take().filter(|(epoch, _)| *epoch == view.manifest.epoch)
            {
                Some(ready) => staged.insert(ready),
                None => staged.insert((view.manifest.epoch, self.stage(&view)?)),
            };
            let is_unchanged = |next: &Manifest| {
                (&next.branches, &next.tags) == (&view.manifest.branches, &view.manifest.tags)
            };
            match &ready.index {
                Some(index) if ready.mends => self.supersede(&mut next, index)?,
                Some(index) if !view.manifest.indexes.contains(&index.name) => {
                    next.catalog.0.push(Arc::clone(index));
                }
                _ => {}
            }
            self.add_tags(&mut next)?;
            let notes = self.add_notes(&mut next)?;
            if ready.mends || !is_unchanged(&next.manifest) || !notes.changed.is_empty() {
                self.check_server()?;
                self.merge_indexes(&mut next)?;
                if !next.manifest.publish(&peer.bucket, task)? {
                    view = peer.view(task, &next.catalog)?;
                    continue;
                }
                peer.folder.keep(&next)?;
                view = next;
            }
            ready
                .index
                .iter()
                .flat_map(|index| Catalog(vec![Arc::clone(index)]).packs())
                .for_each(|(name, _)| peer.forget_upload(name));
            let refs = self.moves(&first, &view.manifest);
            return Ok((
                view,
                notes,
                Transferred { refs, commits: ready.commits, ..Transferred::default() },
            ));
        }
        Err(peer.contended())
    }

    fn check_server(&self) -> Result<()> {
        let Peer { bucket, folder, .. } = self.peer;
        let checked = check_conditions(bucket, self.task, folder.read("probed").is_some());
        checked.inspect_err(|_| folder.remove("probed")).and_then(|()| folder.write("probed", b""))
    }

    fn move_branches(&self, manifest: &mut Manifest, is_retry: bool) -> Result<()> {
        let Self { store, repo, .. } = *self;
        for (name, tip) in &self.tips {
            let (remote, branch) = (self.remote.to_owned(), name.clone());
            let (theirs, ours) = (manifest.branch(name), tip.as_ref().map(|tip| tip.id));
            let is_as_seen = || {
                Ok::<_, Error>(
                    store.records().get(&TRACKED, &tracked_key(repo, self.remote, name))? == theirs,
                )
            };
            match (theirs, ours) {
                (None, None) if manifest.tags.remove(name).is_none() && !is_retry => {
                    return Err(RemoteError::NoBranch { remote, branch }.into());
                }
                (None, _) => {}
                (Some(at), Some(ours))
                    if Store::member(store.records(), repo, at)?.is_some()
                        && contains(store.objects().as_ref(), ours, at)? => {}
                (Some(at), Some(_)) if !self.options.force_with_lease => {
                    return Err(RemoteError::Behind { remote, branch, at }.into());
                }
                _ if !is_as_seen()? => {
                    return Err(RemoteError::StaleLease { remote, branch }.into());
                }
                _ => {}
            }
            manifest.branches.remove(name);
            manifest.branches.extend(ours.map(|id| (name.clone(), Tip(id))));
        }
        Ok(())
    }

    /// Tags go with the commits that they name.
    fn add_tags(&self, next: &mut View) -> Result<()> {
        if self.options.delete {
            return Ok(());
        }
        for (name, id) in self.store.refs(self.repo, RefKind::Tag, "", "", usize::MAX)? {
            if next.catalog.has(id.0)
                && next.manifest.tags.entry(name.clone()).or_insert(Tip(id)).0 != id
            {
                self.task
                    .warn(format!("the remote's tag {name:?} names another commit, and stays"));
            }
        }
        Ok(())
    }

    /// They get an index of their own, since they are merged anew after each lost race.
    fn add_notes(&self, next: &mut View) -> Result<Outgoing> {
        if self.options.delete {
            return Ok(Outgoing::default());
        }
        let notes = outgoing_notes(self.store, self.task, self.repo, self.remote, &next.catalog)?;
        if !notes.changed.is_empty() {
            let listing = Listing { notes: notes.changed.clone(), ..Listing::default() };
            next.catalog.0.push(self.upload_index(&listing)?);
        }
        Ok(notes)
    }

    fn stage(&self, view: &View) -> Result<Staged> {
        let Self { store, task, peer, .. } = *self;
        let (objects, catalog, lost) = (store.objects().as_ref(), &view.catalog, self.lost(view)?);
        // With anything lost, an entry no longer vouches for what it names, nor a delta for its base.
        let mends = !lost.is_empty();
        let vouches = |id| !mends && catalog.has(id);
        let sound = |id| {
            let entry = catalog.find(id).filter(|entry| !lost.contains(&entry.frame));
            entry.filter(|entry| !(mends && entry.is_delta))
        };
        let tips = self.tips.iter().filter_map(|(_, tip)| Some(tip.as_ref()?.id));
        let commits =
            Vec::from_iter(ancestry(task, objects, tips, |id| Ok(vouches(id.0)))?.into_keys());
        let mut shipment = Shipment::gather(store, task, &commits, vouches)?;
        shipment.objects.retain(|id, _| sound(*id).is_none_or(|entry| entry.is_bare));
        // A commit that the remote has keeps the form that it has there.
        shipment.thinned.retain(|id, _| !catalog.has(id.0));
        if mends {
            let mut entries = catalog.listing().entries;
            entries.retain(|id, it| lost.contains(&it.frame) && !shipment.objects.contains_key(id));
            let outcome = match entries.len() {
                0 => "which this push sends again".into(),
                left => {
                    format!("and still lacks {left} object(s) that these branches do not hold here")
                }
            };
            task.warn(format!("{} has lost data, {outcome}", peer.address.url));
        }
        if shipment.objects.is_empty() {
            return Ok(Staged::default());
        }
        let mut listing = if mends { Listing::default() } else { self.resume(view, &shipment)? };
        let unsent = shipment.objects.iter().filter(|(id, _)| !listing.entries.contains_key(*id));
        let sender = Sender::new(store, task, unsent.map(|(_, object)| *object))?;
        let has_whole = |id| {
            [sound(id), listing.entries.get(&id).copied()]
                .iter()
                .flatten()
                .any(|entry| !entry.is_delta)
        };
        task.begin("uploading", sender.stored_bytes());
        let packs = fan_out(&sender.parcels, UPLOADS, |parcel| {
            let tables = peer.upload(task, sender.build(parcel, &has_whole)?)?;
            task.advance(parcel.stored_bytes, 0).map(|()| tables)
        })?;
        packs.iter().for_each(|pack| pack.list(&mut listing));
        listing.thinned.clone_from(&shipment.thinned);
        let index = self.upload_index(&listing)?;
        let commits = commits.iter().filter(|id| !catalog.has(id.0)).count() as u64;
        Ok(Staged { index: Some(index), commits, mends })
    }

    /// The frames that the remote lists, and that are gone or still as damaged as they were found.
    fn lost(&self, view: &View) -> Result<foldhash::HashSet<FrameAt>> {
        let Self { store, task, peer, .. } = *self;
        let (mut lost, doubts) =
            (peer.absent_frames(task, &view.catalog)?, store.objects().doubts());
        if !doubts.is_empty() {
            let entries = view.catalog.listing().entries;
            let doubted = entries.iter().filter(|(_, entry)| doubts.has(entry.frame.doubt()));
            let doubted = Vec::from_iter(doubted.map(|(id, _)| *id));
            if !doubted.is_empty() {
                let (_, failed) = peer.confirm(task, &view.catalog, doubted)?;
                lost.extend(failed.iter().map(|id| entries[id].frame));
            }
        }
        Ok(lost)
    }

    /// Makes one index of all, in which the entries of `newer` win. Lost ones that it does not
    /// replace stay, so that a host which has their objects notices too.
    fn supersede(&self, next: &mut View, newer: &Arc<Index>) -> Result<()> {
        let (mut all, newer) = (next.catalog.listing(), Catalog(vec![Arc::clone(newer)]).listing());
        all.packs.extend(newer.packs);
        all.entries.extend(newer.entries);
        all.thinned.extend(newer.thinned);
        next.catalog = Catalog(vec![self.upload_index(&all)?]);
        next.manifest.epoch = Name::random()?;
        Ok(())
    }

    /// The part of `shipment` that an earlier attempt has uploaded.
    fn resume(&self, view: &View, shipment: &Shipment) -> Result<Listing> {
        let (packs, mut listing) =
            (self.peer.uploaded(self.task, &view.manifest)?, Listing::default());
        packs.iter().for_each(|pack| pack.list_frames(&mut listing));
        let slots = || {
            packs
                .iter()
                .flat_map(|pack| pack.slots())
                .filter(|(_, slot)| shipment.objects.contains_key(&frame::short(slot.id)))
        };
        let whole: HashSet<_> = slots()
            .filter(|(_, slot)| slot.base.is_none())
            .map(|(_, slot)| frame::short(slot.id))
            .collect();
        let stands = |base| {
            whole.contains(&base) || view.catalog.find(base).is_some_and(|entry| !entry.is_delta)
        };
        for (at, slot) in slots().filter(|(_, slot)| slot.base.is_none_or(stands)) {
            listing.add(frame::short(slot.id), Entry::of(at, slot));
        }
        Ok(listing)
    }

    fn upload_index(&self, listing: &Listing) -> Result<Arc<Index>> {
        let index = listing.encode()?;
        self.peer.bucket.put(self.task, &index.name.index_file(), index.bytes.clone())?;
        Ok(Arc::new(index))
    }

    /// Merges the newest indexes for as long as the one before them is not much larger, so that an
    /// entry is uploaded again only a logarithmic number of times.
    fn merge_indexes(&self, next: &mut View) -> Result<()> {
        let indexes = &mut next.catalog.0;
        if indexes.len() > INDEXES {
            let (mut first, mut bytes) = (indexes.len(), 0);
            while first > 0
                && (indexes.len() - first < 2 || indexes[first - 1].bytes.len() <= 2 * bytes)
            {
                first -= 1;
                bytes += indexes[first].bytes.len();
            }
            let merged = self.upload_index(&Catalog(indexes.split_off(first)).listing())?;
            indexes.push(merged);
        }
        next.manifest.indexes = indexes.iter().map(|index| index.name).collect();
        Ok(())
    }

    fn moves(&self, before: &Manifest, after: &Manifest) -> Vec<Moved> {
        let tag = |manifest: &Manifest, name: &str| -> Option<CommitId> {
            manifest.tags.get(name).map(|tip| tip.0)
        };
        let branches = self.tips.iter().map(|(name, tip)| Moved {
            kind: RefKind::Branch,
            name: name.clone(),
            old: before.branch(name),
            new: tip.as_ref().map(|tip| tip.id),
        });
        let names = BTreeSet::from_iter(before.tags.keys().chain(after.tags.keys()));
        let tags = names.into_iter().map(|name| Moved {
            kind: RefKind::Tag,
            name: name.clone(),
            old: tag(before, name),
            new: tag(after, name),
        });
        branches
            .filter(|moved| moved.old.or(moved.new).is_some())
            .chain(tags.filter(|moved| moved.old != moved.new))
            .collect()
    }
}

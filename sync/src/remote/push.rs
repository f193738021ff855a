//! `push`: packs, then their index, then the next manifest.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use sbx_store::history::{Cause, Held, RefKind};
use sbx_store::objects::{CommitId, Kind};
use sbx_store::storage::{Intent, Lookup, frame};
use sbx_store::{Error, Result, Store, Task, parallel};

use super::address::Target;
use super::catalog::{Catalog, Entry, FrameAt, Index, Listing};
use super::graph::{ancestry, contains};
use super::jumps::Trail;
use super::lazy::Lender;
use super::lease::after_contact;
use super::manifest::{ATTEMPTS, Manifest};
use super::names::{Name, Tip};
use super::notes::{Outgoing, outgoing_notes};
use super::packer::PackTables;
use super::peer::{Folder, Peer, Reach, View};
use super::registry::{TRACKED, connect_to_write, lock_remote, remote, tracked_key};
use super::send::{Sender, Shipment};
use super::share::{Shares, Sharing};
use super::working_set::send_working_set;
use super::{Credentials, Moved, Remote, RemoteError, Transferred};

type Tag = (String, CommitId);
type Lost = foldhash::HashSet<FrameAt>;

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
    /// For an automatic push, one for each tip.
    trails: Vec<Trail>,
}

/// What is uploaded and waits for a manifest.
#[derive(Default)]
struct Staged {
    index: Option<Arc<Index>>,
    shares: Shares,
    packs: Vec<Name>,
    commits: u64,
    /// Its entries take the place of others, whose copies are lost.
    mends: bool,
    /// Commits that the remote had pruned, and that refs are to name again.
    revived: Vec<CommitId>,
}

struct Pushed {
    view: View,
    notes: Outgoing,
    transferred: Transferred,
    /// The branches that could not be followed, and where each went.
    aside: BTreeMap<String, String>,
}

pub fn push(store: &Store, task: &Task, repo: &str, options: &PushOptions) -> Result<Transferred> {
    let remote = remote(store, task, repo, options.remote.as_deref())?;
    let _guard = lock_remote(store, task, &remote.address)?;
    let mut names = options.branches.clone();
    if names.is_empty() && !options.delete {
        let all = store.refs(repo, RefKind::Branch, "", "", usize::MAX)?;
        names.extend(all.into_iter().map(|(name, _)| name));
    }
    let tip = |name: &str| match store.read_ref(repo, RefKind::Branch, name)? {
        _ if options.delete => Ok(None),
        Some(id) => store.hold(id).map(Some),
        None => Err(Error::not_found("branch", name)),
    };
    let tips =
        names.into_iter().map(|name| tip(&name).map(|tip| (name, tip))).collect::<Result<_>>()?;
    let (peer, trails) =
        (&connect_to_write(store, task, &remote.address, &options.credentials)?, Vec::new());
    Pushing { store, task, repo, remote: &remote.name, peer, options, tips, trails }.finish()
}

/// An automatic push. The caller has locked the remote. With no `trails`, tags and annotations
/// still travel.
pub(super) fn push_trails(
    store: &Store,
    task: &Task,
    repo: &str,
    remote: &Remote,
    trails: Vec<Trail>,
    patience: Duration,
) -> Result<()> {
    let tip = |trail: &Trail| Ok((trail.branch.clone(), Some(store.hold(trail.tip)?)));
    let (tips, options) = (trails.iter().map(tip).collect::<Result<_>>()?, &PushOptions::default());
    let (objects, lender) = (store.objects(), store.extension::<Lender>());
    let backend = lender.backend(objects, &remote.address, &options.credentials, patience)?;
    // A directory that is not mounted looks empty, and what went there would be hidden again.
    let must_exist = matches!(remote.address.target(), Target::Directory(_))
        && Folder::of(store.layout(), &remote.address).join("manifest").exists();
    let peer = &Peer::open(store.layout(), task, backend, !must_exist)?;
    if must_exist && peer.newest(task)?.number == 0 {
        return Err(RemoteError::Emptied(remote.address.url.clone()).into());
    }
    Pushing { store, task, repo, remote: &remote.name, peer, options, tips, trails }
        .finish()
        .map(drop)
}

impl Pushing<'_> {
    fn finish(&self) -> Result<Transferred> {
        let Self { store, task, repo, remote, peer, .. } = *self;
        let Pushed { view, notes, transferred, aside } = parallel::run(|| self.run())?;
        store.records().transact(task, Intent::new("push", Some(repo), remote), |transaction| {
            store.repo(task, repo)?;
            for (name, tip) in self.tips.iter().filter(|(name, _)| !aside.contains_key(name)) {
                let key = tracked_key(repo, remote, name);
                transaction.remove(&TRACKED, &key);
                tip.iter().try_for_each(|tip| transaction.set(&TRACKED, &key, &tip.id))?;
            }
            self.trails.iter().try_for_each(|trail| trail.track(transaction, repo, remote))?;
            notes.track(transaction, repo, remote)
        })?;
        after_contact(store, task, peer, &view, &self.options.credentials);
        send_working_set(store, task, repo, peer);
        if let Some((branch, aside)) = aside.into_iter().next() {
            return Err(RemoteError::Aside { remote: remote.into(), branch, aside }.into());
        }
        Ok(Transferred { remote: remote.into(), traffic: peer.traffic(), ..transferred })
    }

    fn run(&self) -> Result<Pushed> {
        let Self { store, task, peer, .. } = *self;
        let (mut reach, mut staged) = (Reach::AtHand, None::<(_, Staged)>);
        let mut view = peer.view(task, &Catalog::default(), reach)?;
        let (first, mut tags) = (view.manifest.clone(), Vec::new());
        // One that is made later may name a commit whose contents were not sent.
        if !self.options.delete {
            tags = store.refs(self.repo, RefKind::Tag, "", "", usize::MAX)?;
        }
        for attempt in 0..ATTEMPTS {
            let (mut next, mut aside) = (view.successor()?, BTreeMap::new());
            let jumps = next.manifest.jumps.len();
            for trail in &self.trails {
                let other = trail.follow(store, self.repo, &mut next.manifest)?;
                aside.extend(other.map(|other| (trail.branch.clone(), other)));
            }
            if self.trails.is_empty() {
                self.move_branches(&mut next.manifest, attempt > 0)?;
            }
            // What was left out because the remote had it is safe until gc runs.
            let state = (view.manifest.epoch, view.manifest.base);
            if let Some((_, stale)) = staged.as_ref().filter(|(then, _)| *then != state) {
                peer.leave_collected(task, &stale.shares.pins, &view.manifest)?;
            }
            let (_, ready) = match staged.take().filter(|(then, _)| *then == state) {
                Some(ready) => staged.insert(ready),
                None => {
                    let lost = self.lost(&view)?;
                    if !lost.is_empty() && reach == Reach::AtHand {
                        reach = Reach::Everything;
                        view = peer.view(task, &view.catalog, reach)?;
                        continue;
                    }
                    staged.insert((state, self.stage(&view, &lost, &tags)?))
                }
            };
            self.add_staged(&mut next, ready)?;
            self.add_tags(&mut next, &tags);
            let notes = self.add_notes(&mut next)?;
            let (old, new) = (&view.manifest, &next.manifest);
            let has_moved =
                (&new.branches, &new.tags, new.jumps.len()) != (&old.branches, &old.tags, jumps);
            if has_moved || ready.mends || !ready.revived.is_empty() || !notes.changed.is_empty() {
                match peer.publish(store, task, &mut next) {
                    Ok(true) => view = next,
                    Err(error) if !RemoteError::is_stale(&error) => return Err(error),
                    _ => {
                        view = peer.view(task, &next.catalog, reach)?;
                        continue;
                    }
                }
            }
            ready.packs.iter().for_each(|name| peer.forget_upload(*name));
            peer.forget_pin();
            let (refs, commits) = (self.moves(&first, &view.manifest), ready.commits);
            let transferred = Transferred { refs, commits, ..Transferred::default() };
            return Ok(Pushed { view, notes, transferred, aside });
        }
        Err(peer.contended())
    }

    fn add_staged(&self, next: &mut View, staged: &Staged) -> Result<()> {
        let Self { task, peer, .. } = *self;
        let Some(index) = &staged.index else { return Ok(()) };
        next.manifest.pins.extend(&staged.shares.pins);
        if let Some((reference, index)) = &staged.shares.reference {
            (next.manifest.base, next.catalog.base) = (Some(*reference), Some(Arc::clone(index)));
        }
        if !staged.revived.is_empty() {
            let mut hot = Catalog::of(std::mem::take(&mut next.catalog.hot)).listing();
            staged.revived.iter().for_each(|id| _ = hot.thinned.remove(id));
            next.catalog.hot.push(peer.upload_index(task, &hot)?);
        }
        if staged.mends {
            self.supersede(next, index)?;
        } else if !next.manifest.indexes.contains(&index.name) || !staged.revived.is_empty() {
            next.catalog.hot.push(Arc::clone(index));
        }
        Ok(())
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
    fn add_tags(&self, next: &mut View, tags: &[Tag]) {
        for (name, id) in tags.iter().filter(|(_, id)| next.catalog.has(id.0)) {
            if next.manifest.tags.entry(name.clone()).or_insert(Tip(*id)).0 != *id {
                self.task
                    .warn(format!("the remote's tag {name:?} names another commit, and stays"));
            }
        }
    }

    /// They get an index of their own, since they are merged anew after each lost race.
    fn add_notes(&self, next: &mut View) -> Result<Outgoing> {
        if self.options.delete {
            return Ok(Outgoing::default());
        }
        let notes = outgoing_notes(self.store, self.task, self.repo, self.remote, &next.catalog)?;
        if !notes.changed.is_empty() {
            let listing = Listing { notes: notes.changed.clone(), ..Listing::default() };
            next.catalog.hot.push(self.peer.upload_index(self.task, &listing)?);
        }
        Ok(notes)
    }

    /// The tips and new tags of which the remote has pruned more than this store has.
    fn revived(&self, view: &View, tags: &[Tag]) -> Result<Vec<CommitId>> {
        let tags = tags.iter().filter(|(name, _)| !view.manifest.tags.contains_key(name));
        let tips = self.tips.iter().filter_map(|(_, tip)| Some(tip.as_ref()?.id));
        let mut revived = Vec::new();
        for id in BTreeSet::from_iter(tips.chain(tags.map(|(_, id)| *id))) {
            if let Some(theirs) = view.catalog.thinning(id).filter(|it| it.cause == Cause::Pruned)
                && self
                    .store
                    .thinning(id)?
                    .is_none_or(|it| it.remains.is_some() && theirs.remains.is_none())
            {
                revived.push(id);
            }
        }
        Ok(revived)
    }

    fn stage(&self, view: &View, lost: &Lost, tags: &[Tag]) -> Result<Staged> {
        let Self { store, task, peer, .. } = *self;
        let (objects, catalog, revived) =
            (store.objects().as_ref(), &view.catalog, self.revived(view, tags)?);
        // With anything lost, an entry no longer vouches for what it names, nor a delta for its base.
        let mends = !lost.is_empty();
        let vouches = |id| !mends && catalog.has(id);
        let sound = |id| {
            let entry = catalog.find(id).filter(|entry| !lost.contains(&entry.frame));
            entry.filter(|entry| !(mends && entry.is_delta))
        };
        let tips = self.tips.iter().filter_map(|(_, tip)| Some(tip.as_ref()?.id));
        let left = self.trails.iter().flat_map(|trail| &trail.jumps).map(|jump| jump.from.0);
        let unvouched = ancestry(task, objects, tips.chain(left), |id| Ok(vouches(id.0)))?;
        let mut commits = Vec::from_iter(unvouched.into_keys().filter(|id| !revived.contains(id)));
        // Otherwise a commit that the remote has keeps the form that it has there.
        let mut thinned_there = Vec::new();
        commits.retain(|&id| match catalog.thinning(id) {
            Some(theirs) if store.thinning(id).is_ok_and(|ours| ours.as_ref() != Some(theirs)) => {
                thinned_there.push((frame::short(id.0), (id.0, Kind::Commit)));
                false
            }
            _ => true,
        });
        commits.extend(&revived);
        let mut shipment = Shipment::gather(store, task, &commits, vouches)?;
        shipment.objects.extend(thinned_there);
        shipment.objects.retain(|id, _| sound(*id).is_none_or(|entry| entry.is_bare));
        shipment.thinned.retain(|id, _| !catalog.has(id.0) || revived.contains(id));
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
        if shipment.objects.is_empty() && revived.is_empty() {
            return Ok(Staged::default());
        }
        let sharing = Sharing { peer, task, view, shipment: &shipment };
        let (mut listing, mut shares, mut packs) =
            (Listing::default(), Shares::default(), Vec::new());
        if !mends {
            shares = sharing.plan(|| shipment.stored_bytes(store), &mut listing)?;
            packs = peer.uploaded(task, &view.manifest, shares.own)?;
        }
        let is_whole = |entry: Option<Entry>| entry.is_some_and(|entry| !entry.is_delta);
        let was_whole = |id| is_whole(sound(id)) || is_whole(shares.referred(id));
        resume(&packs, &shipment, &was_whole, &mut listing);
        let is_unsent = |id| !listing.entries.contains_key(&id) && shares.referred(id).is_none();
        let unsent = shipment.objects.iter().filter(|(id, _)| is_unsent(**id));
        let sender = Sender::new(store, task, unsent.map(|(_, object)| *object))?;
        let has_whole = |id| was_whole(id) || is_whole(listing.entries.get(&id).copied());
        for pack in peer.send(task, &sender, shares.own, &has_whole)? {
            pack.list(&mut listing);
            packs.push(pack);
        }
        sharing.offer(&mut shares, &mut listing)?;
        listing.thinned.clone_from(&shipment.thinned);
        let index = Some(peer.upload_index(task, &listing)?);
        let mut packs = Vec::from_iter(packs.into_iter().map(|pack| pack.name));
        packs.retain(|pack| listing.packs.contains_key(pack));
        let commits = commits.iter().filter(|id| !catalog.has(id.0)).count() as u64;
        Ok(Staged { index, shares, packs, commits, mends, revived })
    }

    /// The frames that the remote lists, and that are gone or still as damaged as they were found.
    fn lost(&self, view: &View) -> Result<Lost> {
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
        let (mut all, newer) =
            (next.catalog.listing(), Catalog::of(vec![Arc::clone(newer)]).listing());
        all.packs.extend(newer.packs);
        all.entries.extend(newer.entries);
        all.thinned.extend(newer.thinned);
        next.drop_reference();
        next.replace_indexes(self.peer.upload_index(self.task, &all)?);
        next.manifest.epoch = Name::random()?;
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

/// Lists the part of `shipment` that an earlier attempt has uploaded in `packs`.
fn resume(
    packs: &[PackTables],
    shipment: &Shipment,
    was_whole: &dyn Fn(frame::ShortId) -> bool,
    listing: &mut Listing,
) {
    let mut slots = Vec::from_iter(packs.iter().flat_map(|pack| pack.slots()));
    slots.retain(|(_, slot)| shipment.objects.contains_key(&frame::short(slot.id)));
    let whole = slots.iter().filter(|(_, slot)| slot.base.is_none());
    let whole: HashSet<_> = whole.map(|(_, slot)| frame::short(slot.id)).collect();
    slots.retain(|(_, slot)| slot.base.is_none_or(|base| whole.contains(&base) || was_whole(base)));
    let used = HashSet::<_>::from_iter(slots.iter().map(|(at, _)| at.pack));
    packs
        .iter()
        .filter(|pack| used.contains(&pack.name))
        .for_each(|pack| pack.list_frames(listing));
    slots
        .into_iter()
        .for_each(|(at, slot)| listing.add(frame::short(slot.id), Entry::of(at, slot)));
}

//! Storing once what the repos of a shared remote have in common.
//!
//! A large push puts its packs in a *base*, and points *hooks* at it, which are named after its
//! smallest ids. Another push looks up the hooks of its own smallest ids, and takes what the bases
//! behind them have. It *pins* each base first, and whoever removes the last pin deletes the base.
//!
//! ```text
//! joining   write the pin, then see that `open` is there
//! leaving   delete the pin; if no other is left, delete `open`; if there is still none, the rest
//! ```
//! So of a joiner and the last leaver, at least one sees the other. `open` is never written twice.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use sbx_store::objects::{Kind, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::storage::frame::ShortId;
use sbx_store::{Error, Result, Task, unless_damaged};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::backend::{REQUESTS, pause};
use super::catalog::{Catalog, Entry, Index, Listing};
use super::manifest::{Manifest, Reference};
use super::names::{Name, seal, unseal};
use super::peer::{Peer, View};
use super::send::Shipment;

/// A push is shared if it has this many objects, and as many as its repo has there already.
const MIN_OBJECTS: usize = 24;
/// Or if it has this many bytes.
const LARGE_BYTES: u64 = 32 << 20;
const OBJECTS_PER_HOOK: usize = 256;
const MIN_HOOKS: usize = 16;
const MAX_HOOKS: usize = 256;
/// The bases that one push looks into.
const MAX_BASES: usize = 8;
const ROUNDS: usize = 5;
/// Another's upload of the same data is waited for, until it finishes no pack for this long.
const QUIET: Duration = Duration::from_secs(20);
/// A base's index is fetched whole, so one that is large for its long history is not referred to.
const MAX_REFERRED_COMMITS: usize = 16;
const SMALL_INDEX_BYTES: usize = 1 << 20;
const MAX_RECORD_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Hook {
    /// Of two uploads of the same data, the later waits.
    since: Timestamp,
    base: Name,
}

/// Says that a base is complete.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Offer {
    index: Name,
    /// Whether the index keeps its entries' promises by itself, and lists its deltas' bases.
    closed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Closed,
    Pending,
    Ready(Offer),
}

/// What one push has to do with bases.
#[derive(Default)]
pub(super) struct Shares {
    /// The base that its packs go into.
    pub own: Option<Name>,
    pub pins: Vec<Name>,
    /// A base's index that the repo takes on as it is.
    pub reference: Option<(Reference, Arc<Index>)>,
}

pub(super) struct Sharing<'a> {
    pub peer: &'a Peer,
    pub task: &'a Task,
    pub view: &'a View,
    pub shipment: &'a Shipment,
}

impl Sharing<'_> {
    /// Adds to `listing` what bases have of the shipment, unless a reference covers it.
    pub fn plan(
        &self,
        bytes: impl FnOnce() -> Result<u64>,
        listing: &mut Listing,
    ) -> Result<Shares> {
        let Self { peer, task, view, shipment } = *self;
        let (mut shares, objects) = (Shares::default(), shipment.objects.len());
        if peer.address.repo.is_none() {
            return Ok(shares);
        }
        shares.pins.extend(peer.resumed_pin(task, &view.manifest)?);
        let is_first = objects >= MIN_OBJECTS.max(view.catalog.len());
        if shares.pins.is_empty() && !is_first && bytes()? < LARGE_BYTES {
            return Ok(shares);
        }
        if let Some(base) = shares.pins.first().and_then(|pin| pin.base()) {
            shares.own = (peer.state(task, base)? == State::Pending).then_some(base);
        }
        task.begin("looking for shared data", 0);
        let mut offers = Vec::new();
        for (base, offer) in self.offers(&mut shares)? {
            let reference = Reference { base, index: offer.index };
            let index = unless_damaged(peer.base_index(task, reference, &Catalog::default()))?;
            offers.extend(index.map(|index| (reference, offer.closed, index)));
        }
        let is_wanted = |(id, _): &(ShortId, Entry)| shipment.objects.contains_key(id);
        offers.sort_by_cached_key(|(.., index)| Reverse(index.entries().filter(is_wanted).count()));
        for (reference, is_closed, index) in offers {
            self.adopt(reference, is_closed, index, &mut shares, listing)?;
        }
        Ok(shares)
    }

    /// Claims the hooks that are free, and returns the complete bases that the others lead to.
    fn offers(&self, shares: &mut Shares) -> Result<Vec<(Name, Offer)>> {
        let Self { peer, task, .. } = *self;
        let (names, mut abandoned, mut ready) = (self.hook_names(), BTreeSet::new(), Vec::new());
        for _ in 0..ROUNDS {
            let read = |name: &Name| peer.record::<Hook>(task, "hook", &name.hook_file());
            let mut hooks = fan_out(&names, REQUESTS, read)?;
            let mut hits = BTreeMap::<_, usize>::new();
            hooks.iter().flatten().for_each(|hook| *hits.entry(hook.base).or_default() += 1);
            let mut bases =
                Vec::from_iter(hits.keys().copied().filter(|it| Some(*it) != shares.own));
            bases.sort_by_key(|base| Reverse(hits[base]));
            bases.truncate(MAX_BASES);
            let states = fan_out(&bases, REQUESTS, |base| match peer.state(task, *base)? {
                State::Pending if abandoned.contains(base) => {
                    Ok::<_, Error>((*base, State::Closed))
                }
                state => Ok((*base, state)),
            })?;
            let is = |hook: &Hook, state| states.contains(&(hook.base, state));
            let offer = |&(base, state): &(Name, State)| match state {
                State::Ready(offer) => Some((base, offer)),
                _ => None,
            };
            ready = states.iter().filter_map(offer).collect();

            let is_free = |at: &usize| hooks[*at].is_none_or(|hook| is(&hook, State::Closed));
            let free = Vec::from_iter((0..names.len()).filter(is_free));
            if !free.is_empty() && free.len() * MIN_HOOKS >= names.len() {
                let own = Hook { base: self.own_base(shares, &names)?, since: Timestamp::now() };
                let sealed = Bytes::from(seal("hook", &own)?);
                let won = fan_out(&free, REQUESTS, |&at| {
                    let (file, bytes) = (names[at].hook_file(), sealed.clone());
                    match hooks[at] {
                        Some(_) => peer.bucket.put(task, &file, bytes).map(|()| true),
                        None => peer.bucket.create(task, &file, bytes),
                    }
                })?;
                if won.contains(&false) {
                    continue;
                }
                free.into_iter().for_each(|at| hooks[at] = Some(own));
            }
            let own = hooks.iter().flatten().filter(|hook| Some(hook.base) == shares.own).min();
            let holds = |name: &Name| {
                let hook = names.iter().position(|it| it == name).and_then(|at| hooks[at]);
                hook.is_some_and(|hook| Some(hook.base) == shares.own)
            };
            let mut ahead = BTreeSet::new();
            for &(base, _) in states.iter().filter(|(_, state)| *state == State::Pending) {
                let theirs = hooks.iter().flatten().filter(|hook| hook.base == base).min();
                // A later one that looks at none of our hooks will not wait for us.
                if own.is_none() || theirs < own || !peer.hooks_of(task, base)?.iter().any(holds) {
                    ahead.insert(base);
                }
            }
            if ahead.is_empty() {
                break;
            }
            for base in ahead {
                abandoned.extend((!self.wait_for(base)?).then_some(base));
            }
        }
        Ok(ready)
    }

    /// Whatever else two pushes hold, the smallest ids of what they share are likely among these.
    fn hook_names(&self) -> Vec<Name> {
        let data = self.shipment.objects.iter().filter(|(_, (_, kind))| *kind != Kind::Commit);
        let mut ids = Vec::from_iter(data.map(|(id, _)| id));
        ids.sort_unstable();
        ids.truncate((ids.len() / OBJECTS_PER_HOOK).clamp(MIN_HOOKS, MAX_HOOKS));
        ids.into_iter().map(|id| self.peer.bucket.hidden("hook", id)).collect()
    }

    fn own_base(&self, shares: &mut Shares, hooks: &[Name]) -> Result<Name> {
        let Self { peer, task, .. } = *self;
        if let Some(base) = shares.own {
            return Ok(base);
        }
        let base = Name::new_base()?;
        peer.bucket.put(task, &base.base_file("open"), seal("base", &hooks)?.into())?;
        let pin = peer.pin(task, base)?;
        peer.note_pin(pin)?;
        shares.pins.push(pin);
        Ok(*shares.own.insert(base))
    }

    /// False if its upload seems to have stopped.
    fn wait_for(&self, base: Name) -> Result<bool> {
        let Self { peer, task, .. } = *self;
        task.begin("waiting for another push of the same data", 0);
        let (mut packs, mut changed) = (0, Instant::now());
        while peer.state(task, base)? == State::Pending {
            let now = peer.bucket.packs(task, Some(base))?.len();
            if now != packs {
                (packs, changed) = (now, Instant::now());
            } else if changed.elapsed() > QUIET {
                return Ok(false);
            }
            pause(task, Duration::from_millis(200) + changed.elapsed() / 8)?;
        }
        Ok(true)
    }

    fn adopt(
        &self,
        reference: Reference,
        is_closed: bool,
        index: Arc<Index>,
        shares: &mut Shares,
        listing: &mut Listing,
    ) -> Result<()> {
        let Self { peer, task, view, shipment } = *self;
        let is_new = |(id, _): &(ShortId, Entry)| {
            shipment.objects.contains_key(id)
                && !listing.entries.contains_key(id)
                && shares.referred(*id).is_none()
        };
        let useful = Vec::from_iter(index.entries().filter(is_new));
        let refers = is_closed
            && shares.reference.is_none()
            && view.manifest.base.is_none()
            && 2 * useful.len() >= index.len()
            && self.may_refer_to(&index);
        let needed = if refers { index.entries().collect() } else { useful.clone() };
        let bases = needed.iter().filter_map(|(_, entry)| entry.frame.pack.base());
        let (mut sizes, mut has_all) = (BTreeMap::new(), true);
        for base in BTreeSet::from_iter(bases.chain(refers.then_some(reference.base))) {
            match self.join(base, shares)? {
                true => sizes.extend(peer.bucket.packs(task, Some(base))?),
                false => has_all = false,
            }
        }
        let is_sound = |(_, Entry { frame, .. }): &(ShortId, Entry)| {
            sizes.get(&frame.pack).is_some_and(|size| frame.end() <= *size)
                && !peer.folder.doubts().has(frame.doubt())
        };
        if refers && has_all && needed.iter().all(is_sound) {
            shares.reference = Some((reference, index));
            return Ok(());
        }
        listing.packs.extend(Catalog::of(vec![index]).packs());
        // Only its frame says what a delta stands on.
        let whole = useful.into_iter().filter(is_sound).filter(|(_, entry)| !entry.is_delta);
        whole.for_each(|(id, entry)| listing.add(id, entry));
        Ok(())
    }

    fn may_refer_to(&self, index: &Index) -> bool {
        let commits = self.shipment.objects.values().filter(|(_, kind)| *kind == Kind::Commit);
        index.bytes.len() <= SMALL_INDEX_BYTES || commits.count() <= MAX_REFERRED_COMMITS
    }

    /// Whether the base now stays for as long as the repo wants it.
    fn join(&self, base: Name, shares: &mut Shares) -> Result<bool> {
        let Self { peer, task, view, .. } = *self;
        if view.manifest.pins.iter().chain(&shares.pins).any(|pin| pin.base() == Some(base)) {
            return Ok(true);
        }
        let pin = peer.pin(task, base)?;
        let is_open = peer.bucket.has(task, &base.base_file("open"))?;
        shares.pins.extend(is_open.then_some(pin));
        if !is_open {
            // Keys that may not delete can still push.
            let _ = peer.unpin(task, pin);
        }
        Ok(is_open)
    }

    /// Completes the push's own base. What the repo can then refer to is taken out of `listing`.
    pub fn offer(&self, shares: &mut Shares, listing: &mut Listing) -> Result<()> {
        let Self { peer, task, view, .. } = *self;
        let Some(base) = shares.own else { return Ok(()) };
        let mut offered = Listing { packs: listing.packs.clone(), ..Listing::default() };
        offered.entries.extend(listing.entries.iter().filter(|(_, entry)| !entry.is_commit));
        let referred = shares.reference.as_ref().map(|(_, index)| index);
        let closed = view.catalog.len() == 0
            && offered.entries.values().all(|entry| entry.frame.pack.base().is_some())
            && referred.is_none_or(|index| 4 * offered.entries.len() >= index.len());
        match referred {
            Some(index) if closed => offered.absorb(index),
            _ if closed => {}
            _ => offered.entries.retain(|_, entry| entry.frame.pack.base() == Some(base)),
        }
        let index = Arc::new(offered.encode()?);
        let reference = Reference { base, index: index.name };
        peer.bucket.put(task, &reference.file(), index.bytes.clone())?;
        let offer = seal("offer", &Offer { index: index.name, closed })?;
        peer.bucket.put(task, &base.base_file("offer"), offer.into())?;
        if closed && self.may_refer_to(&index) {
            listing.entries.retain(|_, entry| entry.is_commit);
            shares.reference = Some((reference, index));
        }
        Ok(())
    }
}

impl Shares {
    pub fn referred(&self, id: ShortId) -> Option<Entry> {
        self.reference.as_ref()?.1.find(id)
    }
}

impl Peer {
    /// `None` also for one that is damaged, which costs only the sharing.
    fn record<T: DeserializeOwned>(
        &self,
        task: &Task,
        what: &str,
        file: &str,
    ) -> Result<Option<T>> {
        let bytes = self.bucket.get(task, file, MAX_RECORD_BYTES);
        let read =
            bytes.and_then(|it| it.map(|it| unseal(&self.address.url, what, &it)).transpose());
        Ok(unless_damaged(read)?.flatten())
    }

    fn hooks_of(&self, task: &Task, base: Name) -> Result<Vec<Name>> {
        Ok(self.record(task, "base", &base.base_file("open"))?.unwrap_or_default())
    }

    fn state(&self, task: &Task, base: Name) -> Result<State> {
        if !self.bucket.has(task, &base.base_file("open"))? {
            return Ok(State::Closed);
        }
        Ok(self
            .record(task, "offer", &base.base_file("offer"))?
            .map_or(State::Pending, State::Ready))
    }

    /// The repo's own note of it comes first, so that its gc finds a pin that no push went on to use.
    fn pin(&self, task: &Task, base: Name) -> Result<Name> {
        let pin = base.member()?;
        self.bucket.put(task, &pin.pin_file(), Bytes::new())?;
        self.bucket.put(task, &base.base_file(&pin.pin_file()), Bytes::new()).map(|()| pin)
    }

    /// The pins of all the repos that use the base.
    pub(super) fn pins(&self, task: &Task, base: Name) -> Result<Vec<Name>> {
        let files = self.bucket.list(task, &base.base_file("pins"))?;
        Ok(files.iter().filter_map(|listed| Name::parse(listed.file.rsplit('/').next()?)).collect())
    }

    /// Returns the bytes that went with it, if it was the last.
    pub(super) fn unpin(&self, task: &Task, pin: Name) -> Result<u64> {
        let mut doomed = Vec::new();
        if let Some(base) = pin.base() {
            self.bucket.delete(task, &[base.base_file(&pin.pin_file())])?;
            if self.pins(task, base)?.is_empty() {
                self.close(task, base)?;
                if self.pins(task, base)?.is_empty() {
                    doomed = self.bucket.list(task, &format!("bases/{base}"))?;
                }
            }
        }
        let bytes = doomed.iter().map(|listed| listed.bytes).sum();
        self.bucket.delete(task, &Vec::from_iter(doomed.into_iter().map(|listed| listed.file)))?;
        self.bucket.delete(task, &[pin.pin_file()]).map(|()| bytes)
    }

    /// gc may take a pin from under a push, and then never sees what that went on to write.
    pub(super) fn leave_collected(&self, task: &Task, pins: &[Name], now: &Manifest) -> Result<()> {
        for pin in pins.iter().filter(|pin| !now.pins.contains(pin)) {
            let file = pin.pin_file();
            if now.retired.contains_key(&file) || !self.bucket.has(task, &file)? {
                // Keys that may not delete can still push.
                let _ = self.unpin(task, *pin);
            }
        }
        Ok(())
    }

    /// No other repo joins it afterwards.
    pub(super) fn close(&self, task: &Task, base: Name) -> Result<()> {
        let hooks = self.hooks_of(task, base)?;
        let own = fan_out(hooks.iter().map(|name| name.hook_file()), REQUESTS, |file| {
            let hook = self.record::<Hook>(task, "hook", &file)?;
            Ok::<_, Error>(hook.filter(|hook| hook.base == base).map(|_| file))
        })?;
        self.bucket.delete(task, &Vec::from_iter(own.into_iter().flatten()))?;
        self.bucket.delete(task, &[base.base_file("open")])
    }

    /// Whether the base's packs may hold one of `ids`.
    pub(super) fn may_hold(
        &self,
        task: &Task,
        base: Name,
        ids: &BTreeSet<ShortId>,
    ) -> Result<bool> {
        let offer = self.record::<Offer>(task, "offer", &base.base_file("offer"))?;
        let Some(Offer { index, .. }) = offer else { return Ok(true) };
        let index = self.base_index(task, Reference { base, index }, &Catalog::default());
        Ok(unless_damaged(index)?.is_none_or(|index| {
            let mut found = ids.iter().filter_map(|id| index.find(*id));
            found.any(|entry| entry.frame.pack.base() == Some(base))
        }))
    }
}

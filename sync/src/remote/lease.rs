//! Leases: a store that has left data on a remote names there the commits that gc must keep.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use bytes::Bytes;
use sbx_store::history::{COMMITS, Cause, Thinning, split_member_key};
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::storage::{Intent, Lookup};
use sbx_store::{Error, Result, Store, Task, unless_damaged};
use serde::{Deserialize, Serialize};

use super::Credentials;
use super::backend::REQUESTS;
use super::catalog::Catalog;
use super::graph::{ancestry, contains, contents_as};
use super::lazy::{Lender, SOURCES, Source, is_pool_borrowed};
use super::leftovers::fetch_leftovers;
use super::names::{Name, Tip, seal, unseal};
use super::peer::{Folder, Peer, Reach, View};
use super::reader::Reading;
use super::registry::{connect, lock_remote};

const TERM: Duration = Duration::from_secs(30 * 86_400);
const RENEWAL: Duration = Duration::from_secs(86_400);
const MAX_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Lease {
    /// Seconds from the Unix epoch.
    until: i64,
    /// Their ancestors are kept too.
    commits: Vec<Tip>,
    /// Those of them whose contents are read, unless that is all of them, whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trees: Option<BTreeSet<Leased>>,
}

/// A commit and, unless its own tree is meant, the store's record of what remains, in hex.
type Leased = (Tip, Option<String>);

/// What all of a remote's leases say.
#[derive(Default)]
pub(super) struct Leases {
    pub tips: Vec<CommitId>,
    /// Those of them that are read whole, with all their ancestors.
    whole: Vec<CommitId>,
    trees: Vec<(CommitId, Option<Thinning>)>,
    /// The files of those that have run out.
    pub expired: Vec<String>,
}

impl Leases {
    /// The commits whose contents some store may read, each in the form that it has there.
    pub fn trees(
        &self,
        task: &Task,
        reading: &Reading,
    ) -> Result<Vec<(CommitId, Option<Thinning>)>> {
        let tips = self.whole.iter().copied().filter(|id| reading.reader.catalog.has(id.0));
        let whole = ancestry(task, reading, tips, |_| Ok(false))?.into_keys().map(|id| (id, None));
        Ok(whole.chain(self.trees.iter().cloned()).collect())
    }
}

impl Peer {
    pub(super) fn leases(&self, task: &Task) -> Result<Leases> {
        let mut files = self.bucket.list(task, "leases")?;
        files.retain(|listed| listed.file.strip_prefix("leases/").and_then(Name::parse).is_some());
        let leases = fan_out(&files, REQUESTS, |listed| {
            let bytes = self.bucket.get(task, &listed.file, MAX_BYTES)?;
            bytes.map(|bytes| unseal::<Lease>(&self.address.url, "lease", &bytes)).transpose()
        })?;
        let (mut all, now) = (Leases::default(), Timestamp::now().seconds);
        for (listed, lease) in files.into_iter().zip(leases) {
            let Some(Lease { commits, trees, .. }) = lease.filter(|lease| lease.until > now) else {
                all.expired.push(listed.file);
                continue;
            };
            all.tips.extend(commits.iter().map(|tip| tip.0));
            all.whole.extend(commits.iter().filter(|_| trees.is_none()).map(|tip| tip.0));
            let decode = |form: String| rmp_serde::from_slice(&hex::decode(form).ok()?).ok();
            all.trees.extend(
                trees.into_iter().flatten().map(|(tip, form)| (tip.0, form.and_then(decode))),
            );
        }
        Ok(all)
    }
}

/// The commits that both `catalog` and the store, or one of its repos, have.
pub(super) fn commits_in(
    store: &Store,
    catalog: &Catalog,
    repo: Option<&str>,
) -> Result<Vec<CommitId>> {
    let mut found = Vec::new();
    for (start, _) in catalog.commits() {
        let first = store.records().page(&COMMITS, &start, &start, 1)?.pop();
        let Some((id, _)) = first.and_then(|(key, _)| split_member_key(&key)) else { continue };
        let is_wanted = repo.map_or(Ok(true), |repo| {
            Store::member(store.records(), repo, id).map(|member| member.is_some())
        })?;
        if is_wanted
            && store.thinning(id)?.is_none_or(|thinning| thinning.cause != Cause::Collected)
        {
            found.push(id);
        }
    }
    Ok(found)
}

/// Records that reads may go to `peer`, and leases the store's commits there and `arriving`.
/// Returns the remote's state after that.
pub(super) fn lease(
    store: &Store,
    task: &Task,
    repo: &str,
    peer: &Peer,
    view: &View,
    arriving: &[CommitId],
    reach: Reach,
) -> Result<Result<View>> {
    let (key, lease) = (peer.address.key(), Name::random()?);
    let source = store.records().transact(
        task,
        Intent::new("lease", Some(repo), &peer.address.url),
        |transaction| {
            let new = Source { address: peer.address.clone(), lease, repos: Default::default() };
            let mut source = transaction.get(&SOURCES, key.as_bytes())?.unwrap_or(new);
            source.address.clone_from(&peer.address);
            source.repos.insert(repo.into());
            transaction.set(&SOURCES, key.as_bytes(), &source).map(|()| source)
        },
    )?;
    store.extension::<Lender>().reload();
    Ok(write_lease(store, task, peer, &view.catalog, source.lease, arriving)
        .and_then(|()| peer.view(task, &view.catalog, reach)))
}

/// Leases the commits that are `arriving` with the `tips` of a lazy pull.
pub(super) fn borrow(
    store: &Store,
    task: &Task,
    repo: &str,
    peer: &Peer,
    view: &View,
    tips: &[CommitId],
    arriving: &[CommitId],
) -> Result<()> {
    let now = match lease(store, task, repo, peer, view, &[tips, arriving].concat(), Reach::AtHand)?
    {
        Ok(now) => now,
        Err(error) => {
            task.warn(format!("no lease was written, so the data lasts only while the remote's branches hold it: {error}"));
            return task.check();
        }
    };
    // A gc that read the leases before ours keeps only what the refs held after it was written.
    if arriving.iter().any(|id| now.catalog.thinning(*id) != view.catalog.thinning(*id)) {
        return Err(peer.bucket.gone("contents for a commit that was just pruned"));
    }
    let reader = peer.reader(&now.catalog);
    let reading = Reading { reader: &reader, task, local: Some(store.objects()) };
    for &tip in tips.iter().filter(|tip| !now.manifest.tips().any(|now| now == **tip)) {
        let holds = |newer| contains(&reading, newer, tip).unwrap_or(false);
        if !now.manifest.tips().any(holds) {
            return Err(peer.contended());
        }
    }
    Ok(())
}

fn write_lease(
    store: &Store,
    task: &Task,
    peer: &Peer,
    catalog: &Catalog,
    name: Name,
    arriving: &[CommitId],
) -> Result<()> {
    let ids = commits_in(store, catalog, None)?.into_iter().chain(arriving.iter().copied());
    let commits = ancestry(task, store.objects().as_ref(), ids, |_| Ok(false))?;
    let parents: HashSet<_> = commits.values().flat_map(|commit| &commit.parents).collect();
    let mut tips =
        Vec::from_iter(commits.keys().filter(|id| !parents.contains(id)).map(|id| Tip(*id)));
    let (mut trees, mut are_whole) = (BTreeSet::new(), true);
    for (&id, commit) in &commits {
        let is_here = !Store::repos_with(store.records(), id)?.is_empty();
        let form = if is_here { store.thinning(id)? } else { catalog.thinning(id).cloned() };
        are_whole &= form.is_none();
        if let Some(left) = contents_as(id, commit, form.as_ref())? {
            // Remains that were made here stand on the commit's own tree there.
            let form = form
                .filter(|form| catalog.thinning(id) == Some(form) || catalog.has(left.tree.root.0));
            let form = form.map(|form| rmp_serde::to_vec_named(&form).map(hex::encode)).transpose();
            trees.insert((Tip(id), form.map_err(|error| Error::invalid("record", "", error))?));
        }
    }
    let covered = trees.iter().map(|(tip, _)| tip.0).collect();
    let mut trees = (!are_whole).then_some(trees);
    let parse = |bytes: Bytes| unseal::<Lease>("", "lease", &bytes).ok();
    let last = match peer.folder.read("lease").and_then(parse) {
        None => unless_damaged(peer.bucket.get(task, &name.lease_file(), MAX_BYTES))?
            .flatten()
            .and_then(parse),
        kept => kept,
    };
    if let Some(last) = last {
        let mut released = last.commits;
        released.retain(|Tip(id)| !commits.contains_key(id) && catalog.has(id.0));
        let has_shrunk =
            trees.as_ref().is_some_and(|new| last.trees.is_none_or(|old| !old.is_subset(new)));
        let fetch = || {
            let view = peer.view(task, catalog, Reach::Everything)?;
            fetch_leftovers(store, task, peer, &view.catalog, covered)
        };
        if (has_shrunk || !released.is_empty())
            && let Err(error) = fetch()
        {
            tracing::warn!(%error, "commits that the store has dropped stay leased");
            tips.extend(released);
            trees = None;
        }
    }
    let until = Timestamp::now().seconds + TERM.as_secs() as i64;
    let sealed = seal("lease", &Lease { until, commits: tips, trees })?;
    peer.bucket.put(task, &name.lease_file(), sealed.clone().into())?;
    peer.folder.write("lease", &sealed)
}

/// Gives the lease up if every commit that it covers is among the `complete` ones.
pub(super) fn stop_borrowing(
    store: &Store,
    task: &Task,
    peer: &Peer,
    view: &View,
    complete: &HashSet<CommitId>,
) -> Result<()> {
    let key = peer.address.key();
    let Some(source) = store.records().get(&SOURCES, key.as_bytes())? else { return Ok(()) };
    let mut covered = HashSet::new();
    for id in commits_in(store, &view.catalog, None)? {
        if !complete.contains(&id) {
            return Ok(());
        }
        // Of a commit that was thinned here, the pull brought nothing.
        covered.extend((store.thinning(id)?.as_ref() == view.catalog.thinning(id)).then_some(id));
    }
    let lacking = match fetch_leftovers(store, task, peer, &view.catalog, covered) {
        Ok(lacking) => lacking,
        Err(error) => {
            task.warn(format!("some data is still only on {}: {error}", peer.address.url));
            return task.check();
        }
    };
    // The remote may have lost it only for now, as a directory that is not mounted has.
    for id in lacking {
        if Store::repos_with(store.records(), id)?.iter().any(|repo| source.repos.contains(repo)) {
            return Ok(());
        }
    }
    store.records().transact(
        task,
        Intent::new("lease", None, format!("end {}", peer.address.url)),
        |transaction| {
            transaction.remove(&SOURCES, key.as_bytes());
            Ok(())
        },
    )?;
    store.extension::<Lender>().reload();
    peer.folder.remove("lease");
    peer.folder.forget_frames(!is_pool_borrowed(store, &peer.address)?);
    // It runs out by itself otherwise.
    let _ = peer.bucket.delete(task, &[source.lease.lease_file()]);
    Ok(())
}

/// After a call that worked: later reads use its keys and its view, and the lease is kept fresh.
pub(super) fn after_contact(
    store: &Store,
    task: &Task,
    peer: &Peer,
    view: &View,
    given: &Credentials,
) {
    let lender = store.extension::<Lender>();
    if task.sees_everything() {
        lender.keyring.remember(&peer.address, given);
    }
    if view.manifest.number == 0 {
        return;
    }
    lender.refresh(&peer.address, &view.catalog);
    let source = store.records().get(&SOURCES, peer.address.key().as_bytes());
    if let Some(source) = source.ok().flatten().filter(|_| is_due(&peer.folder))
        && let Err(error) = write_lease(store, task, peer, &view.catalog, source.lease, &[])
    {
        tracing::warn!(%error, "a lease was not renewed");
    }
}

/// Writes the store's lease anew, if it has one, so that it names nothing that was dropped since.
pub(super) fn refresh_lease(store: &Store, task: &Task, peer: &Peer, view: &View) -> Result<()> {
    match store.records().get(&SOURCES, peer.address.key().as_bytes())? {
        Some(source) if view.manifest.number > 0 => {
            write_lease(store, task, peer, &view.catalog, source.lease, &[])
        }
        _ => Ok(()),
    }
}

/// Renews each lease that is more than a day old. A failure is a warning.
pub fn renew_leases(store: &Store, task: &Task) -> Result<()> {
    for (_, Source { address, lease, .. }) in store.records().list(&SOURCES, b"")? {
        let renew = || {
            let _guard = lock_remote(store, task, &address)?;
            let peer = connect(store, task, &address, &Credentials::default())?;
            peer.with_view(task, Reach::AtHand, |view| match view.manifest.number {
                0 => Err(peer.bucket.gone("manifest")),
                _ => write_lease(store, task, &peer, &view.catalog, lease, &[]),
            })
        };
        if is_due(&Folder::of(store.layout(), &address))
            && let Err(error) = renew()
        {
            task.warn(format!("the lease on {} was not renewed: {error}", address.url));
        }
    }
    task.check()
}

fn is_due(folder: &Folder) -> bool {
    let written = folder.join("lease").metadata().and_then(|meta| meta.modified());
    !written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RENEWAL))
}

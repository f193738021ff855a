//! Leases: a store that has left data on a remote names there the commits that gc must keep.

use std::collections::HashSet;
use std::time::Duration;

use sbx_store::history::{COMMITS, Cause, split_member_key};
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::parallel::fan_out;
use sbx_store::storage::{Intent, Lookup};
use sbx_store::{Result, Store, Task};
use serde::{Deserialize, Serialize};

use super::Credentials;
use super::bucket::REQUESTS;
use super::catalog::Catalog;
use super::graph::{ancestry, contains};
use super::lazy::{Lender, SOURCES, Source};
use super::leftovers::fetch_leftovers;
use super::names::{Name, Tip, seal, unseal};
use super::peer::{Folder, Peer, View};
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
}

impl Peer {
    /// The commits that leases name, and the files of those that have run out.
    pub(super) fn leases(&self, task: &Task) -> Result<(Vec<CommitId>, Vec<String>)> {
        let mut files = self.bucket.list(task, "leases")?;
        files.retain(|listed| listed.file.strip_prefix("leases/").and_then(Name::parse).is_some());
        let leases = fan_out(&files, REQUESTS, |listed| {
            let bytes = self.bucket.get(task, &listed.file, MAX_BYTES)?;
            bytes.map(|bytes| unseal::<Lease>(&self.address.url, "lease", &bytes)).transpose()
        })?;
        let (mut commits, mut expired, now) = (Vec::new(), Vec::new(), Timestamp::now().seconds);
        for (listed, lease) in files.into_iter().zip(leases) {
            match lease {
                Some(lease) if lease.until > now => {
                    commits.extend(lease.commits.iter().map(|tip| tip.0))
                }
                _ => expired.push(listed.file),
            }
        }
        Ok((commits, expired))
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
) -> Result<Result<View>> {
    let (key, lease) = (peer.address.key(), Name::random()?);
    let source = store.records().transact(
        task,
        Intent::new("lease", Some(repo), &peer.address.url),
        |transaction| {
            let new = Source { address: peer.address.clone(), lease, repos: Default::default() };
            let mut source = transaction.get(&SOURCES, key.as_bytes())?.unwrap_or(new);
            source.repos.insert(repo.into());
            transaction.set(&SOURCES, key.as_bytes(), &source).map(|()| source)
        },
    )?;
    store.extension::<Lender>().reload();
    Ok(write_lease(store, task, peer, &view.catalog, source.lease, arriving)
        .and_then(|()| peer.view(task, &view.catalog)))
}

/// Leases `tips` for a lazy pull.
pub(super) fn borrow(
    store: &Store,
    task: &Task,
    repo: &str,
    peer: &Peer,
    view: &View,
    tips: &[CommitId],
) -> Result<()> {
    let now = match lease(store, task, repo, peer, view, tips)? {
        Ok(now) => now,
        Err(error) => {
            task.warn(format!("no lease was written, so the data lasts only while the remote's branches hold it: {error}"));
            return task.check();
        }
    };
    // A gc that read the leases before ours keeps only what the refs held after it was written.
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
    let last =
        peer.folder.read("lease").and_then(|bytes| unseal::<Lease>("", "lease", &bytes).ok());
    let mut released = last.map(|last| last.commits).unwrap_or_default();
    released.retain(|Tip(id)| !commits.contains_key(id) && catalog.has(id.0));
    if !released.is_empty()
        && let Err(error) =
            fetch_leftovers(store, task, peer, catalog, commits.keys().copied().collect())
    {
        tracing::warn!(%error, "commits that the store has dropped stay leased");
        tips.extend(released);
    }
    let until = Timestamp::now().seconds + TERM.as_secs() as i64;
    let sealed = seal("lease", &Lease { until, commits: tips })?;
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
    ["frames", "lease"].into_iter().for_each(|file| peer.folder.remove(file));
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
    if given.has_keys() && task.sees_everything() {
        lender.remember(&peer.address, given);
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

/// Renews each lease that is more than a day old. A failure is a warning.
pub fn renew_leases(store: &Store, task: &Task) -> Result<()> {
    for (_, Source { address, lease, .. }) in store.records().list(&SOURCES, b"")? {
        let renew = || {
            let _guard = lock_remote(store, task, &address)?;
            let peer = connect(store, &address, &Credentials::default())?;
            peer.with_view(task, |view| match view.manifest.number {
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

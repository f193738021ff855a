//! The store as a bounded cache: dropping the local copies of chunks that remotes have.
//!
//! Commits, directories and nodes stay, so history can be browsed with no network. A chunk goes only
//! if a leased commit on a remote has it and no unpushed commit brought it, and only once it has been
//! read back from there.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use sbx_store::content::walk::{Levels, Link};
use sbx_store::history::parse_size;
use sbx_store::objects::CommitId;
use sbx_store::storage::frame::ShortId;
use sbx_store::storage::{Local, Lookup};
use sbx_store::{Result, Store, Task, parallel};

use super::catalog::Catalog;
use super::graph::{ancestry, roots_of};
use super::lazy::is_borrowing;
use super::lease::{after_contact, commits_in, lease};
use super::names::Name;
use super::peer::{FOLDER, Peer, Reach};
use super::reader::Reading;
use super::registry::{TRACKED, connect, lock_remote, remotes, tracked_key};
use super::{CACHE_SIZE, Credentials, Remote};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Evicted {
    pub freed_bytes: u64,
    /// What the packs and the fetched frames take now.
    pub stored_bytes: u64,
}

pub fn cache_size(store: &Store) -> Result<Option<u64>> {
    let size = store.setting(None, &CACHE_SIZE)?;
    (!size.is_empty()).then(|| parse_size(&size)).transpose()
}

/// Keeps the store within its `cache-size`, if it has one, and leaves some room to grow.
pub fn trim_cache(
    store: &Store,
    task: &Task,
    credentials: &Credentials,
) -> Result<Option<Evicted>> {
    match cache_size(store)? {
        Some(size) if stored_bytes(store) > size => {
            evict(store, task, size - size / 5, credentials).map(Some)
        }
        _ => Ok(None),
    }
}

/// Drops pushed data, the oldest first, until `target_bytes` are left or none is.
pub fn evict(
    store: &Store,
    task: &Task,
    target_bytes: u64,
    credentials: &Credentials,
) -> Result<Evicted> {
    let before = stored_bytes(store);
    let mut excess = before.saturating_sub(target_bytes);
    let mut fetched = fetched_files(store);
    // What was fetched from a pack that has since gone may be the last copy, which a repair stores.
    let doubts = store.objects().doubts();
    let pack = |path: &PathBuf| Name::parse(path.file_name()?.to_str()?);
    fetched.retain(|(path, _)| pack(path).is_none_or(|pack| !doubts.has(pack.0)));
    fetched.sort_by_key(|(_, meta)| meta.atime().max(meta.mtime()));
    for (path, meta) in fetched {
        if excess > 0 && fs::remove_file(path).is_ok() {
            excess = excess.saturating_sub(meta.blocks() * 512);
        }
    }
    if excess > 0 {
        parallel::run(|| evict_chunks(store, task, excess, credentials))?;
    }
    let stored_bytes = stored_bytes(store);
    Ok(Evicted { freed_bytes: before.saturating_sub(stored_bytes), stored_bytes })
}

fn stored_bytes(store: &Store) -> u64 {
    let packs = files_in(store.path().join("packs")).map(|(_, meta)| meta.len());
    packs.chain(fetched_files(store).iter().map(|(_, meta)| meta.blocks() * 512)).sum()
}

fn fetched_files(store: &Store) -> Vec<(PathBuf, fs::Metadata)> {
    files_in(store.path().join(FOLDER))
        .flat_map(|(remote, _)| files_in(remote.join("frames")))
        .collect()
}

fn evict_chunks(store: &Store, task: &Task, bytes: u64, credentials: &Credentials) -> Result<()> {
    let (mut seen, mut keepers) = (HashSet::new(), Vec::new());
    for repo in store.repos(task)? {
        for remote in remotes(store, task, &repo)? {
            match leased_commits(store, task, &repo, &remote, credentials) {
                Ok(Some((commits, peer, catalog))) => {
                    seen.extend(commits);
                    keepers.push((peer, catalog));
                }
                Ok(None) => {}
                Err(error) => task
                    .check()
                    .map(|()| task.warn(format!("the data of {repo:?} stays: {error}")))?,
            }
        }
    }
    task.begin("counting", 0);
    let mut chunks = HashSet::new();
    local_chunks(store, task, seen.iter().copied(), Vec::new(), |chunk| _ = chunks.insert(chunk))?;
    spare_unseen(store, task, &mut seen, &mut chunks)?;
    let mut chunks = oldest(store, chunks, bytes)?;

    // The last good copy must not go on an index's word alone.
    task.begin("reading remotes", 0);
    let mut unlisted = chunks.clone();
    for (peer, catalog) in &keepers {
        let listed =
            Vec::from_iter(chunks.iter().copied().filter(|id| catalog.find(*id).is_some()));
        if listed.is_empty() {
            continue;
        }
        listed.iter().for_each(|id| _ = unlisted.remove(id));
        let (failed, reason) = match peer.confirm(task, catalog, listed.clone()) {
            Ok((_, failed)) => (failed, "its copy is damaged, which the next push mends".into()),
            Err(error) => task.check().map(|()| (listed, error.to_string()))?,
        };
        if !failed.is_empty() {
            task.warn(format!("some data that {} lists stays: {reason}", peer.address.url));
        }
        failed.iter().for_each(|id| _ = chunks.remove(id));
    }
    chunks.retain(|id| !unlisted.contains(id));
    if chunks.is_empty() {
        return Ok(());
    }
    store.drop_local_copies(task, chunks, |chunks| {
        // A pull that found everything here meanwhile has given the lease up.
        for (peer, _) in &keepers {
            if !is_borrowing(store, &peer.address)? {
                chunks.clear();
            }
        }
        spare_unseen(store, task, &mut seen, chunks)
    })
}

/// Takes out of `chunks` those that commits beyond the `seen` ones brought, which are then seen.
/// What such a commit shares with a parent is settled by that parent.
fn spare_unseen(
    store: &Store,
    task: &Task,
    seen: &mut HashSet<CommitId>,
    chunks: &mut HashSet<ShortId>,
) -> Result<()> {
    store.for_each_member(|id, _, _| {
        if !chunks.is_empty()
            && seen.insert(id)
            && let Some(commit) = store.contents(id)?
        {
            local_chunks(store, task, [id], commit.parents, |chunk| _ = chunks.remove(&chunk))?;
        }
        Ok(())
    })
}

/// The store's commits that the remote has in the same form, under a lease just written.
fn leased_commits(
    store: &Store,
    task: &Task,
    repo: &str,
    remote: &Remote,
    credentials: &Credentials,
) -> Result<Option<(Vec<CommitId>, Peer, Catalog)>> {
    let seen = tracked_key(repo, &remote.name, "");
    if store.records().page(&TRACKED, &seen, &seen, 1)?.is_empty() {
        return Ok(None);
    }
    let _guard = lock_remote(store, task, &remote.address)?;
    let peer = connect(store, task, &remote.address, credentials)?;
    let found = peer.with_view(task, Reach::Everything, |view| {
        let mut leased = commits_in(store, &view.catalog, None)?;
        if leased.is_empty() {
            return Ok(None);
        }
        let now = lease(store, task, repo, &peer, view, &[], Reach::Everything)??;
        // A gc that read the leases before ours keeps only what the refs held after it was written.
        let reader = peer.reader(&now.catalog);
        let reading = Reading { reader: &reader, task, local: Some(store.objects()) };
        let held = ancestry(task, &reading, now.manifest.tips(), |_| Ok(false))?;
        let is_alike =
            |id| store.thinning(id).is_ok_and(|ours| ours.as_ref() == now.catalog.thinning(id));
        leased.retain(|id| held.contains_key(id) && is_alike(*id));
        // With a directory gone, the chunks beneath it could not be found from another host.
        if let Some(frame) = peer.absent_frames(task, &now.catalog)?.iter().next() {
            return Err(peer.bucket.gone(&frame.pack.pack_file()));
        }
        after_contact(store, task, &peer, &now, credentials);
        Ok(Some((leased, now.catalog)))
    })?;
    Ok(found.map(|(commits, catalog)| (commits, peer, catalog)))
}

/// Visits the chunks of `commits` that local nodes lead to, less some that `known` commits have.
fn local_chunks(
    store: &Store,
    task: &Task,
    commits: impl IntoIterator<Item = CommitId>,
    known: Vec<CommitId>,
    mut each: impl FnMut(ShortId),
) -> Result<()> {
    let local = Local(store.objects());
    let levels =
        Levels { known: Some((&local, roots_of(store, known)?)), ..Levels::new(task, &local) };
    levels.walk(roots_of(store, commits)?, |link| match link {
        Link::Chunk(_) => Ok(false).inspect(|_| each(link.short_id())),
        _ => store.objects().contains(link.object().0),
    })
}

/// Those of `chunks` that lie in the oldest packs, and take about `bytes` there.
fn oldest(store: &Store, chunks: HashSet<ShortId>, bytes: u64) -> Result<HashSet<ShortId>> {
    let mut frames = BTreeMap::<_, Vec<_>>::new();
    for chunk in chunks {
        if let Some(placement) = store.objects().packs.locate(chunk)? {
            frames.entry(placement.frame).or_default().push(chunk);
        }
    }
    let (mut chosen, mut freed) = (HashSet::new(), 0);
    for (frame, chunks) in frames {
        if freed >= bytes {
            break;
        }
        let objects = store.objects().packs.read_table(frame).map_or(0, |table| table.len());
        freed += (frame.len * chunks.len() / objects.max(chunks.len())) as u64;
        chosen.extend(chunks);
    }
    Ok(chosen)
}

fn files_in(folder: PathBuf) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
}

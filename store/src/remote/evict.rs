//! The store as a bounded cache: dropping the local copies of chunks that remotes have.
//!
//! Commits, directories and nodes stay, so history can be browsed with no network. A chunk goes only
//! if a leased commit on a remote has it and no unpushed commit brought it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::catalog::Catalog;
use super::graph::{self, Levels, ancestry};
use super::peer::{FOLDER, Peer};
use super::reader::Reading;
use super::registry::{TRACKED, tracked_key};
use super::{CACHE_SIZE, Credentials, Remote};
use crate::content::walk::Link;
use crate::history::parse_size;
use crate::objects::CommitId;
use crate::storage::frame::ShortId;
use crate::storage::{Local, Lookup};
use crate::{Result, Store, Task, parallel};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Evicted {
    pub freed_bytes: u64,
    /// What the packs and the fetched frames take now.
    pub stored_bytes: u64,
}

impl Store {
    pub fn cache_size(&self) -> Result<Option<u64>> {
        let size = self.setting(None, &CACHE_SIZE)?;
        (!size.is_empty()).then(|| parse_size(&size)).transpose()
    }

    /// Keeps the store within its `cache-size`, if it has one, and leaves some room to grow.
    pub fn trim_cache(&self, task: &Task, credentials: &Credentials) -> Result<Option<Evicted>> {
        match self.cache_size()? {
            Some(size) if self.stored_bytes() > size => {
                self.evict(task, size - size / 5, credentials).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Drops pushed data, the oldest first, until `target_bytes` are left or none is.
    pub fn evict(
        &self,
        task: &Task,
        target_bytes: u64,
        credentials: &Credentials,
    ) -> Result<Evicted> {
        let before = self.stored_bytes();
        let mut excess = before.saturating_sub(target_bytes);
        let mut fetched = self.fetched_files();
        fetched.sort_by_key(|(_, meta)| meta.atime().max(meta.mtime()));
        for (path, meta) in fetched {
            if excess > 0 && fs::remove_file(path).is_ok() {
                excess = excess.saturating_sub(meta.blocks() * 512);
            }
        }
        if excess > 0 {
            let chunks = parallel::run(|| self.evictable(task, credentials))?;
            let evict = self.oldest(chunks, excess)?;
            if !evict.is_empty() {
                self.drop_local_copies(task, evict)?;
            }
        }
        let stored_bytes = self.stored_bytes();
        Ok(Evicted { freed_bytes: before.saturating_sub(stored_bytes), stored_bytes })
    }

    fn stored_bytes(&self) -> u64 {
        let packs = files_in(self.path().join("packs")).map(|(_, meta)| meta.len());
        packs.chain(self.fetched_files().iter().map(|(_, meta)| meta.blocks() * 512)).sum()
    }

    fn fetched_files(&self) -> Vec<(PathBuf, fs::Metadata)> {
        files_in(self.path().join(FOLDER))
            .flat_map(|(remote, _)| files_in(remote.join("frames")))
            .collect()
    }

    fn evictable(&self, task: &Task, credentials: &Credentials) -> Result<HashSet<ShortId>> {
        let mut pushed = HashSet::new();
        for repo in self.repos(task)? {
            for remote in self.remotes(task, &repo)? {
                match self.leased_commits(task, &repo, &remote, credentials) {
                    Ok(commits) => pushed.extend(commits),
                    Err(error) => task
                        .check()
                        .map(|()| task.warn(format!("the data of {repo:?} stays: {error}")))?,
                }
            }
        }
        task.begin("counting", 0);
        let mut chunks = HashSet::new();
        self.local_chunks(task, pushed.iter().copied(), Vec::new(), |chunk| {
            _ = chunks.insert(chunk)
        })?;
        // What an unpushed commit shares with a parent is settled by that parent.
        let mut done = pushed;
        self.for_each_member(|id, _, _| {
            if !chunks.is_empty()
                && done.insert(id)
                && let Some(commit) = self.contents(id)?
            {
                self.local_chunks(task, [id], commit.parents, |chunk| _ = chunks.remove(&chunk))?;
            }
            Ok(())
        })?;
        Ok(chunks)
    }

    /// The store's commits that the remote has in the same form, under a lease just written.
    fn leased_commits(
        &self,
        task: &Task,
        repo: &str,
        remote: &Remote,
        credentials: &Credentials,
    ) -> Result<Vec<CommitId>> {
        let seen = tracked_key(repo, &remote.name, "");
        if self.records().page(&TRACKED, &seen, &seen, 1)?.is_empty() {
            return Ok(Vec::new());
        }
        let _guard = self.lock_remote(task, &remote.address)?;
        let peer = self.connect(&remote.address, credentials)?;
        peer.with_view(task, |view| {
            let mut leased = self.commits_in(&view.catalog, None)?;
            if leased.is_empty() {
                return Ok(leased);
            }
            let now = self.lease(task, repo, &peer, view, &[])??;
            // A gc that read the leases before ours keeps only what the refs held after it was written.
            let reader = peer.reader(&now.catalog);
            let reading = Reading { reader: &reader, task, local: Some(self.objects()) };
            let held = ancestry(task, &reading, now.manifest.tips(), |_| Ok(false))?;
            let is_alike =
                |id| self.thinning(id).is_ok_and(|ours| ours.as_ref() == now.catalog.thinning(id));
            leased.retain(|id| held.contains_key(id) && is_alike(*id));
            self.check_packs(task, &peer, &now.catalog)?;
            self.after_contact(task, &peer, &now, credentials);
            Ok(leased)
        })
    }

    /// The last copy must not go on an index's word alone.
    fn check_packs(&self, task: &Task, peer: &Peer, catalog: &Catalog) -> Result<()> {
        let listed: HashSet<_> = peer
            .bucket
            .list(task, "packs")?
            .into_iter()
            .map(|listed| (listed.file, listed.bytes))
            .collect();
        let expected = catalog
            .packs()
            .into_iter()
            .map(|(name, frames)| (name.pack_file(), frames.last().map_or(0, |last| last.end())));
        expected
            .into_iter()
            .find(|pack| !listed.contains(pack))
            .map_or(Ok(()), |(file, _)| Err(peer.bucket.gone(&file)))
    }

    /// Visits the chunks of `commits` that local nodes lead to, less some that `known` commits have.
    fn local_chunks(
        &self,
        task: &Task,
        commits: impl IntoIterator<Item = CommitId>,
        known: Vec<CommitId>,
        mut each: impl FnMut(ShortId),
    ) -> Result<()> {
        let local = Local(self.objects());
        let levels =
            Levels { known: Some((&local, self.roots_of(known)?)), ..Levels::new(task, &local) };
        levels.walk(self.roots_of(commits)?, |link| match link {
            Link::Chunk(_) => Ok(false).inspect(|_| each(graph::short(link))),
            _ => self.objects().contains(link.object().0),
        })
    }

    /// Those of `chunks` that lie in the oldest packs, and take about `bytes` there.
    fn oldest(&self, chunks: HashSet<ShortId>, bytes: u64) -> Result<HashSet<ShortId>> {
        let mut frames = BTreeMap::<_, Vec<_>>::new();
        for chunk in chunks {
            if let Some(placement) = self.objects().packs.locate(chunk)? {
                frames.entry(placement.frame).or_default().push(chunk);
            }
        }
        let (mut chosen, mut freed) = (HashSet::new(), 0);
        for (frame, chunks) in frames {
            if freed >= bytes {
                break;
            }
            let objects = self.objects().packs.read_table(frame).map_or(0, |table| table.len());
            freed += (frame.len * chunks.len() / objects.max(chunks.len())) as u64;
            chosen.extend(chunks);
        }
        Ok(chosen)
    }
}

fn files_in(folder: PathBuf) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
}

//! Walking a long history without reading every commit.
//!
//! Each commit whose generation is a multiple of [`SPAN`] gets a file in the store's cache that
//! sums up itself and its ancestors back to the previous multiple. Commits never change, so such
//! a file is never stale, and forks share it. One that is missing or damaged is made again.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;

use rayon::prelude::*;
use sbx_store::objects::{Commit, CommitId, Timestamp};
use sbx_store::{Result, Store, Task, parallel};
use serde::{Deserialize, Serialize};

use super::footprint::Footprint;

const SPAN: u64 = 128;
/// In one file, however many branches were merged.
const MAX_SUMMARIES: usize = 4096;

/// What a walk and its filters need to know of a commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub time: Timestamp,
    pub generation: u64,
    pub parents: Vec<CommitId>,
    pub author: String,
    /// Those may hold more metadata than `labels` tell of.
    pub has_attachments: bool,
    labels: Vec<u32>,
    /// Against the first parent.
    footprint: Footprint,
}

type Batch = Vec<(CommitId, Summary)>;

fn label_hash(key: &str, value: &str) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(key.as_bytes()), value.as_bytes())
}

impl Summary {
    pub fn of(commit: Commit) -> Self {
        Self {
            time: commit.time,
            generation: commit.generation,
            has_attachments: commit.attachments.is_some(),
            labels: commit.metadata.iter().map(|(key, value)| label_hash(key, value)).collect(),
            parents: commit.parents,
            author: commit.author,
            footprint: Footprint::everything(),
        }
    }

    pub fn may_have_label(&self, key: &str, value: &str) -> bool {
        self.labels.contains(&label_hash(key, value))
    }

    pub fn may_touch(&self, path: &[u8]) -> bool {
        self.footprint.may_touch(path)
    }
}

/// The summaries for one walk from newer commits to older ones.
pub(crate) struct Summaries<'a> {
    store: &'a Store,
    task: &'a Task,
    /// A walk that shows every commit has to read them all anyway.
    uses_cache: bool,
    ahead: HashMap<CommitId, Summary>,
}

impl<'a> Summaries<'a> {
    pub fn new(store: &'a Store, task: &'a Task, uses_cache: bool) -> Self {
        Self { store, task, uses_cache, ahead: HashMap::new() }
    }

    pub fn take(&mut self, id: CommitId) -> Result<Summary> {
        if let Some(summary) = self.ahead.remove(&id) {
            return Ok(summary);
        }
        let summary = Summary::of(self.store.read_commit(id)?);
        if self.uses_cache && summary.generation.is_multiple_of(SPAN) {
            self.ahead.extend(batch(self.store, self.task, id, summary.generation)?);
        }
        Ok(self.ahead.remove(&id).unwrap_or(summary))
    }
}

/// Spares a later search the work, if a file of summaries is due at this new commit.
pub(crate) fn summarize_history(store: &Store, task: &Task, id: CommitId) {
    if let Err(error) = Summaries::new(store, task, true).take(id) {
        tracing::debug!(%error, "history was not summarised");
    }
}

fn batch(store: &Store, task: &Task, head: CommitId, generation: u64) -> Result<Batch> {
    let path: PathBuf = store.path().join(format!("cache/{head}.summaries"));
    // Keyed, so that it fails for a file of another commit or another layout.
    let digest = |bytes: &[u8]| {
        let mut hasher = blake3::Hasher::new_keyed(head.as_bytes());
        hasher.update(b"summaries 3").update(bytes).finalize()
    };
    let file = fs::read(&path).unwrap_or_default();
    if let Some((stated, bytes)) = file.split_first_chunk()
        && digest(bytes) == *stated
        && let Ok(plain) = zstd::decode_all(bytes)
        && let Ok(batch) = rmp_serde::from_slice(&plain)
    {
        return Ok(batch);
    }
    let batch = summarize(store, task, head, generation.saturating_sub(SPAN))?;
    if let Ok(plain) = rmp_serde::to_vec(&batch)
        && let Ok(bytes) = zstd::bulk::compress(&plain, 0)
    {
        // On a full disk the search is only slower next time.
        let temporary = store.layout().temporary();
        let written = fs::write(&temporary, [digest(&bytes).as_bytes(), &bytes[..]].concat());
        if written.and_then(|()| fs::rename(&temporary, &path)).is_err() {
            let _ = fs::remove_file(&temporary);
        }
    }
    Ok(batch)
}

/// `head`, and its ancestors of generations above `floor`.
fn summarize(store: &Store, task: &Task, head: CommitId, floor: u64) -> Result<Batch> {
    let (mut pending, mut seen) = (vec![head], HashSet::new());
    let (mut batch, mut trees) = (Batch::new(), HashMap::new());
    while let Some(id) = pending.pop().filter(|_| batch.len() < MAX_SUMMARIES) {
        task.check()?;
        let commit = store.read_commit(id)?;
        trees.insert(id, commit.tree.clone());
        if commit.generation > floor {
            pending.extend(commit.parents.iter().filter(|parent| seen.insert(**parent)));
            batch.push((id, Summary::of(commit)));
        }
    }
    parallel::run(|| {
        batch.par_iter_mut().for_each(|(id, summary)| {
            let old = summary.parents.first().and_then(|parent| trees.get(parent));
            // Trees that were thinned may be gone, which leaves the coarsest footprint.
            if let Some((old, new)) = old.zip(trees.get(id))
                && let Ok(footprint) = Footprint::between(store.objects(), old, new)
            {
                summary.footprint = footprint;
            }
        });
        Ok(())
    })?;
    Ok(batch)
}

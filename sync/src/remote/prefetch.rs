//! Fetching in bulk what reads of a file or a tree would fetch piece by piece.

use std::collections::HashSet;
use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;
use sbx_store::content::read;
use sbx_store::content::walk::{Levels, Link};
use sbx_store::objects::{Content, Kind, ObjectId, Tree};
use sbx_store::storage::{Local, ObjectStore, Objects, frame};
use sbx_store::{Result, Store, Task, parallel};

use super::lazy::{has_borrowed, prefetch_objects};

/// Fetches in bulk the parts of `content` that are on a remote, for reads that follow.
pub fn prefetch(store: &Store, task: &Task, content: Content, ranges: &[Range<u64>]) -> Result<()> {
    if !has_borrowed(store)? {
        return Ok(());
    }
    // Each round fetches the nodes at which the last one had to stop.
    let mut fetched = HashSet::new();
    loop {
        let nodes =
            Frontier { objects: store.objects(), fetched: &fetched, missing: Mutex::default() };
        let mut chunks = Vec::new();
        for range in ranges {
            // A missing node ends its walk, so long ranges go in steps.
            for start in (range.start..range.end.min(content.size())).step_by(128 << 10) {
                task.check()?;
                let step = start..range.end.min(start + (128 << 10));
                let _ = read::for_each(&nodes, content, step, |piece| {
                    chunks.push(frame::short(piece.id.0));
                    Ok(())
                });
            }
        }
        let missing = nodes.missing.into_inner();
        if missing.is_empty() {
            return prefetch_objects(store, task, chunks);
        }
        prefetch_objects(store, task, missing.iter().copied().map(frame::short).collect())?;
        fetched.extend(missing);
    }
}

/// Fetches in bulk what `tree` has on a remote, leaving out most of what it shares with `known`.
pub fn prefetch_tree(store: &Store, task: &Task, tree: &Tree, known: Option<&Tree>) -> Result<()> {
    if !has_borrowed(store)? {
        return Ok(());
    }
    task.begin("downloading", 0);
    parallel::run(|| {
        let (objects, mut chunks) = (store.objects().as_ref(), Vec::new());
        let known = known.map(|known| (objects as &dyn Objects, Link::roots(known).collect()));
        let levels =
            Levels { task, objects, prefetch: &|ids| prefetch_objects(store, task, ids), known };
        levels.walk(Link::roots(tree).collect(), |link| {
            chunks.extend(link.is_chunk().then(|| link.short_id()));
            Ok(true)
        })?;
        prefetch_objects(store, task, chunks)
    })
}

/// Objects that are at hand. Asking for another fails, and notes it.
struct Frontier<'a> {
    objects: &'a ObjectStore,
    fetched: &'a HashSet<ObjectId>,
    missing: Mutex<HashSet<ObjectId>>,
}

impl Objects for Frontier<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        if self.fetched.contains(&id) {
            return self.objects.get(id, kind);
        }
        Local(self.objects).get(id, kind).inspect_err(|_| _ = self.missing.lock().insert(id))
    }
}

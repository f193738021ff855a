//! Fetching in bulk what reads of a file or a tree would fetch piece by piece.

use std::collections::HashSet;
use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;

use super::graph::{self, Levels};
use crate::content::read;
use crate::content::walk::Link;
use crate::objects::{Content, Kind, ObjectId, Tree};
use crate::storage::{Local, ObjectStore, Objects, frame};
use crate::{Result, Store, Task, parallel};

impl Store {
    /// Fetches in bulk the parts of `content` that are on a remote, for reads that follow.
    pub fn prefetch(&self, task: &Task, content: Content, ranges: &[Range<u64>]) -> Result<()> {
        if !self.has_borrowed()? {
            return Ok(());
        }
        // Each round fetches the nodes at which the last one had to stop.
        let mut fetched = HashSet::new();
        loop {
            let nodes =
                Frontier { objects: self.objects(), fetched: &fetched, missing: Mutex::default() };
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
                return self.prefetch_objects(task, chunks);
            }
            self.prefetch_objects(task, missing.iter().copied().map(frame::short).collect())?;
            fetched.extend(missing);
        }
    }

    /// Fetches in bulk what `tree` has on a remote, leaving out most of what it shares with `known`.
    pub fn prefetch_tree(&self, task: &Task, tree: &Tree, known: Option<&Tree>) -> Result<()> {
        if !self.has_borrowed()? {
            return Ok(());
        }
        task.begin("downloading", 0);
        parallel::run(|| {
            let (objects, mut chunks) = (self.objects().as_ref(), Vec::new());
            let known = known.map(|known| (objects as &dyn Objects, Link::roots(known).collect()));
            let levels =
                Levels { task, objects, prefetch: &|ids| self.prefetch_objects(task, ids), known };
            levels.walk(Link::roots(tree).collect(), |link| {
                chunks.extend(matches!(link, Link::Chunk(_)).then(|| graph::short(link)));
                Ok(true)
            })?;
            self.prefetch_objects(task, chunks)
        })
    }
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

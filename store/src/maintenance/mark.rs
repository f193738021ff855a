//! Finding every object that a commit or a lease needs.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::id_map::IdSet;
use crate::content::walk::{Link, walk};
use crate::objects::CommitId;
use crate::storage::Local;
use crate::storage::frame::{self, ShortId, Slot};
use crate::{Error, Result, Store, Task};

const SHARDS: usize = 64;
const ROOTS_AT_ONCE: usize = 1024;

/// A directory or a node, with an image node's level and whether purged chunks were skipped
/// beneath it. A false match here would lose data, so the id is not cut as an [`IdSet`] cuts it.
type Visit = (ShortId, u8, bool);

pub(super) struct Marks<'a> {
    store: &'a Store,
    task: &'a Task,
    /// Purged chunks, which no lease and no delta may keep.
    pub purged: HashSet<ShortId>,
    /// Chunks that go although commits need them, since a remote has them.
    pub evict: HashSet<ShortId>,
    kept: IdSet,
    /// In parts, for many threads and to grow a little at a time.
    visited: [Mutex<HashSet<Visit>>; SHARDS],
    /// Directories and nodes that were not there. A writer may yet bring them.
    absent: Mutex<Vec<Link>>,
    /// Whether one of them lies on a remote, and may lead to any object that came from there.
    is_opaque: bool,
}

impl<'a> Marks<'a> {
    pub fn new(
        store: &'a Store,
        task: &'a Task,
        purged: HashSet<ShortId>,
        evict: HashSet<ShortId>,
    ) -> Self {
        let (kept, absent) = Default::default();
        let visited = std::array::from_fn(|_| Mutex::default());
        Self { store, task, purged, evict, kept, visited, absent, is_opaque: false }
    }

    /// Adds what the store's commits, but for `except`, and its leases need now.
    pub fn update(&mut self, except: &HashSet<CommitId>) -> Result<()> {
        self.task.begin("marking", 0);
        let mut roots = std::mem::take(self.absent.get_mut());
        self.store.for_each_member(|id, _, _| {
            if except.contains(&id) || self.store.is_lost(id.0)? {
                return Ok(());
            }
            self.kept.insert(id.as_bytes());
            roots.extend(self.store.contents(id)?.iter().flat_map(Link::of_commit));
            if roots.len() >= ROOTS_AT_ONCE {
                self.mark(std::mem::take(&mut roots), false)?;
            }
            self.task.check()
        })?;
        self.mark(roots, false)?;
        for (id, roots) in self.store.pinned() {
            self.kept.insert(id.as_bytes());
            self.mark(roots, !self.purged.is_empty())?;
        }
        for link in self.absent.get_mut() {
            let (id, _) = link.object();
            if self.store.objects().is_elsewhere(id)? {
                self.is_opaque = true;
            } else if !self.store.is_lost(id)? && !self.store.objects().contains(id)? {
                // What lies beneath it may be all that a restored pack needs.
                return Err(Error::MissingObject(id));
            }
        }
        Ok(())
    }

    fn mark(&self, roots: Vec<Link>, skip_purged: bool) -> Result<()> {
        let objects = self.store.objects();
        walk(&Local(objects), roots, &|link| {
            let (id, _) = link.object();
            let short = frame::short(id);
            if !(skip_purged && self.purged.contains(&short)) {
                self.kept.insert(&short);
            }
            let key = match link {
                Link::Chunk(_) => return Ok(false),
                Link::ImageNode { level, .. } => (short, level as u8, skip_purged),
                _ => (short, 0, skip_purged),
            };
            let visited = &self.visited[usize::from(short[0]) % SHARDS];
            if visited.lock().contains(&key) {
                return Ok(false);
            }
            self.task.advance(0, 1)?;
            if objects.contains(id)? {
                return Ok(visited.lock().insert(key));
            }
            self.absent.lock().push(link);
            Ok(false)
        })
    }

    /// Whether the object is wanted for its own sake.
    pub fn wants(&self, slot: &Slot) -> Result<bool> {
        let id = frame::short(slot.id);
        Ok(match self.kept.contains(&slot.id.0) {
            _ if self.evict.contains(&id) => false,
            true => true,
            false if self.purged.contains(&id) => false,
            false => self.is_opaque && self.store.objects().is_elsewhere(slot.id)?,
        })
    }

    pub fn has(&self, id: &ShortId) -> bool {
        self.kept.contains(id)
    }

    /// Whether the object has to leave the disk.
    pub fn forbids(&self, id: &ShortId) -> bool {
        self.purged.contains(id) && !self.has(id)
    }

    /// Whether every object that is marked stays.
    pub fn is_complete(&self) -> bool {
        self.evict.is_empty()
    }
}

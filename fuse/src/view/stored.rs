//! The files of one commit.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_holder::daemon::Lease;
use sbx_store::Result;
use sbx_store::content::{dir, links, path};
use sbx_store::objects::{Body, CommitId, DirId, Entry, Meta};
use sbx_store::storage::Objects;

use super::nodes::{Item, Key, Node, child_key};

const RECENT_LISTINGS: usize = 64;
const RECENT_ENTRIES: usize = 1 << 18;

/// For each name of a hard link: the key of its group's first name, and the group's size.
type Links = HashMap<Key, (Key, u32)>;

struct MountedCommit {
    /// Leased for as long as the kernel knows any of its files.
    commit: Arc<Lease>,
    root: Key,
    /// Read at the first look-up of a file, so that mounting costs the same for any tree.
    links: Mutex<Option<Links>>,
}

pub(super) struct Stored {
    of: Arc<MountedCommit>,
    pub meta: Meta,
    pub body: Body,
    pub links: u32,
}

impl MountedCommit {
    /// The key and the link count of the file whose name has `key`.
    fn identify(&self, objects: &dyn Objects, key: Key) -> Result<(Key, u32)> {
        let mut links = self.links.lock();
        let links = match &mut *links {
            Some(links) => links,
            none => none.insert(self.load_links(objects)?),
        };
        Ok(links.get(&key).copied().unwrap_or((key, 1)))
    }

    fn load_links(&self, objects: &dyn Objects) -> Result<Links> {
        let mut all = Links::new();
        for group in links::load(objects, &self.commit.tree)? {
            let keys = group.iter().map(|name| path::names(name).fold(self.root, child_key));
            let keys: Vec<_> = keys.collect();
            all.extend(keys.iter().map(|key| (*key, (keys[0], keys.len() as u32))));
        }
        Ok(all)
    }
}

impl Stored {
    pub fn root(key: Key, commit: Arc<Lease>) -> Self {
        let Entry { meta, body, .. } = commit.tree.root_entry();
        let of = Arc::new(MountedCommit { commit, root: key, links: Mutex::default() });
        Self { of, meta, body, links: 1 }
    }

    pub fn commit(&self) -> CommitId {
        self.of.commit.id
    }

    pub fn dir(&self) -> Option<DirId> {
        if let Body::Dir(dir) = self.body { Some(dir) } else { None }
    }

    /// `entry` of this directory, whose own key is `key`.
    pub fn child(&self, objects: &dyn Objects, key: Key, entry: &Entry) -> Result<Node> {
        let key = child_key(key, &entry.name);
        let (key, links) = match entry.body {
            Body::Dir(_) => (key, 1),
            _ => self.of.identify(objects, key)?,
        };
        let (of, meta, body) = (Arc::clone(&self.of), entry.meta.clone(), entry.body.clone());
        Ok(Node { key, item: Item::Stored(Self { of, meta, body, links }) })
    }
}

/// The directories listed last, since the kernel asks for a listing a page at a time.
#[derive(Default)]
pub(crate) struct Listings(Mutex<VecDeque<(DirId, Arc<[Entry]>)>>);

impl Listings {
    pub fn load(&self, objects: &dyn Objects, id: DirId) -> Result<Arc<[Entry]>> {
        if let Some((_, entries)) = self.0.lock().iter().find(|(known, _)| *known == id) {
            return Ok(Arc::clone(entries));
        }
        let entries: Arc<[Entry]> = dir::load(objects, id)?.into();
        let mut recent = self.0.lock();
        let mut total = 0;
        let fits = |(_, entries): &&(DirId, Arc<[Entry]>)| {
            total += entries.len();
            total <= RECENT_ENTRIES
        };
        let kept = recent.iter().take(RECENT_LISTINGS).take_while(fits).count();
        recent.truncate(kept.max(1));
        recent.push_front((id, Arc::clone(&entries)));
        Ok(entries)
    }
}

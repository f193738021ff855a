//! Reading objects that were left on a remote, by a lazy pull or by eviction.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use sbx_store::history::{COMMITS, split_member_key};
use sbx_store::objects::{CommitId, Kind, ObjectId};
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::storage::{Fetch, Lookup, ObjectStore, Table};
use sbx_store::{Result, Store, Task};
use serde::{Deserialize, Serialize};

use super::catalog::{Catalog, FrameAt};
use super::names::Name;
use super::peer::{FOLDER, Folder, Peer};
use super::reader::Reader;
use super::{Address, Credentials, RemoteError};

/// The remotes that data was left on, by address. They outlive the repos that named them, since
/// a fork in another repo may need the same data.
pub(super) const SOURCES: Table<Source> = Table::new("source");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Source {
    pub address: Address,
    pub lease: Name,
    /// Whose commits to look for here first.
    pub repos: BTreeSet<String>,
}

/// What the process knows of the remotes that it can fetch from.
#[derive(Default)]
pub(super) struct Lender {
    ambient: RwLock<Credentials>,
    /// The keys that last worked, by address.
    remembered: Mutex<HashMap<String, Credentials>>,
    /// The last to have an object is first. `None` until it is needed.
    sources: RwLock<Option<Arc<Vec<Arc<OpenSource>>>>>,
}

struct OpenSource {
    source: Source,
    catalog: Mutex<Option<Catalog>>,
    reader: Mutex<Option<Arc<Reader>>>,
}

impl Lender {
    pub fn credentials(&self, address: &Address) -> Credentials {
        self.remembered
            .lock()
            .get(&address.key())
            .cloned()
            .unwrap_or_else(|| self.ambient.read().clone())
    }

    pub fn remember(&self, address: &Address, credentials: &Credentials) {
        self.remembered.lock().insert(address.key(), credentials.clone());
    }

    /// Call it when [`SOURCES`] has changed.
    pub fn reload(&self) {
        *self.sources.write() = None;
    }

    /// Makes reads from `address` start from this newer state, with the newest keys.
    pub fn refresh(&self, address: &Address, catalog: &Catalog) {
        let sources = self.sources.read().clone();
        for open in sources
            .iter()
            .flat_map(|sources| sources.iter())
            .filter(|open| open.source.address.key() == address.key())
        {
            *open.catalog.lock() = Some(catalog.clone());
            *open.reader.lock() = None;
        }
    }

    fn sources(&self, objects: &ObjectStore) -> Result<Arc<Vec<Arc<OpenSource>>>> {
        if let Some(sources) = self.sources.read().clone() {
            return Ok(sources);
        }
        let mut sources = self.sources.write();
        let open = |(_, source)| {
            Arc::new(OpenSource { source, catalog: Mutex::default(), reader: Mutex::default() })
        };
        let found =
            Lookup::list(&*objects.packs.index, &SOURCES, b"")?.into_iter().map(open).collect();
        Ok(Arc::clone(sources.insert(Arc::new(found))))
    }

    /// The sources that list `id`. Those of the repos of `held` commits are asked before any other
    /// is loaded, since a store may have thousands.
    fn holder(
        &self,
        objects: &ObjectStore,
        id: ShortId,
        held: &dyn Fn() -> Vec<CommitId>,
    ) -> Result<Option<Arc<OpenSource>>> {
        let sources = self.sources(objects)?;
        let lists = |open: &OpenSource| {
            open.catalog.lock().as_ref().is_some_and(|catalog| catalog.find(id).is_some())
        };
        if let Some(open) = sources.iter().find(|open| lists(open)) {
            return Ok(Some(Arc::clone(open)));
        }
        let mut unloaded: Vec<_> =
            sources.iter().filter(|open| open.catalog.lock().is_none()).collect();
        if unloaded.len() > 1 {
            let mut repos = BTreeSet::new();
            for commit in held() {
                let members = Lookup::list(&*objects.packs.index, &COMMITS, commit.as_bytes())?;
                repos.extend(members.iter().filter_map(|(key, _)| Some(split_member_key(key)?.1)));
            }
            unloaded.sort_by_key(|open| open.source.repos.is_disjoint(&repos));
        }
        let mut failure = None;
        for open in unloaded {
            match self.load(objects, open) {
                Ok(_) if lists(open) => return Ok(Some(Arc::clone(open))),
                loaded => failure = failure.or(loaded.err()),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    /// Uses the network only if the store's copy of the remote's indexes is lost.
    fn load(&self, objects: &ObjectStore, open: &OpenSource) -> Result<Catalog> {
        if let Some(catalog) = open.catalog.lock().clone() {
            return Ok(catalog);
        }
        let view = match Folder::of(&objects.packs.layout, &open.source.address).view() {
            Some(view) => view,
            None => self.peer(objects, open)?.view(&Task::new(""), &Catalog::default())?,
        };
        Ok(open.catalog.lock().get_or_insert(view.catalog).clone())
    }

    fn peer(&self, objects: &ObjectStore, open: &OpenSource) -> Result<Peer> {
        let address = &open.source.address;
        Peer::open(&objects.packs.layout, address, self.credentials(address))
    }

    /// Runs `read`, and again with a newer state if gc has moved the data.
    fn read<T>(
        &self,
        objects: &ObjectStore,
        task: &Task,
        open: &OpenSource,
        read: impl Fn(&Reader) -> Result<T>,
    ) -> Result<T> {
        let known = open.reader.lock().clone();
        let reader = match known {
            Some(reader) => reader,
            None => {
                let reader = Arc::new(self.peer(objects, open)?.reader(&self.load(objects, open)?));
                Arc::clone(open.reader.lock().get_or_insert(reader))
            }
        };
        match read(&reader) {
            Err(error) if RemoteError::is_stale(&error) => {
                let peer = self.peer(objects, open)?;
                peer.with_view(task, |view| {
                    if view.manifest.number == 0 {
                        return Err(peer.bucket.gone("manifest"));
                    }
                    self.refresh(&peer.address, &view.catalog);
                    read(&peer.reader(&view.catalog))
                })
            }
            result => result,
        }
    }
}

/// The store's second place to look.
pub(super) struct Fallback {
    pub lender: Arc<Lender>,
    pub held: Box<dyn Fn() -> Vec<CommitId> + Send + Sync>,
}

impl Fetch for Fallback {
    fn fetch(&self, objects: &ObjectStore, id: ObjectId, kind: Kind) -> Result<Option<Bytes>> {
        let Some(open) = self.lender.holder(objects, frame::short(id), &self.held)? else {
            return Ok(None);
        };
        let task = Task::new("");
        self.lender
            .read(objects, &task, &open, |reader| reader.get(&task, id, kind, Some(objects)))
            .map(Some)
    }

    fn has(&self, objects: &ObjectStore, id: ObjectId) -> Result<bool> {
        for open in self.lender.sources(objects)?.iter() {
            let loaded = open.catalog.lock().as_ref().map(|catalog| catalog.has(id));
            if loaded.map_or_else(
                || self.lender.load(objects, open).map(|catalog| catalog.has(id)),
                Ok,
            )? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The keys for reads that no caller brings any for.
pub fn set_ambient_credentials(store: &Store, credentials: Credentials) {
    *store.extension::<Lender>().ambient.write() = credentials;
}

/// Whether any data was left on a remote.
pub fn has_borrowed(store: &Store) -> Result<bool> {
    Ok(!store.records().page(&SOURCES, b"", b"", 1)?.is_empty())
}

pub(super) fn is_borrowing(store: &Store, address: &Address) -> Result<bool> {
    Ok(store.records().get(&SOURCES, address.key().as_bytes())?.is_some())
}

pub(super) fn prefetch_objects(store: &Store, task: &Task, ids: Vec<ShortId>) -> Result<()> {
    let (lender, objects) = (store.extension::<Lender>(), store.objects().as_ref());
    if lender.sources(objects)?.is_empty() {
        return Ok(());
    }
    let mut groups = HashMap::<_, (_, Vec<_>)>::new();
    for id in ids {
        if objects.packs.locate(id)?.is_none()
            && let Some(open) = lender.holder(objects, id, &|| held_commits(store))?
        {
            groups.entry(open.source.lease).or_insert((open, Vec::new())).1.push(id);
        }
    }
    groups.values().try_for_each(|(open, ids)| {
        lender.read(objects, task, open, |reader| {
            reader.prefetch(task, ids.iter().copied(), Some(objects))
        })
    })
}

/// Where a remote has the object, so that neighbours there can stay neighbours.
pub(super) fn remote_position(store: &Store, id: ObjectId) -> Option<FrameAt> {
    let open =
        store.extension::<Lender>().holder(store.objects(), frame::short(id), &Vec::new).ok()??;
    let entry = open.catalog.lock().as_ref()?.find(frame::short(id));
    entry.map(|entry| entry.frame)
}

fn held_commits(store: &Store) -> Vec<CommitId> {
    store.pinned().into_iter().map(|(id, _)| id).collect()
}

/// Drops every frame that was fetched on demand.
pub(crate) fn forget_fetched(store: &Store) {
    let folders = std::fs::read_dir(store.path().join(FOLDER)).into_iter().flatten().flatten();
    folders.for_each(|folder| drop(std::fs::remove_dir_all(folder.path().join("frames"))));
    store.extension::<Lender>().reload();
}

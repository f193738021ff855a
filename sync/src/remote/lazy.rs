//! Reading objects that were left on a remote, by a lazy pull or by eviction.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use sbx_store::history::{COMMITS, SETTINGS, parse_switch, split_member_key};
use sbx_store::objects::{CommitId, Kind, ObjectId};
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::storage::{Fetch, Lookup, ObjectStore, Standing, Table, Unconfirmed, key};
use sbx_store::{Error, ErrorKind, Result, Store, Task};
use serde::{Deserialize, Serialize};

use super::address::Target;
use super::backend::{Backend, PATIENCE, pause};
use super::catalog::{Catalog, Entry, FrameAt};
use super::keychain::{Keychain, Keyring};
use super::names::Name;
use super::peer::{FOLDER, Folder, Peer, Reach};
use super::reader::{PackSource, Reader};
use super::{Address, Credentials, INSTANCE_ROLE, RemoteError};

/// How long a read tries one remote before it turns to the next.
const TURN: Duration = Duration::from_secs(2);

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
    pub keyring: Keyring,
    /// `None` until it is needed.
    sources: RwLock<Option<Arc<Vec<Arc<OpenSource>>>>>,
}

struct OpenSource {
    source: Source,
    catalog: Mutex<Option<Catalog>>,
    reader: Mutex<Option<Arc<Reader>>>,
    /// Its last read failed, so others are asked first.
    has_failed: AtomicBool,
    loading: Mutex<()>,
}

impl OpenSource {
    fn fail(&self, error: &Error) {
        self.has_failed.store(true, Relaxed);
        // A call for another repo of the same remote may have brought new keys.
        if matches!(error.fault(), Some(RemoteError::Denied { .. } | RemoteError::NoCredentials(_)))
        {
            *self.reader.lock() = None;
        }
    }
}

/// A remote that gave no answer may yet have the data, which says more than a loss.
fn urgency(error: &Error) -> (bool, bool) {
    (error.is_passing(), error.kind() != ErrorKind::Damaged)
}

impl Lender {
    /// With the `given` keys, or else those that the process has.
    pub fn backend(
        &self,
        objects: &ObjectStore,
        address: &Address,
        given: &Credentials,
        patience: Duration,
    ) -> Result<Backend> {
        let keychain = match address.target() {
            Target::Directory(_) => Keychain::default(),
            Target::S3 { .. } => {
                let key = key(&[b"", INSTANCE_ROLE.key.as_bytes()]);
                let setting = Lookup::get(&*objects.packs.index, &SETTINGS, &key)?;
                let has_role = setting.map_or(Ok(false), |value| parse_switch(&value))?;
                self.keyring.keychain(address, given, has_role)?
            }
        };
        Ok(Backend::new(address, keychain, patience))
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
            let (catalog, reader, has_failed, loading) = Default::default();
            Arc::new(OpenSource { source, catalog, reader, has_failed, loading })
        };
        let found =
            Lookup::list(&*objects.packs.index, &SOURCES, b"")?.into_iter().map(open).collect();
        Ok(Arc::clone(sources.insert(Arc::new(found))))
    }

    /// Every source, in the order to ask them. Those of the repos of `held` commits come before any
    /// other that would have to be loaded, since a store may have thousands.
    fn in_turn<'a>(
        &self,
        objects: &'a ObjectStore,
        held: &'a dyn Fn() -> Vec<CommitId>,
    ) -> Result<impl Iterator<Item = Arc<OpenSource>> + use<'a>> {
        let (ready, mut rest): (Vec<_>, Vec<_>) = self
            .sources(objects)?
            .iter()
            .cloned()
            .partition(|open| !open.has_failed.load(Relaxed) && open.catalog.lock().is_some());
        let rest = std::iter::once_with(move || {
            let mut repos = BTreeSet::new();
            for commit in if rest.len() > 1 { held() } else { Vec::new() } {
                let members = Lookup::list(&*objects.packs.index, &COMMITS, commit.as_bytes());
                let members = members.into_iter().flatten();
                repos.extend(members.filter_map(|(key, _)| Some(split_member_key(&key)?.1)));
            }
            rest.sort_by_cached_key(|open| {
                (open.has_failed.load(Relaxed), open.source.repos.is_disjoint(&repos))
            });
            rest
        });
        Ok(ready.into_iter().chain(rest.flatten()))
    }

    fn find(&self, objects: &ObjectStore, open: &OpenSource, id: ShortId) -> Result<Option<Entry>> {
        let loaded = open.catalog.lock().as_ref().map(|catalog| catalog.find(id));
        loaded.map_or_else(|| Ok(self.load(objects, open, Reach::AtHand)?.find(id)), Ok)
    }

    /// Runs `read` on each source that lists some of `ids`, with those, until every one has been
    /// read from one. Fails only if all that list an object do.
    fn read_any(
        &self,
        objects: &ObjectStore,
        task: &Task,
        held: &dyn Fn() -> Vec<CommitId>,
        mut ids: Vec<ShortId>,
        mut read: impl FnMut(&Reader, &[ShortId]) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut failure = None::<Error>;
            for reach in [Reach::AtHand, Reach::Everything] {
                let mut sources = self.in_turn(objects, held)?;
                while !ids.is_empty()
                    && let Some(open) = sources.next()
                {
                    let is_partial = open.catalog.lock().as_ref().is_some_and(|it| it.is_partial);
                    if reach == Reach::Everything
                        && (!is_partial || open.has_failed.load(Relaxed) && failure.is_some())
                    {
                        continue;
                    }
                    let mut attempt = || {
                        let (listed, others) = self.split(objects, &open, reach, &ids)?;
                        if !listed.is_empty() {
                            self.read(objects, task, &open, |reader| read(reader, &listed))?;
                            open.has_failed.store(false, Relaxed);
                        }
                        Ok(others)
                    };
                    match attempt() {
                        Ok(others) => ids = others,
                        Err(error) => {
                            task.check()?;
                            open.fail(&error);
                            failure =
                                failure.filter(|it| urgency(it) >= urgency(&error)).or(Some(error));
                        }
                    }
                }
                if ids.is_empty() {
                    return Ok(());
                }
            }
            let is_outage =
                |error: &Error| matches!(error.fault(), Some(RemoteError::Unavailable { .. }));
            if !failure.as_ref().is_some_and(is_outage) || start.elapsed() > PATIENCE {
                return failure.map_or(Ok(()), Err);
            }
            pause(task, TURN / 2)?;
        }
    }

    /// Those of `ids` that the source lists, and the others.
    fn split(
        &self,
        objects: &ObjectStore,
        open: &OpenSource,
        reach: Reach,
        ids: &[ShortId],
    ) -> Result<(Vec<ShortId>, Vec<ShortId>)> {
        let catalog = self.load(objects, open, reach)?;
        Ok(ids.iter().partition(|id| catalog.find(**id).is_some()))
    }

    /// Uses the network only if the store lacks some of the indexes that are wanted.
    fn load(&self, objects: &ObjectStore, open: &OpenSource, reach: Reach) -> Result<Catalog> {
        let is_enough = |catalog: &Catalog| reach == Reach::AtHand || !catalog.is_partial;
        if let Some(catalog) = open.catalog.lock().clone().filter(is_enough) {
            return Ok(catalog);
        }
        // Many readers may miss at once.
        let _loading = open.loading.lock();
        let known = open.catalog.lock().clone();
        let folder = Folder::of(&objects.packs.layout, &open.source.address);
        let at_hand = known.clone().filter(is_enough).or_else(|| Some(folder.view()?.catalog));
        let catalog = match at_hand.filter(is_enough) {
            Some(catalog) => catalog,
            None => {
                let (task, peer) = (Task::new(""), self.peer(objects, open, TURN)?);
                let view =
                    peer.view(&task, known.as_ref().unwrap_or(&Catalog::default()), reach)?;
                if view.manifest.number == 0 && known.is_some() {
                    return Err(peer.bucket.gone("manifest"));
                }
                view.catalog
            }
        };
        let mut current = open.catalog.lock();
        if current.take_if(|current| !is_enough(current)).is_some() {
            *open.reader.lock() = None;
        }
        Ok(current.get_or_insert(catalog).clone())
    }

    fn peer(&self, objects: &ObjectStore, open: &OpenSource, patience: Duration) -> Result<Peer> {
        let backend =
            self.backend(objects, &open.source.address, &Credentials::default(), patience)?;
        Peer::open(&objects.packs.layout, &Task::new(""), backend, false)
    }

    /// Runs `read`, and again with a newer state if gc has moved the data.
    fn read<T>(
        &self,
        objects: &ObjectStore,
        task: &Task,
        open: &OpenSource,
        mut read: impl FnMut(&Reader) -> Result<T>,
    ) -> Result<T> {
        let known = open.reader.lock().clone();
        let reader = match known {
            Some(reader) => reader,
            None => {
                let peer = self.peer(objects, open, TURN)?;
                let reader = Arc::new(peer.reader(&self.load(objects, open, Reach::AtHand)?));
                Arc::clone(open.reader.lock().get_or_insert(reader))
            }
        };
        let error = match read(&reader) {
            Err(error) if error.kind() == ErrorKind::Damaged => error,
            result => return result,
        };
        let (peer, mut catalog) = (self.peer(objects, open, TURN)?, reader.catalog.clone());
        let mut result = Err(error);
        for reach in [Reach::AtHand, Reach::Everything] {
            let may_help = |error: &Error| match reach {
                Reach::AtHand => RemoteError::is_stale(error),
                Reach::Everything => catalog.is_partial && error.kind() == ErrorKind::Damaged,
            };
            if result.as_ref().is_err_and(may_help) {
                result = peer.with_view(task, reach, |view| {
                    if view.manifest.number == 0 {
                        return Err(peer.bucket.gone("manifest"));
                    }
                    catalog = view.catalog.clone();
                    self.refresh(&peer.address, &catalog);
                    read(&peer.reader(&catalog))
                });
            }
        }
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Damaged) {
            // What else has gone is put on record now, before a commit relies on it.
            let _ = peer.absent_frames(task, &catalog);
        }
        result
    }
}

/// The store's second place to look.
pub(super) struct Fallback {
    pub lender: Arc<Lender>,
    pub held: Box<dyn Fn() -> Vec<CommitId> + Send + Sync>,
}

impl Fetch for Fallback {
    fn fetch(&self, objects: &ObjectStore, id: ObjectId, kind: Kind) -> Result<Option<Bytes>> {
        let (task, mut found) = (Task::new(""), None);
        self.lender.read_any(objects, &task, &self.held, vec![frame::short(id)], |reader, _| {
            reader.get(&task, id, kind, Some(objects)).map(|bytes| found = Some(bytes))
        })?;
        Ok(found)
    }

    fn standing(&self, objects: &ObjectStore, id: ObjectId) -> Result<Standing> {
        let (doubts, mut standing) = (objects.doubts(), Standing::Absent);
        for open in self.lender.sources(objects)?.iter() {
            match self.lender.find(objects, open, frame::short(id))? {
                None | Some(Entry { is_bare: true, .. }) => {}
                Some(Entry { frame, .. })
                    if doubts.has(frame.pack.0) || doubts.has(frame.doubt()) =>
                {
                    standing = Standing::Doubted;
                }
                Some(_) => return Ok(Standing::Listed),
            }
        }
        Ok(standing)
    }

    fn confirm(
        &self,
        objects: &ObjectStore,
        task: &Task,
        mut ids: Vec<ShortId>,
    ) -> Result<Unconfirmed> {
        let (lender, mut unreached) = (&self.lender, HashSet::new());
        let mut sources = lender.in_turn(objects, &self.held)?;
        while !ids.is_empty()
            && let Some(open) = sources.next()
        {
            let mut asked = ids.clone();
            let mut attempt = || {
                let mut left;
                (asked, left) = lender.split(objects, &open, Reach::AtHand, &ids)?;
                if !left.is_empty() {
                    asked.clone_from(&ids);
                    (asked, left) = lender.split(objects, &open, Reach::Everything, &ids)?;
                }
                if !asked.is_empty() {
                    let (peer, known) = (
                        lender.peer(objects, &open, PATIENCE)?,
                        lender.load(objects, &open, Reach::AtHand)?,
                    );
                    let (view, failed) = peer.confirm(task, &known, asked.clone())?;
                    if view.manifest.number > 0 {
                        lender.refresh(&peer.address, &view.catalog);
                    }
                    left.extend(failed);
                }
                Ok::<_, Error>(left)
            };
            match attempt() {
                Ok(left) => ids = left,
                Err(error) => {
                    task.check()?;
                    task.warn(error.to_string());
                    if error.kind() != ErrorKind::Damaged {
                        unreached.extend(asked);
                    }
                }
            }
        }
        let (unreached, lost) = ids.into_iter().partition(|id| unreached.contains(id));
        Ok(Unconfirmed { lost, unreached })
    }

    fn cached(&self, objects: &ObjectStore, id: ObjectId, kind: Kind) -> Option<Bytes> {
        self.lender.sources(objects).ok()?.iter().find_map(|open| {
            let catalog =
                self.lender.load(objects, open, Reach::AtHand).ok().filter(|it| it.has(id))?;
            let folder = Folder::of(&objects.packs.layout, &open.source.address);
            let reader = Reader::new("", Arc::new(Offline), catalog, Some(folder));
            reader.get(&Task::new(""), id, kind, Some(objects)).ok()
        })
    }
}

/// Leaves a reader with the frames that were fetched before.
struct Offline;

impl PackSource for Offline {
    fn read(&self, _: &Task, pack: Name, _: Range<u64>) -> Result<Bytes> {
        Err(Error::not_found("pack", pack.to_string()))
    }
}

/// The keys for reads that no caller brings any for.
pub fn set_ambient_credentials(store: &Store, credentials: Credentials) {
    *store.extension::<Lender>().keyring.ambient.write() = credentials;
}

/// Whether any data was left on a remote.
pub fn has_borrowed(store: &Store) -> Result<bool> {
    Ok(!store.records().page(&SOURCES, b"", b"", 1)?.is_empty())
}

pub(super) fn is_borrowing(store: &Store, address: &Address) -> Result<bool> {
    Ok(store.records().get(&SOURCES, address.key().as_bytes())?.is_some())
}

/// Whether data was left on the remote, by any of its repos.
pub(super) fn is_pool_borrowed(store: &Store, address: &Address) -> Result<bool> {
    let sources = store.extension::<Lender>().sources(store.objects())?;
    Ok(sources.iter().any(|open| {
        (&open.source.address.url, &open.source.address.endpoint)
            == (&address.url, &address.endpoint)
    }))
}

pub(super) fn prefetch_objects(store: &Store, task: &Task, mut ids: Vec<ShortId>) -> Result<()> {
    let (lender, objects) = (store.extension::<Lender>(), store.objects().as_ref());
    if lender.sources(objects)?.is_empty() {
        return Ok(());
    }
    ids.retain(|id| matches!(objects.packs.locate(*id), Ok(None)));
    lender.read_any(objects, task, &|| held_commits(store), ids, |reader, ids| {
        reader.prefetch(task, ids.iter().copied(), Some(objects))
    })
}

/// Where a remote has the object, so that neighbours there can stay neighbours.
pub(super) fn remote_position(store: &Store, id: ObjectId) -> Option<FrameAt> {
    let (lender, objects) = (store.extension::<Lender>(), store.objects());
    let mut sources = lender.in_turn(objects, &Vec::new).ok()?;
    sources.find_map(|open| Some(lender.find(objects, &open, frame::short(id)).ok()??.frame))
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

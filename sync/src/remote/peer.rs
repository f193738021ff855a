//! One remote as this store knows it: the connection, and a folder of what it has fetched.
//!
//! ```text
//! remotes/KEY/manifest, indexes/   the newest state seen
//!             frames/              fetched frames, each at its offset in a sparse copy of its pack
//!             sent/                the tables of packs uploaded for a push that has not finished
//!             probed, lease        a mark that the server was raced, and the lease last written
//!             marker               a copy of `sbx-remote`
//! ```
//! The frames and indexes of a shared remote's bases lie in one more such folder, for all its repos.
//! All of it can be fetched or done again, so none of it is synced.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use sbx_store::objects::codec::Malformed;
use sbx_store::parallel::fan_out;
use sbx_store::storage::Doubts;
use sbx_store::storage::layout::Layout;
use sbx_store::{IoContext, Result, Task};

use super::backend::{Backend, REQUESTS};
use super::bucket::Bucket;
use super::catalog::{Catalog, Index, MAX_INDEX_BYTES};
use super::manifest::{ATTEMPTS, Manifest, Reference};
use super::marker::Marker;
use super::names::Name;
use super::reader::{PackSource, Reader};
use super::{Address, RemoteError, Traffic};

pub(super) const FOLDER: &str = "remotes";

/// One manifest with its indexes.
#[derive(Clone, Default)]
pub(super) struct View {
    pub manifest: Manifest,
    pub catalog: Catalog,
}

/// How much of a remote's catalog is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// The cold indexes only if the store has them all.
    AtHand,
    Everything,
}

#[derive(Clone)]
pub(super) struct Folder {
    layout: Arc<Layout>,
    root: PathBuf,
    /// For a shared remote.
    pool: Option<PathBuf>,
}

impl Folder {
    pub fn of(layout: &Arc<Layout>, address: &Address) -> Self {
        let all = layout.root.join(FOLDER);
        let pool = address.repo.as_ref().map(|_| all.join(address.pool_key()));
        Self { layout: Arc::clone(layout), root: all.join(address.key()), pool }
    }

    pub fn pool(&self) -> Option<Self> {
        Some(Self { layout: Arc::clone(&self.layout), root: self.pool.clone()?, pool: None })
    }

    /// The sparse copy of a pack that holds its fetched frames.
    pub fn mirror(&self, pack: Name) -> PathBuf {
        let root = pack.base().and(self.pool.as_ref()).unwrap_or(&self.root);
        root.join("frames").join(pack.to_string())
    }

    pub fn forget_frames(&self, of_bases: bool) {
        self.remove("frames");
        self.pool().iter().filter(|_| of_bases).for_each(|pool| pool.remove("frames"));
    }

    pub fn marker(&self) -> Option<Marker> {
        Marker::decode("", &self.read("marker")?).ok()
    }

    pub fn keep_marker(&self, marker: &Marker) -> Result<()> {
        self.write("marker", &marker.encode()?)
    }

    pub fn manifest(&self) -> Option<Manifest> {
        Manifest::decode("", &self.read("manifest")?).ok()
    }

    pub fn doubts(&self) -> &Doubts {
        &self.layout.doubts
    }

    pub fn join(&self, file: &str) -> PathBuf {
        self.root.join(file)
    }

    pub fn read(&self, file: &str) -> Option<Bytes> {
        fs::read(self.join(file)).ok().map(Bytes::from)
    }

    pub fn write(&self, file: &str, bytes: &[u8]) -> Result<()> {
        let (temporary, path) = (self.layout.temporary(), self.join(file));
        let write = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&temporary, bytes)?;
            fs::rename(&temporary, &path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&temporary))).context("write", &path)
    }

    pub fn names(&self, folder: &str) -> Vec<Name> {
        let entries = fs::read_dir(self.join(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| Name::parse(entry.file_name().to_str()?)).collect()
    }

    pub fn remove(&self, file: &str) {
        let path = self.join(file);
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }

    fn index(&self, name: Name) -> Option<Arc<Index>> {
        let index = Index::decode(self.read(&name.index_file())?).ok()?;
        (index.name == name).then(|| Arc::new(index))
    }

    fn has_indexes(&self, names: &[Name]) -> bool {
        names.iter().all(|name| self.join(&name.index_file()).exists())
    }

    /// What was last seen, without the network.
    pub fn view(&self) -> Option<View> {
        let manifest = self.manifest()?;
        let load = |names: &[Name]| names.iter().map(|name| self.index(*name)).collect();
        let (cold, hot) = manifest.indexes.split_at(manifest.cold);
        let base = match manifest.base {
            Some(reference) => Some(self.pool()?.index(reference.index)?),
            None => None,
        };
        let cold: Option<Vec<_>> = self.has_indexes(cold).then(|| load(cold)).flatten();
        let (is_partial, cold) = (cold.is_none(), cold.unwrap_or_default());
        Some(View { catalog: Catalog { base, cold, hot: load(hot)?, is_partial }, manifest })
    }

    fn keep_index(&self, index: &Index) -> Result<()> {
        match self.has_indexes(&[index.name]) {
            true => Ok(()),
            false => self.write(&index.name.index_file(), &index.bytes),
        }
    }

    /// Makes `view` what was last seen.
    pub fn keep(&self, view: &View) -> Result<()> {
        let (had, Catalog { base, cold, hot, .. }) = (self.names("indexes"), &view.catalog);
        cold.iter().chain(hot).try_for_each(|index| self.keep_index(index))?;
        base.as_ref().zip(self.pool()).map_or(Ok(()), |(index, pool)| pool.keep_index(index))?;
        self.write("manifest", &view.manifest.encode()?)?;
        let old = had.into_iter().filter(|name| !view.manifest.indexes.contains(name));
        old.for_each(|name| self.remove(&name.index_file()));
        Ok(())
    }
}

pub(super) struct Peer {
    pub address: Address,
    pub bucket: Arc<Bucket>,
    pub folder: Folder,
}

impl Peer {
    /// One that `creates` makes the remote if it is new.
    pub fn open(
        layout: &Arc<Layout>,
        task: &Task,
        backend: Backend,
        creates: bool,
    ) -> Result<Self> {
        let (address, folder) = (backend.address.clone(), Folder::of(layout, &backend.address));
        let bucket = Arc::new(Bucket::open(backend, task, &folder, creates)?);
        Ok(Self { address, bucket, folder })
    }

    pub fn traffic(&self) -> Traffic {
        self.bucket.backend.traffic()
    }

    /// Whoever holds an encrypted remote cannot forge a manifest, but could bring back an old one.
    pub fn newest(&self, task: &Task) -> Result<Manifest> {
        let seen = self.bucket.key.as_ref().and_then(|_| self.folder.manifest());
        let (seen, manifest) =
            (seen.map_or(0, |seen| seen.number), Manifest::newest(&self.bucket, task)?);
        if manifest.number == 0 {
            self.bucket.check_kind(task)?;
        } else if manifest.number < seen {
            let (url, now) = (self.address.url.clone(), manifest.number);
            return Err(RemoteError::WentBack { url, seen, now }.into());
        }
        Ok(manifest)
    }

    /// The remote's state now. `known` spares reading the indexes that it shares.
    pub fn view(&self, task: &Task, known: &Catalog, reach: Reach) -> Result<View> {
        let mut manifest = self.newest(task)?;
        for _ in 0..ATTEMPTS {
            let error = match self.catalog(task, &manifest, known, reach) {
                Ok(catalog) => {
                    let view = View { manifest, catalog };
                    // A directory that is not mounted looks empty, which is not worth remembering.
                    if view.manifest.number > 0 {
                        self.folder.keep(&view)?;
                    }
                    return Ok(view);
                }
                Err(error) if RemoteError::is_stale(&error) => error,
                Err(error) => return Err(error),
            };
            let tried = std::mem::replace(&mut manifest, self.newest(task)?);
            if tried.number == manifest.number {
                return Err(error);
            }
        }
        Err(self.contended())
    }

    fn catalog(
        &self,
        task: &Task,
        manifest: &Manifest,
        known: &Catalog,
        reach: Reach,
    ) -> Result<Catalog> {
        let is_partial =
            reach == Reach::AtHand && !self.folder.has_indexes(&manifest.indexes[..manifest.cold]);
        let skipped = if is_partial { manifest.cold } else { 0 };
        let mut cold =
            fan_out(&manifest.indexes[skipped..], REQUESTS, |name| self.index(task, *name, known))?;
        let base = manifest.base.map(|base| self.base_index(task, base, known)).transpose()?;
        Ok(Catalog { base, hot: cold.split_off(manifest.cold - skipped), cold, is_partial })
    }

    /// Runs `work` on the newest state, and again if gc moves data from under it.
    pub fn with_view<T>(
        &self,
        task: &Task,
        reach: Reach,
        mut work: impl FnMut(&View) -> Result<T>,
    ) -> Result<T> {
        let mut view = self.view(task, &Catalog::default(), reach)?;
        for _ in 0..ATTEMPTS {
            let error = match work(&view) {
                Err(error) if RemoteError::is_stale(&error) => error,
                result => return result,
            };
            let epoch = view.manifest.epoch;
            view = self.view(task, &view.catalog, reach)?;
            if view.manifest.epoch == epoch {
                return Err(error);
            }
        }
        Err(self.contended())
    }

    pub fn contended(&self) -> sbx_store::Error {
        RemoteError::Contended(self.address.url.clone()).into()
    }

    pub fn reader(&self, catalog: &Catalog) -> Reader {
        let source = Arc::clone(&self.bucket) as Arc<dyn PackSource>;
        Reader::new(&self.address.url, source, catalog.clone(), Some(self.folder.clone()))
    }

    pub fn index(&self, task: &Task, name: Name, known: &Catalog) -> Result<Arc<Index>> {
        self.load(task, &self.folder, name, &name.index_file(), known)
    }

    pub fn base_index(
        &self,
        task: &Task,
        reference: Reference,
        known: &Catalog,
    ) -> Result<Arc<Index>> {
        let pool = self.folder.pool().ok_or_else(|| self.bucket.gone(&reference.file()))?;
        self.load(task, &pool, reference.index, &reference.file(), known)
    }

    fn load(
        &self,
        task: &Task,
        folder: &Folder,
        name: Name,
        file: &str,
        known: &Catalog,
    ) -> Result<Arc<Index>> {
        let known = known.indexes().find(|index| index.name == name).cloned();
        if let Some(index) = known.or_else(|| folder.index(name)) {
            return Ok(index);
        }
        folder.remove(&name.index_file());
        let bytes =
            self.bucket.get(task, file, MAX_INDEX_BYTES)?.ok_or_else(|| self.bucket.gone(file))?;
        let reason = match Index::decode(bytes) {
            Ok(index) if index.name == name => return Ok(Arc::new(index)),
            Ok(_) => "it fails its hash",
            Err(Malformed(reason)) => reason,
        };
        Err(RemoteError::damaged(&self.address.url, format!("{file}: {reason}")))
    }
}

impl PackSource for Bucket {
    fn read(&self, task: &Task, pack: Name, range: Range<u64>) -> Result<Bytes> {
        self.read_pack(task, pack, range)
    }
}

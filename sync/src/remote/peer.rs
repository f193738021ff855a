//! One remote as this store knows it: the connection, and a folder of what it has fetched.
//!
//! ```text
//! remotes/KEY/manifest, indexes/   the newest state seen
//!             frames/              fetched frames, each at its offset in a sparse copy of its pack
//!             sent/                the tables of packs uploaded for a push that has not finished
//!             probed, lease        a mark that the server was raced, and the lease last written
//! ```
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

use super::bucket::{Bucket, REQUESTS};
use super::catalog::{Catalog, Index, MAX_INDEX_BYTES};
use super::manifest::{ATTEMPTS, Manifest};
use super::names::Name;
use super::reader::{PackSource, Reader};
use super::{Address, Credentials, RemoteError};

pub(super) const FOLDER: &str = "remotes";

/// One manifest with its indexes.
#[derive(Clone, Default)]
pub(super) struct View {
    pub manifest: Manifest,
    pub catalog: Catalog,
}

#[derive(Clone)]
pub(super) struct Folder {
    layout: Arc<Layout>,
    root: PathBuf,
}

impl Folder {
    pub fn of(layout: &Arc<Layout>, address: &Address) -> Self {
        Self { layout: Arc::clone(layout), root: layout.root.join(FOLDER).join(address.key()) }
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

    /// What was last seen, without the network.
    pub fn view(&self) -> Option<View> {
        let manifest = Manifest::decode("", &self.read("manifest")?).ok()?;
        let indexes =
            manifest.indexes.iter().map(|name| self.index(*name)).collect::<Option<_>>()?;
        Some(View { manifest, catalog: Catalog(indexes) })
    }

    /// Makes `view` what was last seen.
    pub fn keep(&self, view: &View) -> Result<()> {
        let had = self.names("indexes");
        for index in view.catalog.0.iter().filter(|index| !had.contains(&index.name)) {
            self.write(&index.name.index_file(), &index.bytes)?;
        }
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
    pub fn open(layout: &Arc<Layout>, address: &Address, credentials: Credentials) -> Result<Self> {
        let bucket = Arc::new(Bucket::open(address, credentials)?);
        Ok(Self { address: address.clone(), bucket, folder: Folder::of(layout, address) })
    }

    /// The remote's state now. `known` spares reading the indexes that it shares.
    pub fn view(&self, task: &Task, known: &Catalog) -> Result<View> {
        let mut manifest = Manifest::newest(&self.bucket, task)?;
        for _ in 0..ATTEMPTS {
            let error =
                match fan_out(&manifest.indexes, REQUESTS, |name| self.index(task, *name, known)) {
                    Ok(indexes) => {
                        let view = View { manifest, catalog: Catalog(indexes) };
                        // A directory that is not mounted looks empty, which is not worth remembering.
                        if view.manifest.number > 0 {
                            self.folder.keep(&view)?;
                        }
                        return Ok(view);
                    }
                    Err(error) if RemoteError::is_stale(&error) => error,
                    Err(error) => return Err(error),
                };
            let tried = std::mem::replace(&mut manifest, Manifest::newest(&self.bucket, task)?);
            if tried.number == manifest.number {
                return Err(error);
            }
        }
        Err(self.contended())
    }

    /// Runs `work` on the newest state, and again if gc moves data from under it.
    pub fn with_view<T>(&self, task: &Task, mut work: impl FnMut(&View) -> Result<T>) -> Result<T> {
        let mut view = self.view(task, &Catalog::default())?;
        for _ in 0..ATTEMPTS {
            let error = match work(&view) {
                Err(error) if RemoteError::is_stale(&error) => error,
                result => return result,
            };
            let epoch = view.manifest.epoch;
            view = self.view(task, &view.catalog)?;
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

    fn index(&self, task: &Task, name: Name, known: &Catalog) -> Result<Arc<Index>> {
        let known = known.0.iter().find(|index| index.name == name).cloned();
        if let Some(index) = known.or_else(|| self.folder.index(name)) {
            return Ok(index);
        }
        let file = name.index_file();
        self.folder.remove(&file);
        let bytes = self
            .bucket
            .get(task, &file, MAX_INDEX_BYTES)?
            .ok_or_else(|| self.bucket.gone(&file))?;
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
        self.get_range(task, &pack.pack_file(), range)
    }
}

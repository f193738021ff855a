//! The server's handles on the files that the holder serves.

use std::ffi::OsString;
use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustix::fs::{Advice, fadvise};
use sbx_holder::protocol::{DiskStart, DiskState, FileAction, Name};
use sbx_holder::{Handle, Holder, Process};
use sbx_store::history::Held;
use sbx_store::objects::{Content, Image};
use sbx_store::storage::Writer;
use sbx_store::{IoContext, Result, Store};

use crate::cow::{Bottom, Disk, Pin, Stack};
use crate::reader::Reader;

/// The most that one hint is sure to make the kernel read.
const PREFETCH_STEP: u64 = 128 << 10;

/// What the holder calls the thing of this kind at `path`.
pub(crate) fn name_at(kind: &str, path: &Path) -> Name {
    [kind.as_bytes(), path.as_os_str().as_bytes()].concat().into()
}

/// An image, and a commit that has it and keeps it from being collected.
#[derive(Clone)]
pub struct StoredImage {
    pub commit: Held,
    pub image: Image,
}

/// Single files for VMs. Each lasts until its handle is dropped, whatever becomes of the server.
pub struct Images {
    store: Arc<Store>,
    holder: Arc<Holder>,
}

impl Images {
    /// Starts nothing.
    pub fn new(store: Arc<Store>) -> Self {
        Self { holder: Holder::of(&store), store }
    }

    /// One image is always one inode, so all who use it share its pages in the kernel's cache.
    pub fn memory(&self, image: StoredImage) -> Result<MemoryFile> {
        self.read_only(&image.commit, Content::Image(image.image))
    }

    pub(crate) fn read_only(&self, commit: &Held, content: Content) -> Result<MemoryFile> {
        let handle = self.holder.claim(format!("file/{}/{content:?}", commit.id))?;
        let path: OsString = handle.call(FileAction::ReadOnly(commit.id, content))?;
        Ok(MemoryFile { handle, path: path.into(), len: content.size() })
    }

    /// A clean disk that keeps its written blocks in `state_dir`, in place of any other there.
    pub fn disk(&self, state_dir: &Path, base: StoredImage) -> Result<CowDisk> {
        let disk = self.start_disk(state_dir, DiskStart::Clean(base.commit.id, base.image))?;
        disk.ok_or(std::io::ErrorKind::NotFound).context("open", state_dir)
    }

    /// The disk that an earlier server left open with `state_dir`, at the path that it had.
    pub fn adopt_disk(&self, state_dir: &Path) -> Result<Option<CowDisk>> {
        match self.holder.inherit(&name_at("disk", state_dir)) {
            Some(_inherited) => self.start_disk(state_dir, DiskStart::Open),
            None => Ok(None),
        }
    }

    pub(crate) fn start_disk(&self, state_dir: &Path, start: DiskStart) -> Result<Option<CowDisk>> {
        let handle = self.holder.claim(name_at("disk", state_dir))?;
        let path: Option<OsString> =
            handle.call(FileAction::Disk { dir: state_dir.into(), start })?;
        let (store, dir) = (Arc::clone(&self.store), state_dir.into());
        Ok(path.map(|path| CowDisk { handle, path: path.into(), dir, store }))
    }
}

/// A read-only image, leased against collection.
pub struct MemoryFile {
    pub(crate) handle: Handle,
    path: PathBuf,
    len: u64,
}

impl MemoryFile {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has `process` killed before any read of this file fails. KVM may show a guest zeros for a
    /// page that cannot be read, so a VM has to be stopped first.
    pub fn guard(&self, process: &Process) -> Result<()> {
        process.end_with(&self.handle)
    }

    /// Has the kernel read those of these bytes that it has not cached, on all the mount's threads.
    pub fn prefetch(&self, ranges: &[Range<u64>]) -> Result<()> {
        let file = File::open(self.path()).context("open", self.path())?;
        for range in ranges {
            let end = range.end.min(self.len);
            for offset in (range.start..end).step_by(PREFETCH_STEP as usize) {
                let len = NonZeroU64::new(PREFETCH_STEP.min(end - offset));
                fadvise(&file, offset, len, Advice::WillNeed).context("read", self.path())?;
            }
        }
        Ok(())
    }
}

/// A writable image of fixed length that knows its dirty blocks.
#[derive(Clone)]
pub struct CowDisk {
    pub(crate) handle: Handle,
    path: PathBuf,
    dir: PathBuf,
    store: Arc<Store>,
}

/// While one lives, `fsync` on its disk returns at once.
pub struct DeferredSync {
    _handle: Handle,
}

impl CowDisk {
    /// What the disk that was left in `state_dir` held, if there is one there. Needs no holder.
    pub fn recover(store: &Store, state_dir: &Path) -> Result<Option<Sealed>> {
        let pin = |id| Ok(Arc::new(store.hold(id)?) as Pin);
        let disk = Disk::open(&reader(store), state_dir, pin)?;
        disk.map(|disk| Sealed::new(store, state_dir, disk.describe(), None)).transpose()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has the kernel write out what programs have stored through `mmap`, as it does at a `close`.
    pub(crate) fn flush_mappings(&self) -> Result<()> {
        File::open(self.path()).map(drop).context("open", self.path())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        File::open(self.path()).and_then(|file| file.sync_all()).context("sync", self.path())
    }

    /// Fixes the disk as it is after every `write` that has returned. It does no I/O.
    pub fn seal(&self) -> Result<Sealed> {
        let sealed = Self::seal_all(&[self])?.pop();
        sealed.ok_or(std::io::ErrorKind::NotFound).context("seal", self.path())
    }

    /// Seals them at one instant.
    pub(crate) fn seal_all(disks: &[&Self]) -> Result<Vec<Sealed>> {
        let Some(seal) = disks.first().map(|disk| disk.handle.passing()) else {
            return Ok(Vec::new());
        };
        let names = disks.iter().map(|disk| disk.handle.name().clone()).collect();
        let states: Vec<DiskState> = seal.call(FileAction::Seal(names))?;
        let sealed = |(at, (disk, state)): (usize, (&&Self, DiskState))| {
            Sealed::new(&disk.store, &disk.dir, state, Some((seal.clone(), at)))
        };
        disks.iter().zip(states).enumerate().map(sealed).collect()
    }

    /// For a comparison: with writes going on, the result is no single instant.
    pub(crate) fn look(&self) -> Result<Sealed> {
        Sealed::new(&self.store, &self.dir, self.handle.call(FileAction::Look)?, None)
    }

    /// Afterwards every write fails. False if there has been one since `seen`, and it stays open.
    pub(crate) fn close_unless_written(&self, seen: Option<u64>) -> Result<bool> {
        self.handle.call(FileAction::Close(seen))
    }

    /// For a VMM that syncs its drives inside a pause, when a commit is about to make them durable.
    pub fn defer_sync(&self) -> Result<DeferredSync> {
        let handle = self.handle.passing();
        handle.call::<()>(FileAction::DeferSync(self.handle.name().clone()))?;
        Ok(DeferredSync { _handle: handle })
    }
}

fn reader(store: &Store) -> Reader {
    Reader::new(store.objects().clone(), store.objects().clone())
}

/// A disk as it was at one instant, which the server reads from the disk's own folder.
///
/// Dropped without [`committed`](Self::committed), its blocks stay dirty for the next seal.
pub struct Sealed {
    pub(crate) base: Held,
    pub(crate) state: DiskState,
    dir: PathBuf,
    reader: Reader,
    /// Opened on first use, since a seal is made inside a pause.
    stack: OnceLock<Stack>,
    /// The holder's seal, and this disk's place in it.
    seal: Option<(Handle, usize)>,
}

impl Sealed {
    fn new(
        store: &Store,
        dir: &Path,
        state: DiskState,
        seal: Option<(Handle, usize)>,
    ) -> Result<Self> {
        let (base, stack) = (store.hold(state.commit)?, OnceLock::new());
        Ok(Self { base, state, dir: dir.into(), reader: reader(store), stack, seal })
    }

    pub(crate) fn stack(&self) -> Result<&Stack> {
        if let Some(stack) = self.stack.get() {
            return Ok(stack);
        }
        let DiskState { commit, image, ref layers, .. } = self.state;
        let base = Bottom { commit, image, _pin: Arc::new(self.base.clone()) };
        let stack = Stack::open(&self.reader, &self.dir, base, layers)?;
        Ok(self.stack.get_or_init(|| stack))
    }

    /// Stores the disk, reading only its dirty blocks.
    pub fn store(&self, writer: &Writer) -> Result<Image> {
        self.stack()?.store(writer)
    }

    /// Puts `stored`, which is durable, in place of the sealed blocks.
    pub fn committed(self, stored: StoredImage) {
        let (commit, image) = (stored.commit.id, stored.image);
        if let Some((seal, disk)) = self.seal
            && let Err(error) = seal.call::<()>(FileAction::Committed { disk, commit, image })
        {
            tracing::warn!("a disk's committed blocks stay dirty: {error}");
        }
    }
}

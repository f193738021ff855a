//! One mount of loose files, for VMs: read-only memory and copy-on-write disks.

mod filesystem;

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use fuser::INodeNo;
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use sbx_store::history::Held;
use sbx_store::objects::Content;
use sbx_store::{IoContext, Result, Store};

use self::filesystem::{ImageFile, ImageFs, Listed};
use crate::cow::{DeferredSync, Disk, Sealed, StoredImage};
use crate::kernel::{self, Access, Session};
use crate::reader::Reader;

/// The most that one hint is sure to make the kernel read.
const PREFETCH_STEP: u64 = 128 << 10;

/// Mounts on first use, and unmounts once it and all its files are dropped.
pub struct Images {
    store: Arc<Store>,
    mount: Mutex<Option<Arc<Mount>>>,
    inodes: RandomState,
}

struct Mount {
    session: Session,
    files: Arc<Listed>,
}

/// One use of a file on the mount.
struct Name {
    mount: Arc<Mount>,
    inode: u64,
    path: PathBuf,
}

impl Images {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store, mount: Mutex::default(), inodes: RandomState::new() }
    }

    /// One image is always one inode, so all who use it share its pages in the kernel's cache.
    pub fn memory(&self, image: StoredImage) -> Result<MemoryFile> {
        self.read_only(image.commit, Content::Image(image.image))
    }

    pub(crate) fn read_only(&self, commit: Held, content: Content) -> Result<MemoryFile> {
        let inode = self.inodes.hash_one(content) | 1 << 63;
        let name = self.name(Some(inode), ImageFile::ReadOnly(content))?;
        Ok(MemoryFile { name, len: content.size(), _lease: commit })
    }

    /// A clean disk that keeps its written blocks in `state_dir`, in place of any other there.
    pub fn disk(&self, state_dir: &Path, base: StoredImage) -> Result<CowDisk> {
        self.serve(Disk::create(&self.store, state_dir, base)?)
    }

    pub(crate) fn serve(&self, disk: Arc<Disk>) -> Result<CowDisk> {
        Ok(CowDisk { name: self.name(None, ImageFile::Disk(Arc::clone(&disk)))?, disk })
    }

    /// Unmounts now, or once the last file is dropped.
    pub(crate) fn release(&self) {
        self.mount.lock().take();
    }

    fn name(&self, inode: Option<u64>, file: ImageFile) -> Result<Name> {
        let mount = self.mount()?;
        let (inode, name) = mount.files.add(inode, file);
        Ok(Name { path: mount.session.dir().join(name), mount, inode })
    }

    fn mount(&self) -> Result<Arc<Mount>> {
        let mut mount = self.mount.lock();
        if let Some(mount) = mount.as_ref().filter(|mount| mount.session.is_alive()) {
            return Ok(Arc::clone(mount));
        }
        *mount = None;
        let dir = kernel::private_mount_point(&self.store, "images")?;
        let files = Arc::new(Listed::default());
        let filesystem = ImageFs::new(Reader::of(&self.store), Arc::clone(&files), dir.clone());
        // A jailed VMM runs as another user, and is handed its files by bind mounts.
        let access =
            Access { writable: true, allow_other: kernel::may_mount(), check_permissions: false };
        let session = Session::mount(filesystem, &dir, access)?;
        Ok(Arc::clone(mount.insert(Arc::new(Mount { session, files }))))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        self.mount.files.remove(self.inode);
    }
}

/// A read-only image, leased against collection.
pub struct MemoryFile {
    name: Name,
    len: u64,
    _lease: Held,
}

impl MemoryFile {
    pub fn path(&self) -> &Path {
        &self.name.path
    }

    /// Calls `alarm`, for as long as it lives, before any read of this file fails. KVM may show a
    /// guest zeros for a page that cannot be read, so a VM has to be stopped first.
    pub fn on_failure(&self, alarm: Weak<dyn Fn() + Send + Sync>) {
        self.name.mount.files.add_alarm(self.name.inode, alarm);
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
pub struct CowDisk {
    name: Name,
    pub(crate) disk: Arc<Disk>,
}

impl CowDisk {
    /// What a killed server's disk in `state_dir` held, if there is one there.
    pub fn recover(store: &Store, state_dir: &Path) -> Result<Option<Sealed>> {
        let disk = Disk::open(store, state_dir)?;
        Ok(disk.inspect(|disk| disk.close()).map(|disk| disk.seal()))
    }

    pub fn path(&self) -> &Path {
        &self.name.path
    }

    /// Has the kernel write out what programs have stored through `mmap`, as it does at a `close`.
    pub(crate) fn flush_mappings(&self) -> Result<()> {
        File::open(self.path()).map(drop).context("open", self.path())
    }

    /// Fixes the disk as it is after every `write` that has returned. It does no I/O.
    pub fn seal(&self) -> Sealed {
        self.disk.seal()
    }

    /// For a VMM that syncs its drives inside a pause, when a commit is about to make them durable.
    pub fn defer_sync(&self) -> DeferredSync {
        self.disk.defer_sync()
    }
}

impl Drop for CowDisk {
    fn drop(&mut self) {
        self.disk.close();
        // Frees its cached pages, which takes a while.
        let (notifier, name) = (self.name.mount.session.notifier(), self.name.path.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            notifier.inval_entry(INodeNo::ROOT, name.file_name().unwrap_or_default())
        });
    }
}

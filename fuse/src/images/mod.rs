//! One mount of loose files, for VMs: read-only memory and copy-on-write disks.

mod filesystem;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::INodeNo;
use parking_lot::Mutex;
use sbx_holder::daemon::Lease;
use sbx_store::Result;
use sbx_store::objects::Content;

use self::filesystem::{ImageFile, ImageFs, Listed};
use crate::cow::Disk;
use crate::kernel::{self, Access, Session};
use crate::reader::Reader;

/// Mounts on first use.
pub(crate) struct ImageMount {
    store_dir: PathBuf,
    reader: Reader,
    mount: Mutex<Option<Arc<Mount>>>,
    inodes: RandomState,
}

struct Mount {
    session: Session,
    files: Arc<Listed>,
}

/// One use of a file on the mount.
pub(crate) struct Link {
    pub path: PathBuf,
    mount: Arc<Mount>,
    inode: u64,
}

pub(crate) struct ReadOnlyFile {
    pub link: Link,
    _lease: Arc<Lease>,
}

pub(crate) struct DiskFile {
    pub link: Link,
    pub disk: Arc<Disk>,
}

impl ImageMount {
    pub fn new(store_dir: &Path, reader: Reader) -> Self {
        let (mount, inodes) = Default::default();
        Self { store_dir: store_dir.into(), reader, mount, inodes }
    }

    /// One content is always one inode, so all who use it share its pages in the kernel's cache.
    pub fn read_only(&self, lease: Arc<Lease>, content: Content) -> Result<ReadOnlyFile> {
        let inode = self.inodes.hash_one(content) | 1 << 63;
        Ok(ReadOnlyFile {
            link: self.link(Some(inode), ImageFile::ReadOnly(content))?,
            _lease: lease,
        })
    }

    pub fn serve(&self, disk: Arc<Disk>) -> Result<DiskFile> {
        Ok(DiskFile { link: self.link(None, ImageFile::Disk(Arc::clone(&disk)))?, disk })
    }

    /// Unmounts now, or once the last file is dropped.
    pub fn release(&self) {
        self.mount.lock().take();
    }

    fn link(&self, inode: Option<u64>, file: ImageFile) -> Result<Link> {
        let mount = self.mount()?;
        let (inode, name) = mount.files.add(inode, file);
        Ok(Link { path: mount.session.dir().join(name), mount, inode })
    }

    fn mount(&self) -> Result<Arc<Mount>> {
        let mut mount = self.mount.lock();
        if let Some(mount) = mount.as_ref().filter(|mount| mount.session.is_alive()) {
            return Ok(Arc::clone(mount));
        }
        *mount = None;
        let dir = kernel::private_mount_point(&self.store_dir, "images")?;
        let files = Arc::new(Listed::new());
        let filesystem = ImageFs::new(self.reader.clone(), Arc::clone(&files), dir.clone());
        // A jailed VMM runs as another user, and is handed its files by bind mounts.
        let access =
            Access { writable: true, allow_other: kernel::may_mount(), ..Access::default() };
        let session = Session::mount(filesystem, &dir, access)?;
        Ok(Arc::clone(mount.insert(Arc::new(Mount { session, files }))))
    }
}

impl Link {
    /// Has a byte written to the pipe `alarm`, while that is open, before any read fails.
    pub fn add_alarm(&self, alarm: OwnedFd) {
        self.mount.files.add_alarm(self.inode, alarm);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.mount.files.remove(self.inode);
    }
}

impl Drop for DiskFile {
    fn drop(&mut self) {
        self.disk.close();
        // Frees its cached pages, which takes a while.
        let (notifier, name) = (self.link.mount.session.notifier(), self.link.path.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            notifier.inval_entry(INodeNo::ROOT, name.file_name().unwrap_or_default())
        });
    }
}

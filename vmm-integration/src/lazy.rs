//! What VMs need from a mount. The server provides it, so that this crate knows nothing of FUSE.
//!
//! The paths are for Firecracker alone: a server that waits on its own mount can block it.

use std::ops::Range;
use std::path::Path;

use sbx_holder::Process;
use sbx_store::Result;
use sbx_store::history::Held;
use sbx_store::objects::Image;
use sbx_store::storage::Writer;

/// Makes stored images usable as files without copying them. Each `commit` holds its image.
pub trait LazyFiles: Send + Sync {
    /// The same image gives the same inode, so that its users share the page cache.
    fn share(&self, commit: &Held, image: Image) -> Result<Box<dyn SharedFile>>;

    /// A writable file that starts as `base`, and keeps what is written under `state_dir`.
    fn disk(&self, commit: &Held, base: Image, state_dir: &Path) -> Result<Box<dyn CowDisk>>;

    /// The disk that an earlier server left open there, if any.
    fn adopt(&self, state_dir: &Path) -> Result<Option<Box<dyn CowDisk>>>;

    /// What a disk that is no longer open held, if there is one there. Needs no mount.
    fn recover(&self, state_dir: &Path) -> Result<Option<Box<dyn SealedDisk>>>;
}

pub trait SharedFile: Send + Sync {
    fn path(&self) -> &Path;

    /// Fetches byte ranges that are about to be read.
    fn prefetch(&self, ranges: &[Range<u64>]);

    /// Has `process` killed before any read of the file fails.
    fn guard(&self, process: &Process) -> Result<()>;
}

pub trait CowDisk: Send + Sync {
    fn path(&self) -> &Path;

    /// Makes `fsync` return at once until the result is dropped.
    fn defer_sync(&self) -> Result<Box<dyn Send + '_>>;

    /// The disk as it is now. Writes go on, and do not change the result.
    fn seal(&self) -> Result<Box<dyn SealedDisk>>;
}

/// If it is dropped, its blocks are in the next seal too.
pub trait SealedDisk: Send {
    fn store(&self, writer: &Writer) -> Result<Image>;

    /// What was stored is now durable as `image` in `commit`, and becomes the disk's base.
    fn committed(self: Box<Self>, commit: &Held, image: Image);
}

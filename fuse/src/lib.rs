//! Commits as filesystems: read-only views, copy-on-write disks and lazy workspaces.

mod cow;
mod error;
mod images;
mod kernel;
mod reader;

pub use cow::{DeferredSync, Sealed, StoredImage};
pub use images::{CowDisk, Images, MemoryFile};
pub use kernel::{OverlayDriver, fuse_available, overlay_driver};

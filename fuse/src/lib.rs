//! Commits as filesystems: read-only views, copy-on-write disks and lazy workspaces.
//!
//! [`Mounts`] keeps a store's views and lazy workspaces, and mounts them again after a restart.
//! [`Images`] serves single files to VMs.

mod cow;
mod error;
mod images;
mod kernel;
mod lazy;
mod manager;
mod reader;
mod view;

pub use cow::{DeferredSync, Sealed, StoredImage};
pub use images::{CowDisk, Images, MemoryFile};
pub use kernel::{OverlayDriver, fuse_available};
pub use lazy::workspace_of_upper;
pub use manager::{Mounts, View};

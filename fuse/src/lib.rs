//! Commits as filesystems: read-only views, copy-on-write disks and lazy workspaces.
//!
//! The filesystems run in the holder, as [`Served`]. In the server, [`Mounts`] keeps a store's views
//! and lazy workspaces across restarts, and [`Images`] asks for single files for VMs.

mod cow;
mod error;
mod handles;
mod images;
mod kernel;
mod layered;
mod lazy;
mod manager;
mod reader;
mod served;
mod view;

pub use handles::{CowDisk, DeferredSync, Images, MemoryFile, Sealed, StoredImage};
pub use kernel::{OverlayDriver, find_program, fuse_available};
pub use lazy::workspace_of_upper;
pub use manager::{Mounts, View};
pub use served::Served;

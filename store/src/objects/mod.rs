//! Objects, their ids and their canonical encoding. Nothing here touches a disk.

pub mod codec;
mod commit;
mod entry;
mod id;
mod pages;
mod time;
mod vm_parts;

pub use commit::{Commit, Tree};
pub use entry::{Blob, Body, Content, Data, Device, Entry, Image, Meta, check_name};
pub use id::{ChunkId, CommitId, DirId, Kind, NodeId, ObjectId};
pub use pages::{PAGE_BYTES, page_ids};
pub use time::Timestamp;
pub use vm_parts::{DISKS, FILES, MEMORY, VMSTATE};

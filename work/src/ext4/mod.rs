//! Reading the ext2, ext3 or ext4 filesystem in a stored disk, without booting or mounting it.
//!
//! The guest wrote every byte, so each number is checked before it is used, and the work done is
//! bounded by what the disk really holds. [`View`] shows the files as ordinary entries.

mod changes;
mod device;
mod diff;
mod directory;
mod dirty;
mod discard;
mod error;
mod excerpt;
mod extents;
mod extract;
mod fast_commit;
mod fields;
mod file;
mod filesystem;
mod handle;
mod inode;
mod journal;
mod partitions;
mod superblock;
mod view;
mod xattrs;

pub(crate) use changes::Descent;
pub use discard::discard_free_blocks;
pub(crate) use error::{DiskError, check_path};
pub(crate) use excerpt::Excerpt;
pub use handle::is_guest;
pub use view::{View, view};

/// The id of the disk of a VM that was made from an image, and that disk's path in a commit.
pub const ROOT_DISK: &str = "rootfs";
pub const GUEST_ROOT: &str = "disks/rootfs";

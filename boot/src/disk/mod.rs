//! An ext4 disk that holds a stored tree. It goes from the store to the store, so owners, devices
//! and xattrs need no privilege, and the same tree always gives the same disk.
//!
//! Blocks and inodes are handed out in order. Every group's bitmaps and inodes lie at the start
//! (`flex_bg`), and the superblock has no copies (`sparse_super2`).

mod blocks;
mod files;
mod groups;
mod inode;
#[cfg(test)]
mod tests;
mod xattrs;

use sbx_store::content::image;
use sbx_store::objects::{Image, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result, parallel};

use self::blocks::Blocks;
use self::files::Files;
use self::groups::Geometry;

/// Blocks that the guest has not written cost nothing.
pub const DEFAULT_DISK_BYTES: u64 = 16 << 30;
const MAX_DISK_BYTES: u64 = 1 << 40;
const BLOCK: usize = 4096;

/// `tree` must be readable through `writer`. `bytes` is rounded up to a multiple of 128 MiB.
pub fn write_disk(writer: &Writer, tree: &Tree, bytes: u64) -> Result<Image> {
    if bytes > MAX_DISK_BYTES {
        return Err(Error::limit("the size in bytes of a disk", MAX_DISK_BYTES as usize));
    }
    let geometry = Geometry::of(bytes);
    let mut blocks = Blocks::new(writer, geometry.blocks());
    blocks.reserve(geometry.metadata_blocks())?;
    let inodes = parallel::run(|| Files::lay_out(&mut blocks, &geometry, tree))?;
    geometry.describe(&mut blocks, inodes);
    writer.task().begin("making a disk", blocks.data_bytes());
    image::write(writer, &blocks, None)
}

/// Writes little-endian fields into a structure.
trait Put {
    fn put(&mut self, at: usize, bytes: &[u8]);

    fn put16(&mut self, at: usize, value: u64) {
        self.put(at, &(value as u16).to_le_bytes());
    }

    fn put32(&mut self, at: usize, value: u64) {
        self.put(at, &(value as u32).to_le_bytes());
    }
}

impl Put for [u8] {
    fn put(&mut self, at: usize, bytes: &[u8]) {
        self[at..at + bytes.len()].copy_from_slice(bytes);
    }
}

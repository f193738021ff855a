//! One inode, and the tree of extents under it.

use sbx_store::Result;
use sbx_store::objects::{Device, Meta};

use super::blocks::Blocks;
use super::{BLOCK, Put};

pub(super) const INODE_BYTES: usize = 256;
/// The fields after the first 128 bytes.
pub(super) const EXTRA_BYTES: u64 = 32;
/// Holds the root of the extent tree, a short symlink or a device's number.
pub(super) const BODY: usize = 0x28;
pub(super) const BODY_BYTES: usize = 60;
const LINKS: usize = 0x1a;
const EXTENTS_FLAG: u64 = 0x8_0000;
const EXTENT_MAGIC: u64 = 0xf30a;
const MAX_EXTENT_BLOCKS: u64 = 1 << 15;
/// The size of a node's header, and of each of its items.
const ITEM: usize = 12;

/// Blocks that are consecutive both in a file and on the disk.
pub(super) struct Run {
    pub logical: u64,
    pub physical: u64,
    pub count: u64,
}

pub(super) struct Inode {
    pub raw: [u8; INODE_BYTES],
    blocks: u64,
}

impl Inode {
    /// `format` is the type as `st_mode` has it.
    pub fn new(format: u32, meta: &Meta, size: u64) -> Self {
        let mut raw = [0; INODE_BYTES];
        raw.put16(0, (format | meta.mode).into());
        for (low, high, id) in [(0x2, 0x78, meta.uid), (0x18, 0x7a, meta.gid)] {
            raw.put16(low, id.into());
            raw.put16(high, (id >> 16).into());
        }
        raw.put32(0x4, size);
        raw.put32(0x6c, size >> 32);
        // Times have 32 signed bits, and two more beside the nanoseconds.
        let earliest = i64::from(i32::MIN);
        let seconds = meta.mtime.seconds.clamp(earliest, earliest + (1 << 34) - 1);
        let extra = u64::from(meta.mtime.nanos) << 2 | ((seconds - earliest) >> 32) as u64;
        for (field, extra_field) in [(0x8, 0x8c), (0xc, 0x84), (0x10, 0x88), (0x90, 0x94)] {
            raw.put32(field, seconds as u64);
            raw.put32(extra_field, extra);
        }
        raw.put16(0x80, EXTRA_BYTES);
        let mut inode = Self { raw, blocks: 0 };
        inode.set_links(1);
        inode
    }

    pub fn set_links(&mut self, count: u64) {
        self.raw.put16(LINKS, count);
    }

    pub fn set_device(&mut self, Device { major, minor }: Device) {
        if major < 256 && minor < 256 {
            self.raw.put32(BODY, (major << 8 | minor).into());
        } else {
            self.raw.put32(BODY + 4, (minor & 0xff | major << 8 | (minor & !0xff) << 12).into());
        }
    }

    pub fn set_xattr_block(&mut self, block: u64) {
        self.raw.put32(0x68, block);
        self.count(1);
    }

    /// Gives it `bytes` as its content, in new blocks.
    pub fn set_bytes(&mut self, blocks: &mut Blocks, bytes: Vec<u8>) -> Result<()> {
        let count = bytes.len().div_ceil(BLOCK) as u64;
        let physical = blocks.add(bytes)?;
        self.set_runs(blocks, &[Run { logical: 0, physical, count }])
    }

    pub fn set_runs(&mut self, blocks: &mut Blocks, runs: &[Run]) -> Result<()> {
        let mut items = Vec::new();
        for run in runs {
            self.count(run.count);
            for skip in (0..run.count).step_by(MAX_EXTENT_BLOCKS as usize) {
                let mut item = [0; ITEM];
                item.put32(0, run.logical + skip);
                item.put16(4, MAX_EXTENT_BLOCKS.min(run.count - skip));
                item.put32(8, run.physical + skip);
                items.push(item);
            }
        }
        let mut depth = 0;
        while items.len() >= BODY_BYTES / ITEM {
            let mut above = Vec::new();
            for children in items.chunks(BLOCK / ITEM - 1) {
                let mut item = [0; ITEM];
                item.put(0, &children[0][..4]);
                item.put32(4, blocks.add(node(BLOCK, depth, children))?);
                self.count(1);
                above.push(item);
            }
            (items, depth) = (above, depth + 1);
        }
        self.raw.put(BODY, &node(BODY_BYTES, depth, &items));
        self.raw.put32(0x20, EXTENTS_FLAG);
        Ok(())
    }

    fn count(&mut self, blocks: u64) {
        self.blocks += blocks;
        self.raw.put32(0x1c, self.blocks * (BLOCK as u64 / 512));
    }
}

fn node(bytes: usize, depth: u64, items: &[[u8; ITEM]]) -> Vec<u8> {
    let mut node = vec![0; bytes];
    node.put16(0, EXTENT_MAGIC);
    node.put16(2, items.len() as u64);
    node.put16(4, (bytes / ITEM - 1) as u64);
    node.put16(6, depth);
    node.put(ITEM, items.as_flattened());
    node
}

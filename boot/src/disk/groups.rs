//! The superblock, and each block group's descriptor and bitmaps.

use super::blocks::Blocks;
use super::inode::{BODY, BODY_BYTES, EXTRA_BYTES, INODE_BYTES, Inode};
use super::{BLOCK, Put};

pub(super) const JOURNAL: u64 = 8;
/// Inodes up to this one are the filesystem's own.
pub(super) const LAST_RESERVED: usize = 10;

const GROUP_BLOCKS: u64 = 8 * BLOCK as u64;
const GROUP_INODES: u64 = 8192;
const TABLE_BLOCKS: u64 = GROUP_INODES * INODE_BYTES as u64 / BLOCK as u64;
const DESCRIPTOR_BYTES: usize = 32;

/// has_journal, ext_attr, dir_index and sparse_super2.
const COMPATIBLE: u64 = 0x4 | 0x8 | 0x20 | 0x200;
/// filetype, extent and flex_bg.
const INCOMPATIBLE: u64 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, dir_nlink and extra_isize.
const READ_ONLY_COMPATIBLE: u64 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;
/// Also seeds the hashes of names. It is fixed, so that equal trees give equal disks.
const UUID: &[u8; 16] = b"sbx root disk v1";

pub(super) struct Geometry {
    groups: u64,
}

/// The inodes in use, from the first.
pub(super) struct Inodes {
    pub table: Vec<u8>,
    pub dirs: Vec<u64>,
}

impl Inodes {
    pub fn count(&self) -> u64 {
        (self.table.len() / INODE_BYTES) as u64
    }

    pub fn set(&mut self, number: u64, inode: &Inode) {
        self.table.put((number as usize - 1) * INODE_BYTES, &inode.raw);
    }
}

impl Geometry {
    pub fn of(bytes: u64) -> Self {
        Self { groups: bytes.div_ceil(GROUP_BLOCKS * BLOCK as u64).max(1) }
    }

    pub fn blocks(&self) -> u64 {
        self.groups * GROUP_BLOCKS
    }

    pub fn inodes(&self) -> u64 {
        self.groups * GROUP_INODES
    }

    fn block_bitmap(&self, group: u64) -> u64 {
        1 + self.groups.div_ceil((BLOCK / DESCRIPTOR_BYTES) as u64) + group
    }

    fn inode_bitmap(&self, group: u64) -> u64 {
        self.block_bitmap(self.groups) + group
    }

    fn inode_table(&self, group: u64) -> u64 {
        self.inode_bitmap(self.groups) + group * TABLE_BLOCKS
    }

    pub fn metadata_blocks(&self) -> u64 {
        self.inode_table(self.groups)
    }

    /// Fills in the blocks at the start, once all others have their places.
    pub fn describe(&self, blocks: &mut Blocks, inodes: Inodes) {
        let mut dirs = vec![0; self.groups as usize];
        inodes.dirs.iter().for_each(|number| dirs[((number - 1) / GROUP_INODES) as usize] += 1);
        let mut descriptors = Vec::new();
        for (group, dirs) in (0..).zip(dirs) {
            let used_blocks = blocks.used.saturating_sub(group * GROUP_BLOCKS).min(GROUP_BLOCKS);
            let used_inodes = inodes.count().saturating_sub(group * GROUP_INODES).min(GROUP_INODES);
            blocks.fill(self.block_bitmap(group), bitmap(used_blocks, GROUP_BLOCKS));
            blocks.fill(self.inode_bitmap(group), bitmap(used_inodes, GROUP_INODES));
            let mut descriptor = [0; DESCRIPTOR_BYTES];
            descriptor.put32(0x0, self.block_bitmap(group));
            descriptor.put32(0x4, self.inode_bitmap(group));
            descriptor.put32(0x8, self.inode_table(group));
            descriptor.put16(0xc, GROUP_BLOCKS - used_blocks);
            descriptor.put16(0xe, GROUP_INODES - used_inodes);
            descriptor.put16(0x10, dirs);
            descriptors.extend(descriptor);
        }
        blocks.fill(0, [vec![0; 1024], self.superblock(blocks.used, &inodes)].concat());
        blocks.fill(1, descriptors);
        blocks.fill(self.inode_table(0), inodes.table);
    }

    fn superblock(&self, used_blocks: u64, inodes: &Inodes) -> Vec<u8> {
        let mut raw = vec![0; 1024];
        let block_shift = u64::from(BLOCK.ilog2()) - 10;
        for (at, value) in [
            (0x0, self.inodes()),
            (0x4, self.blocks()),
            (0xc, self.blocks() - used_blocks),
            (0x10, self.inodes() - inodes.count()),
            (0x18, block_shift),
            (0x1c, block_shift),
            (0x20, GROUP_BLOCKS),
            (0x24, GROUP_BLOCKS),
            (0x28, GROUP_INODES),
            (0x4c, 1), // The revision that has features.
            (0x54, LAST_RESERVED as u64 + 1),
            (0x5c, COMPATIBLE),
            (0x60, INCOMPATIBLE),
            (0x64, READ_ONLY_COMPATIBLE),
            (0xe0, JOURNAL),
            (0x160, 1), // Names are hashed as signed bytes.
        ] {
            raw.put32(at, value);
        }
        for (at, value) in [
            (0x36, u64::MAX), // No count of mounts calls for a check.
            (0x38, 0xef53),
            (0x3a, 1), // Clean.
            (0x3c, 2), // An error makes it read-only.
            (0x58, INODE_BYTES as u64),
            (0x15c, EXTRA_BYTES),
            (0x15e, EXTRA_BYTES),
            (0x174, 4), // Sixteen groups are allocated from as one.
        ] {
            raw.put16(at, value);
        }
        raw.put(0x68, UUID);
        raw.put(0xec, UUID);
        // Half MD4 for names; and a copy of the journal's extents and size follows.
        raw.put(0xfc, &[1, 1]);
        let journal = &inodes.table[(JOURNAL as usize - 1) * INODE_BYTES..];
        raw.put(0x10c, &[&journal[BODY..][..BODY_BYTES], &[0; 4], &journal[0x4..0x8]].concat());
        raw
    }
}

/// The first `used` bits are set, and so are those past `total`.
fn bitmap(used: u64, total: u64) -> Vec<u8> {
    let mut bits = vec![0xff; BLOCK];
    bits[used as usize / 8..total as usize / 8].fill(0);
    if !used.is_multiple_of(8) {
        bits[used as usize / 8] = (1 << (used % 8)) - 1;
    }
    bits
}

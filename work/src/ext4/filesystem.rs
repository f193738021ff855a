//! An open filesystem: its blocks as they are once the journal is replayed, and its groups.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use sbx_store::Result;

use super::device::Device;
use super::error::{check_limit, ensure};
use super::extents::Extent;
use super::fields::{Fields, wide};
use super::journal::Journal;
use super::partitions::find_filesystem;
use super::superblock::{self, Superblock};

const INODES_UNWRITTEN: u16 = 0x1;
const BLOCKS_UNWRITTEN: u16 = 0x2;
const CACHED_MAPS: usize = 4;
const MAX_CLAIMED_BLOCKS: usize = 4 << 20;

pub(super) struct Filesystem<'a> {
    pub device: Device<'a>,
    pub superblock: Superblock,
    pub journal: Journal,
    /// The extents of the files that are being read.
    pub maps: Cache<u32, Arc<[Extent]>>,
    /// The inode that each block of a directory or an extent tree was first read for.
    owners: Mutex<HashMap<u64, u32>>,
}

/// A bitmap is `None` until the kernel first uses it.
pub(super) struct Group {
    pub block_bitmap: Option<u64>,
    pub inode_bitmap: Option<u64>,
    pub inode_table: Range<u64>,
}

impl<'a> Filesystem<'a> {
    pub fn open(mut device: Device<'a>) -> Result<Self> {
        device.window = find_filesystem(&device)?;
        let disk_bytes = device.len();
        let raw = device.read(superblock::OFFSET, superblock::BYTES)?;
        let mut filesystem = Self {
            superblock: Superblock::parse(raw, disk_bytes)?,
            device,
            journal: Journal::default(),
            maps: Cache::new(CACHED_MAPS),
            owners: Mutex::default(),
        };
        if filesystem.superblock.needs_recovery() {
            filesystem.journal = Journal::replay(&filesystem)?;
            let raw = filesystem.read(superblock::OFFSET, superblock::BYTES)?;
            let replayed = Superblock::parse(raw, disk_bytes)?;
            let same_blocks = replayed.block_bytes == filesystem.superblock.block_bytes;
            ensure(same_blocks, "its journal changes its block size")?;
            filesystem.superblock = replayed;
        }
        Ok(filesystem)
    }

    /// Whether a block or an inode of one number lies in the same place in both images.
    pub fn is_laid_out_like(&self, other: &Self) -> bool {
        self.device.window.start == other.device.window.start
            && self.superblock.is_laid_out_like(&other.superblock)
    }

    pub fn block_bytes(&self) -> u64 {
        self.superblock.block_bytes
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (size, end) = (self.block_bytes(), offset + buffer.len() as u64);
        self.device.read_at(buffer, offset)?;
        for (block, logged) in self.journal.blocks.range(offset / size..end.div_ceil(size)) {
            let bytes = self.journal.load(&self.device, size, logged)?;
            let start = block * size;
            let (from, to) = (start.max(offset), end.min(start + size));
            buffer[(from - offset) as usize..(to - offset) as usize]
                .copy_from_slice(&bytes[(from - start) as usize..(to - start) as usize]);
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_at(&mut bytes, offset).map(|()| bytes)
    }

    pub fn block(&self, block: u64) -> Result<Vec<u8>> {
        self.check_blocks(block, 1)?;
        self.read(block * self.block_bytes(), self.block_bytes() as usize)
    }

    /// A block that only the inode `owner` may use. Without this check a few blocks, shared by
    /// every directory, could stand for billions of names.
    pub fn own_block(&self, block: u64, owner: u32) -> Result<Vec<u8>> {
        let mut owners = self.owners.lock();
        ensure(*owners.entry(block).or_insert(owner) == owner, "two inodes claim one block")?;
        check_limit(owners.len(), MAX_CLAIMED_BLOCKS, "blocks of directories and extent trees")?;
        drop(owners);
        self.block(block)
    }

    pub fn check_blocks(&self, first: u64, count: u64) -> Result<()> {
        let end = first.saturating_add(count);
        ensure(end <= self.superblock.blocks, "a block number is out of range")
    }

    pub fn group(&self, number: u32) -> Result<Group> {
        let superblock = &self.superblock;
        let raw = self.read(superblock.descriptor_offset(number), superblock.descriptor_bytes)?;
        let block = |at: usize| wide(raw.le32(at + 0x20), raw.le32(at));
        let flags = if superblock.has_lazy_groups() { raw.le16(0x12) } else { 0 };
        self.check_blocks(block(0x8), superblock.table_blocks())?;
        Ok(Group {
            block_bitmap: (flags & BLOCKS_UNWRITTEN == 0).then(|| block(0x0)),
            inode_bitmap: (flags & INODES_UNWRITTEN == 0).then(|| block(0x4)),
            inode_table: block(0x8)..block(0x8) + superblock.table_blocks(),
        })
    }

    pub fn bitmap(&self, block: Option<u64>) -> Result<Bitmap> {
        block.map_or(Ok(Vec::new()), |block| self.block(block)).map(Bitmap)
    }
}

pub(super) struct Bitmap(Vec<u8>);

impl Bitmap {
    pub fn has(&self, bit: u64) -> bool {
        self.0.byte((bit / 8) as usize) >> (bit % 8) & 1 != 0
    }
}

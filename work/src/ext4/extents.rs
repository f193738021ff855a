//! Where a file's blocks lie: from an extent tree, or from ext2's indirect blocks.

use std::collections::HashSet;
use std::ops::Range;

use sbx_store::Result;

use super::error::{check_limit, ensure};
use super::fields::{Fields, crc, wide};
use super::filesystem::Filesystem;
use super::inode::Inode;

const MAGIC: u16 = 0xf30a;
/// The header of a root with no extents.
pub(super) const EMPTY_ROOT: [u8; 8] = [0x0a, 0xf3, 0, 0, 4, 0, 0, 0];
const MAX_DEPTH: u16 = 5;
const MAX_EXTENTS: usize = 1 << 20;
/// The size of a node's header, and of each of its items.
const ITEM_BYTES: usize = 12;
/// A length above this marks blocks that are reserved, and read as zeros.
const MAX_WRITTEN: u16 = 1 << 15;
const DIRECT_BLOCKS: usize = 12;

/// `len` blocks, from `logical` in the file and from `physical` on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub logical: u64,
    pub physical: u64,
    pub len: u64,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.logical + self.len
    }

    pub fn blocks(&self) -> Range<u64> {
        self.physical..self.physical + self.len
    }
}

/// An extent as it is stored, and whether its blocks were written.
pub(super) fn parse(item: &[u8]) -> (Extent, bool) {
    let is_written = item.le16(4) <= MAX_WRITTEN;
    let len = item.le16(4) - if is_written { 0 } else { MAX_WRITTEN };
    let physical = wide(item.le16(6), item.le32(8));
    (Extent { logical: item.le32(0).into(), physical, len: len.into() }, is_written)
}

#[derive(Default)]
pub(super) struct Map {
    /// In order, and without those that read as zeros.
    pub extents: Vec<Extent>,
    /// The blocks that hold the map itself.
    pub nodes: HashSet<u64>,
}

impl Filesystem<'_> {
    pub fn map(&self, inode: &Inode) -> Result<Map> {
        let mut mapper = Mapper { filesystem: self, inode, map: Map::default(), end: 0, total: 0 };
        if inode.has_blocks() && inode.has_extents() {
            mapper.node(inode.body(), None)?;
            if let Some(amended) =
                self.journal.fast.amend_extents(inode.number, &mapper.map.extents)
            {
                (mapper.map.extents, mapper.end, mapper.total) = (Vec::new(), 0, 0);
                amended.into_iter().try_for_each(|extent| mapper.push(extent, true))?;
            }
        } else if inode.has_blocks() {
            mapper.pointers()?;
        }
        Ok(mapper.map)
    }
}

struct Mapper<'a> {
    filesystem: &'a Filesystem<'a>,
    inode: &'a Inode,
    map: Map,
    /// The logical block after the last one seen.
    end: u64,
    total: u64,
}

impl Mapper<'_> {
    fn load(&mut self, block: u64) -> Result<Vec<u8>> {
        ensure(self.map.nodes.insert(block), "a file's map of blocks loops")?;
        self.filesystem.own_block(block, self.inode.number)
    }

    fn push(&mut self, extent: Extent, is_written: bool) -> Result<()> {
        let superblock = &self.filesystem.superblock;
        ensure(extent.len > 0 && extent.logical >= self.end, "a file's extents overlap")?;
        self.filesystem.check_blocks(extent.physical, extent.len)?;
        self.end = extent.end();
        self.total += extent.len;
        let fits = self.total <= superblock.blocks || superblock.shares_blocks();
        ensure(fits, "a file has more blocks than the disk")?;
        match self.map.extents.last_mut() {
            _ if !is_written => {}
            Some(last) if (last.end(), last.blocks().end) == (extent.logical, extent.physical) => {
                last.len += extent.len;
            }
            _ => self.map.extents.push(extent),
        }
        check_limit(self.map.extents.len(), MAX_EXTENTS, "extents in one file")
    }

    /// `expected` is the depth that the node's parent implies.
    fn node(&mut self, node: &[u8], expected: Option<u16>) -> Result<()> {
        let (count, depth) = (usize::from(node.le16(2)), node.le16(6));
        let tail = ITEM_BYTES * (1 + usize::from(node.le16(4)));
        ensure(
            node.le16(0) == MAGIC
                && ITEM_BYTES * count < tail
                && tail <= node.len()
                && expected.map_or(depth <= MAX_DEPTH, |expected| depth == expected),
            "an extent tree is malformed",
        )?;
        if let Some(seed) = expected.and(self.inode.seed(self.filesystem)) {
            let is_intact = crc(seed, &node[..tail]) == node.le32(tail);
            ensure(is_intact, "an extent tree fails its checksum")?;
        }
        for item in node.chunks(ITEM_BYTES).skip(1).take(count) {
            if depth > 0 {
                let child = self.load(wide(item.le16(8), item.le32(4)))?;
                self.node(&child, Some(depth - 1))?;
                continue;
            }
            let (extent, is_written) = parse(item);
            self.push(extent, is_written)?;
        }
        Ok(())
    }

    fn pointers(&mut self) -> Result<()> {
        let mut logical = 0;
        for (slot, pointer) in self.inode.body().chunks(4).enumerate() {
            let depth = (slot + 1).saturating_sub(DIRECT_BLOCKS) as u32;
            self.pointer(pointer.le32(0).into(), depth, &mut logical)?;
        }
        Ok(())
    }

    /// Follows `depth` levels of indirection, and moves `logical` past all that they could hold.
    fn pointer(&mut self, block: u64, depth: u32, logical: &mut u64) -> Result<()> {
        if block == 0 {
            *logical += (self.filesystem.block_bytes() / 4).pow(depth);
        } else if depth == 0 {
            self.push(Extent { logical: *logical, physical: block, len: 1 }, true)?;
            *logical += 1;
        } else {
            for pointer in self.load(block)?.chunks(4) {
                self.pointer(pointer.le32(0).into(), depth - 1, logical)?;
            }
        }
        Ok(())
    }
}

//! Replaying the journal in memory, as the kernel would at the next mount.
//!
//! The log is a ring of transactions: descriptors, each followed by the blocks that it lists,
//! then revoke records, then a commit block. Only where each block's newest copy lies is kept.

use std::collections::BTreeMap;
use std::ops::Range;

use sbx_store::Result;

use super::DiskError;
use super::device::Device;
use super::error::{check_limit, corrupt, ensure};
use super::extents::Extent;
use super::fast_commit::FastCommits;
use super::fields::{Fields, crc, crc_around, wide};
use super::filesystem::Filesystem;

const MAGIC: u32 = 0xc03b_3998;
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK_V1: u32 = 3;
const SUPERBLOCK_V2: u32 = 4;
const REVOKE: u32 = 5;
const HEADER_BYTES: usize = 12;

const WIDE: u32 = 0x2;
const CHECKSUMS_V2: u32 = 0x8;
const CHECKSUMS_V3: u32 = 0x10;
const FAST_COMMITS: u32 = 0x20;
const UNDERSTOOD: u32 = 0x3f;
const DEFAULT_FAST_BLOCKS: u32 = 256;

const ESCAPED: u16 = 0x1;
const SAME_UUID: u16 = 0x2;
const LAST_TAG: u16 = 0x8;

/// Four times what the largest journal that `mke2fs` makes by itself can hold.
const MAX_RECORDS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Journal {
    /// By the block that each stands in for.
    pub blocks: BTreeMap<u64, Logged>,
    pub fast: FastCommits,
    features: u32,
    /// Present when blocks carry checksums.
    seed: Option<u32>,
}

/// A block's copy in the journal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Logged {
    pub physical: u64,
    /// It starts with the journal's magic number, which was blanked.
    is_escaped: bool,
    sequence: u32,
    checksum: u32,
}

impl Journal {
    pub fn replay(filesystem: &Filesystem) -> Result<Self> {
        let number = filesystem.superblock.journal_inode();
        if number == 0 {
            return Err(DiskError::Unsupported("a journal on another device").into());
        }
        let extents = filesystem.map(&filesystem.inode(number)?)?.extents;
        let mut log = Log { filesystem, extents, ring: 0..0, at: 0, left: 0 };
        let header = log.block(0)?;
        let features = if header.be32(4) == SUPERBLOCK_V2 { header.be32(0x28) } else { 0 };
        if features & !UNDERSTOOD != 0 {
            return Err(DiskError::Unsupported("a new kind of journal").into());
        }
        let fast_blocks = match header.be32(0x54) {
            _ if features & FAST_COMMITS == 0 => 0,
            0 => DEFAULT_FAST_BLOCKS,
            blocks => blocks,
        };
        log.ring = header.be32(0x14).into()..header.be32(0x10).saturating_sub(fast_blocks).into();
        log.at = header.be32(0x1c).into();
        ensure(
            header.be32(0) == MAGIC
                && matches!(header.be32(4), SUPERBLOCK_V1 | SUPERBLOCK_V2)
                && u64::from(header.be32(0xc)) == filesystem.block_bytes()
                && (log.at == 0 || log.ring.contains(&log.at)),
            "its journal's header is malformed",
        )?;
        let has_checksums = features & (CHECKSUMS_V2 | CHECKSUMS_V3) != 0;
        let seed = has_checksums.then(|| crc(!0, &header[0x30..0x40]));
        let mut journal = Self { features, seed, ..Self::default() };
        if log.at == 0 {
            return Ok(journal);
        }
        log.left = log.ring.end - log.ring.start;
        let mut sequence = header.be32(0x18);
        while journal.transaction(&mut log, sequence)? {
            sequence = sequence.wrapping_add(1);
        }
        let beyond = log.ring.end + 1..log.ring.end + u64::from(fast_blocks);
        journal.fast = FastCommits::read(beyond.map(|logical| log.block(logical)), sequence)?;
        Ok(journal)
    }

    /// Applies the next transaction, if it was committed.
    fn transaction(&mut self, log: &mut Log, sequence: u32) -> Result<bool> {
        let (mut written, mut revoked, mut is_torn) = (Vec::new(), Vec::new(), false);
        loop {
            let Some(physical) = log.next()? else { return Ok(false) };
            let block = log.filesystem.block(physical)?;
            if (block.be32(0), block.be32(8)) != (MAGIC, sequence) {
                return Ok(false);
            }
            let passes = |field: usize| {
                self.seed.is_none_or(|seed| crc_around(seed, &block, field) == block.be32(field))
            };
            let records = &block[..block.len() - if self.seed.is_some() { 4 } else { 0 }];
            match block.be32(4) {
                COMMIT if passes(0x10) => break,
                DESCRIPTOR => self.tags(log, records, sequence, &mut written)?,
                REVOKE => revoked.extend(self.revoked(records)),
                _ => return Ok(false),
            }
            is_torn |= !passes(block.len() - 4);
            let count = self.blocks.len() + written.len() + revoked.len();
            check_limit(count, MAX_RECORDS, "blocks in the journal")?;
        }
        ensure(!is_torn, "its journal fails its checksum")?;
        self.blocks.extend(written);
        // A revoke also cancels the copies in its own transaction, but not later ones.
        for block in revoked {
            self.blocks.remove(&block);
        }
        Ok(true)
    }

    fn tags(
        &self,
        log: &mut Log,
        descriptor: &[u8],
        sequence: u32,
        written: &mut Vec<(u64, Logged)>,
    ) -> Result<()> {
        let has = |feature: u32| self.features & feature != 0;
        let tag_bytes = match has(CHECKSUMS_V3) {
            true => 16,
            false => 8 + 2 * usize::from(has(CHECKSUMS_V2)) + 4 * usize::from(has(WIDE)),
        };
        let mut at = HEADER_BYTES;
        while let Some(tag) = descriptor.get(at..at + tag_bytes) {
            let Some(physical) = log.next()? else { break };
            let flags = tag.be16(6);
            let checksum = if has(CHECKSUMS_V3) { tag.be32(12) } else { tag.be16(4).into() };
            written.push((
                wide(if has(WIDE) { tag.be32(8) } else { 0 }, tag.be32(0)),
                Logged { physical, is_escaped: flags & ESCAPED != 0, sequence, checksum },
            ));
            if flags & LAST_TAG != 0 {
                break;
            }
            at += tag_bytes + if flags & SAME_UUID == 0 { 16 } else { 0 };
        }
        Ok(())
    }

    fn revoked(&self, block: &[u8]) -> Vec<u64> {
        let used = block.len().min(block.be32(HEADER_BYTES) as usize);
        let records = block.get(HEADER_BYTES + 4..used).unwrap_or_default();
        match self.features & WIDE {
            0 => records.chunks_exact(4).map(|record| record.be32(0).into()).collect(),
            _ => {
                records.chunks_exact(8).map(|record| u64::from_be_bytes(record.field(0))).collect()
            }
        }
    }

    pub fn load(&self, device: &Device, block_bytes: u64, logged: &Logged) -> Result<Vec<u8>> {
        let mut block = device.read(logged.physical * block_bytes, block_bytes as usize)?;
        if let Some(seed) = self.seed {
            let mask = if self.features & CHECKSUMS_V3 != 0 { !0 } else { 0xffff };
            let checksum = crc(crc(seed, &logged.sequence.to_be_bytes()), &block) & mask;
            ensure(checksum == logged.checksum, "a block in its journal fails its checksum")?;
        }
        if logged.is_escaped {
            block[..4].copy_from_slice(&MAGIC.to_be_bytes());
        }
        Ok(block)
    }
}

/// A position in the journal's file.
struct Log<'a> {
    filesystem: &'a Filesystem<'a>,
    extents: Vec<Extent>,
    ring: Range<u64>,
    at: u64,
    /// The blocks until the ring has been gone round once.
    left: u64,
}

impl Log<'_> {
    fn locate(&self, logical: u64) -> Result<u64> {
        let at = self.extents.partition_point(|extent| extent.end() <= logical);
        let extent = self.extents.get(at).filter(|extent| extent.logical <= logical);
        let extent = extent.ok_or_else(|| corrupt("its journal has a hole"))?;
        Ok(extent.physical + (logical - extent.logical))
    }

    fn block(&self, logical: u64) -> Result<Vec<u8>> {
        self.filesystem.block(self.locate(logical)?)
    }

    /// Where on the disk the log's next block lies.
    fn next(&mut self) -> Result<Option<u64>> {
        if self.left == 0 {
            return Ok(None);
        }
        let physical = self.locate(self.at)?;
        self.left -= 1;
        self.at = if self.at + 1 == self.ring.end { self.ring.start } else { self.at + 1 };
        Ok(Some(physical))
    }
}

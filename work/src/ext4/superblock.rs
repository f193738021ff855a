//! The filesystem's geometry and features.

use sbx_store::Result;

use super::DiskError;
use super::error::{check_limit, ensure};
use super::fields::{Fields, crc, wide};

pub(super) const OFFSET: u64 = 1024;
pub(super) const BYTES: usize = 1024;
const MAGIC: u16 = 0xef53;
/// 128 TiB with the usual geometry.
const MAX_GROUPS: usize = 1 << 20;

const COMPAT_JOURNAL: u32 = 0x4;
const COMPAT_SPARSE_SUPER2: u32 = 0x200;
const RO_SPARSE_SUPER: u32 = 0x1;
const RO_GROUP_CHECKSUMS: u32 = 0x10;
const RO_BIGALLOC: u32 = 0x200;
const RO_CHECKSUMS: u32 = 0x400;
const RO_SHARED_BLOCKS: u32 = 0x4000;
const FILE_TYPES: u32 = 0x2;
const NEEDS_RECOVERY: u32 = 0x4;
const META_GROUPS: u32 = 0x10;
const WIDE: u32 = 0x80;
const CHECKSUM_SEED: u32 = 0x2000;
/// Those above, and extents, mmp, flex_bg, ea_inode, large_dir, inline_data, encrypt and casefold.
const UNDERSTOOD: u32 = FILE_TYPES | NEEDS_RECOVERY | META_GROUPS | WIDE | CHECKSUM_SEED | 0x3_c740;

pub(super) struct Superblock {
    pub block_bytes: u64,
    pub blocks: u64,
    pub first_block: u64,
    pub blocks_per_group: u64,
    /// What one bit of a block bitmap stands for.
    pub blocks_per_cluster: u64,
    pub groups: u32,
    pub inodes: u32,
    pub inodes_per_group: u32,
    pub inode_bytes: usize,
    /// Those below it, but for the root, belong to the filesystem itself.
    pub first_inode: u32,
    pub descriptor_bytes: usize,
    /// Present when metadata carries checksums.
    pub seed: Option<u32>,
    raw: Vec<u8>,
}

pub(super) fn has_magic(raw: &[u8]) -> bool {
    raw.le16(0x38) == MAGIC
}

impl Superblock {
    pub fn parse(raw: Vec<u8>, disk_bytes: u64) -> Result<Self> {
        if !has_magic(&raw) {
            return Err(DiskError::Unknown.into());
        }
        let (incompat, read_only) = (raw.le32(0x60), raw.le32(0x64));
        let has_checksums = read_only & RO_CHECKSUMS != 0;
        ensure(
            !has_checksums || crc(!0, &raw[..0x3fc]) == raw.le32(0x3fc),
            "its superblock fails its checksum",
        )?;
        if incompat & !UNDERSTOOD != 0 {
            return Err(DiskError::Unsupported("a rare or new feature").into());
        }
        let block_shift = raw.le32(0x18);
        let cluster_shift = if read_only & RO_BIGALLOC != 0 { raw.le32(0x1c) } else { block_shift };
        ensure(
            block_shift <= 6 && (block_shift..=20).contains(&cluster_shift),
            "its block size is impossible",
        )?;
        let (is_wide, is_dynamic) = (incompat & WIDE != 0, raw.le32(0x4c) > 0);
        let mut superblock = Self {
            block_bytes: 1024 << block_shift,
            blocks: wide(if is_wide { raw.le32(0x150) } else { 0 }, raw.le32(0x4)),
            first_block: raw.le32(0x14).into(),
            blocks_per_group: raw.le32(0x20).into(),
            blocks_per_cluster: 1 << (cluster_shift - block_shift),
            groups: 0,
            inodes: raw.le32(0),
            inodes_per_group: raw.le32(0x28),
            inode_bytes: if is_dynamic { raw.le16(0x58).into() } else { 128 },
            first_inode: if is_dynamic { raw.le32(0x54) } else { 11 },
            descriptor_bytes: if is_wide { raw.le16(0xfe).into() } else { 32 },
            seed: has_checksums.then(|| match incompat & CHECKSUM_SEED {
                0 => crc(!0, &raw[0x68..0x78]),
                _ => raw.le32(0x270),
            }),
            raw,
        };
        superblock.groups = superblock.count_groups(disk_bytes)?;
        Ok(superblock)
    }

    fn count_groups(&self, disk_bytes: u64) -> Result<u32> {
        ensure(self.blocks <= disk_bytes / self.block_bytes, "it is larger than its disk")?;
        let bits = 8 * self.block_bytes;
        let fits = |bytes: usize, least: usize| {
            bytes.is_power_of_two() && (least..=self.block_bytes as usize).contains(&bytes)
        };
        ensure(
            self.first_block < self.blocks
                && (8..=bits * self.blocks_per_cluster).contains(&self.blocks_per_group)
                && (1..=bits).contains(&self.inodes_per_group.into())
                && fits(self.inode_bytes, 128)
                && fits(self.descriptor_bytes, 32),
            "its geometry is impossible",
        )?;
        let groups = (self.blocks - self.first_block).div_ceil(self.blocks_per_group);
        check_limit(groups as usize, MAX_GROUPS, "block groups")?;
        ensure(
            groups * u64::from(self.inodes_per_group) == u64::from(self.inodes)
                && groups * self.table_blocks() <= self.blocks,
            "its count of inodes is wrong",
        )?;
        Ok(groups as u32)
    }

    /// The length of one group's inode table.
    pub fn table_blocks(&self) -> u64 {
        (u64::from(self.inodes_per_group) * self.inode_bytes as u64).div_ceil(self.block_bytes)
    }

    pub fn has_file_types(&self) -> bool {
        self.raw.le32(0x60) & FILE_TYPES != 0
    }

    pub fn shares_blocks(&self) -> bool {
        self.raw.le32(0x64) & RO_SHARED_BLOCKS != 0
    }

    /// Whether a group's flags may say that its bitmaps were never written.
    pub fn has_lazy_groups(&self) -> bool {
        self.raw.le32(0x64) & (RO_GROUP_CHECKSUMS | RO_CHECKSUMS) != 0
    }

    pub fn needs_recovery(&self) -> bool {
        self.raw.le32(0x60) & NEEDS_RECOVERY != 0 && self.raw.le32(0x5c) & COMPAT_JOURNAL != 0
    }

    pub fn was_mounted(&self) -> bool {
        self.needs_recovery() || self.raw.le16(0x3a) & 1 == 0
    }

    /// Zero when the journal is on another device, or there is none.
    pub fn journal_inode(&self) -> u32 {
        self.raw.le32(0xe0)
    }

    /// Whether a block or an inode of one number lies in the same place in both.
    pub fn is_laid_out_like(&self, other: &Self) -> bool {
        let layout = |it: &Self| (it.block_bytes, it.inode_bytes, it.inodes_per_group, it.seed);
        layout(self) == layout(other) && self.raw[0x68..0x78] == other.raw[0x68..0x78]
    }

    /// Where a group's descriptor lies, in bytes.
    pub fn descriptor_offset(&self, group: u32) -> u64 {
        let per_block = self.block_bytes / self.descriptor_bytes as u64;
        let (index, slot) = (u64::from(group) / per_block, u64::from(group) % per_block);
        let is_scattered =
            self.raw.le32(0x60) & META_GROUPS != 0 && index >= self.raw.le32(0x104).max(1).into();
        let block = if is_scattered {
            let first = index * per_block;
            self.first_block + first * self.blocks_per_group + u64::from(self.has_backup(first))
        } else {
            OFFSET / self.block_bytes + 1 + index
        };
        block * self.block_bytes + slot * self.descriptor_bytes as u64
    }

    /// Whether a group starts with a copy of the superblock.
    fn has_backup(&self, group: u64) -> bool {
        if group == 0 {
            true
        } else if self.raw.le32(0x5c) & COMPAT_SPARSE_SUPER2 != 0 {
            [0x24c, 0x250].iter().any(|at| u64::from(self.raw.le32(*at)) == group)
        } else {
            self.raw.le32(0x64) & RO_SPARSE_SUPER == 0
                || [3u64, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
        }
    }
}

//! What an inode says of its file.

use std::ops::Range;

use sbx_store::Result;
use sbx_store::objects::{Device, Meta, Timestamp};

use super::error::ensure;
use super::extents::EMPTY_ROOT;
use super::fields::{Fields, crc, wide};
use super::filesystem::Filesystem;

pub(super) const ROOT: u32 = 2;
/// The fields that every inode has.
pub(super) const BASE_BYTES: usize = 128;

const ENCRYPTED: u32 = 0x800;
const EXTENTS: u32 = 0x8_0000;
const INLINE: u32 = 0x1000_0000;
const BODY: Range<usize> = 0x28..0x64;
const GENERATION: Range<usize> = 0x64..0x68;
const CHECKSUM_LOW: usize = 0x7c;
const CHECKSUM_HIGH: usize = 0x82;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileType {
    File,
    Dir,
    Symlink,
    Fifo,
    CharDevice,
    BlockDevice,
    Socket,
}

pub(super) struct Inode {
    pub number: u32,
    pub raw: Vec<u8>,
}

impl Inode {
    pub fn file_type(&self) -> Option<FileType> {
        Some(match self.raw.le16(0) >> 12 {
            0x1 => FileType::Fifo,
            0x2 => FileType::CharDevice,
            0x4 => FileType::Dir,
            0x6 => FileType::BlockDevice,
            0x8 => FileType::File,
            0xa => FileType::Symlink,
            0xc => FileType::Socket,
            _ => return None,
        })
    }

    pub fn is_dir(&self) -> bool {
        self.file_type() == Some(FileType::Dir)
    }

    pub fn size(&self) -> u64 {
        wide(self.raw.le32(0x6c), self.raw.le32(0x4))
    }

    pub fn links(&self) -> u16 {
        self.raw.le16(0x1a)
    }

    /// Whether it has several names, and is of a type that a tree can hold.
    pub fn is_linked(&self) -> bool {
        self.links() > 1 && self.file_type() != Some(FileType::Socket)
    }

    pub fn is_encrypted(&self) -> bool {
        self.raw.le32(0x20) & ENCRYPTED != 0
    }

    pub fn has_extents(&self) -> bool {
        self.raw.le32(0x20) & EXTENTS != 0
    }

    /// Whether the content lies in the inode itself.
    pub fn is_inline(&self) -> bool {
        self.raw.le32(0x20) & INLINE != 0
            || (self.file_type() == Some(FileType::Symlink) && self.size() < 60)
    }

    pub fn has_blocks(&self) -> bool {
        matches!(self.file_type(), Some(FileType::File | FileType::Dir | FileType::Symlink))
            && !self.is_inline()
    }

    /// The root of the extent tree, or block pointers, or inline content.
    pub fn body(&self) -> &[u8] {
        &self.raw[BODY]
    }

    pub fn xattr_block(&self) -> Option<u64> {
        Some(wide(self.raw.le16(0x76), self.raw.le32(0x68))).filter(|block| *block != 0)
    }

    /// Where the fields end, and xattrs may start.
    pub fn fields_end(&self) -> usize {
        BASE_BYTES + usize::from(self.raw.le16(BASE_BYTES))
    }

    pub fn device(&self) -> Device {
        match (self.body().le32(0), self.body().le32(4)) {
            (0, new) => {
                Device { major: new >> 8 & 0xfff, minor: new & 0xff | new >> 12 & 0xf_ff00 }
            }
            (old, _) => Device { major: old >> 8 & 0xff, minor: old & 0xff },
        }
    }

    /// All but the xattrs.
    pub fn meta(&self) -> Meta {
        let id = |high, low| u32::from(self.raw.le16(high)) << 16 | u32::from(self.raw.le16(low));
        // Two more bits of seconds, under the nanoseconds.
        let extra = if self.fields_end() >= 0x8c { self.raw.le32(0x88) } else { 0 };
        Meta {
            mode: u32::from(self.raw.le16(0)) & 0o7777,
            uid: id(0x78, 0x2),
            gid: id(0x7a, 0x18),
            mtime: Timestamp {
                seconds: i64::from(self.raw.le32(0x10) as i32) + (i64::from(extra & 3) << 32),
                nanos: (extra >> 2).min(999_999_999),
            },
            xattrs: Vec::new(),
        }
    }

    /// Whether the two differ in no more than reading a file changes.
    pub fn equal_but_for_atime(&self, other: &Self) -> bool {
        let varies = |inode: &Self, at: usize| match at {
            0x8..0xc | 0x7c..0x7e => true,
            0x82..0x84 | 0x8c..0x90 => at < inode.fields_end(),
            _ => false,
        };
        let mut pairs = self.raw.iter().zip(&other.raw).enumerate();
        self.raw == other.raw || pairs.all(|(at, (a, b))| a == b || varies(self, at))
    }

    /// Takes the fields from a fast commit. Its extents are logged apart, as edits of the old ones.
    pub fn replace_fields(&mut self, logged: &[u8]) {
        if self.raw[GENERATION] != logged[GENERATION] || self.file_type().is_none() {
            self.raw.fill(0);
            self.raw[BODY][..EMPTY_ROOT.len()].copy_from_slice(&EMPTY_ROOT);
        }
        let (root, len) = (self.body().to_vec(), logged.len().min(self.raw.len()));
        self.raw[..len].copy_from_slice(&logged[..len]);
        if self.has_extents() {
            self.raw[BODY].copy_from_slice(&root);
        }
    }

    /// Starts the checksums of the inode and of its blocks.
    pub fn seed(&self, filesystem: &Filesystem) -> Option<u32> {
        let seed = crc(filesystem.superblock.seed?, &self.number.to_le_bytes());
        Some(crc(seed, &self.raw[GENERATION]))
    }

    fn passes_checksum(&self, seed: u32) -> bool {
        let mut blank = self.raw.clone();
        blank[CHECKSUM_LOW..][..2].fill(0);
        let low = self.raw.le16(CHECKSUM_LOW);
        if self.fields_end() < CHECKSUM_HIGH + 2 {
            return crc(seed, &blank) as u16 == low;
        }
        blank[CHECKSUM_HIGH..][..2].fill(0);
        crc(seed, &blank) == u32::from(self.raw.le16(CHECKSUM_HIGH)) << 16 | u32::from(low)
    }
}

impl Filesystem<'_> {
    /// An inode that something refers to, and so must be sound.
    pub fn inode(&self, number: u32) -> Result<Inode> {
        let superblock = &self.superblock;
        ensure((1..=superblock.inodes).contains(&number), "an inode number is out of range")?;
        let per_group = superblock.inodes_per_group;
        let table = self.group((number - 1) / per_group)?.inode_table.start * self.block_bytes();
        let offset = table + u64::from((number - 1) % per_group) * superblock.inode_bytes as u64;
        let mut inode = Inode { number, raw: self.read(offset, superblock.inode_bytes)? };
        let is_amended = self.journal.fast.amend_inode(&mut inode);
        ensure(
            inode.fields_end() <= inode.raw.len()
                && inode.file_type().is_some()
                && inode.size() <= self.block_bytes() << 32,
            "an inode is malformed",
        )?;
        let is_intact = inode.seed(self).is_none_or(|seed| inode.passes_checksum(seed));
        ensure(is_amended || is_intact, "an inode fails its checksum").map(|()| inode)
    }
}

//! Extended attributes, which lie behind an inode's fields and in one block.

use bstr::BString;
use sbx_store::Result;

use super::error::{check_limit, corrupt, ensure};
use super::fields::{Fields, crc, crc_around};
use super::filesystem::Filesystem;
use super::inode::Inode;

const MAGIC: u32 = 0xea02_0000;
const BLOCK_HEADER_BYTES: usize = 32;
const ITEM_BYTES: usize = 16;
const MAX_VALUE_BYTES: u64 = 64 << 10;
const MAX_TOTAL_BYTES: usize = 1 << 20;
/// Holds the rest of a file that is stored in its inode.
const INLINE_DATA: &str = "system.data";

type Xattrs = Vec<(BString, BString)>;

impl Filesystem<'_> {
    /// As `getxattr` would give them, in no order.
    pub fn xattrs(&self, inode: &Inode) -> Result<Xattrs> {
        let mut found = self.inner_xattrs(inode)?;
        if let Some(number) = inode.xattr_block() {
            let block = self.block(number)?;
            let is_intact = self.superblock.seed.is_none_or(|seed| {
                crc_around(crc(seed, &number.to_le_bytes()), &block, 0x10) == block.le32(0x10)
            });
            ensure(block.le32(0) == MAGIC && is_intact, "a block of xattrs is malformed")?;
            self.parse_xattrs(&block, BLOCK_HEADER_BYTES, &mut found)?;
        }
        found.retain(|(name, _)| name != INLINE_DATA);
        Ok(found)
    }

    pub fn inline_content(&self, inode: &Inode) -> Result<Vec<u8>> {
        let rest = self.inner_xattrs(inode)?.into_iter().find(|(name, _)| name == INLINE_DATA);
        Ok([inode.body(), &rest.unwrap_or_default().1].concat())
    }

    fn inner_xattrs(&self, inode: &Inode) -> Result<Xattrs> {
        let mut found = Vec::new();
        if inode.raw.le32(inode.fields_end()) == MAGIC {
            self.parse_xattrs(&inode.raw[inode.fields_end() + 4..], 0, &mut found)?;
        }
        Ok(found)
    }

    /// The items start at `at`, and place their values from the start of `area`.
    fn parse_xattrs(&self, area: &[u8], mut at: usize, found: &mut Xattrs) -> Result<()> {
        let part = |start: usize, len: usize| {
            area.get(start..start + len).ok_or_else(|| corrupt("an xattr is out of bounds"))
        };
        let mut total = 0;
        while area.le32(at) != 0 {
            let item = part(at, ITEM_BYTES)?;
            let name = part(at + ITEM_BYTES, item[0].into())?;
            at += (ITEM_BYTES + name.len()).next_multiple_of(4);
            let value = match (item.le32(4), item.le32(8)) {
                (_, 0) => Vec::new(),
                (0, len) => part(item.le16(2).into(), len as usize)?.to_vec(),
                (holder, _) => {
                    let holder = self.inode(holder)?;
                    ensure(holder.has_blocks(), "an xattr's inode is malformed")?;
                    self.short_content(&holder, MAX_VALUE_BYTES)?
                }
            };
            total += value.len();
            check_limit(total, MAX_TOTAL_BYTES, "bytes of xattrs on one file")?;
            let (prefix, value) = match item[1] {
                0 => ("", value),
                1 => ("user.", value),
                2 => ("system.posix_acl_access", expand_acl(&value)?),
                3 => ("system.posix_acl_default", expand_acl(&value)?),
                4 => ("trusted.", value),
                6 => ("security.", value),
                7 => ("system.", value),
                _ => continue,
            };
            found.push(([prefix.as_bytes(), name].concat().into(), value.into()));
        }
        Ok(())
    }
}

/// On disk, only the rules for a named user or group have an id.
fn expand_acl(stored: &[u8]) -> Result<Vec<u8>> {
    const NAMED: [u16; 2] = [0x2, 0x8];
    let mut acl = 2u32.to_le_bytes().to_vec();
    let mut at = 4;
    while at < stored.len() {
        let is_named = NAMED.contains(&stored.le16(at));
        acl.extend(stored.field::<4>(at));
        acl.extend(if is_named { stored.field(at + 4) } else { [0xff; 4] });
        at += if is_named { 8 } else { 4 };
    }
    ensure(stored.le32(0) == 1 && at == stored.len(), "an ACL is malformed").map(|()| acl)
}

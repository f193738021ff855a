//! Directories. A hashed one is read like any other, since its index hides in unused records.

use std::collections::HashSet;

use bstr::BString;
use sbx_store::Result;
use sbx_store::objects::check_name;

use super::DiskError;
use super::error::{check_limit, corrupt, ensure};
use super::fields::{Fields, crc};
use super::filesystem::Filesystem;
use super::inode::{Inode, ROOT};

const MAX_NAMES: usize = 1 << 20;
const HEADER_BYTES: usize = 8;
/// The unused record that ends a block with its checksum. An index block has none, though its
/// last bytes may still look like one.
const TAIL: [u8; 8] = [0, 0, 0, 0, 12, 0, 0, 0xde];
const TYPE_DIR: u8 = 2;

pub(super) struct Name {
    pub name: BString,
    pub inode: u32,
    pub is_dir: bool,
}

#[derive(Default)]
pub(super) struct Directory {
    pub parent: u32,
    /// Sorted, without `.` and `..`.
    pub names: Vec<Name>,
}

impl Directory {
    pub fn find(&self, name: &[u8]) -> Option<&Name> {
        let at = self.names.binary_search_by(|other| other.name.as_slice().cmp(name));
        at.ok().map(|at| &self.names[at])
    }
}

impl Filesystem<'_> {
    /// A directory that was found in `parent`; the root is its own.
    ///
    /// It must name that parent, which lists it only once. So whatever is reached from the root
    /// is a tree, and no walk needs to remember where it has been.
    pub fn child_directory(&self, number: u32, parent: u32) -> Result<Directory> {
        let directory = self.directory(&self.inode(number)?)?;
        ensure(directory.parent == parent, "its directories form a loop").map(|()| directory)
    }

    /// The inode behind a name.
    pub fn named_inode(&self, name: &Name) -> Result<Inode> {
        let inode = self.inode(name.inode)?;
        ensure(inode.is_dir() == name.is_dir, "a name and its inode differ in type").map(|()| inode)
    }

    pub fn directory(&self, inode: &Inode) -> Result<Directory> {
        ensure(inode.is_dir(), "a directory's inode is of another type")?;
        if inode.is_encrypted() {
            return Err(DiskError::Unsupported("encryption").into());
        }
        let mut directory = Directory::default();
        if inode.is_inline() {
            let content = self.inline_content(inode)?;
            directory.parent = content.le32(0);
            self.parse_names(&content[4..], None, &mut directory)?;
        }
        let seed = inode.seed(self);
        let (end, mut seen) = (inode.size().div_ceil(self.block_bytes()), HashSet::new());
        for extent in self.map(inode)?.extents {
            for block in extent.blocks().take(end.saturating_sub(extent.logical) as usize) {
                ensure(seen.insert(block), "a directory has one block twice")?;
                self.parse_names(&self.own_block(block, inode.number)?, seed, &mut directory)?;
            }
        }
        self.journal.fast.amend_directory(self, inode.number, &mut directory)?;
        directory.names.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let names = &directory.names;
        ensure(names.is_sorted_by(|a, b| a.name < b.name), "a directory has one name twice")?;
        let mut inner = HashSet::from([ROOT, inode.number]);
        let is_tree = names.iter().all(|name| !name.is_dir || inner.insert(name.inode));
        ensure(is_tree, "its directories form a loop").map(|()| directory)
    }

    fn parse_names(
        &self,
        block: &[u8],
        seed: Option<u32>,
        directory: &mut Directory,
    ) -> Result<()> {
        let mut records = block;
        let malformed = || corrupt("a directory is malformed");
        while !records.is_empty() {
            let len = match records.le16(4) {
                0 | u16::MAX if records.len() == 1 << 16 => records.len(),
                len => len.into(),
            };
            let (record, rest) = records.split_at_checked(len).ok_or_else(malformed)?;
            let name = record.get(HEADER_BYTES..HEADER_BYTES + usize::from(record.byte(6)));
            records = rest;
            if let Some(seed) = seed.filter(|_| rest.is_empty() && record.starts_with(&TAIL)) {
                let is_intact = crc(seed, &block[..block.len() - len]) == record.le32(8);
                ensure(is_intact, "a directory fails its checksum")?;
            }
            match (record.le32(0), name.ok_or_else(malformed)?) {
                (0, _) | (_, b".") => {}
                (parent, b"..") => directory.parent = parent,
                (_, name) if !check_name(name) => return Err(malformed()),
                (inode, name) => {
                    let is_dir = match record.byte(7) {
                        code @ 1.. if self.superblock.has_file_types() => code == TYPE_DIR,
                        _ => self.inode(inode)?.is_dir(),
                    };
                    directory.names.push(Name { name: name.into(), inode, is_dir });
                }
            }
        }
        check_limit(directory.names.len(), MAX_NAMES, "names in one directory")
    }
}

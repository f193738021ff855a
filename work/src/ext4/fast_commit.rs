//! Fast commits: what `fsync` logged since the journal's last full transaction.
//!
//! They hold no blocks, but edits to inodes, extents and names. These are laid over what the
//! blocks say each time that one is read.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bstr::BString;
use sbx_store::Result;
use sbx_store::objects::check_name;

use super::directory::{Directory, Name};
use super::error::{check_limit, ensure};
use super::extents::{self, Extent};
use super::fields::{Fields, crc};
use super::filesystem::Filesystem;
use super::inode::{BASE_BYTES, Inode};

const ADD_RANGE: u16 = 1;
const DELETE_RANGE: u16 = 2;
const CREATE: u16 = 3;
const LINK: u16 = 4;
const UNLINK: u16 = 5;
const INODE: u16 = 6;
const PADDING: u16 = 7;
const TAIL: u16 = 8;
const HEAD: u16 = 9;
const HEADER_BYTES: usize = 4;
const MAX_BYTES: usize = 64 << 20;

/// A file's blocks, and where on the disk they now start, unless they are zeros.
type RangeEdit = (Range<u64>, Option<u64>);

/// All by the number of the inode that they edit.
#[derive(Default)]
pub(super) struct FastCommits {
    inodes: HashMap<u32, Vec<u8>>,
    ranges: HashMap<u32, Vec<RangeEdit>>,
    /// `None` for a name that was removed.
    names: HashMap<u32, BTreeMap<BString, Option<u32>>>,
    /// The directory that each new inode was made in.
    parents: HashMap<u32, u32>,
}

impl FastCommits {
    /// Takes the commits that belong to the open transaction `sequence`, up to the first torn one.
    pub fn read(blocks: impl Iterator<Item = Result<Vec<u8>>>, sequence: u32) -> Result<Self> {
        let (mut commits, mut open, mut bytes) = (Self::default(), Vec::new(), 0);
        for block in blocks {
            let block = block?;
            if bytes == 0 && block.le16(0) != HEAD {
                break;
            }
            bytes += block.len();
            check_limit(bytes, MAX_BYTES, "bytes of fast commits")?;
            let mut rest = &block[..];
            while rest.len() >= HEADER_BYTES {
                let Some((record, after)) = split_record(rest) else { return Ok(commits) };
                rest = after;
                match record.le16(0) {
                    HEAD if (record.le32(4), record.le32(8)) == (0, sequence) => {
                        open.extend(record)
                    }
                    ADD_RANGE..=PADDING => open.extend(record),
                    TAIL if record.le32(4) == sequence
                        && crc(crc(0, &open), &record.field::<8>(0)) == record.le32(8) =>
                    {
                        commits.apply(&std::mem::take(&mut open))?;
                    }
                    _ => return Ok(commits),
                }
            }
        }
        Ok(commits)
    }

    fn apply(&mut self, mut records: &[u8]) -> Result<()> {
        while let Some((record, rest)) = split_record(records) {
            records = rest;
            let (tag, number) = (record.le16(0), record.le32(4));
            let value = record.get(8..).unwrap_or_default();
            match tag {
                ADD_RANGE => {
                    let (extent, is_written) = extents::parse(value);
                    let edit =
                        (extent.logical..extent.end(), is_written.then_some(extent.physical));
                    self.ranges.entry(number).or_default().push(edit);
                }
                DELETE_RANGE => {
                    let start = u64::from(value.le32(0));
                    let edit = (start..start + u64::from(value.le32(4)), None);
                    self.ranges.entry(number).or_default().push(edit);
                }
                CREATE | LINK | UNLINK => {
                    let (inode, name) = (value.le32(0), value.get(4..).unwrap_or_default());
                    ensure(check_name(name), "a fast commit is malformed")?;
                    let target = (tag != UNLINK).then_some(inode);
                    self.names.entry(number).or_default().insert(name.into(), target);
                    self.parents.extend((tag == CREATE).then_some((inode, number)));
                }
                INODE => {
                    ensure(value.len() >= BASE_BYTES, "a fast commit is malformed")?;
                    self.inodes.insert(number, value.to_vec());
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The inodes that they edit, some of them twice.
    pub fn edited(&self) -> impl Iterator<Item = u32> {
        self.inodes.keys().chain(self.ranges.keys()).chain(self.names.keys()).copied()
    }

    /// Returns whether there was an edit.
    pub fn amend_inode(&self, inode: &mut Inode) -> bool {
        self.inodes.get(&inode.number).map(|logged| inode.replace_fields(logged)).is_some()
    }

    pub fn amend_extents(&self, number: u32, extents: &[Extent]) -> Option<Vec<Extent>> {
        let edits = self.ranges.get(&number)?;
        let mut by_start = BTreeMap::from_iter(extents.iter().map(|it| (it.logical, *it)));
        for (range, physical) in edits {
            let earlier = by_start.range(..range.end).rev().map(|(_, extent)| *extent);
            let mut pieces = Vec::new();
            for old in Vec::from_iter(earlier.take_while(|old| old.end() > range.start)) {
                by_start.remove(&old.logical);
                pieces.push((old.logical..range.start, old.physical));
                pieces.push((range.end..old.end(), old.physical + (range.end - old.logical)));
            }
            pieces.extend(physical.map(|physical| (range.clone(), physical)));
            for (blocks, physical) in pieces.into_iter().filter(|(blocks, _)| !blocks.is_empty()) {
                let (logical, len) = (blocks.start, blocks.end - blocks.start);
                by_start.insert(logical, Extent { logical, physical, len });
            }
        }
        Some(by_start.into_values().collect())
    }

    pub fn amend_directory(
        &self,
        filesystem: &Filesystem,
        number: u32,
        directory: &mut Directory,
    ) -> Result<()> {
        directory.parent = self.parents.get(&number).copied().unwrap_or(directory.parent);
        let Some(edits) = self.names.get(&number) else { return Ok(()) };
        directory.names.retain(|name| !edits.contains_key(&name.name));
        for (name, inode) in edits.iter().filter_map(|(name, inode)| Some((name, (*inode)?))) {
            let is_dir = filesystem.inode(inode)?.is_dir();
            directory.names.push(Name { name: name.clone(), inode, is_dir });
        }
        Ok(())
    }
}

/// The first record, with its header, and what follows it.
fn split_record(records: &[u8]) -> Option<(&[u8], &[u8])> {
    records.split_at_checked(HEADER_BYTES + usize::from(records.le16(2)))
}

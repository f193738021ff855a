//! Finding the filesystem on a disk that has an MBR or a GPT.

use std::cmp::Reverse;
use std::ops::Range;

use sbx_store::Result;

use super::device::Device;
use super::fields::Fields;
use super::{DiskError, superblock};

/// What Firecracker's drives have.
const SECTOR: u64 = 512;
const MBR_SIGNATURE: u16 = 0xaa55;
const MBR_ENTRIES: Range<usize> = 446..510;
const MBR_ENTRY_BYTES: usize = 16;
/// The type of the one MBR entry that stands in front of a GPT.
const PROTECTIVE: u8 = 0xee;
const GPT_SIGNATURE: &[u8] = b"EFI PART";
const GPT_ENTRY_BYTES: usize = 128;
/// Eight times the usual table.
const MAX_GPT_ENTRIES: u32 = 1024;

/// The bytes of the disk that hold its filesystem: all of it, or else the largest partition with
/// one that sbx knows.
pub(super) fn find_filesystem(disk: &Device) -> Result<Range<u64>> {
    let has_filesystem = |bytes: &Range<u64>| -> Result<bool> {
        let start = bytes.start.saturating_add(superblock::OFFSET);
        let fits =
            bytes.end <= disk.len() && bytes.end.saturating_sub(start) >= superblock::BYTES as u64;
        Ok(fits && superblock::has_magic(&disk.read(start, superblock::BYTES)?))
    };
    if has_filesystem(&(0..disk.len()))? {
        return Ok(0..disk.len());
    }
    let mut partitions = partitions(disk)?;
    partitions.sort_by_key(|bytes| Reverse(bytes.end.saturating_sub(bytes.start)));
    for bytes in partitions {
        if has_filesystem(&bytes)? {
            return Ok(bytes);
        }
    }
    Err(DiskError::Unknown.into())
}

/// As the table has them, which may be nonsense.
fn partitions(disk: &Device) -> Result<Vec<Range<u64>>> {
    let read = |offset: u64, len: usize| match offset.saturating_add(len as u64) <= disk.len() {
        true => disk.read(offset, len),
        false => Ok(Vec::new()),
    };
    let bytes = |first: u64, end: u64| first.saturating_mul(SECTOR)..end.saturating_mul(SECTOR);
    let mbr = read(0, SECTOR as usize)?;
    if mbr.le16(MBR_ENTRIES.end) != MBR_SIGNATURE {
        return Ok(Vec::new());
    }
    let entries = mbr[MBR_ENTRIES].chunks(MBR_ENTRY_BYTES).filter(|entry| entry[4] != 0);
    let header = read(SECTOR, SECTOR as usize)?;
    if !(entries.clone().any(|entry| entry[4] == PROTECTIVE) && header.starts_with(GPT_SIGNATURE)) {
        let extent = |entry: &[u8]| [8, 12].map(|at| u64::from(entry.le32(at)));
        return Ok(entries.map(extent).map(|[first, len]| bytes(first, first + len)).collect());
    }
    let (table, step) = (header.le64(72).saturating_mul(SECTOR), u64::from(header.le32(84)));
    let mut found = Vec::new();
    for number in 0..u64::from(header.le32(80).min(MAX_GPT_ENTRIES)) {
        let entry = read(table.saturating_add(number * step), GPT_ENTRY_BYTES)?;
        let is_used = entry.field::<16>(0) != [0; 16];
        found.extend(is_used.then(|| bytes(entry.le64(32), entry.le64(40).saturating_add(1))));
    }
    Ok(found)
}

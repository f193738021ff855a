//! The bytes of a guest's file.

use std::ops::Range;
use std::sync::Arc;

use sbx_store::Result;
use sbx_store::content::Source;

use super::DiskError;
use super::error::ensure;
use super::extents::Extent;
use super::filesystem::Filesystem;
use super::inode::Inode;

const COMPARED_BYTES: u64 = 256 << 10;

pub(super) struct File<'a> {
    filesystem: &'a Filesystem<'a>,
    size: u64,
    /// What the inode itself holds of the start.
    inline: Vec<u8>,
    extents: Arc<[Extent]>,
}

impl Filesystem<'_> {
    pub fn file(&self, inode: &Inode) -> Result<File<'_>> {
        if inode.is_encrypted() {
            return Err(DiskError::Unsupported("encryption").into());
        }
        let map = || self.map(inode).map(|map| map.extents.into());
        Ok(File {
            filesystem: self,
            size: inode.size(),
            inline: if inode.is_inline() { self.inline_content(inode)? } else { Vec::new() },
            extents: self.maps.get_or_insert_with(&inode.number, map)?,
        })
    }

    /// All of a file that must be short: a link's target, or an xattr's value.
    pub fn short_content(&self, inode: &Inode, limit: u64) -> Result<Vec<u8>> {
        ensure(inode.size() <= limit, "a link or an xattr is too long")?;
        let mut bytes = vec![0; inode.size() as usize];
        self.file(inode)?.read_at(&mut bytes, 0).map(|()| bytes)
    }
}

impl File<'_> {
    fn extents_in(&self, bytes: Range<u64>) -> impl Iterator<Item = &Extent> {
        let size = self.filesystem.block_bytes();
        let first = self.extents.partition_point(|extent| extent.end() * size <= bytes.start);
        self.extents[first..].iter().take_while(move |extent| extent.logical * size < bytes.end)
    }

    pub fn is_hole(&self, bytes: Range<u64>) -> bool {
        bytes.start >= self.inline.len() as u64 && self.extents_in(bytes).next().is_none()
    }

    /// Stops at the first difference, and skips the holes that both have. What is found equal
    /// is taken from `allowance`.
    pub fn equals(&self, other: &Self, allowance: &mut u64) -> Result<bool> {
        if self.size != other.size {
            return Ok(false);
        }
        let mut ranges = [self.extents()?, other.extents()?].concat();
        ranges.sort_by_key(|range| range.start);
        let mut at = 0;
        for range in ranges {
            at = at.max(range.start);
            while at < range.end {
                let len = COMPARED_BYTES.min(range.end - at);
                let (mut ours, mut theirs) = (vec![0; len as usize], vec![0; len as usize]);
                self.read_at(&mut ours, at)?;
                other.read_at(&mut theirs, at)?;
                if ours != theirs {
                    return Ok(false);
                }
                ensure(len <= *allowance, "its files hold more than fits on the disk")?;
                *allowance -= len;
                at += len;
            }
        }
        Ok(true)
    }
}

impl Source for File<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        let size = self.filesystem.block_bytes();
        let mapped = self.extents.iter().map(|extent| extent.logical * size..extent.end() * size);
        let all = std::iter::once(0..self.inline.len() as u64).chain(mapped);
        let within = all.map(|range| range.start..range.end.min(self.size));
        Ok(within.filter(|range| !range.is_empty()).collect())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        buffer.fill(0);
        let inline = self.inline.get(offset as usize..).unwrap_or_default();
        let len = inline.len().min(buffer.len());
        buffer[..len].copy_from_slice(&inline[..len]);
        let (size, end) = (self.filesystem.block_bytes(), offset + buffer.len() as u64);
        for extent in self.extents_in(offset..end) {
            let start = extent.logical * size;
            let (from, to) = (start.max(offset), end.min(extent.end() * size));
            let part = &mut buffer[(from - offset) as usize..(to - offset) as usize];
            self.filesystem.read_at(part, extent.physical * size + (from - start))?;
        }
        Ok(())
    }
}

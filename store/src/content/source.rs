//! Bytes to be stored.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::PAGE;
use crate::{IoContext, Result};

/// Bytes with random access, and perhaps holes.
pub trait Source: Sync {
    fn size(&self) -> u64;

    /// The ranges that are not holes, in order.
    fn extents(&self) -> Result<Vec<Range<u64>>>;

    /// Fills all of `buffer`, which lies within the size and the pages that the extents touch.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()>;
}

/// The first `size` bytes of an open file. `path` is for messages.
pub struct FileSource<'a> {
    pub file: &'a File,
    pub path: &'a Path,
    pub size: u64,
}

impl Source for FileSource<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        let (mut extents, mut offset) = (Vec::new(), 0);
        while offset < self.size {
            let start = match seek(self.file, SeekFrom::Data(offset)) {
                Ok(start) if start < self.size => start,
                Ok(_) | Err(Errno::NXIO) => break,
                // No hole reporting here, as on a block device.
                Err(Errno::INVAL) => offset,
                Err(error) => return Err(error).context("find the data in", self.path),
            };
            offset = seek(self.file, SeekFrom::Hole(start))
                .unwrap_or(self.size)
                .clamp(start + 1, self.size);
            extents.push(start..offset);
        }
        Ok(extents)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let shrank = |error: io::Error| match error.kind() {
            kind @ io::ErrorKind::UnexpectedEof => {
                io::Error::new(kind, "it shrank while it was read")
            }
            _ => error,
        };
        self.file.read_exact_at(buffer, offset).map_err(shrank).context("read", self.path)
    }
}

/// The runs of page numbers that `source`'s extents touch, in order and merged.
pub(super) fn data_pages(source: &dyn Source) -> Result<Vec<Range<u64>>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for extent in source.extents()? {
        let end = extent.end.min(source.size());
        if extent.start >= end {
            continue;
        }
        let pages = extent.start / PAGE..end.div_ceil(PAGE);
        match runs.last_mut() {
            Some(last) if pages.start <= last.end => last.end = last.end.max(pages.end),
            _ => runs.push(pages),
        }
    }
    Ok(runs)
}

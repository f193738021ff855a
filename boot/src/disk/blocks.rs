//! What lies where on the disk. Files stay in the store until their blocks are read.

use std::collections::BTreeMap;
use std::ops::Range;

use sbx_store::Result;
use sbx_store::content::{Source, read};
use sbx_store::objects::Content;
use sbx_store::storage::Writer;

use super::BLOCK;
use crate::error::BootError;

pub(super) struct Blocks<'a> {
    pub writer: &'a Writer<'a>,
    /// All blocks below this are in use.
    pub used: u64,
    total: u64,
    /// By offset in bytes.
    parts: BTreeMap<u64, Part>,
}

enum Part {
    Bytes(Vec<u8>),
    File(Content, Range<u64>),
}

impl Part {
    fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }
}

impl<'a> Blocks<'a> {
    pub fn new(writer: &'a Writer<'a>, total: u64) -> Self {
        Self { writer, used: 0, total, parts: BTreeMap::new() }
    }

    pub fn full(&self) -> BootError {
        BootError::DiskFull(self.size())
    }

    /// Returns the first of `count` new blocks.
    pub fn reserve(&mut self, count: u64) -> Result<u64> {
        if count > self.total - self.used {
            return Err(self.full().into());
        }
        self.used += count;
        Ok(self.used - count)
    }

    pub fn fill(&mut self, block: u64, bytes: Vec<u8>) {
        self.parts.insert(block * BLOCK as u64, Part::Bytes(bytes));
    }

    pub fn add(&mut self, bytes: Vec<u8>) -> Result<u64> {
        let first = self.reserve(bytes.len().div_ceil(BLOCK) as u64)?;
        self.fill(first, bytes);
        Ok(first)
    }

    /// Places a run of a file's blocks.
    pub fn add_file(&mut self, content: Content, run: &Range<u64>) -> Result<u64> {
        let (first, size) = (self.reserve(run.end - run.start)?, BLOCK as u64);
        self.parts.insert(first * size, Part::File(content, run.start * size..run.end * size));
        Ok(first)
    }

    pub fn data_bytes(&self) -> u64 {
        self.parts.values().map(Part::len).sum()
    }
}

impl Source for Blocks<'_> {
    fn size(&self) -> u64 {
        self.total * BLOCK as u64
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(self.parts.iter().map(|(start, part)| *start..start + part.len()).collect())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        buffer.fill(0);
        let end = offset + buffer.len() as u64;
        let before = self.parts.range(..end).rev();
        for (start, part) in before.take_while(|(start, part)| *start + part.len() > offset) {
            let (from, to) = (offset.max(*start), end.min(start + part.len()));
            let out = &mut buffer[(from - offset) as usize..(to - offset) as usize];
            match part {
                Part::Bytes(bytes) => {
                    out.copy_from_slice(&bytes[(from - start) as usize..(to - start) as usize]);
                }
                Part::File(content, range) => {
                    read::read_at(self.writer, *content, range.start + from - start, out)?;
                }
            }
        }
        Ok(())
    }
}

//! Writing stored content into a file, leaving its zeros as holes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;
use rustix::fs::FallocateFlags;

use crate::content::{image, read};
use crate::objects::{Content, Image};
use crate::storage::Objects;
use crate::{IoContext, Result, Task};

/// The part of a large file that one thread writes at a time.
const STRIPE_BYTES: u64 = 8 << 20;
const WRITE_BYTES: usize = 256 << 10;

pub(super) struct Filler<'a> {
    pub objects: &'a dyn Objects,
    pub task: &'a Task,
    pub file: &'a File,
    pub path: &'a Path,
}

impl Filler<'_> {
    /// Fills an empty file.
    pub fn fill(&self, content: Content) -> Result<()> {
        let size = content.size();
        if size <= STRIPE_BYTES {
            let end = self.write(content, 0..size)?;
            return if end == size {
                Ok(())
            } else {
                self.file.set_len(size).context("write", self.path)
            };
        }
        self.file.set_len(size).context("write", self.path)?;
        let mut stripes = Vec::new();
        let mut offset = 0;
        while let Some(start) = read::next_data(self.objects, content, offset)? {
            offset = size.min(start + STRIPE_BYTES);
            stripes.push(start..offset);
        }
        stripes
            .into_par_iter()
            .with_max_len(1)
            .try_for_each(|stripe| self.write(content, stripe).map(drop))
    }

    /// Rewrites only the pages in which the file, which holds `old`, differs from `new`.
    pub fn patch(&self, old: Image, new: Image) -> Result<()> {
        self.file.set_len(new.len).context("write", self.path)?;
        let stripes =
            image::changed_ranges(self.objects, old, new)?.into_iter().flat_map(|range| {
                let end = range.end.min(new.len);
                (range.start..end)
                    .step_by(STRIPE_BYTES as usize)
                    .map(move |start| start..end.min(start + STRIPE_BYTES))
            });
        stripes.collect::<Vec<_>>().into_par_iter().try_for_each(|stripe| {
            let mut done = stripe.start;
            read::for_each(self.objects, Content::Image(new), stripe.clone(), |piece| {
                let hole = std::mem::replace(&mut done, piece.offset + piece.len)..piece.offset;
                self.punch(hole)
            })?;
            self.punch(done..stripe.end)?;
            self.write(Content::Image(new), stripe).map(drop)
        })
    }

    fn punch(&self, hole: Range<u64>) -> Result<()> {
        if hole.is_empty() {
            return Ok(());
        }
        let len = hole.end - hole.start;
        match rustix::fs::fallocate(
            self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            hole.start,
            len,
        ) {
            Err(rustix::io::Errno::OPNOTSUPP) => self.put(&vec![0; len as usize], hole.start),
            result => result.context("write", self.path),
        }
    }

    /// Writes the data within `range`, and returns where the last of it ends.
    fn write(&self, content: Content, range: Range<u64>) -> Result<u64> {
        let mut run =
            Vec::with_capacity((range.end - range.start).min(2 * WRITE_BYTES as u64) as usize);
        let mut start = range.start;
        read::for_each_part(self.objects, content, range, |from, bytes| {
            if from != start + run.len() as u64 || run.len() >= WRITE_BYTES {
                self.put(&run, start)?;
                run.clear();
                start = from;
            }
            run.extend_from_slice(bytes);
            Ok(())
        })?;
        self.put(&run, start).map(|()| start + run.len() as u64)
    }

    fn put(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).context("write", self.path)?;
        self.task.advance(bytes.len() as u64, 0)
    }
}

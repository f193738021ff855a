//! Writing stored content into a file, leaving its zeros as holes.

use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rayon::prelude::*;
use rustix::fs::FallocateFlags;
use sbx_store::content::{image, read};
use sbx_store::objects::{Content, Image};
use sbx_store::{IoContext, Result, Task};

use super::written_pages::{FileNumber, WrittenPages};

/// The part of a large file that one thread writes at a time.
const STRIPE_BYTES: u64 = 8 << 20;
const WRITE_BYTES: u64 = 256 << 10;

pub(super) struct Filler<'a> {
    pub objects: &'a WrittenPages<'a>,
    pub task: &'a Task,
    pub file: &'a File,
    pub path: &'a Path,
}

impl Filler<'_> {
    /// Fills an empty file.
    pub fn fill(&self, content: Content) -> Result<()> {
        let size = content.size();
        if size <= STRIPE_BYTES {
            let end = self.write(content, 0..size, None)?;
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
        let is_image = matches!(content, Content::Image(_));
        let number = is_image.then(|| self.objects.add_file(self.file)).flatten();
        stripes
            .into_par_iter()
            .with_max_len(1)
            .try_for_each(|stripe| self.write(content, stripe, number).map(drop))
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
            self.write(Content::Image(new), stripe, None).map(drop)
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
            Err(rustix::io::Errno::OPNOTSUPP) => self
                .file
                .write_all_at(&vec![0; len as usize], hole.start)
                .context("write", self.path),
            result => result.context("write", self.path),
        }
    }

    /// Writes the data within `range`, and returns where the last of it ends.
    fn write(
        &self,
        content: Content,
        range: Range<u64>,
        number: Option<FileNumber>,
    ) -> Result<u64> {
        let (mut run, mut parts, mut pages) = (range.start..range.start, Vec::new(), Vec::new());
        read::for_each_loaded(self.objects, content, range, |piece, from, bytes| {
            // Ending on a multiple lets the page cache use large folios.
            if from != run.end || from / WRITE_BYTES != run.start / WRITE_BYTES {
                self.put(&mut parts, run.start)?;
                run.start = from;
            }
            run.end = from + bytes.len() as u64;
            parts.push(bytes);
            pages.extend(number.map(|_| piece));
            Ok(())
        })?;
        self.put(&mut parts, run.start)?;
        number.into_iter().for_each(|number| self.objects.add_pages(number, &pages));
        Ok(run.end)
    }

    /// Writes `parts` one after another, and empties the list.
    fn put(&self, parts: &mut Vec<Bytes>, start: u64) -> Result<()> {
        let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let (mut rest, mut offset) = (slices.as_mut_slice(), start);
        while !rest.is_empty() {
            let written =
                rustix::io::retry_on_intr(|| rustix::io::pwritev(self.file, rest, offset));
            let len = written.context("write", self.path)?;
            if len == 0 {
                return Err(io::Error::from(io::ErrorKind::WriteZero)).context("write", self.path);
            }
            IoSlice::advance_slices(&mut rest, len);
            offset += len as u64;
        }
        parts.clear();
        self.task.advance(offset - start, 0)
    }
}

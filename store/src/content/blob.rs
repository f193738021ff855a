//! Storing a file: FastCDC chunks and runs of zeros, under nodes that are cut by content too.

use std::ops::ControlFlow;

use fastcdc::v2020::FastCDC;
use rayon::prelude::*;

use super::source::data_pages;
use super::{PAGE, PAGE_BYTES, Source, is_zero, read};
use crate::Result;
use crate::objects::codec::{Encode, decode, ensure};
use crate::objects::{Blob, ChunkId, Content, Data, Kind, NodeId};
use crate::storage::{Objects, Shelf, Writer};

const MIN_CHUNK: usize = 8 << 10;
const AVERAGE_CHUNK: usize = 32 << 10;
const MAX_CHUNK: usize = 128 << 10;
/// Aligned pages of zeros become a length from this many bytes on.
const MIN_ZERO_RUN: u64 = 32 << 10;
const AVERAGE_SPANS: u8 = 32;
const MAX_SPANS: usize = 128;
const READ_BYTES: usize = 256 << 10;
/// Bytes cut at a time, and then hashed and compressed on all cores.
const BATCH_BYTES: usize = 4 << 20;

/// Stores `source`. `like` is an earlier version, for deltas.
pub fn write(writer: &Writer, source: &dyn Source, like: Option<Content>) -> Result<Blob> {
    let size = source.size();
    let mut cutter = Cutter::new(writer, Shelf::Files, like);
    let mut buffer = vec![0; size.min(READ_BYTES as u64) as usize];
    // Asking for holes costs more than reading a small file.
    let runs = if size <= READ_BYTES as u64 {
        Vec::from_iter(Some(0..size.div_ceil(PAGE)))
    } else {
        data_pages(source)?
    };
    let mut offset = 0;
    for pages in runs {
        cutter.zeros += pages.start * PAGE - offset;
        offset = pages.start * PAGE;
        let end = size.min(pages.end * PAGE);
        while offset < end {
            let block = &mut buffer[..(end - offset).min(READ_BYTES as u64) as usize];
            source.read_at(block, offset)?;
            cutter.push(block)?;
            offset += block.len() as u64;
        }
    }
    cutter.zeros += size - offset;
    cutter.finish()
}

/// Stores `bytes` so that `writer` can read them back at once.
pub fn write_bytes(writer: &Writer, bytes: &[u8]) -> Result<Blob> {
    let mut cutter = Cutter::new(writer, Shelf::Structure, None);
    cutter.push(bytes)?;
    cutter.finish()
}

/// The spans under `node`, which stands for `len` bytes.
pub(crate) fn load_node(objects: &dyn Objects, node: NodeId, len: u64) -> Result<Vec<Blob>> {
    decode(node.0, &objects.get(node.0, Kind::FileNode)?, |input| {
        let spans = input.list(Blob::decode)?;
        let total = spans.iter().try_fold(0u64, |total, span| total.checked_add(span.len));
        let sound = spans.len() >= 2 && spans.iter().all(|span| span.len > 0) && total == Some(len);
        ensure(sound, "its spans do not add up").map(|()| spans)
    })
}

struct Cutter<'a> {
    writer: &'a Writer<'a>,
    shelf: Shelf,
    like: Option<Content>,
    /// Bytes not yet cut, which start at `offset` in the file.
    uncut: Vec<u8>,
    offset: u64,
    /// Zero bytes seen after `uncut`.
    zeros: u64,
    /// The open node of each level, leaves first.
    levels: Vec<Vec<Blob>>,
}

impl<'a> Cutter<'a> {
    fn new(writer: &'a Writer<'a>, shelf: Shelf, like: Option<Content>) -> Self {
        Self { writer, shelf, like, uncut: Vec::new(), offset: 0, zeros: 0, levels: Vec::new() }
    }

    /// Takes whole pages; only the file's last may be short.
    fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.uncut.reserve(bytes.len());
        for page in bytes.chunks(PAGE_BYTES) {
            if is_zero(page) {
                self.zeros += page.len() as u64;
            } else {
                self.settle_zeros()?;
                self.uncut.extend_from_slice(page);
            }
        }
        if self.uncut.len() >= BATCH_BYTES {
            self.cut(false)?;
        }
        self.writer.task().advance(bytes.len() as u64, 0)
    }

    fn settle_zeros(&mut self) -> Result<()> {
        let len = std::mem::take(&mut self.zeros);
        if len < MIN_ZERO_RUN {
            self.uncut.resize(self.uncut.len() + len as usize, 0);
            return Ok(());
        }
        self.cut(true)?;
        self.offset += len;
        self.append(0, Blob { len, data: Data::Zeros })
    }

    fn cut(&mut self, to_the_end: bool) -> Result<()> {
        let len = self.uncut.len();
        // A cut is final only once a whole longest chunk could be seen from its start.
        let pieces: Vec<_> = FastCDC::new(&self.uncut, MIN_CHUNK, AVERAGE_CHUNK, MAX_CHUNK)
            .take_while(|chunk| to_the_end || chunk.offset + MAX_CHUNK < len)
            .map(|chunk| chunk.offset..chunk.offset + chunk.length)
            .collect();
        let store =
            |piece: &std::ops::Range<usize>| self.store(&self.uncut[piece.clone()], piece.start);
        let spans: Result<Vec<_>> = if len >= BATCH_BYTES && rayon::current_thread_index().is_some()
        {
            pieces.par_iter().map(store).collect()
        } else {
            pieces.iter().map(store).collect()
        };
        let done = pieces.last().map_or(0, |piece| piece.end);
        self.uncut.drain(..done);
        self.offset += done as u64;
        spans?.into_iter().try_for_each(|span| self.append(0, span))
    }

    fn store(&self, chunk: &[u8], start: usize) -> Result<Blob> {
        let id = Kind::Chunk.id_of(chunk);
        let middle = self.offset + (start + chunk.len() / 2) as u64;
        self.writer.add(self.shelf, id, Kind::Chunk, chunk, || {
            let like = self.like?;
            let at = middle.min(like.size().checked_sub(1)?);
            let first = read::visit(self.writer, like, at..at + 1, &mut |piece| {
                Ok(ControlFlow::Break(piece.id.0))
            });
            first.ok()?.break_value()
        })?;
        Ok(Blob { len: chunk.len() as u64, data: Data::Chunk(ChunkId(id)) })
    }

    fn append(&mut self, level: usize, span: Blob) -> Result<()> {
        if level == self.levels.len() {
            self.levels.push(Vec::new());
        }
        let open = &mut self.levels[level];
        open.push(span);
        let is_boundary = match span.data {
            Data::Zeros => false,
            Data::Chunk(ChunkId(id)) | Data::Node(NodeId(id)) => {
                id.0[31].is_multiple_of(AVERAGE_SPANS)
            }
        };
        if (is_boundary && open.len() >= 2) || open.len() == MAX_SPANS {
            let node = self.close(level)?;
            self.append(level + 1, node)?;
        }
        Ok(())
    }

    fn close(&mut self, level: usize) -> Result<Blob> {
        let spans = std::mem::take(&mut self.levels[level]);
        if spans.len() < 2 {
            return Ok(spans.first().copied().unwrap_or_default());
        }
        let mut bytes = Vec::new();
        bytes.put_number(spans.len() as u64);
        spans.iter().for_each(|span| span.encode(&mut bytes));
        let node = NodeId(self.writer.put(Kind::FileNode, &bytes, None)?);
        Ok(Blob { len: spans.iter().map(|span| span.len).sum(), data: Data::Node(node) })
    }

    fn finish(mut self) -> Result<Blob> {
        self.settle_zeros()?;
        self.cut(true)?;
        let mut rest = Blob::default();
        for level in 0..self.levels.len() {
            self.levels[level].extend(Some(rest).filter(|rest| rest.len > 0));
            rest = self.close(level)?;
        }
        Ok(rest)
    }
}

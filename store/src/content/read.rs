//! Random access to a stored file or image.

use std::io;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;

use super::{PAGE, blob, image};
use crate::objects::{Blob, ChunkId, Content, Data, Kind, ObjectId};
use crate::storage::Objects;
use crate::{Error, Result};

/// Far above the height of any tree that sbx writes.
const MAX_HEIGHT: usize = 64;
/// Pages that are checked side by side.
const BATCH_PAGES: usize = 32;

/// One stored chunk, and where it lies. An image's last page may reach past its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub offset: u64,
    pub len: u64,
    pub id: ChunkId,
}

impl Piece {
    pub fn load(&self, objects: &dyn Objects) -> Result<Bytes> {
        self.check_len(objects.get(self.id.0, Kind::Chunk)?)
    }

    fn check_len(&self, bytes: Bytes) -> Result<Bytes> {
        if bytes.len() as u64 != self.len {
            return Err(Error::DamagedObject { id: self.id.0, reason: "it has the wrong length" });
        }
        Ok(bytes)
    }
}

type Visitor<'a, B> = &'a mut dyn FnMut(Piece) -> Result<ControlFlow<B>>;

/// Visits, in order, the pieces that touch `range`. All between them is zeros.
pub fn visit<B>(
    objects: &dyn Objects,
    content: Content,
    range: Range<u64>,
    visitor: Visitor<B>,
) -> Result<ControlFlow<B>> {
    let range = range.start..range.end.min(content.size());
    let mut walk = Walk { objects, range, visitor };
    match content {
        _ if walk.range.is_empty() => Ok(ControlFlow::Continue(())),
        Content::Blob(blob) => walk.blob(blob, 0, 0),
        Content::Image(image) => {
            walk.image(image.root.map(|root| root.0), image::root_level(image.len), 0)
        }
    }
}

struct Walk<'a, B> {
    objects: &'a dyn Objects,
    range: Range<u64>,
    visitor: Visitor<'a, B>,
}

impl<B> Walk<'_, B> {
    fn touches(&self, offset: u64, len: u64) -> bool {
        offset < self.range.end && offset.saturating_add(len) > self.range.start
    }

    fn blob(&mut self, blob: Blob, mut offset: u64, depth: usize) -> Result<ControlFlow<B>> {
        match blob.data {
            Data::Zeros => {}
            Data::Chunk(id) => return (self.visitor)(Piece { offset, len: blob.len, id }),
            Data::Node(node) if depth == MAX_HEIGHT => {
                return Err(Error::DamagedObject { id: node.0, reason: "its tree is too deep" });
            }
            Data::Node(node) => {
                for span in blob::load_node(self.objects, node, blob.len)? {
                    if self.touches(offset, span.len)
                        && let stop @ ControlFlow::Break(_) = self.blob(span, offset, depth + 1)?
                    {
                        return Ok(stop);
                    }
                    offset += span.len;
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn image(&mut self, node: Option<ObjectId>, level: u32, start: u64) -> Result<ControlFlow<B>> {
        let len = image::child_pages(level) * PAGE;
        for (at, child) in (0u64..).zip(image::load_node(self.objects, node)?) {
            let offset = start.saturating_add(at.saturating_mul(len));
            let flow = match child.filter(|_| self.touches(offset, len)) {
                None => continue,
                Some(page) if level == 0 => {
                    (self.visitor)(Piece { offset, len, id: ChunkId(page) })?
                }
                Some(_) => self.image(child, level - 1, offset)?,
            };
            if flow.is_break() {
                return Ok(flow);
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// [`visit`], to the end of the range.
pub fn for_each(
    objects: &dyn Objects,
    content: Content,
    range: Range<u64>,
    mut each: impl FnMut(Piece) -> Result<()>,
) -> Result<()> {
    visit::<()>(objects, content, range, &mut |piece| each(piece).map(ControlFlow::Continue))
        .map(drop)
}

/// Gives, in order, each stored part of `range` with its offset. All between them is zeros.
pub fn for_each_part(
    objects: &dyn Objects,
    content: Content,
    range: Range<u64>,
    mut each: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    for_each_loaded(objects, content, range, |_, from, bytes| each(from, &bytes))
}

/// The same, with the piece that each part was cut from.
pub fn for_each_loaded(
    objects: &dyn Objects,
    content: Content,
    range: Range<u64>,
    mut each: impl FnMut(Piece, u64, Bytes) -> Result<()>,
) -> Result<()> {
    let end = range.end.min(content.size());
    let mut deliver = |batch: &mut Vec<Piece>| {
        let ids: Vec<_> = batch.iter().map(|piece| piece.id.0).collect();
        batch.drain(..).zip(objects.get_chunks(&ids)?).try_for_each(|(piece, bytes)| {
            let (from, to) = (piece.offset.max(range.start), end.min(piece.offset + piece.len));
            let bytes = piece.check_len(bytes)?;
            let part = (from - piece.offset) as usize..(to - piece.offset) as usize;
            each(piece, from, bytes.slice(part))
        })
    };
    let mut batch = Vec::new();
    for_each(objects, content, range.clone(), |piece| {
        batch.push(piece);
        if batch.len() == BATCH_PAGES || piece.len != PAGE { deliver(&mut batch) } else { Ok(()) }
    })?;
    deliver(&mut batch)
}

/// Fills `buffer` from `offset`, up to the end of the content, and returns the length read.
pub fn read_at(
    objects: &dyn Objects,
    content: Content,
    offset: u64,
    buffer: &mut [u8],
) -> Result<usize> {
    let len = content.size().saturating_sub(offset).min(buffer.len() as u64);
    let mut filled = 0;
    for_each_part(objects, content, offset..offset + len, |from, bytes| {
        let at = (from - offset) as usize;
        buffer[filled..at].fill(0);
        filled = at + bytes.len();
        buffer[at..filled].copy_from_slice(bytes);
        Ok(())
    })?;
    buffer[filled..len as usize].fill(0);
    Ok(len as usize)
}

/// The whole content, or `None` when it has more than `limit` bytes.
pub fn to_vec(objects: &dyn Objects, content: Content, limit: usize) -> Result<Option<Vec<u8>>> {
    if content.size() > limit as u64 {
        return Ok(None);
    }
    let mut bytes = vec![0; content.size() as usize];
    read_at(objects, content, 0, &mut bytes).map(|_| Some(bytes))
}

/// As `SEEK_DATA`: `None` when only zeros follow.
pub fn next_data(objects: &dyn Objects, content: Content, offset: u64) -> Result<Option<u64>> {
    let first = visit(objects, content, offset..u64::MAX, &mut |piece| {
        Ok(ControlFlow::Break(piece.offset))
    })?;
    Ok(first.break_value().map(|start| start.max(offset)))
}

/// As `SEEK_HOLE`: the end counts as a hole.
pub fn next_hole(objects: &dyn Objects, content: Content, offset: u64) -> Result<u64> {
    let mut end = offset;
    let _ = visit(objects, content, offset..u64::MAX, &mut |piece| {
        if piece.offset > end {
            return Ok(ControlFlow::Break(()));
        }
        end = piece.offset + piece.len;
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(end.min(content.size()))
}

/// Content as a stream. A failure is an [`Error`] inside the I/O error.
pub struct Reader<'a> {
    pub objects: &'a dyn Objects,
    pub content: Content,
    pub offset: u64,
}

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len =
            read_at(self.objects, self.content, self.offset, buffer).map_err(io::Error::other)?;
        self.offset += len as u64;
        Ok(len)
    }
}

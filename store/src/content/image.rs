//! Storing guest memory or a disk: aligned pages under a radix tree, with zeros left out.

use std::ops::Range;

use rayon::prelude::*;

use super::source::data_pages;
use super::{PAGE, PAGE_BYTES, Source, is_zero};
use crate::objects::codec::decode;
use crate::objects::{Image, Kind, NodeId, ObjectId, page_ids};
use crate::storage::{Objects, Shelf, Writer};
use crate::{Error, Result, parallel};

/// Narrow, because dirty pages are scattered and each one rewrites a node.
pub(crate) const FANOUT: usize = 32;

/// So few that they may all lie in one thread's usual share, and are shared out more finely.
const FEW_PAGES: u64 = 4096;

/// A page's id at level 0, a node's above; `None` for all zeros.
pub(crate) type Children = [Option<ObjectId>; FANOUT];

/// The level of the root of an image of `len` bytes.
pub(crate) fn root_level(len: u64) -> u32 {
    len.div_ceil(PAGE).saturating_sub(1).max(1).ilog(FANOUT as u64)
}

/// The pages under one child of a node at `level`.
pub(crate) fn child_pages(level: u32) -> u64 {
    (FANOUT as u64).pow(level)
}

pub(crate) fn load_node(objects: &dyn Objects, node: Option<ObjectId>) -> Result<Children> {
    let mut children = [None; FANOUT];
    let Some(node) = node else { return Ok(children) };
    decode(node, &objects.get(node, Kind::ImageNode)?, |input| {
        for child in &mut children {
            *child = Some(input.id()?).filter(|id| id.0 != [0; 32]);
        }
        Ok(children)
    })
}

/// Stores all of `source`; holes are zeros. `like` is an earlier version that is whole in the store.
pub fn write(writer: &Writer, source: &dyn Source, like: Option<Image>) -> Result<Image> {
    let like = like.filter(|like| root_level(like.len) == root_level(source.size()));
    build(writer, source, false, like.and_then(|like| like.root))
}

/// Stores `parent` with the extents of `changes` laid over it, and reads nothing else.
pub fn write_over(writer: &Writer, changes: &dyn Source, parent: Image) -> Result<Image> {
    if changes.size() != parent.len {
        let reason = format!("its parent has {} bytes", parent.len);
        return Err(Error::invalid("size of a diff", changes.size().to_string(), reason));
    }
    build(writer, changes, true, parent.root)
}

/// The byte ranges, in whole pages and in order, in which two images differ.
/// The shorter one counts as followed by zeros.
pub fn changed_ranges(objects: &dyn Objects, old: Image, new: Image) -> Result<Vec<Range<u64>>> {
    let len = old.len.max(new.len);
    let side = |image: Image| (image.root.map(|root| root.0), root_level(image.len));
    let mut ranges = Vec::new();
    compare(objects, [side(old), side(new)], root_level(len), 0..len.div_ceil(PAGE), &mut ranges)?;
    Ok(ranges.into_iter().map(|pages| pages.start * PAGE..len.min(pages.end * PAGE)).collect())
}

/// Each side is a node and its own level, which is below `level` for a shorter image's root.
fn compare(
    objects: &dyn Objects,
    sides: [(Option<ObjectId>, u32); 2],
    level: u32,
    pages: Range<u64>,
    out: &mut Vec<Range<u64>>,
) -> Result<()> {
    let children = |(node, own): (Option<ObjectId>, u32)| match own < level {
        true => Ok(std::array::from_fn(|at| node.filter(|_| at == 0))),
        false => load_node(objects, node),
    };
    let (old, new) = (children(sides[0])?, children(sides[1])?);
    let starts = pages.clone().step_by(child_pages(level) as usize);
    for (start, (old, new)) in
        starts.zip(old.into_iter().zip(new)).filter(|(_, (old, new))| old != new)
    {
        if level > 0 {
            let below = |side: usize| sides[side].1.min(level - 1);
            let pages = start..pages.end.min(start + child_pages(level));
            compare(objects, [(old, below(0)), (new, below(1))], level - 1, pages, out)?;
        } else if let Some(last) = out.last_mut().filter(|last| last.end == start) {
            last.end += 1;
        } else {
            out.push(start..start + 1);
        }
    }
    Ok(())
}

struct Builder<'a> {
    writer: &'a Writer<'a>,
    source: &'a dyn Source,
    holes_keep_old: bool,
    data_pages: u64,
}

fn build(
    writer: &Writer,
    source: &dyn Source,
    holes_keep_old: bool,
    old: Option<NodeId>,
) -> Result<Image> {
    let (len, runs) = (source.size(), data_pages(source)?);
    let data_pages = runs.iter().map(|run| run.end - run.start).sum();
    let builder = Builder { writer, source, holes_keep_old, data_pages };
    let old = old.map(|root| root.0);
    let root = parallel::run(|| builder.node(root_level(len), 0, old, &runs, &mut Vec::new()))?;
    Ok(Image { len, root: root.map(NodeId) })
}

impl Builder<'_> {
    /// The node that starts at page `first`. `runs` are the pages with data.
    fn node(
        &self,
        level: u32,
        first: u64,
        old: Option<ObjectId>,
        runs: &[Range<u64>],
        buffer: &mut Vec<u8>,
    ) -> Result<Option<ObjectId>> {
        let end = first + child_pages(level + 1);
        let runs = &runs[runs.partition_point(|run| run.end <= first)
            ..runs.partition_point(|run| run.start < end)];
        if runs.is_empty() {
            return Ok(old.filter(|_| self.holes_keep_old));
        }
        let before = load_node(self.writer, old)?;
        let child = |at: usize, buffer: &mut Vec<u8>| {
            self.node(level - 1, first + at as u64 * child_pages(level), before[at], runs, buffer)
        };
        let children = match level {
            0 => self.pages(first, &before, runs, buffer)?,
            // One thread takes 4 MiB in order, which keeps neighbours in one frame.
            1 if self.data_pages > FEW_PAGES => {
                (0..FANOUT).map(|at| child(at, buffer)).collect::<Result<_>>()?
            }
            _ => (0..FANOUT)
                .into_par_iter()
                .with_max_len(1)
                .map(|at| child(at, &mut Vec::new()))
                .collect::<Result<_>>()?,
        };
        if children == before {
            return Ok(old);
        }
        if children.iter().all(Option::is_none) {
            return Ok(None);
        }
        let slots: Vec<_> = children.iter().map(|child| child.map_or([0; 32], |id| id.0)).collect();
        self.writer.put(Kind::ImageNode, slots.as_flattened(), old).map(Some)
    }

    fn pages(
        &self,
        first: u64,
        before: &Children,
        runs: &[Range<u64>],
        buffer: &mut Vec<u8>,
    ) -> Result<Vec<Option<ObjectId>>> {
        let mut children = if self.holes_keep_old { before.to_vec() } else { vec![None; FANOUT] };
        for run in runs {
            let pages = run.start.max(first)..run.end.min(first + FANOUT as u64);
            let len = (pages.end - pages.start) as usize * PAGE_BYTES;
            if buffer.len() < len {
                *buffer = vec![0; len];
            }
            let present = (self.source.size() - pages.start * PAGE).min(len as u64) as usize;
            self.source.read_at(&mut buffer[..present], pages.start * PAGE)?;
            buffer[present..len].fill(0);
            let slots = (pages.start - first) as usize..(pages.end - first) as usize;
            children[slots.clone()].fill(None);
            let (slots, data): (Vec<_>, Vec<_>) =
                slots.zip(buffer.as_chunks().0).filter(|(_, page)| !is_zero(*page)).unzip();
            for ((at, page), id) in slots.into_iter().zip(&data).zip(page_ids(&data)) {
                children[at] = Some(id);
                if children[at] != before[at] || self.writer.is_wary() {
                    self.writer.add(Shelf::Pages, id, Kind::Chunk, *page, || before[at])?;
                }
            }
            self.writer.task().advance(present as u64, 0)?;
        }
        Ok(children)
    }
}

//! Storing a file of packed pages, as gVisor writes its memory: each page is a chunk, and any of
//! them may lie elsewhere in the next version. The result is an ordinary blob.

use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::{PAGE, PAGE_BYTES, Source, blob, is_zero, read};
use crate::objects::codec::Encode;
use crate::objects::{Blob, ChunkId, Content, Data, Kind, NodeId, ObjectId, page_ids};
use crate::storage::{Objects, Shelf, Writer};
use crate::{Result, parallel};

/// What gVisor calls such a file.
pub const FILE_NAME: &str = "pages.img";

/// One thread takes this much in order, which keeps neighbours in one frame.
const STRIPE_BYTES: u64 = 4 << 20;
const AVERAGE_SPANS: u8 = 32;
const MAX_SPANS: usize = 128;

/// Stores `source`. `like` is an earlier version that is whole in the store.
pub fn write(writer: &Writer, source: &dyn Source, like: Option<Content>) -> Result<Blob> {
    let earlier = &Earlier::of(writer, like)?;
    let stripes = parallel::run(|| {
        let starts = Vec::from_iter((0..source.size()).step_by(STRIPE_BYTES as usize));
        let store = |buffer: &mut Vec<u8>, start: u64| {
            buffer.resize((source.size() - start).min(STRIPE_BYTES) as usize, 0);
            source.read_at(buffer, start)?;
            store_stripe(writer, earlier, start / PAGE, buffer)
        };
        starts.into_par_iter().map_init(Vec::new, store).collect::<Result<Vec<_>>>()
    })?;
    let mut spans = stripes.concat();
    spans.dedup_by(|next, run| {
        let is_one_run = (run.data, next.data) == (Data::Zeros, Data::Zeros);
        run.len += if is_one_run { next.len } else { 0 };
        is_one_run
    });
    while spans.len() > 1 {
        spans = store_level(writer, earlier, &spans)?;
    }
    Ok(spans.pop().unwrap_or_default())
}

/// Whether `content` was cut into pages, as far as its start tells.
pub fn is_paged(objects: &dyn Objects, content: Content) -> bool {
    let first = read::visit(objects, content, 0..u64::MAX, &mut |piece| {
        Ok(ControlFlow::Break(piece.len <= PAGE))
    });
    first.is_ok_and(|first| first.break_value().unwrap_or(true))
}

fn id_of(span: &Blob) -> Option<ObjectId> {
    match span.data {
        Data::Zeros => None,
        Data::Chunk(ChunkId(id)) | Data::Node(NodeId(id)) => Some(id),
    }
}

#[derive(Default)]
struct Earlier {
    /// With their numbers, in order.
    pages: Vec<(u64, ObjectId)>,
    places: HashMap<ObjectId, Place>,
}

struct Place {
    parent: ObjectId,
    /// Of its first page; `None` if it occurs more than once.
    number: Option<u64>,
}

impl Earlier {
    fn of(objects: &dyn Objects, like: Option<Content>) -> Result<Self> {
        let (mut earlier, mut seen) = (Self::default(), HashSet::default());
        let Some(Content::Blob(top)) = like else { return Ok(earlier) };
        let mut left = vec![(0, top)];
        while let Some((mut offset, above)) = left.pop() {
            let Data::Node(node) = above.data else { continue };
            if !seen.insert(node) {
                continue;
            }
            for span in blob::load_node(objects, node, above.len)? {
                let number = offset / PAGE;
                if let Some(id) = id_of(&span) {
                    let place = Place { parent: node.0, number: Some(number) };
                    earlier.places.entry(id).and_modify(|it| it.number = None).or_insert(place);
                }
                match span.data {
                    Data::Chunk(id) => earlier.pages.push((number, id.0)),
                    _ => left.push((offset, span)),
                }
                offset += span.len;
            }
        }
        earlier.pages.sort_unstable_by_key(|(number, _)| *number);
        Ok(earlier)
    }

    /// How far the page that is now at `number` has moved, if it can only be one of the old ones.
    fn shift(&self, number: u64, id: ObjectId) -> Option<u64> {
        Some(self.places.get(&id)?.number?.wrapping_sub(number))
    }

    fn page(&self, number: u64) -> Option<ObjectId> {
        let at = self.pages.binary_search_by_key(&number, |(number, _)| *number).ok()?;
        Some(self.pages[at].1)
    }
}

/// A page that has changed is taken to have moved as far as the last one that has not.
fn store_stripe(writer: &Writer, earlier: &Earlier, first: u64, bytes: &[u8]) -> Result<Vec<Blob>> {
    let (whole, rest) = bytes.as_chunks::<PAGE_BYTES>();
    let ids = page_ids(&Vec::from_iter(whole));
    let ids = ids.into_iter().chain((!rest.is_empty()).then(|| Kind::Chunk.id_of(rest)));
    let pages = (first..).zip(ids).zip(bytes.chunks(PAGE_BYTES));
    let mut shift = pages.clone().find_map(|((number, id), _)| earlier.shift(number, id));
    let spans = pages.map(|((number, id), page)| {
        let len = page.len() as u64;
        if is_zero(page) {
            return Ok(Blob { len, data: Data::Zeros });
        }
        shift = earlier.shift(number, id).or(shift);
        if !earlier.places.contains_key(&id) || writer.is_wary() {
            let like = || earlier.page(number.wrapping_add(shift.unwrap_or(0)));
            writer.add(Shelf::Pages, id, Kind::Chunk, page, like)?;
        }
        Ok(Blob { len, data: Data::Chunk(ChunkId(id)) })
    });
    let spans = spans.collect::<Result<_>>()?;
    writer.task().advance(bytes.len() as u64, 0).map(|()| spans)
}

/// The nodes above `spans`. They are cut by content, so a shift leaves all but one as they were.
fn store_level(writer: &Writer, earlier: &Earlier, mut spans: &[Blob]) -> Result<Vec<Blob>> {
    let is_last =
        |span: &Blob| id_of(span).is_some_and(|id| id.0[31].is_multiple_of(AVERAGE_SPANS));
    let mut nodes = Vec::new();
    while spans.len() > 1 {
        let most = &spans[..spans.len().min(MAX_SPANS)];
        let count = most[1..].iter().position(is_last).map_or(most.len(), |at| at + 2);
        let (group, rest) = spans.split_at(count);
        let mut bytes = Vec::new();
        bytes.put_number(count as u64);
        group.iter().for_each(|span| span.encode(&mut bytes));
        let places = group.iter().filter_map(|span| earlier.places.get(&id_of(span)?));
        let like = places.min_by_key(|place| place.number.is_none()).map(|place| place.parent);
        let node = NodeId(writer.put(Kind::FileNode, &bytes, like)?);
        nodes.push(Blob { len: group.iter().map(|span| span.len).sum(), data: Data::Node(node) });
        spans = rest;
    }
    nodes.extend(spans);
    Ok(nodes)
}

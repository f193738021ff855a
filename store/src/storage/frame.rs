//! A frame: a table of objects, then their bytes compressed together. A pack is a run of frames.

use std::cell::RefCell;
use std::io::{self, Read};
use std::ops::Range;

use bytes::Bytes;
use zstd::zstd_safe::CParameter;

use super::calls;
use crate::objects::codec::{Decoded, Decoder, Encode, Malformed, ensure};
use crate::objects::{Kind, ObjectId};

const MAGIC: [u8; 4] = *b"sbxF";
const DELTA_FLAG: u8 = 0x80;
/// In the table's length: the payload went through [`calls::to_positions`].
const CALLS_FLAG: u32 = 1 << 31;
/// Only frames of files are larger. Those of pages are read too often to be rewritten each time,
/// unless that is known to pay.
const SMALL_FRAME_BYTES: usize = 128 << 10;
pub(crate) const PREFIX_LEN: usize = 20;
/// The most that zstd puts before its first block.
pub(crate) const ZSTD_HEADER_LEN: usize = 18;
pub(crate) const MAX_OBJECTS: usize = 256;
pub const MAX_OBJECT_BYTES: usize = 64 << 20;
const MAX_TABLE_BYTES: usize = MAX_OBJECTS * 64;
const MAX_PAYLOAD_BYTES: usize = 2 * MAX_OBJECT_BYTES;

/// The start of an id: enough to find an object, which its frame then confirms.
pub type ShortId = [u8; 16];

pub fn short(id: ObjectId) -> ShortId {
    std::array::from_fn(|at| id.0[at])
}

/// One object's line in a frame's table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub id: ObjectId,
    pub kind: Kind,
    /// Set when the bytes are a delta on this other object, which is stored whole.
    pub base: Option<ShortId>,
    /// Where the bytes are in the decompressed payload.
    pub span: Range<usize>,
}

/// The fixed-size start of a frame.
pub struct Prefix {
    table_len: usize,
    payload_len: usize,
    payload_crc: u32,
    head_crc: u32,
    has_calls: bool,
}

impl Prefix {
    pub fn parse(bytes: &[u8]) -> Decoded<Self> {
        let mut input = Decoder(bytes);
        ensure(input.array()? == MAGIC, "no frame starts here")?;
        let mut field = || input.array().map(u32::from_le_bytes);
        let (head_crc, table_len) = (field()?, field()?);
        let prefix = Self {
            head_crc,
            table_len: (table_len & !CALLS_FLAG) as usize,
            has_calls: table_len & CALLS_FLAG != 0,
            payload_len: field()? as usize,
            payload_crc: field()?,
        };
        let fits = prefix.table_len <= MAX_TABLE_BYTES && prefix.payload_len <= MAX_PAYLOAD_BYTES;
        ensure(fits, "a frame is too large")?;
        Ok(prefix)
    }

    /// The prefix and the table.
    pub fn head_len(&self) -> usize {
        PREFIX_LEN + self.table_len
    }

    pub fn frame_len(&self) -> usize {
        self.head_len() + self.payload_len
    }
}

/// Reads the table from at least the first [`Prefix::head_len`] bytes of a frame.
pub fn parse_table(frame: &[u8]) -> Decoded<Vec<Slot>> {
    let prefix = Prefix::parse(frame)?;
    let head = Decoder(frame).take(prefix.head_len())?;
    ensure(crc32c::crc32c(&head[8..]) == prefix.head_crc, "a frame's table fails its checksum")?;
    parse_slots(&head[PREFIX_LEN..])
}

fn parse_slots(table: &[u8]) -> Decoded<Vec<Slot>> {
    let mut input = Decoder(table);
    let mut slots = Vec::with_capacity(table.len() / 34);
    let mut end = 0;
    while !input.is_empty() {
        let id = input.id()?;
        let tag = input.byte()?;
        let kind =
            Kind::from_byte(tag & !DELTA_FLAG).ok_or(Malformed("an object has an unknown kind"))?;
        let start = end;
        end += input.number::<u32>()? as usize;
        ensure(end <= MAX_PAYLOAD_BYTES, "a frame is too large")?;
        let base = if tag & DELTA_FLAG == 0 { None } else { Some(input.array()?) };
        slots.push(Slot { id, kind, base, span: start..end });
    }
    Ok(slots)
}

/// A decompressed frame. Its objects are not yet checked against their ids.
pub struct Frame {
    pub slots: Vec<Slot>,
    pub payload: Bytes,
}

impl Frame {
    /// The compressed payload, if it passes its checksum.
    pub fn check(frame: &[u8]) -> Decoded<&[u8]> {
        let prefix = Prefix::parse(frame)?;
        let compressed = &Decoder(frame).take(prefix.frame_len())?[prefix.head_len()..];
        ensure(crc32c::crc32c(compressed) == prefix.payload_crc, "a frame fails its checksum")?;
        Ok(compressed)
    }

    pub fn decode(frame: &[u8]) -> Decoded<Self> {
        thread_local! {
            static CONTEXT: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
        }
        let (slots, compressed) = (parse_table(frame)?, Self::check(frame)?);
        let len = slots.last().map_or(0, |slot| slot.span.end);
        let mut payload = Vec::with_capacity(len);
        let done =
            CONTEXT.with_borrow_mut(|zstd| zstd.decompress_to_buffer(compressed, &mut payload));
        ensure(done.is_ok_and(|done| done == len), "a frame does not decompress")?;
        if Prefix::parse(frame)?.has_calls {
            calls::to_distances(&mut payload);
        }
        Ok(Self { slots, payload: payload.into() })
    }

    /// What can still be made of a damaged frame. Whole objects are checked; deltas are not.
    pub fn salvage(frame: &[u8]) -> Option<Self> {
        let prefix = Prefix::parse(&[&MAGIC, frame.get(MAGIC.len()..PREFIX_LEN)?].concat()).ok()?;
        let mut slots = parse_slots(frame.get(PREFIX_LEN..prefix.head_len())?).ok()?;
        let compressed = frame.get(prefix.head_len()..prefix.frame_len().min(frame.len()))?;
        let mut payload = Vec::new();
        let mut blocks =
            zstd::Decoder::with_buffer(compressed).ok()?.take(slots.last()?.span.end as u64);
        // The blocks before the one that fails are good.
        let _ = blocks.read_to_end(&mut payload);
        if prefix.has_calls {
            calls::to_distances(&mut payload);
        }
        let is_intact = crc32c::crc32c(compressed) == prefix.payload_crc;
        slots.retain_mut(|slot| match payload.get(slot.span.clone()) {
            Some(bytes) if slot.base.is_none() => {
                let listed = std::mem::replace(&mut slot.id, slot.kind.id_of(bytes));
                is_intact || listed == slot.id
            }
            delta => delta.is_some(),
        });
        Some(Self { slots, payload: payload.into() })
    }

    /// The stored bytes: the object, or its delta.
    pub fn stored(&self, slot: &Slot) -> Bytes {
        self.payload.slice(slot.span.clone())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Normal,
    /// About 1.5 times as fast, and 4% larger.
    Hurried,
    /// Fifty times as slow, and an eighth smaller.
    Utmost,
}

/// Frames that compaction has dealt with are told apart by stating no size to zstd.
pub(crate) fn is_compacted(zstd_header: &[u8]) -> bool {
    matches!(zstd::zstd_safe::get_frame_content_size(zstd_header), Ok(None))
}

fn compress(payload: &[u8], effort: Effort, is_compacted: bool) -> io::Result<Vec<u8>> {
    thread_local! {
        static CONTEXT: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    }
    // Zero leaves a parameter to the level.
    let (level, hash_log, min_match) = match effort {
        Effort::Normal => (3, 0, 0),
        Effort::Hurried if payload.len() > SMALL_FRAME_BYTES => (1, 15, 5),
        Effort::Hurried => (1, 0, 0),
        Effort::Utmost => (19, 0, 0),
    };
    let parameters = [
        CParameter::CompressionLevel(level),
        CParameter::HashLog(hash_log),
        CParameter::MinMatch(min_match),
        CParameter::ContentSizeFlag(!is_compacted),
    ];
    CONTEXT.with_borrow_mut(|zstd| {
        parameters.into_iter().try_for_each(|one| zstd.set_parameter(one))?;
        zstd.compress(payload)
    })
}

/// An encoded frame, and its table.
pub type Sealed = (Vec<u8>, Vec<Slot>);

#[derive(Default)]
pub struct FrameBuilder {
    slots: Vec<Slot>,
    payload: Vec<u8>,
}

impl FrameBuilder {
    pub fn push(&mut self, id: ObjectId, kind: Kind, base: Option<ShortId>, stored: &[u8]) {
        let start = self.payload.len();
        self.payload.extend_from_slice(stored);
        self.slots.push(Slot { id, kind, base, span: start..self.payload.len() });
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn is_full(&self, target_bytes: usize) -> bool {
        self.payload.len() >= target_bytes || self.slots.len() >= MAX_OBJECTS
    }

    /// The builder is empty afterwards.
    pub fn seal(&mut self) -> io::Result<Sealed> {
        self.seal_with(Effort::Normal)
    }

    pub(super) fn seal_in_a_hurry(&mut self) -> io::Result<Sealed> {
        self.seal_with(Effort::Hurried)
    }

    /// As small as can be. It is read back, since it is to replace the only copy.
    pub(crate) fn seal_compacted(mut self) -> io::Result<Sealed> {
        let mut rewritten = self.payload.clone();
        calls::to_positions(&mut rewritten);
        let plain = compress(&self.payload, Effort::Normal, true)?;
        // Undoing the rewrite costs every reader, so it has to save a hundredth.
        let has_calls = compress(&rewritten, Effort::Normal, true)?.len() < plain.len() * 99 / 100;
        let compressed = match has_calls {
            true => compress(&rewritten, Effort::Utmost, true)?,
            false if plain.len() > self.payload.len() * 99 / 100 => plain,
            false => compress(&self.payload, Effort::Utmost, true)?,
        };
        let (frame, slots) = self.finish(&compressed, has_calls);
        match Frame::decode(&frame) {
            Ok(read) if read.payload == self.payload && read.slots == slots => Ok((frame, slots)),
            _ => Err(io::Error::other("it does not read back")),
        }
    }

    fn seal_with(&mut self, effort: Effort) -> io::Result<Sealed> {
        let has_calls =
            self.payload.len() > SMALL_FRAME_BYTES && calls::to_positions(&mut self.payload);
        let compressed = compress(&self.payload, effort, false)?;
        self.payload.clear();
        Ok(self.finish(&compressed, has_calls))
    }

    fn finish(&mut self, compressed: &[u8], has_calls: bool) -> Sealed {
        let mut table = Vec::new();
        for slot in &self.slots {
            table.put_id(slot.id);
            table.push(slot.kind as u8 | slot.base.map_or(0, |_| DELTA_FLAG));
            table.put_number(slot.span.len() as u64);
            table.extend(slot.base.iter().flatten());
        }
        let table_len = table.len() as u32 | if has_calls { CALLS_FLAG } else { 0 };
        let fields = [table_len, compressed.len() as u32, crc32c::crc32c(compressed)];
        let fields = fields.map(u32::to_le_bytes).concat();
        let head_crc = crc32c::crc32c_append(crc32c::crc32c(&fields), &table).to_le_bytes();
        let frame = [&MAGIC[..], &head_crc, &fields, &table, compressed].concat();
        (frame, std::mem::take(&mut self.slots))
    }
}

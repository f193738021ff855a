//! Rewriting a damaged log from the records that can still be read.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::layout::Layout;
use super::log::{self, Address, HEAD_LEN, MARK, Position, TAIL_LEN};
use super::segment::{self, FULL_BYTES};
use super::{Intent, Logged, Operation, OperationHash};
use crate::objects::Timestamp;
use crate::{ErrorKind, IoContext, Result};

/// The search for one wrong byte takes time quadratic in this.
const MAX_CORRECTED_BYTES: usize = 8 << 10;
/// A record whose number leaps further than this is not believed.
const MAX_GAP: u64 = 1 << 20;

pub(crate) struct Salvaged {
    pub end: Position,
    /// Operations that are gone. Empty ones hold their numbers.
    pub lost: u64,
}

/// Rewrites the log unless it is whole and has `known` operations. The damaged one is kept in
/// `damaged/`. `before_swap` must see that the index does not outlive the old log.
pub(crate) fn mend(
    layout: &Layout,
    known: u64,
    before_swap: impl FnOnce() -> Result<()>,
) -> Result<Option<Salvaged>> {
    let replayed = log::replay(layout, Position::START, |_, _, _| Ok(()));
    match replayed.and_then(|end| log::check_end(layout, end, known)) {
        Err(error) if error.kind() == ErrorKind::Damaged => {}
        checked => return checked.map(|()| None),
    }
    let folder = layout.temporary();
    fs::create_dir(&folder).context("create", &folder)?;
    let mut new = NewLog { layout, folder, segment: Vec::new(), end: Position::START, lost: 0 };
    let (mut previous, mut ends_in_damage) = (Position::START.hash, false);
    for segment in segment::list(layout)? {
        let bytes = segment::salvage(layout, segment)?;
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let found = next_record(rest, previous, new.end.number + 1);
            ends_in_damage = found.is_none();
            let Some((logged, len)) = found else { break };
            (previous, rest) = (logged.hash, &rest[len..]);
            let number = logged.operation.number;
            if (1..MAX_GAP).contains(&number.saturating_sub(new.end.number)) {
                new.pad_to(number - 1)?;
                new.push(logged.operation)?;
            }
        }
    }
    new.pad_to(if known > 0 { known } else { new.end.number + u64::from(ends_in_damage) })?;
    new.close_segment()?;
    layout.disk.sync_dir(&new.folder).context("sync", &new.folder)?;
    before_swap()?;
    swap(layout, &new.folder)?;
    Ok(Some(Salvaged { end: new.end, lost: new.lost }))
}

fn swap(layout: &Layout, new: &Path) -> Result<()> {
    let (log, kept) = (layout.root.join("log"), layout.root.join("damaged"));
    renameat_with(CWD, new, CWD, &log, RenameFlags::EXCHANGE).context("replace", &log)?;
    layout.disk.sync_dir(&layout.root).context("sync", &layout.root)?;
    let Timestamp { seconds, nanos } = Timestamp::now();
    // The repair stands whether or not the evidence can be kept.
    let _ = fs::create_dir_all(&kept)
        .and_then(|()| fs::rename(new, kept.join(format!("log-{seconds}.{nanos:09}"))));
    Ok(())
}

/// The first record in `bytes` that can be had, and where it ends. `number` should come next.
pub(crate) fn next_record(
    bytes: &[u8],
    previous: OperationHash,
    number: u64,
) -> Option<(Logged, usize)> {
    let parse = |bytes: &[u8]| log::parse(bytes, Some(previous)).ok();
    let corrected = || parse(&log::record(previous, &correct(bytes, previous)?).0);
    // The first record after a gap has no hash before it to be checked against.
    let after_gap = |start: usize| {
        let (logged, len) = log::parse(&bytes[start..], None).ok()?;
        (logged.operation.number > number).then_some((logged, start + len))
    };
    let found = parse(bytes).or_else(corrected).filter(|(_, len)| *len <= bytes.len());
    found.or_else(|| (0..bytes.len()).filter(|start| bytes[*start] == MARK).find_map(after_gap))
}

/// The payload of a record with one wrong byte, which its hash proves right.
fn correct(bytes: &[u8], previous: OperationHash) -> Option<Vec<u8>> {
    let (mut len, check) = (bytes.get(1..5)?.to_vec(), bytes.get(5..HEAD_LEN)?);
    vary(&mut len, |len| crc32c::crc32c(len).to_le_bytes() == check);
    let len = u32::from_le_bytes(len.try_into().ok()?) as usize;
    let (payload, hash) = bytes.get(HEAD_LEN..HEAD_LEN + len + TAIL_LEN - 1)?.split_at(len);
    let mut payload = payload.to_vec();
    let wrong = log::chain(previous, &payload).0.iter().zip(hash).filter(|(a, b)| a != b).count();
    let is_right = |payload: &[u8]| log::chain(previous, payload).0 == hash;
    (wrong <= 1 || len <= MAX_CORRECTED_BYTES && vary(&mut payload, is_right)).then_some(payload)
}

/// Changes at most one byte so that `is_right` holds, if that can be done.
fn vary(bytes: &mut [u8], is_right: impl Fn(&[u8]) -> bool) -> bool {
    // Flipped bits are likeliest.
    let mut masks: Vec<u8> = (1..=u8::MAX).collect();
    masks.sort_by_key(|mask| mask.count_ones() % 8);
    is_right(bytes)
        || masks.into_iter().any(|mask| {
            (0..bytes.len()).any(|at| {
                bytes[at] ^= mask;
                let found = is_right(bytes);
                bytes[at] ^= if found { 0 } else { mask };
                found
            })
        })
}

struct NewLog<'a> {
    layout: &'a Layout,
    folder: PathBuf,
    segment: Vec<u8>,
    end: Position,
    lost: u64,
}

impl NewLog<'_> {
    fn pad_to(&mut self, number: u64) -> Result<()> {
        while self.end.number < number {
            self.lost += 1;
            self.push(Operation {
                number: self.end.number + 1,
                time: Timestamp::now(),
                actor: "sbx".into(),
                intent: Intent::new("lost", None, "an operation that damage destroyed"),
                pack: self.end.pack,
                changes: Vec::new(),
            })?;
        }
        Ok(())
    }

    fn push(&mut self, operation: Operation) -> Result<()> {
        if self.end.next.offset >= FULL_BYTES {
            self.close_segment()?;
            self.end.next = Address { segment: operation.number, offset: 0 };
        }
        let (record, hash) = log::record(self.end.hash, &super::records::encode(&operation)?);
        self.segment.extend_from_slice(&record);
        self.end = Position::after(self.end.next, record.len(), &Logged { operation, hash });
        Ok(())
    }

    fn close_segment(&mut self) -> Result<()> {
        let (disk, path) =
            (&self.layout.disk, self.folder.join(segment::name(self.end.next.segment)));
        let bytes = std::mem::take(&mut self.segment);
        let write =
            |file| disk.write(&file, &path, 0, &bytes).and_then(|()| disk.sync(&file, &path));
        disk.open(&path).and_then(write).context("write", &path)
    }
}

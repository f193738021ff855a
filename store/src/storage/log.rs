//! The operation log: hash-chained records, appended to numbered segments.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::segment::{self, FULL_BYTES, Segment};
use super::{Logged, Operation, OperationHash};
use crate::objects::codec::{Decoded, Decoder, Malformed, ensure};
use crate::{Error, IoContext, Result};

const MAX_PAYLOAD_BYTES: usize = 256 << 20;
/// A record starts and ends with this, so no sector of a whole one is likely to be all zeros.
pub(super) const MARK: u8 = 0xb5;
pub(super) const HEAD_LEN: usize = 9;
pub(super) const TAIL_LEN: usize = 33;
const SECTOR: u64 = 512;
/// Enough for a few readers that each walk the log.
const UNSEALED_SEGMENTS: usize = 4;

/// Where a record starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    /// The number of the segment's first operation.
    pub segment: u64,
    pub offset: u64,
}

/// The point just after operation `number`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub next: Address,
    pub number: u64,
    pub hash: OperationHash,
    pub pack: u64,
}

impl Position {
    pub const START: Self = Self {
        next: Address { segment: 1, offset: 0 },
        number: 0,
        hash: OperationHash([0; 32]),
        pack: 0,
    };

    pub(super) fn after(at: Address, len: usize, logged: &Logged) -> Self {
        let Operation { number, pack, .. } = logged.operation;
        let next = Address { offset: at.offset + len as u64, ..at };
        Self { next, number, hash: logged.hash, pack }
    }
}

pub(super) fn chain(previous: OperationHash, payload: &[u8]) -> OperationHash {
    let mut hasher = blake3::Hasher::new_keyed(b"sbx operation log...............");
    OperationHash(*hasher.update(&previous.0).update(payload).finalize().as_bytes())
}

/// The record for `payload` after the hash `previous`, and its own hash.
pub(crate) fn record(previous: OperationHash, payload: &[u8]) -> (Vec<u8>, OperationHash) {
    let hash = chain(previous, payload);
    let len = (payload.len() as u32).to_le_bytes();
    let check = crc32c::crc32c(&len).to_le_bytes();
    ([&[MARK][..], &len, &check, payload, &hash.0, &[MARK]].concat(), hash)
}

/// Fails if a replay that stopped at `end` lacks operations that are known to have been logged.
pub(crate) fn check_end(layout: &Layout, end: Position, known: u64) -> Result<()> {
    if end.number >= known {
        return Ok(());
    }
    let Address { segment, offset } = end.next;
    Err(Error::DamagedFile {
        path: segment::path(layout, segment),
        offset,
        reason: "the log is cut short",
    })
}

/// The whole record's length, from its head.
fn record_len(bytes: &[u8]) -> Decoded<usize> {
    let mut input = Decoder(bytes);
    let (mark, len, check) = (input.byte()?, input.array::<4>()?, input.array()?);
    let intact = mark == MARK && crc32c::crc32c(&len) == u32::from_le_bytes(check);
    let len = u32::from_le_bytes(len) as usize;
    ensure(intact && len <= MAX_PAYLOAD_BYTES, "a record's length fails its checksum")?;
    Ok(HEAD_LEN + len + TAIL_LEN)
}

/// The record that `bytes` start with, and its length. `previous` checks the chain.
pub(crate) fn parse(bytes: &[u8], previous: Option<OperationHash>) -> Decoded<(Logged, usize)> {
    let len = record_len(bytes)?;
    let mut input = Decoder(&Decoder(bytes).take(len)?[HEAD_LEN..]);
    let payload = input.take(len - HEAD_LEN - TAIL_LEN)?;
    let hash = OperationHash(input.array()?);
    let chained = previous.is_none_or(|previous| chain(previous, payload) == hash);
    ensure(input.byte()? == MARK && chained, "a record breaks the hash chain")?;
    let operation =
        super::records::decode("log", payload).map_err(|_| Malformed("a record is malformed"))?;
    Ok((Logged { operation, hash }, len))
}

/// Whether `rest`, a bad record at `offset` and all after it, is an append that a crash cut:
/// one record that lacks its end, or has sectors that were never written.
fn is_torn(rest: &[u8], offset: u64) -> bool {
    if (1..rest.len()).any(|start| rest[start] == MARK && parse(&rest[start..], None).is_ok()) {
        return false;
    }
    let (first, later) = rest.split_at(rest.len().min((SECTOR - offset % SECTOR) as usize));
    let mut sectors = std::iter::once(first).chain(later.chunks(SECTOR as usize));
    rest.len() < record_len(rest).unwrap_or(HEAD_LEN)
        || sectors.any(|sector| sector.iter().all(|byte| *byte == 0))
}

/// Visits every operation after `from`, checking the chain, and returns the end.
pub(crate) fn replay(
    layout: &Layout,
    from: Position,
    mut visit: impl FnMut(Address, &Logged, Position) -> Result<()>,
) -> Result<Position> {
    let mut end = from;
    let mut at = from.next;
    loop {
        let path = segment::path(layout, at.segment);
        let damage = |offset, reason| Error::DamagedFile { path: path.clone(), offset, reason };
        let bytes = match Segment::open(&path) {
            Ok(segment) if matches!(&*segment, Segment::Sealed(sealed) if !sealed.is_intact) => {
                return Err(damage(0, "a block of the sealed segment fails its checksum"));
            }
            Ok(segment) => segment
                .read(at.offset, usize::MAX)
                .context("read", &path)?
                .ok_or_else(|| damage(at.offset, "the log is cut short"))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(error).context("open", path);
            }
            Err(_) if at.offset > 0 || has_later(layout, at.segment)? => {
                return Err(damage(0, "the segment is missing"));
            }
            Err(_) => return Ok(end),
        };
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let (logged, len) = match parse(rest, Some(end.hash)) {
                Ok(record) => record,
                Err(_) if is_torn(rest, at.offset) && !has_later(layout, at.segment)? => {
                    return Ok(end);
                }
                Err(Malformed(reason)) => return Err(damage(at.offset, reason)),
            };
            end = Position::after(at, len, &logged);
            visit(at, &logged, end)?;
            (at, rest) = (end.next, &rest[len..]);
        }
        if at.offset < FULL_BYTES {
            return match has_later(layout, at.segment)? {
                true => Err(damage(at.offset, "the segment is cut short")),
                false => Ok(end),
            };
        }
        at = Address { segment: end.number + 1, offset: 0 };
    }
}

fn has_later(layout: &Layout, segment: u64) -> Result<bool> {
    Ok(segment::list(layout)?.last().is_some_and(|last| *last > segment))
}

/// Syncs the newest segment and the list of packs, which a killed writer may not have got to.
pub(crate) fn sync_found(layout: &Layout) -> Result<()> {
    let (disk, packs) = (&layout.disk, layout.root.join("packs"));
    disk.sync_dir(&packs).context("sync", packs)?;
    let Some(newest) = segment::list(layout)?.pop() else { return Ok(()) };
    let path = segment::path(layout, newest);
    disk.open(&path).and_then(|file| disk.sync(&file, &path)).context("sync", &path)
}

/// Reads single operations.
pub(super) struct Reader {
    layout: Arc<Layout>,
    /// The sealed segments that were opened last, newest first.
    unsealed: Mutex<VecDeque<(u64, Arc<Segment>)>>,
}

impl Reader {
    pub fn new(layout: Arc<Layout>) -> Self {
        Self { layout, unsealed: Mutex::default() }
    }

    /// For when the log has been rewritten.
    pub fn forget(&self) {
        self.unsealed.lock().clear();
    }

    /// Steps from operation `first`, which is `at` and follows the hash `previous`, to operation
    /// `wanted`, and checks that against the hash before it.
    pub fn read(
        &self,
        (first, mut at, mut previous): (u64, Address, OperationHash),
        wanted: u64,
    ) -> Result<Logged> {
        let mut segment = self.open(at)?;
        for number in first..wanted {
            let len = self.record_len(&segment, at)?;
            at.offset += len as u64;
            if number + 1 == wanted {
                let tail = Address { offset: at.offset - TAIL_LEN as u64, ..at };
                let hash = Decoder(&self.bytes(&segment, tail, TAIL_LEN)?).array();
                previous = OperationHash(hash.map_err(|reason| self.damage(tail, reason))?);
            }
            if at.offset >= FULL_BYTES {
                at = Address { segment: number + 1, offset: 0 };
                segment = self.open(at)?;
            }
        }
        let record = self.bytes(&segment, at, self.record_len(&segment, at)?)?;
        let parsed = parse(&record, Some(previous)).and_then(|(logged, _)| {
            ensure(logged.operation.number == wanted, "a record is out of place").map(|()| logged)
        });
        parsed.map_err(|reason| self.damage(at, reason))
    }

    fn open(&self, at: Address) -> Result<Arc<Segment>> {
        if let Some((_, known)) = self.unsealed.lock().iter().find(|(of, _)| *of == at.segment) {
            return Ok(Arc::clone(known));
        }
        let segment = Segment::open(&segment::path(&self.layout, at.segment))
            .map_err(|_| self.damage(at, Malformed("the segment cannot be opened")))?;
        if matches!(*segment, Segment::Sealed(_)) {
            let mut unsealed = self.unsealed.lock();
            unsealed.truncate(UNSEALED_SEGMENTS - 1);
            unsealed.push_front((at.segment, Arc::clone(&segment)));
        }
        Ok(segment)
    }

    fn record_len(&self, segment: &Segment, at: Address) -> Result<usize> {
        record_len(&self.bytes(segment, at, HEAD_LEN)?).map_err(|reason| self.damage(at, reason))
    }

    fn bytes(&self, segment: &Segment, at: Address, len: usize) -> Result<Vec<u8>> {
        let bytes = segment.read(at.offset, len).ok().flatten().filter(|bytes| bytes.len() == len);
        bytes.ok_or_else(|| self.damage(at, Malformed("a record cannot be read")))
    }

    fn damage(&self, Address { segment, offset }: Address, Malformed(reason): Malformed) -> Error {
        Error::DamagedFile { path: segment::path(&self.layout, segment), offset, reason }
    }
}

/// The writing end of the log.
pub(crate) struct Appender {
    layout: Arc<Layout>,
    pub end: Position,
    open: Option<(u64, File)>,
    /// Whether this process has synced what it found; its writer may have been killed first.
    synced: bool,
    unusable: bool,
}

impl Appender {
    pub fn new(layout: Arc<Layout>, end: Position) -> Self {
        Self { layout, end, open: None, synced: false, unusable: false }
    }

    /// Returns once `operation` is durable. After a failure the log is as it was.
    pub fn append(&mut self, operation: Operation) -> Result<(Address, Logged)> {
        if self.unusable {
            return Err(Error::LogUnusable);
        }
        let payload = super::records::encode(&operation)?;
        if payload.len() > MAX_PAYLOAD_BYTES {
            return Err(Error::limit("the size in bytes of one operation", MAX_PAYLOAD_BYTES));
        }
        let (record, hash) = record(self.end.hash, &payload);
        let mut at = self.end.next;
        if at.offset >= FULL_BYTES {
            self.sync()?;
            at = Address { segment: operation.number, offset: 0 };
        }
        let path = segment::path(&self.layout, at.segment);
        let file = self.take_segment(at).context("open", &path)?;
        let disk = &self.layout.disk;
        if let Err(error) =
            disk.write(&file, &path, at.offset, &record).and_then(|()| disk.sync(&file, &path))
        {
            self.unusable = disk
                .truncate(&file, &path, at.offset)
                .and_then(|()| disk.sync(&file, &path))
                .is_err();
            return Err(error).context("write", path);
        }
        let logged = Logged { operation, hash };
        self.end = Position::after(at, record.len(), &logged);
        self.open = Some((at.segment, file));
        self.synced = true;
        Ok((at, logged))
    }

    /// Makes sure that everything up to the end is durable.
    pub fn sync(&mut self) -> Result<()> {
        if !self.synced && self.end.number > 0 {
            let path = segment::path(&self.layout, self.end.next.segment);
            let disk = &self.layout.disk;
            disk.open(&path).and_then(|file| disk.sync(&file, &path)).context("sync", &path)?;
            self.synced = true;
        }
        Ok(())
    }

    fn take_segment(&mut self, at: Address) -> io::Result<File> {
        if let Some((_, file)) = self.open.take().filter(|(segment, _)| *segment == at.segment) {
            return Ok(file);
        }
        let (disk, path) = (&self.layout.disk, segment::path(&self.layout, at.segment));
        let file = disk.open(&path)?;
        if at.offset == 0 {
            disk.sync_dir(&self.layout.root.join("log"))?;
        }
        // Drop a torn record for good, or its remains could mix with the next one's.
        if file.metadata()?.len() > at.offset {
            disk.truncate(&file, &path, at.offset)?;
            disk.sync(&file, &path)?;
        }
        Ok(file)
    }
}

//! The operation log: hash-chained records, appended to numbered segments.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::{Logged, Operation, OperationHash};
use crate::objects::codec::{Decoded, Decoder, Malformed, ensure};
use crate::{Error, IoContext, Result};

pub(super) const SEGMENT_BYTES: u64 = 8 << 20;
const MAX_PAYLOAD_BYTES: usize = 256 << 20;
/// A record starts and ends with this, so no sector of a whole one is likely to be all zeros.
pub(super) const MARK: u8 = 0xb5;
pub(super) const HEAD_LEN: usize = 9;
pub(super) const TAIL_LEN: usize = 33;
const SECTOR: u64 = 512;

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

pub(super) fn segment_name(segment: u64) -> String {
    format!("{segment:012}.log")
}

pub(crate) fn segment_path(layout: &Layout, segment: u64) -> PathBuf {
    layout.root.join("log").join(segment_name(segment))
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
        path: segment_path(layout, segment),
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
        let path = segment_path(layout, at.segment);
        let damage = |offset, reason| Error::DamagedFile { path: path.clone(), offset, reason };
        let mut bytes = Vec::new();
        match File::open(&path) {
            Ok(mut file) => {
                if file.metadata().context("read", &path)?.len() < at.offset {
                    return Err(damage(at.offset, "the log is cut short"));
                }
                file.seek(SeekFrom::Start(at.offset))
                    .and_then(|_| file.read_to_end(&mut bytes))
                    .context("read", &path)?;
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(error).context("open", path);
            }
            Err(_) if at.offset > 0 || has_later(layout, at.segment)? => {
                return Err(damage(0, "the segment is missing"));
            }
            Err(_) => return Ok(end),
        }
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
        if at.offset < SEGMENT_BYTES {
            return match has_later(layout, at.segment)? {
                true => Err(damage(at.offset, "the segment is cut short")),
                false => Ok(end),
            };
        }
        at = Address { segment: end.number + 1, offset: 0 };
    }
}

fn has_later(layout: &Layout, segment: u64) -> Result<bool> {
    Ok(layout.numbered("log", ".log")?.last().is_some_and(|last| *last > segment))
}

/// Syncs the newest segment and the list of packs, which a killed writer may not have got to.
pub(crate) fn sync_found(layout: &Layout) -> Result<()> {
    let (disk, packs) = (&layout.disk, layout.root.join("packs"));
    disk.sync_dir(&packs).context("sync", packs)?;
    let Some(newest) = layout.numbered("log", ".log")?.pop() else { return Ok(()) };
    let path = segment_path(layout, newest);
    disk.open(&path).and_then(|file| disk.sync(&file, &path)).context("sync", &path)
}

/// Reads one record, and checks it against the hash before it.
pub(crate) fn read(layout: &Layout, at: Address, previous: OperationHash) -> Result<Logged> {
    let path = segment_path(layout, at.segment);
    let damage =
        |Malformed(reason)| Error::DamagedFile { path: path.clone(), offset: at.offset, reason };
    let file = File::open(&path).map_err(|_| damage(Malformed("the segment cannot be opened")))?;
    let read = |len| {
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, at.offset)
            .map(|()| bytes)
            .map_err(|_| Malformed("a record cannot be read"))
    };
    let record = read(HEAD_LEN).and_then(|head| read(record_len(&head)?)).map_err(damage)?;
    parse(&record, Some(previous)).map(|(logged, _)| logged).map_err(damage)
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
        if at.offset >= SEGMENT_BYTES {
            self.sync()?;
            at = Address { segment: operation.number, offset: 0 };
        }
        let path = segment_path(&self.layout, at.segment);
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
            let path = segment_path(&self.layout, self.end.next.segment);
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
        let (disk, path) = (&self.layout.disk, segment_path(&self.layout, at.segment));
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

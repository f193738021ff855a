//! The pages written to a disk between two seals.
//!
//! ```text
//! | a sparse copy of the disk, in whole pages | Boot | Dirty | Dirty | Synced | Dirty | ...
//! ```
//!
//! A `Dirty` record follows its data at once, so a killed holder loses nothing. After a power cut
//! a record may have reached the disk without its data, so under another boot only the records
//! that a `Synced` one vouches for count.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use sbx_store::{Error, IoContext, Result};

use super::runs::Runs;

const RECORD_BYTES: usize = 32;

/// Zero where the kernel does not tell, which matches no layer.
static BOOT: LazyLock<u128> = LazyLock::new(|| {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u128::from_str_radix(&id.trim().replace('-', ""), 16).unwrap_or(0)
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record {
    Boot(u128),
    /// Bytes of the disk, in whole pages.
    Dirty(Range<u64>),
    /// This many records, and their data, are durable.
    Synced(u64),
}

impl Record {
    pub fn encode(&self) -> [u8; RECORD_BYTES] {
        let (kind, value) = match self {
            Self::Boot(id) => (1, *id),
            Self::Dirty(range) => (2, u128::from(range.end) << 64 | u128::from(range.start)),
            Self::Synced(count) => (3, u128::from(*count)),
        };
        let mut bytes = [0; RECORD_BYTES];
        bytes[..16].copy_from_slice(&value.to_le_bytes());
        bytes[16] = kind;
        let checksum = crc32c::crc32c(&bytes[..28]);
        bytes[28..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        let value = u128::from_le_bytes(*bytes.first_chunk()?);
        let record = match bytes[16] {
            1 => Self::Boot(value),
            2 => Self::Dirty(value as u64..(value >> 64) as u64),
            _ => Self::Synced(value as u64),
        };
        (record.encode() == *bytes).then_some(record)
    }
}

pub(super) struct Layer {
    pub number: u64,
    pub path: PathBuf,
    /// How many need it to stay as it is.
    pub seals: AtomicUsize,
    file: File,
    /// Where the records start.
    data_bytes: u64,
    journal: Mutex<Journal>,
}

#[derive(Default)]
struct Journal {
    dirty: Runs,
    records: u64,
    has_unsynced_data: bool,
    has_unsynced_records: bool,
}

impl Layer {
    pub fn create(path: PathBuf, number: u64, data_bytes: u64) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&path);
        let file = file.context("create", &path)?;
        let (seals, journal) = Default::default();
        let layer = Self { number, path, seals, file, data_bytes, journal };
        layer.append(&mut layer.journal.lock(), &Record::Boot(*BOOT))?;
        Ok(layer)
    }

    pub fn open(path: PathBuf, number: u64, data_bytes: u64) -> Result<Self> {
        let file = File::options().read(true).write(true).open(&path).context("open", &path)?;
        let len = file.metadata().context("read", &path)?.len();
        let mut bytes = vec![0; len.saturating_sub(data_bytes) as usize];
        file.read_exact_at(&mut bytes, data_bytes).context("read", &path)?;
        let records: Vec<_> = bytes.as_chunks().0.iter().map(Record::decode).collect();
        let vouched = |record: &Record| {
            if let Record::Synced(count) = record { *count } else { 0 }
        };
        let synced = records.iter().flatten().map(vouched).max().unwrap_or(0) as usize;
        let is_same_boot = *BOOT != 0 && records.first() == Some(&Some(Record::Boot(*BOOT)));
        let trusted = if is_same_boot { records.len() } else { synced };

        let mut journal = Journal {
            records: records.len() as u64,
            has_unsynced_data: is_same_boot,
            has_unsynced_records: is_same_boot,
            ..Journal::default()
        };
        for at in 0..trusted {
            match records.get(at).cloned().flatten() {
                Some(Record::Dirty(range)) if !range.is_empty() && range.end <= data_bytes => {
                    journal.dirty.insert(range);
                }
                Some(Record::Boot(_) | Record::Synced(_)) => {}
                _ => {
                    let offset = data_bytes + (at * RECORD_BYTES) as u64;
                    let reason = "its list of written blocks fails its checksum";
                    return Err(Error::DamagedFile { path, offset, reason });
                }
            }
        }
        // One more `Synced` record would vouch for those that were just passed over.
        let seals = AtomicUsize::new(usize::from(!is_same_boot));
        Ok(Self { number, path, seals, file, data_bytes, journal: Mutex::new(journal) })
    }

    pub fn is_sealed(&self) -> bool {
        self.seals.load(SeqCst) > 0
    }

    pub fn with_dirty<T>(&self, look: impl FnOnce(&Runs) -> T) -> T {
        look(&self.journal.lock().dirty)
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.file.read_exact_at(buffer, offset).context("read", &self.path)
    }

    /// `bytes` are whole pages, or lie in pages that are dirty already.
    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).context("write", &self.path)?;
        self.mark(offset..offset + bytes.len() as u64)
    }

    /// `range` is whole pages.
    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        const STEP: usize = 1 << 20;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match fallocate(&self.file, punch, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP) => range.clone().step_by(STEP).try_for_each(|offset| {
                self.write(&vec![0; STEP.min((range.end - offset) as usize)], offset)
            }),
            punched => punched.context("write", &self.path).and_then(|()| self.mark(range)),
        }
    }

    fn mark(&self, range: Range<u64>) -> Result<()> {
        let mut journal = self.journal.lock();
        journal.has_unsynced_data = true;
        if !journal.dirty.covers(&range) {
            self.append(&mut journal, &Record::Dirty(range.clone()))?;
            journal.has_unsynced_records = true;
            journal.dirty.insert(range);
        }
        Ok(())
    }

    fn append(&self, journal: &mut Journal, record: &Record) -> Result<()> {
        let offset = self.data_bytes + journal.records * RECORD_BYTES as u64;
        self.file.write_all_at(&record.encode(), offset).context("write", &self.path)?;
        journal.records += 1;
        Ok(())
    }

    /// Makes every write so far durable, while others go on. One caller at a time.
    pub fn sync(&self) -> Result<()> {
        let mut journal = self.journal.lock();
        let has_data = std::mem::take(&mut journal.has_unsynced_data);
        let new_count =
            std::mem::take(&mut journal.has_unsynced_records).then_some(journal.records);
        drop(journal);
        if has_data {
            self.file.sync_data().context("sync", &self.path)?;
        }
        let Some(count) = new_count else {
            return Ok(());
        };
        self.append(&mut self.journal.lock(), &Record::Synced(count))?;
        self.file.sync_data().context("sync", &self.path)
    }
}

//! All durable state that is not an object: typed tables, changed only by logged operations.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::index::{Batch, Cursors, Index};
use super::layout::Layout;
use super::log::{self, Address, Appender, Position, Reader};
use super::log_salvage::{self, Salvaged};
use super::packs::{NEWEST_KEY, Packs};
use super::{Intent, Logged, ObjectStore, Operation, OperationHash, RecordChange, segment};
use crate::objects::{ObjectId, Timestamp};
use crate::{Error, ErrorKind, Result, Task};

/// The index's key for the last operation that it covers.
const POSITION_KEY: &[u8; 1] = b"L";
/// Far above any record, and far below what overflows a stack.
const MAX_NESTING: usize = 32;
/// The commands that lead to free space, and so may use the reserve on a full disk.
const FREEING: [&str; 8] =
    ["gc", "prune", "purge", "repair", "branch", "tag", "repo rm", "workspace rm"];
/// The one table whose past values can be looked up by time.
const TRACKED_TABLE: &str = "ref";
/// The index has the address of one operation in this many. The others are reached from there.
const ADDRESS_SPACING: u64 = 32;

/// A named map from byte keys to `V`, which is stored as MessagePack with field names.
pub struct Table<V> {
    pub name: &'static str,
    value: PhantomData<fn() -> V>,
}

impl<V: DeserializeOwned> Table<V> {
    pub const fn new(name: &'static str) -> Self {
        Self { name, value: PhantomData }
    }

    pub fn decode(&self, bytes: &[u8]) -> Result<V> {
        decode(self.name, bytes)
    }
}

/// Joins the parts of a compound key. With an empty last part it is a prefix for listing.
pub fn key(parts: &[&[u8]]) -> Vec<u8> {
    parts.join(&0)
}

fn record_key(table: &str, key: &[u8]) -> Vec<u8> {
    [b"r", table.as_bytes(), b"\0", key].concat()
}

fn history_prefix(key: &[u8]) -> Vec<u8> {
    [b"h", key, b"\0"].concat()
}

/// Sorts later times first. Its value is the number of the operation that changed `key` then.
fn history_key(key: &[u8], time: Timestamp) -> Vec<u8> {
    let seconds = !(time.seconds as u64 ^ 1 << 63);
    [&history_prefix(key)[..], &seconds.to_be_bytes(), &(!time.nanos).to_be_bytes()].concat()
}

fn address_key(number: u64) -> Vec<u8> {
    [&b"a"[..], &number.to_be_bytes()].concat()
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(|error| Error::invalid("record", "", error))
}

pub(super) fn decode<V: DeserializeOwned>(table: &'static str, bytes: &[u8]) -> Result<V> {
    let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
    input.set_max_depth(MAX_NESTING);
    V::deserialize(&mut input)
        .map_err(|error| Error::DamagedRecord { table, reason: error.to_string() })
}

type RawPage = Vec<(Vec<u8>, Vec<u8>)>;

/// Reading records, outside a transaction or inside one.
pub trait Lookup {
    fn get_raw(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Up to `limit` records under `prefix`, in key order, from the key `start` on.
    fn page_raw(&self, table: &str, prefix: &[u8], start: &[u8], limit: usize) -> Result<RawPage>;

    fn get<V: DeserializeOwned>(&self, table: &Table<V>, key: &[u8]) -> Result<Option<V>> {
        self.get_raw(table.name, key)?.map(|bytes| table.decode(&bytes)).transpose()
    }

    fn page<V: DeserializeOwned>(
        &self,
        table: &Table<V>,
        prefix: &[u8],
        start: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, V)>> {
        let found = self.page_raw(table.name, prefix, start, limit)?;
        found.into_iter().map(|(key, value)| Ok((key, table.decode(&value)?))).collect()
    }

    fn list<V: DeserializeOwned>(
        &self,
        table: &Table<V>,
        prefix: &[u8],
    ) -> Result<Vec<(Vec<u8>, V)>> {
        self.page(table, prefix, prefix, usize::MAX)
    }
}

pub struct Records {
    layout: Arc<Layout>,
    index: Arc<Index>,
    objects: Arc<ObjectStore>,
    reader: Reader,
    appender: Mutex<Appender>,
    end: Mutex<Position>,
    appended: Condvar,
}

impl Records {
    /// Brings the index up to the end of the log.
    pub(crate) fn open(objects: Arc<ObjectStore>) -> Result<Self> {
        let (layout, index) = (Arc::clone(&objects.packs.layout), Arc::clone(&objects.packs.index));
        let covered = index.get(POSITION_KEY)?.map(|bytes| decode("log", &bytes)).transpose()?;
        let mut previous = covered.unwrap_or(Position::START);
        let end = log::replay(&layout, previous, |at, logged, end| {
            index.apply(index_entries(at, logged, previous.hash, end)?);
            previous = end;
            Ok(())
        })?;
        let appender = Mutex::new(Appender::new(Arc::clone(&layout), end));
        Ok(Self {
            reader: Reader::new(Arc::clone(&layout)),
            layout,
            index,
            objects,
            appender,
            end: Mutex::new(end),
            appended: Condvar::new(),
        })
    }

    /// Lets the index, which has caught up, rebuild itself from the packs and the log.
    pub(crate) fn guard_index(&self) -> Result<()> {
        let layout = Arc::clone(&self.layout);
        let refill = move |index: &Arc<Index>, cursors: &Cursors| {
            let covered = cursors.get(&POSITION_KEY[0]).map(|bytes| decode("log", bytes));
            let covered: Position = covered.transpose()?.unwrap_or(Position::START);
            let mut previous = Position::START;
            log::replay(&layout, previous, |at, logged, end| {
                // An append that is under way may yet fail.
                if end.number <= covered.number {
                    index.apply(index_entries(at, logged, previous.hash, end)?);
                    previous = end;
                }
                Ok(())
            })?;
            log::check_end(&layout, previous, covered.number)?;
            let packs = Packs::new(Arc::clone(&layout), Arc::clone(index));
            cursors.get(&NEWEST_KEY[0]).map_or(Ok(()), |cursor| packs.refill(cursor))
        };
        self.index.mend_with(&[POSITION_KEY, NEWEST_KEY], Box::new(refill))
    }

    /// Rewrites the log if it is damaged, and derives the index afresh.
    pub(crate) fn mend(&self) -> Result<Option<Salvaged>> {
        let mut appender = self.appender.lock();
        let salvaged =
            log_salvage::mend(&self.layout, appender.end.number, || self.index.abandon())?;
        if let Some(salvaged) = &salvaged {
            *appender = Appender::new(Arc::clone(&self.layout), salvaged.end);
            *self.end.lock() = salvaged.end;
            self.reader.forget();
        }
        self.index.rebuild().map(|()| salvaged)
    }

    /// Compresses the segments that are full. No repair may be running.
    pub(crate) fn seal_segments(&self, task: &Task) -> Result<()> {
        let open = self.end().next.segment;
        for full in segment::list(&self.layout)?.into_iter().take_while(|first| *first < open) {
            task.check()?;
            segment::seal(&self.layout, full)?;
        }
        Ok(())
    }

    pub(crate) fn end(&self) -> Position {
        *self.end.lock()
    }

    /// The number of the newest operation; 0 when there is none.
    pub fn newest(&self) -> u64 {
        self.end().number
    }

    /// Waits up to `timeout` for an operation after `number`, and returns the newest number.
    pub fn wait_after(&self, number: u64, timeout: Duration) -> u64 {
        let mut end = self.end.lock();
        self.appended.wait_while_for(&mut end, |end| end.number <= number, timeout);
        end.number
    }

    pub fn operation(&self, number: u64) -> Result<Option<Logged>> {
        (1..=self.newest()).contains(&number).then(|| self.read(number)).transpose()
    }

    fn read(&self, number: u64) -> Result<Logged> {
        let first = number - number.saturating_sub(1) % ADDRESS_SPACING;
        let address = self.index.get(&address_key(first))?;
        let address = address.ok_or_else(|| Error::Index(format!("it lacks operation {first}")))?;
        let (segment, offset, ObjectId(previous)) = decode("log", &address)?;
        let start = (first, Address { segment, offset }, OperationHash(previous));
        self.reader.read(start, number)
    }

    /// What the tracked table held for `key` at `time`, unless it dates from before the operation
    /// `oldest`.
    pub(crate) fn value_at<V: DeserializeOwned>(
        &self,
        key: &[u8],
        time: Timestamp,
        oldest: u64,
    ) -> Result<Option<V>> {
        let start = history_key(key, time);
        let Some((_, number)) = self.index.list(&history_prefix(key), &start, 1)?.pop() else {
            return Ok(None);
        };
        let number: u64 = decode("log", &number)?;
        if number < oldest {
            return Ok(None);
        }
        let mut changes = self.read(number)?.operation.changes.into_iter();
        let change = changes.find(|change| change.table == TRACKED_TABLE && change.key == key);
        change.and_then(|change| change.new).map(|new| decode(TRACKED_TABLE, &new)).transpose()
    }

    /// The operations after `number`, and after `time`, that changed `key` in the tracked table.
    /// The newest is first.
    pub(crate) fn changes_after(
        &self,
        key: &[u8],
        time: Option<Timestamp>,
        number: u64,
    ) -> Result<Vec<u64>> {
        let (prefix, end) = (history_prefix(key), time.map(|time| history_key(key, time)));
        let (mut start, mut found) = (prefix.clone(), Vec::new());
        loop {
            let page = self.index.list(&prefix, &start, found.len().clamp(4, 1024))?;
            let Some((last, _)) = page.last() else { return Ok(found) };
            start = [last, &[0][..]].concat();
            for (key, value) in &page {
                let changed = decode("log", value)?;
                if changed <= number || end.as_ref().is_some_and(|end| key >= end) {
                    return Ok(found);
                }
                found.push(changed);
            }
        }
    }

    /// Runs `change` alone, and logs what it did as one durable operation, unless that is nothing.
    pub fn transact<T>(
        &self,
        task: &Task,
        intent: Intent,
        change: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        let mut appender = self.appender.lock();
        let before = appender.end;
        let mut transaction = Transaction {
            records: self,
            writes: BTreeMap::new(),
            intent: Intent { request: task.request().map(Into::into), ..intent },
            number: before.number + 1,
            time: Timestamp::now(),
        };
        let result = change(&mut transaction)?;
        let Transaction { writes, intent, number, time, .. } = transaction;
        let mut changes = Vec::new();
        for ((table, key), new) in writes {
            let old = self.get_raw(&table, &key)?;
            if old != new {
                let (old, new) = (old.map(BString::from), new.map(BString::from));
                changes.push(RecordChange { table, key: key.into(), old, new });
            }
        }
        if changes.is_empty() {
            return appender.sync().map(|()| result);
        }
        task.check()?;
        let (actor, pack) = (task.actor().to_owned(), self.objects.packs.newest().0);
        let operation = Operation { number, time, actor, intent, pack, changes };
        let spare = FREEING.contains(&operation.intent.command.as_str()).then(|| operation.clone());
        let (at, logged) = match (appender.append(operation), spare) {
            (Err(error), Some(operation)) if error.kind() == ErrorKind::NoSpace => {
                self.layout.release_reserve(encode(&operation)?.len() as u64);
                appender.append(operation)?
            }
            (appended, _) => appended?,
        };
        self.index.apply(index_entries(at, &logged, before.hash, appender.end)?);
        *self.end.lock() = appender.end;
        self.appended.notify_all();
        Ok(result)
    }

    /// Makes sure that every record that can be read is durable.
    pub fn sync(&self) -> Result<()> {
        self.appender.lock().sync()
    }
}

fn index_entries(
    at: Address,
    logged: &Logged,
    previous: OperationHash,
    end: Position,
) -> Result<Batch> {
    let Operation { number, time, changes, .. } = &logged.operation;
    let mut batch = vec![(POSITION_KEY.into(), Some(encode(&end)?))];
    if number % ADDRESS_SPACING == 1 {
        let address = (at.segment, at.offset, ObjectId(previous.0));
        batch.push((address_key(*number), Some(encode(&address)?)));
    }
    for change in changes {
        if change.table == TRACKED_TABLE {
            batch.push((history_key(&change.key, *time), Some(encode(number)?)));
        }
        batch.push((record_key(&change.table, &change.key), change.new.clone().map(Vec::from)));
    }
    Ok(batch)
}

/// For what lies below [`Records`], and has only the index.
impl Lookup for Index {
    fn get_raw(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Index::get(self, &record_key(table, key))
    }

    fn page_raw(&self, table: &str, prefix: &[u8], start: &[u8], limit: usize) -> Result<RawPage> {
        let skip = record_key(table, b"").len();
        let found =
            Index::list(self, &record_key(table, prefix), &record_key(table, start), limit)?;
        Ok(found.into_iter().map(|(key, value)| (key[skip..].to_vec(), value)).collect())
    }
}

impl Lookup for Records {
    fn get_raw(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.index.get_raw(table, key)
    }

    fn page_raw(&self, table: &str, prefix: &[u8], start: &[u8], limit: usize) -> Result<RawPage> {
        self.index.page_raw(table, prefix, start, limit)
    }
}

/// An operation being put together. Reads see its own writes.
pub struct Transaction<'a> {
    records: &'a Records,
    writes: BTreeMap<(String, Vec<u8>), Option<Vec<u8>>>,
    pub intent: Intent,
    /// The number that the operation gets.
    pub number: u64,
    pub time: Timestamp,
}

impl Transaction<'_> {
    pub fn set<V: Serialize>(&mut self, table: &Table<V>, key: &[u8], value: &V) -> Result<()> {
        self.set_raw(table.name, key, Some(encode(value)?));
        Ok(())
    }

    pub fn remove<V>(&mut self, table: &Table<V>, key: &[u8]) {
        self.set_raw(table.name, key, None);
    }

    pub fn set_raw(&mut self, table: &str, key: &[u8], value: Option<Vec<u8>>) {
        self.writes.insert((table.to_owned(), key.to_vec()), value);
    }

    /// The keys of `table` that it has given a value.
    pub(crate) fn written<V>(&self, table: &Table<V>) -> impl Iterator<Item = &[u8]> {
        let writes =
            self.writes.iter().filter(|((of, _), value)| of == table.name && value.is_some());
        writes.map(|((_, key), _)| key.as_slice())
    }

    /// Whether any record differs from what it was.
    pub fn has_changes(&self) -> Result<bool> {
        for ((table, key), new) in &self.writes {
            if self.records.get_raw(table, key)? != *new {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Lookup for Transaction<'_> {
    fn get_raw(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.writes.get(&(table.to_owned(), key.to_vec())) {
            Some(value) => Ok(value.clone()),
            None => self.records.get_raw(table, key),
        }
    }

    fn page_raw(&self, table: &str, prefix: &[u8], start: &[u8], limit: usize) -> Result<RawPage> {
        let stored =
            self.records.page_raw(table, prefix, start, limit.saturating_add(self.writes.len()))?;
        let mut found: BTreeMap<_, _> = stored.into_iter().collect();
        let written = self.writes.range((table.to_owned(), start.max(prefix).to_vec())..);
        for ((_, key), value) in
            written.take_while(|((of, key), _)| of == table && key.starts_with(prefix))
        {
            match value {
                Some(value) => found.insert(key.clone(), value.clone()),
                None => found.remove(key),
            };
        }
        Ok(found.into_iter().take(limit).collect())
    }
}

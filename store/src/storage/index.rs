//! A sorted map that can be rebuilt: RocksDB, under a small tail held in memory.
//!
//! Opening RocksDB for writing costs several syncs. So recent changes stay in the tail, which each
//! start replays from the newest packs and operations, and RocksDB is opened read-only until the
//! tail is worth folding in. Packs and the log are its write-ahead log.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, RwLock};
use rocksdb::{DB, Direction, IteratorMode, WriteBatch};

use crate::{Error, IoContext, Result};

const TAIL_ENTRIES: usize = 4096;
const TAIL_BATCHES: usize = 64;
/// Left in the index's folder when it proves damaged, so that the next start rebuilds it.
const DAMAGE_MARK: &str = "DAMAGED";

/// Keys to set, or with `None` to delete, all at once.
pub(crate) type Batch = Vec<(Vec<u8>, Option<Vec<u8>>)>;

pub(crate) struct Index {
    path: PathBuf,
    state: RwLock<State>,
    /// Counts the batches in the tail, and lets one writer in at a time.
    batches: Mutex<usize>,
    before_writing: Box<dyn Fn() -> Result<()> + Send + Sync>,
}

#[derive(Default)]
struct State {
    /// Absent until the first fold.
    db: Option<DB>,
    writable: bool,
    tail: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
}

fn options() -> rocksdb::Options {
    let mut table = rocksdb::BlockBasedOptions::default();
    table.set_bloom_filter(10.0, false);
    // Partitioned, so that opening reads and holds little however large the index is.
    table.set_index_type(rocksdb::BlockBasedIndexType::TwoLevelIndexSearch);
    table.set_partition_filters(true);
    table.set_block_cache(&rocksdb::Cache::new_lru_cache(32 << 20));
    let mut options = rocksdb::Options::default();
    options.set_block_based_table_factory(&table);
    options.create_if_missing(true);
    options.set_compression_type(rocksdb::DBCompressionType::None);
    options.set_write_buffer_size(16 << 20);
    options.set_level_zero_file_num_compaction_trigger(6);
    options.set_max_bytes_for_level_base(64 << 20);
    options.set_max_file_opening_threads(1);
    options.set_max_open_files(512);
    options.set_manifest_preallocation_size(0);
    options.set_log_level(rocksdb::LogLevel::Header);
    options.set_keep_log_file_num(1);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    options
}

impl Index {
    /// An index that is missing or unreadable opens empty, for its owner to fill again.
    /// `before_writing` makes what was replayed durable, so that the index never outlasts it.
    pub fn open(
        path: &Path,
        before_writing: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let usable = path.join("CURRENT").exists() && !path.join(DAMAGE_MARK).exists();
        let db = usable.then(|| DB::open_for_read_only(&options(), path, false).ok()).flatten();
        let is_empty = db.is_none();
        let state = RwLock::new(State { db, ..State::default() });
        let index = Self {
            path: path.into(),
            state,
            batches: Mutex::new(0),
            before_writing: Box::new(before_writing),
        };
        if is_empty {
            index.clear()?;
        }
        Ok(index)
    }

    pub fn clear(&self) -> Result<()> {
        let mut batches = self.batches.lock();
        *batches = 0;
        *self.state.write() = State::default();
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.context("remove", &self.path),
        }
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let state = self.state.read_recursive();
        match (state.tail.get(key), &state.db) {
            (Some(value), _) => Ok(value.clone()),
            (None, Some(db)) => db.get(key).map_err(|error| self.failure(error)),
            (None, None) => Ok(None),
        }
    }

    /// Up to `limit` entries under `prefix`, in order, from the key `start` on.
    pub fn list(
        &self,
        prefix: &[u8],
        start: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let start = start.max(prefix);
        let state = self.state.read_recursive();
        let tail = state.tail.range::<[u8], _>((Bound::Included(start), Bound::Unbounded));
        let tail = tail.take_while(|(key, _)| key.starts_with(prefix));
        let mut found: Vec<_> = tail
            .filter_map(|(key, value)| Some((key.clone(), value.clone()?)))
            .take(limit)
            .collect();
        let enough = found.len().saturating_add(limit);
        for item in state
            .db
            .iter()
            .flat_map(|db| db.iterator(IteratorMode::From(start, Direction::Forward)))
        {
            let (key, value) = item.map_err(|error| self.failure(error))?;
            if !key.starts_with(prefix) || found.len() == enough {
                break;
            }
            if !state.tail.contains_key(&*key) {
                found.push((key.into(), value.into()));
            }
        }
        found.sort();
        found.truncate(limit);
        Ok(found)
    }

    /// Cannot fail: what RocksDB will not take, on a full disk say, stays in the tail.
    pub fn apply(&self, batch: Batch) {
        let mut batches = self.batches.lock();
        *batches += 1;
        let tail_len = {
            let mut state = self.state.write();
            state.tail.extend(batch);
            state.tail.len()
        };
        if tail_len >= TAIL_ENTRIES || *batches >= TAIL_BATCHES {
            *batches = 0;
            if let Err(error) = self.fold() {
                tracing::warn!(%error, "the index stays in memory for now");
            }
        }
    }

    /// Makes every change so far durable, for those that no replay would bring back.
    pub fn sync(&self) -> Result<()> {
        let mut batches = self.batches.lock();
        *batches = 0;
        self.fold()?;
        self.state.read().db.iter().try_for_each(DB::flush).map_err(|error| self.failure(error))
    }

    fn fold(&self) -> Result<()> {
        if !self.state.read().writable {
            self.reopen_for_writing()?;
        }
        let state = self.state.read();
        let mut batch = WriteBatch::default();
        for (key, value) in &state.tail {
            match value {
                Some(value) => batch.put(key, value),
                None => batch.delete(key),
            }
        }
        let written = state.db.as_ref().map_or(Ok(()), |db| db.write_without_wal(batch));
        drop(state);
        written.map_err(|error| self.failure(error))?;
        let folded = std::mem::take(&mut self.state.write().tail);
        drop(folded);
        Ok(())
    }

    fn reopen_for_writing(&self) -> Result<()> {
        (self.before_writing)()?;
        let mut state = self.state.write();
        state.db = Some(DB::open(&options(), &self.path).map_err(|error| self.failure(error))?);
        state.writable = true;
        Ok(())
    }

    fn failure(&self, error: rocksdb::Error) -> Error {
        if error.kind() == rocksdb::ErrorKind::Corruption || error.as_ref().contains("No such file")
        {
            let _ = fs::write(self.path.join(DAMAGE_MARK), "");
        }
        Error::Index(error.into_string())
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        if !self.state.get_mut().writable {
            return;
        }
        // Whatever fails here is replayed at the next start. Waiting for compaction keeps a run of
        // short commands from piling up files.
        if self.sync().is_ok()
            && let Some(db) = &self.state.get_mut().db
        {
            let _ = db.wait_for_compact(&rocksdb::WaitForCompactOptions::default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_as_a_sorted_map_across_folds() {
        let dir = tempfile::tempdir().unwrap();
        let index = Index::open(&dir.path().join("index"), || Ok(())).unwrap();
        let mut model = BTreeMap::new();
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..400 {
            let key = vec![random.u8(0..3), random.u8(0..12)];
            let value = (random.u8(0..3) > 0).then(|| vec![random.u8(..)]);
            match &value {
                Some(value) => model.insert(key.clone(), value.clone()),
                None => model.remove(&key),
            };
            index.apply(vec![(key.clone(), value.clone())]);
            assert_eq!(index.get(&key).unwrap(), value);
            let limit = random.usize(1..8);
            let expected = model.range(key.clone()..).filter(|(found, _)| found[0] == key[0]);
            let expected: Vec<_> =
                expected.take(limit).map(|(k, v)| (k.clone(), v.clone())).collect();
            assert_eq!(index.list(&key[..1], &key, limit).unwrap(), expected);
        }
        assert!(index.state.read().writable);
    }
}

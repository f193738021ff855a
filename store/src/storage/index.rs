//! A sorted map that can be rebuilt: RocksDB, under a small tail held in memory.
//!
//! Opening RocksDB for writing costs several syncs. So recent changes stay in the tail, which each
//! start replays from the newest packs and operations, and RocksDB is opened read-only until the
//! tail is worth folding in. Packs and the log are its write-ahead log.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock, RwLockUpgradableReadGuard};

use super::rocks::{self, Database};
use super::tail::Tail;
use crate::{Error, IoContext, Result};

const TAIL_ENTRIES: usize = 4096;
const TAIL_BATCHES: usize = 64;
/// Left in the index's folder when it proves damaged, so that the next start rebuilds it.
const DAMAGE_MARK: &str = "DAMAGED";

/// Tables are partitioned, so that opening reads and holds little however large the index is. Nearly
/// every look-up during a commit is a miss, which the filters answer without a search.
const OPTIONS: &CStr = c"\
    block_based_table_factory={filter_policy=bloomfilter:10:false;index_type=kTwoLevelIndexSearch;\
    partition_filters=true;block_cache=32M};\
    memtable_prefix_bloom_size_ratio=0.02;memtable_whole_key_filtering=true;\
    create_if_missing=true;compression=kNoCompression;write_buffer_size=16M;\
    level0_file_num_compaction_trigger=6;max_bytes_for_level_base=64M;\
    max_file_opening_threads=1;max_open_files=512;manifest_preallocation_size=0;\
    skip_stats_update_on_db_open=true;info_log_level=HEADER_LEVEL;keep_log_file_num=1;\
    stats_dump_period_sec=0;stats_persist_period_sec=0";

/// Keys to set, or with `None` to delete, all at once.
pub(crate) type Batch = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// The values of the one-byte keys, which say how much of the packs and the log is covered.
pub(crate) type Cursors = BTreeMap<u8, Vec<u8>>;
/// Fills an empty index up to the cursors.
type Refill = Box<dyn Fn(&Arc<Index>, &Cursors) -> Result<()> + Send + Sync>;

pub struct Index {
    path: PathBuf,
    state: RwLock<State>,
    /// Counts the batches in the tail, and lets one writer in at a time.
    batches: Mutex<usize>,
    before_writing: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    refill: OnceLock<Refill>,
}

#[derive(Default)]
struct State {
    /// Absent until the first fold.
    db: Option<Arc<Database>>,
    writable: bool,
    tail: Tail,
    /// Kept apart, so that they are known when RocksDB fails.
    cursors: Cursors,
    rebuilds: u64,
    /// Why the last rebuild failed, after which no answer would be true.
    broken: Option<String>,
}

impl State {
    fn get(&self, key: &[u8]) -> rocks::Result<Option<Vec<u8>>> {
        match (self.tail.get(key), &self.db) {
            (Some(value), _) => Ok(value.map(Vec::from)),
            (None, Some(db)) => db.get(key),
            (None, None) => Ok(None),
        }
    }

    fn list(&self, prefix: &[u8], start: &[u8], limit: usize) -> rocks::Result<Entries> {
        let start = start.max(prefix);
        let tail = self.tail.since(start).take_while(|(key, _)| key.starts_with(prefix));
        let mut found: Vec<_> = tail
            .filter_map(|(key, value)| Some((key.to_vec(), value?.to_vec())))
            .take(limit)
            .collect();
        let enough = found.len().saturating_add(limit);
        if let Some(db) = &self.db {
            db.scan(start, |key, value| {
                let is_wanted = key.starts_with(prefix) && found.len() < enough;
                if is_wanted && self.tail.get(key).is_none() {
                    found.push((key.into(), value.into()));
                }
                is_wanted
            })?;
        }
        found.sort();
        found.truncate(limit);
        Ok(found)
    }
}

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

impl Index {
    /// An index that is missing or unreadable opens empty, for its owner to fill again.
    /// `before_writing` makes what was replayed durable, so that the index never outlasts it.
    pub fn open(
        path: &Path,
        before_writing: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let usable = path.join("CURRENT").exists() && !path.join(DAMAGE_MARK).exists();
        let db = usable.then(|| Database::open(path, OPTIONS, false).ok()).flatten();
        let is_empty = db.is_none();
        let index = Self::new(path, db, Arc::new(before_writing));
        if is_empty {
            index.clear()?;
        }
        Ok(index)
    }

    fn new(
        path: &Path,
        db: Option<Database>,
        before_writing: Arc<dyn Fn() -> Result<()> + Send + Sync>,
    ) -> Self {
        let state = RwLock::new(State { db: db.map(Arc::new), ..State::default() });
        let (batches, refill) = Default::default();
        Self { path: path.into(), state, batches, before_writing, refill }
    }

    pub fn clear(&self) -> Result<()> {
        let mut batches = self.batches.lock();
        *batches = 0;
        *self.state.write() = State::default();
        Self::remove(&self.path)
    }

    /// Removes an index that is not open.
    pub fn remove(path: &Path) -> Result<()> {
        // First, so that what a kill leaves is not taken for an index.
        let _ = fs::remove_file(path.join("CURRENT"));
        match fs::remove_dir_all(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.context("remove", path),
        }
    }

    /// From now on, damage that a read meets is mended with `refill` and the read goes on.
    pub fn mend_with(&self, cursors: &[&[u8; 1]], refill: Refill) -> Result<()> {
        for key in cursors {
            let value = self.get(*key)?;
            self.state.write().cursors.extend(value.map(|value| (key[0], value)));
        }
        self.refill.get_or_init(|| refill);
        Ok(())
    }

    /// Derives everything afresh. Readers and writers wait.
    pub fn rebuild(&self) -> Result<()> {
        self.rebuild_locked(&mut self.state.write())
    }

    fn rebuild_locked(&self, state: &mut State) -> Result<()> {
        let Some(refill) = self.refill.get() else { return Ok(()) };
        let (cursors, rebuilds) = (std::mem::take(&mut state.cursors), state.rebuilds + 1);
        // A compaction may still have it open.
        while state.db.as_ref().is_some_and(|db| Arc::strong_count(db) > 1) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        *state = State::default();
        let fresh = Arc::new(Self::new(&self.path, None, Arc::clone(&self.before_writing)));
        let filled = Self::remove(&self.path).and_then(|()| refill(&fresh, &cursors));
        *state = State { rebuilds, ..std::mem::take(&mut fresh.state.write()) };
        if let Err(error) = &filled {
            (state.cursors, state.broken) = (cursors, Some(error.to_string()));
        }
        filled
    }

    fn read<T>(&self, read: impl Fn(&State) -> rocks::Result<T>) -> Result<T> {
        let attempt = |state: &State| match &state.broken {
            Some(reason) => Err(Error::Index(reason.clone())),
            None => Ok(read(state)),
        };
        let state = self.state.read_recursive();
        let rebuilds = match attempt(&state)? {
            Err(error) if error.is_damage() && self.refill.get().is_some() => state.rebuilds,
            result => return result.map_err(|error| self.failure(error)),
        };
        drop(state);
        let mut state = self.state.write();
        if state.rebuilds == rebuilds {
            tracing::warn!("rebuilding the damaged index");
            self.rebuild_locked(&mut state)?;
        }
        attempt(&state)?.map_err(|error| self.failure(error))
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read(|state| state.get(key))
    }

    /// Up to `limit` entries under `prefix`, in order, from the key `start` on.
    pub fn list(&self, prefix: &[u8], start: &[u8], limit: usize) -> Result<Entries> {
        self.read(|state| state.list(prefix, start, limit))
    }

    /// Cannot fail: what RocksDB will not take, on a full disk say, stays in the tail.
    pub fn apply(&self, batch: Batch) {
        let mut batches = self.batches.lock();
        *batches += 1;
        let tail_len = {
            let mut state = self.state.write();
            for (key, value) in &batch {
                if let ([key], Some(value)) = (key.as_slice(), value) {
                    state.cursors.insert(*key, value.clone());
                }
                state.tail.set(key, value.as_deref());
            }
            state.tail.len()
        };
        if tail_len >= TAIL_ENTRIES || *batches >= TAIL_BATCHES {
            *batches = 0;
            if let Err(error) = self.fold() {
                tracing::warn!(%error, "the index stays in memory for now");
            }
        }
    }

    /// Makes sure that no later start sees an older state, for changes that no replay brings back.
    pub fn sync(&self) -> Result<()> {
        let mut batches = self.batches.lock();
        if self.state.read().db.is_none() || self.is_abandoned() {
            return Ok(());
        }
        *batches = 0;
        self.fold()?;
        self.state
            .read()
            .db
            .iter()
            .try_for_each(|db| db.flush())
            .map_err(|error| self.failure(error))
    }

    /// As good as a sync and needs no space, but the next start has to rebuild.
    pub fn abandon(&self) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        let mark = self.path.join(DAMAGE_MARK);
        fs::write(&mark, "")
            .and_then(|()| fs::File::open(&self.path)?.sync_all())
            .context("create", mark)
    }

    pub fn is_abandoned(&self) -> bool {
        self.path.join(DAMAGE_MARK).exists()
    }

    /// Gives back the space of deleted and replaced entries.
    pub fn compact(&self) {
        // A plain read lock would keep a waiting writer, and with it every commit, out.
        let db = self.state.read().db.clone();
        db.iter().for_each(|db| db.compact());
    }

    fn fold(&self) -> Result<()> {
        // Lets readers in, but no rebuild.
        let mut state = self.state.upgradable_read();
        if let Some(reason) = &state.broken {
            return Err(Error::Index(reason.clone()));
        }
        if !state.writable {
            (self.before_writing)()?;
            state.with_upgraded(|state| {
                let db = Database::open(&self.path, OPTIONS, true)
                    .map_err(|error| self.failure(error))?;
                (state.db, state.writable) = (Some(Arc::new(db)), true);
                Ok::<_, Error>(())
            })?;
        }
        let written = state.db.as_ref().map_or(Ok(()), |db| db.write(state.tail.since(&[])));
        written.map_err(|error| self.failure(error))?;
        let folded = std::mem::take(&mut RwLockUpgradableReadGuard::upgrade(state).tail);
        drop(folded);
        Ok(())
    }

    fn failure(&self, error: rocks::Failure) -> Error {
        if error.is_damage() {
            let _ = self.abandon();
        }
        Error::Index(error.0)
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        if !self.state.get_mut().writable || self.is_abandoned() {
            return;
        }
        // Whatever fails here is replayed at the next start. Waiting for compaction keeps a run of
        // short commands from piling up files.
        if self.sync().is_ok()
            && let Some(db) = &self.state.get_mut().db
        {
            db.wait_for_compactions();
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

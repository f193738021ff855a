//! Reading a directory as it was at one instant.
//!
//! A pass that finds every ctime older than its own start has read the state at that start. One
//! that does not is spoilt, and the next reads only what it lacks; from the third on, with the
//! writers paused. Pausing only makes a good pass likely: it is the times that prove one.
//!
//! With a `Standstill`, the first pass only spares the second its work, and that one is within it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bstr::BString;
use parking_lot::Mutex;
use rustix::process::Pid;
use sbx_store::content::path;
use sbx_store::objects::Timestamp;
use sbx_store::storage::Writer;
use sbx_store::{ErrorKind, Fault, Result};

use super::{Gathered, ScanOptions, Scanned, Scanner};
use crate::host::stat::{Settling, Stamp, Stat, file_clock};
use crate::host::stat_cache::StatCache;
use crate::processes::{self, Access, Files, Named, Pause, Process};

const UNPAUSED_PASSES: usize = 2;
const MAX_PASSES: usize = 40;
/// For how long to go on without finding another writer.
const PATIENCE: Duration = Duration::from_secs(3);
/// Of the changing entries, this many are watched for their writers.
const MAX_WATCHED: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    /// Whatever this pass reads will do.
    Once,
    Unpaused,
    /// No writer was found.
    Alone,
    Paused,
}

/// What one pass learns of changes around it.
pub(super) struct Pass {
    pub manner: Manner,
    start: Timestamp,
    /// The last pass's `recent`.
    earlier: BTreeMap<BString, Stamp>,
    /// Entries that are not older than `start`.
    recent: Mutex<BTreeMap<BString, Stamp>>,
    /// Files that are open for writing.
    suspects: Mutex<BTreeSet<BString>>,
    spoilt: AtomicBool,
    /// A file that may have been changed through a mapping before it was read.
    doubted: Mutex<Option<BString>>,
}

impl Pass {
    fn new(manner: Manner, earlier: BTreeMap<BString, Stamp>) -> Self {
        Self {
            manner,
            start: file_clock(),
            earlier,
            recent: Mutex::default(),
            suspects: Mutex::default(),
            spoilt: AtomicBool::new(false),
            doubted: Mutex::default(),
        }
    }

    /// Returns whether the entry may have changed since the start.
    pub fn notice(&self, stat: &Stat, path: impl FnOnce() -> BString) -> bool {
        if stat.was_settled_at(self.start) {
            return false;
        }
        // A time in the future, or in whole seconds, is harmless once it has stayed the same.
        let (path, stamp) = (path(), stat.stamp(b"", None));
        let is_change = self.earlier.get(&path) != Some(&stamp);
        self.spoilt.fetch_or(is_change, Relaxed);
        self.recent.lock().insert(path, stamp);
        is_change
    }

    pub fn spoil(&self, stat: &Stat, path: BString) {
        self.spoilt.store(true, Relaxed);
        self.recent.lock().insert(path, stat.stamp(b"", None));
    }

    pub fn suspect(&self, path: &BString) {
        self.suspects.lock().insert(path.clone());
    }

    /// Asks for another pass, which confirms the file if `is_watched`.
    pub fn doubt(&self, path: &BString, is_watched: bool) {
        if self.manner == Manner::Unpaused || (self.manner == Manner::Alone && is_watched) {
            *self.doubted.lock() = Some(path.clone());
        }
    }

    pub fn is_spoilt(&self) -> bool {
        self.spoilt.load(Relaxed)
    }

    fn is_good(&self) -> bool {
        self.manner == Manner::Once || !(self.is_spoilt() || self.doubted.lock().is_some())
    }

    /// What changed under this pass.
    pub fn changing(&self) -> Vec<BString> {
        let recent = self.recent.lock();
        let changes = recent.iter().filter(|(path, stamp)| self.earlier.get(*path) != Some(stamp));
        changes.map(|(path, _)| path.clone()).filter(|path| !path.is_empty()).collect()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{path:?} keeps changing, and sbx cannot pause {}", Named(writers))]
struct Restless {
    path: BString,
    writers: Vec<Process>,
}

impl Fault for Restless {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some("stop the writer, run sbx as its user or as root, or pass --allow-changing".into())
    }
}

/// The search for the programs that spoil passes.
struct Writers<'a> {
    dir: &'a Path,
    /// Files that changed, or are open for writing.
    hot: BTreeSet<BString>,
    found: HashSet<Process>,
    /// Those that ran on in the last pause.
    unpaused: Vec<Process>,
    /// The pauses so far. Each of the first three casts a wider net.
    pauses: usize,
    last_found: Instant,
}

impl Writers<'_> {
    /// Returns the new ones.
    fn add(&mut self, mut new: Vec<Process>) -> Vec<Process> {
        new.retain(|process| !process.is_this_one() && self.found.insert(process.clone()));
        if !new.is_empty() {
            self.last_found = Instant::now();
        }
        new
    }

    fn search(&mut self, files: &Files, pids: &[Pid]) -> Vec<Process> {
        let writes = files.uses(pids).into_iter().filter(|it| it.access != Access::Reading);
        let mut new = self.add(writes.map(|it| it.process).collect());
        if self.pauses > 0 || self.found.is_empty() {
            new.extend(self.add(processes::works_in(self.dir, pids)));
        }
        new
    }

    /// Pauses them, and says when that began. `changing` is what spoilt the last pass.
    fn pause<'a>(
        &mut self,
        changing: impl Iterator<Item = &'a BString>,
    ) -> Result<(Pause, Instant, Manner)> {
        let (files, pids) = (Files::under(self.dir, &self.hot), processes::all());
        self.found.retain(|process| pids.contains(&process.pid()));
        self.search(&files, &pids);
        if self.pauses > 1 || self.found.is_empty() {
            let watched = changing.take(MAX_WATCHED).map(|it| self.dir.join(path::as_host(it)));
            let watched: Vec<_> = watched.collect();
            self.add(if watched.is_empty() { Vec::new() } else { processes::watch(&watched) });
        }
        let (pause, start) = (Pause::new()?, Instant::now());
        let mut new = Vec::from_iter(self.found.iter().cloned());
        let mut searched = HashSet::<_>::from_iter(pids);
        self.unpaused.clear();
        // They may have started others meanwhile.
        while !new.is_empty() && start.elapsed() < PATIENCE {
            self.unpaused.extend(pause.hold(new));
            let mut pids = processes::all();
            pids.retain(|pid| searched.insert(*pid));
            new = self.search(&files, &pids);
        }
        self.pauses += 1;
        let manner = match (self.found.is_empty(), self.unpaused.is_empty()) {
            (true, _) => Manner::Alone,
            (false, true) => Manner::Paused,
            (false, false) => Manner::Unpaused,
        };
        Ok((pause, start, manner))
    }

    fn refusal(mut self, path: BString) -> Restless {
        let files = Files::under(self.dir, &self.hot);
        let lockers = files.locks().into_iter().map(|it| it.process);
        self.unpaused.extend(lockers.filter(|process| self.found.insert(process.clone())));
        Restless { path, writers: self.unpaused }
    }
}

pub(super) fn scan(
    writer: &Writer,
    root: &Path,
    cache: &StatCache,
    options: ScanOptions,
) -> Result<Scanned> {
    let seen_at = options.seen_at.canonicalize().unwrap_or_else(|_| root.into());
    let mut writers = Writers {
        dir: &seen_at,
        hot: BTreeSet::new(),
        found: HashSet::new(),
        unpaused: Vec::new(),
        pauses: 0,
        last_found: Instant::now(),
    };
    let (mut learnt, mut unfinished, mut recent) = (None, Default::default(), BTreeMap::new());
    // Nothing is kept of a dry reading.
    let (mut number, mut is_last, mut paused) = (1, writer.is_dry(), Duration::ZERO);
    loop {
        let standstill = options.standstill.filter(|_| number > 1);
        if let Some(standstill) = standstill.filter(|_| number == 2) {
            standstill.begin()?;
        }
        let pause = (number > UNPAUSED_PASSES && !is_last)
            .then(|| writers.pause(recent.keys()))
            .transpose()?;
        let manner = match &pause {
            _ if is_last => Manner::Once,
            Some((_, _, manner)) => *manner,
            None if standstill.is_some() => Manner::Paused,
            None => Manner::Unpaused,
        };
        if number > 1 {
            (options.flush)()?;
            drop(Settling(Timestamp::now()));
        }

        let scanner = Scanner {
            writer,
            root,
            cache: learnt.as_ref().unwrap_or(cache),
            unfinished: &unfinished,
            options,
            pass: Pass::new(manner, recent),
            is_first: number == 1,
            store: Scanner::store_inode(options.store)?,
            gathered: Gathered::default(),
        };
        // A mapping that is dirty at the start then spoils the pass.
        (options.flush)()?;
        let top = scanner.top()?;
        if let Some((_pause, start, _)) = pause.filter(|(.., manner)| *manner != Manner::Alone) {
            paused += start.elapsed();
        }
        if scanner.pass.is_good() && standstill.is_some() == options.standstill.is_some() {
            standstill.map_or(Ok(()), |standstill| standstill.end())?;
            return scanner.finish(top, paused);
        }

        let Scanner { pass, gathered, cache: before, .. } = scanner;
        let culprit = pass.changing().pop().or(pass.doubted.into_inner());
        let (mut seen, waiting) = (gathered.seen.into_inner(), gathered.unfinished.into_inner());
        seen.extend(waiting.keys().filter_map(|key| Some((*key, before.0.get(key)?.clone()))));
        (learnt, unfinished, recent) = (Some(StatCache(seen)), waiting, pass.recent.into_inner());
        writers.hot.extend(pass.suspects.into_inner().into_iter().chain(recent.keys().cloned()));
        if number == UNPAUSED_PASSES {
            writers.last_found = Instant::now();
        }
        let has_tried = number >= UNPAUSED_PASSES + 3 && writers.last_found.elapsed() > PATIENCE;
        is_last = has_tried || number == MAX_PASSES;
        if is_last && !options.allow_changing {
            return Err(writers.refusal(culprit.unwrap_or_else(|| ".".into())).into());
        }
        number += 1;
    }
}

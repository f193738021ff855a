//! A disk that fails on cue, and knows what a power cut would leave.
//!
//! Calls go through to real files. Beside them it keeps each file's bytes as of its last sync, and
//! each folder's names as of its last sync.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use sbx_store::storage::{Disk, HostDisk};

const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// One call fails, and the process goes on.
    Once,
    /// That call and all later ones fail, as if the process were gone.
    ForGood,
}

#[derive(Default)]
struct Contents {
    written: Vec<u8>,
    synced: Vec<u8>,
}

#[derive(Default)]
struct State {
    files: Vec<Contents>,
    names: BTreeMap<PathBuf, usize>,
    synced_names: BTreeMap<PathBuf, usize>,
    calls: u64,
    failure: Option<(u64, Failure)>,
    has_failed: bool,
}

pub struct SimDisk {
    root: PathBuf,
    state: Mutex<State>,
}

impl SimDisk {
    /// Takes what the store at `root` holds now as durable.
    pub fn over(root: &Path) -> Arc<Self> {
        let disk = Self { root: root.into(), state: Mutex::default() };
        disk.load();
        Arc::new(disk)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn load(&self) {
        let mut state = State::default();
        let folders = ["packs", "log"].map(|folder| fs::read_dir(self.root.join(folder)));
        let paths = folders.into_iter().flatten().flatten().map(|entry| entry.unwrap().path());
        for path in paths.chain(["purging", "doubts"].map(|file| self.root.join(file))) {
            if let Ok(bytes) = fs::read(&path) {
                state.names.insert(path, state.files.len());
                state.files.push(Contents { written: bytes.clone(), synced: bytes });
            }
        }
        state.synced_names = state.names.clone();
        *self.state() = state;
    }

    /// Lets `calls` more calls pass.
    pub fn fail_after(&self, calls: u64, failure: Failure) {
        let mut state = self.state();
        state.failure = Some((state.calls + calls, failure));
    }

    /// Ends the failure, and returns whether it was reached.
    pub fn recover(&self) -> bool {
        let mut state = self.state();
        state.failure = None;
        std::mem::take(&mut state.has_failed)
    }

    /// Drops all that was not synced, or with `tear` a random part of it. The store must be closed.
    pub fn cut_power(&self, mut tear: Option<&mut Rng>) {
        let state = std::mem::take(&mut *self.state());
        let mut paths = Vec::from_iter(state.names.keys().chain(state.synced_names.keys()));
        paths.sort();
        paths.dedup();
        for path in paths {
            let is_lucky = tear.as_mut().is_some_and(|rng| rng.bool());
            let names = if is_lucky { &state.names } else { &state.synced_names };
            let _ = fs::remove_file(path);
            if let Some(file) = names.get(path).map(|file| &state.files[*file]) {
                let bytes = tear.as_mut().map_or(file.synced.clone(), |rng| file.torn(rng));
                fs::write(path, bytes).unwrap();
            }
        }
        self.load();
    }

    fn enter(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        let call = state.calls;
        state.calls += 1;
        match state.failure {
            Some((at, failure)) if call == at || (call > at && failure == Failure::ForGood) => {
                state.has_failed = true;
                Err(io::Error::other("the simulated disk failed"))
            }
            _ => Ok(state),
        }
    }
}

impl Contents {
    /// Any length between the old and the new, and each sector from either.
    fn torn(&self, rng: &mut Rng) -> Vec<u8> {
        let (old, new) = (self.synced.len(), self.written.len());
        let len = if rng.bool() { new } else { rng.usize(old.min(new)..=old.max(new)) };
        let mut bytes = self.synced.clone();
        bytes.resize(len, 0);
        for (sector, written) in bytes.chunks_mut(SECTOR).zip(self.written.chunks(SECTOR)) {
            if rng.u8(..) > 64 {
                sector.iter_mut().zip(written).for_each(|(byte, written)| *byte = *written);
            }
        }
        bytes
    }
}

impl State {
    fn file(&mut self, path: &Path) -> &mut Contents {
        &mut self.files[self.names[path]]
    }

    fn write(&mut self, file: &File, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (written, start) = (&mut self.file(path).written, offset as usize);
        written.resize(written.len().max(start + bytes.len()), 0);
        written[start..][..bytes.len()].copy_from_slice(bytes);
        HostDisk.write(file, path, offset, bytes)
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &Path) -> io::Result<File> {
        let mut state = self.enter()?;
        if !path.exists() {
            let file = state.files.len();
            state.files.push(Contents::default());
            state.names.insert(path.into(), file);
        }
        HostDisk.open(path)
    }

    fn write(&self, file: &File, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let is_first_failure = !self.state().has_failed;
        match self.enter() {
            Ok(mut state) => state.write(file, path, offset, bytes),
            Err(error) if is_first_failure => {
                self.state().write(file, path, offset, &bytes[..bytes.len() / 2]).and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    fn truncate(&self, file: &File, path: &Path, len: u64) -> io::Result<()> {
        self.enter()?.file(path).written.resize(len as usize, 0);
        HostDisk.truncate(file, path, len)
    }

    fn sync(&self, _: &File, path: &Path) -> io::Result<()> {
        let mut state = self.enter()?;
        let file = state.file(path);
        file.synced.clone_from(&file.written);
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.enter()?;
        let file = state.names.remove(from).unwrap();
        state.names.insert(to.into(), file);
        HostDisk.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.enter()?.names.remove(path);
        HostDisk.remove(path)
    }

    fn sync_dir(&self, folder: &Path) -> io::Result<()> {
        let State { names, synced_names, .. } = &mut *self.enter()?;
        synced_names.retain(|path, _| path.parent() != Some(folder));
        let inside = names.iter().filter(|(path, _)| path.parent() == Some(folder));
        synced_names.extend(inside.map(|(path, file)| (path.clone(), *file)));
        Ok(())
    }
}

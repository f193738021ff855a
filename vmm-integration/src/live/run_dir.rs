//! A run's directory, which tells the next server all that this one knew of the run.
//!
//! Nothing here is synced: the process does not outlive the host's page cache.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sbx_store::history::Workspace;
use sbx_store::objects::CommitId;
use sbx_store::{IoContext, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::console;
use super::settings::MemoryBackend;
use crate::capture::staging::StagingDir;
use crate::files;
use crate::firecracker::process::Logs;
use crate::firecracker::program::Program;
use crate::firecracker::root::own_file;
use crate::machine::Machine;
use crate::uffd::Region;

/// Starts the holder's name for each process.
pub(super) const PROCESS_PREFIX: &str = "vm/";
/// There while its disks may hold unsaved writes. It names their first commit.
const UNSAVED_MARK: &str = "unsaved";
const MANIFEST: &str = "manifest";
const PROGRESS: &str = "progress";
/// Each version is padded to this, so that one write replaces it.
const PROGRESS_BYTES: usize = 256;
/// A link to its staging directory in RAM. Both are also names in its root.
pub(super) const TMPFS: &str = "tmpfs";
pub(super) const STAGING: &str = "staging";

/// Removed on drop, unless it is marked as unsaved.
pub(super) struct RunDir(pub PathBuf);

/// What is settled when a run starts.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub program: Program,
    pub machine: Machine,
    /// The process's root, from the run's directory.
    pub root: PathBuf,
    /// `None` for a guest that was booted.
    pub memory: Option<MemoryBackend>,
    /// Where the process has its memory, if a page server fills that.
    pub regions: Vec<Region>,
    /// It has a tap or a socket that the next process needs.
    pub holds_devices: bool,
}

/// What changes. The guest's memory is always `previous`, with any staged Diff over it, and over
/// that the pages that Firecracker has as dirty.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The commit of its previous snapshot, or its origin. It need not be the workspace's `HEAD`.
    pub previous: CommitId,
    /// False once a snapshot has failed, and may have taken the record of dirty pages with it.
    pub knows_dirty_pages: bool,
    /// If it is paused, that is sbx's doing.
    pub is_pausing: bool,
    /// Its agent has been asked to stop the guest's programs.
    pub is_holding: bool,
    /// Its agent has been told of its restore.
    pub is_awake: bool,
}

pub(super) struct Staging {
    pub tmpfs: Option<StagingDir>,
    pub disk: StagingDir,
}

impl Staging {
    pub fn clear(&self) {
        self.tmpfs.iter().chain([&self.disk]).for_each(StagingDir::clear);
    }
}

impl RunDir {
    pub fn create(runs: &Path, workspace: &Workspace) -> Result<Self> {
        let dir = Self(runs.join(format!("{:016x}-{}", workspace.tie.id, files::random_name()?)));
        files::make_private_dir(&dir.0)?;
        Ok(dir)
    }

    pub fn workspace_id(&self) -> Option<u64> {
        u64::from_str_radix(self.0.file_name()?.to_str()?.split('-').next()?, 16).ok()
    }

    pub fn process_name(&self) -> String {
        format!("{PROCESS_PREFIX}{}", self.0.file_name().unwrap_or_default().display())
    }

    pub fn api_socket(&self) -> PathBuf {
        self.0.join("api.sock")
    }

    pub fn page_journal(&self) -> PathBuf {
        self.0.join("freed-pages")
    }

    pub fn logs(&self, workspace: &Workspace) -> Logs {
        Logs { log: workspace.dir.join(console::FIRECRACKER_LOG), stderr: self.0.join("stderr") }
    }

    pub fn staging(&self, root: &Path) -> Staging {
        let root = self.0.join(root);
        let (path, seen_as) = own_file(&root, STAGING);
        let tmpfs = fs::read_link(self.0.join(TMPFS)).ok();
        let tmpfs = tmpfs.map(|path| StagingDir::new(path, own_file(&root, TMPFS).1));
        Staging { tmpfs, disk: StagingDir::new(path, seen_as) }
    }

    /// From now on another server takes the run over, or saves its disks.
    pub fn publish(&self, manifest: &Manifest, progress: Progress) -> Result<()> {
        self.write(MANIFEST, manifest)?;
        self.note(progress)?;
        self.write(UNSAVED_MARK, &progress.previous)
    }

    pub fn note(&self, progress: Progress) -> Result<()> {
        let (path, json) = (self.0.join(PROGRESS), serde_json::json!(progress).to_string());
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        let padded = format!("{json:PROGRESS_BYTES$}");
        file.and_then(|file| file.write_all_at(padded.as_bytes(), 0)).context("write", path)
    }

    pub fn published(&self) -> Result<(Manifest, Progress, CommitId)> {
        Ok((self.read(MANIFEST)?, self.read(PROGRESS)?, self.read(UNSAVED_MARK)?))
    }

    pub fn is_unsaved(&self) -> bool {
        self.0.join(UNSAVED_MARK).exists()
    }

    /// The commits that its disks started from, and were last stored in.
    pub fn commits(&self) -> [Option<CommitId>; 2] {
        let previous = self.read(PROGRESS).map(|progress: Progress| progress.previous);
        [self.read(UNSAVED_MARK).ok(), previous.ok()]
    }

    /// Its disks are stored, or given up.
    pub fn mark_spent(&self) {
        files::discard(&self.0.join(UNSAVED_MARK));
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let path = self.0.join(name);
        let json = serde_json::to_vec(value).map_err(std::io::Error::from);
        json.and_then(|json| fs::write(&path, json)).context("write", &path)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.0.join(name);
        Ok(files::parse_json(&fs::read(&path).context("read", &path)?, "record of a VM's run")?)
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        if let Ok(tmpfs) = fs::read_link(self.0.join(TMPFS)) {
            files::discard(&tmpfs);
        }
        if !self.is_unsaved() {
            files::discard(&self.0);
        }
    }
}

//! The state that all work with VMs shares.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use sbx_holder::Holder;
use sbx_store::{Result, Store};

use crate::capture::staging::Tmpfs;
use crate::doctor::{self, Check};
use crate::error::Context;
use crate::files;
use crate::lazy::LazyFiles;
use crate::live::{Run, VmProcess};
use crate::uffd::PageServer;

/// The folders of `vms/` in the store. None holds anything that a commit depends on.
#[derive(Clone, Copy)]
pub(crate) enum Folder {
    /// One directory for each process that sbx runs, with its unsaved disk blocks.
    Runs,
    /// Marks of the captures of foreign VMs that are under way.
    Captures,
    /// The commit of each foreign process's previous snapshot.
    Parents,
    Scratch,
}

/// A store's VMs. There is one of these for an open store.
pub struct Vms {
    pub(crate) store: Arc<Store>,
    pub(crate) holder: Arc<Holder>,
    pub(crate) lazy: Box<dyn LazyFiles>,
    pub(crate) tmpfs: Tmpfs,
    /// By workspace id. An entry's lock is held for the whole of any work on that VM.
    pub(crate) runs: Keyed<u64, Option<Run>>,
    /// What `runs` holds, for those who must not wait for that work.
    pub(crate) processes: Mutex<HashMap<u64, (PathBuf, VmProcess)>>,
    /// Values of `{n}` given to VMs that are not on record yet.
    pub(crate) numbers: Mutex<BTreeSet<u32>>,
    /// Foreign processes that are being captured.
    pub(crate) foreign: Keyed<String, ()>,
    pub(crate) page_servers: Mutex<HashMap<PathBuf, PageServer>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Vms {
    /// Puts right whatever a killed sbx has left, but for the VMs that the holder has, which
    /// wait for [`Self::adopt`]. With nothing to do, that costs two directory reads.
    pub fn open(store: Arc<Store>, lazy: Box<dyn LazyFiles>, tmpfs: PathBuf) -> Arc<Self> {
        let vms = Arc::new(Self {
            holder: Holder::of(&store),
            store,
            lazy,
            tmpfs: Tmpfs::new(tmpfs),
            runs: Keyed::default(),
            processes: Mutex::default(),
            numbers: Mutex::default(),
            foreign: Keyed::default(),
            page_servers: Mutex::default(),
            threads: Mutex::default(),
        });
        vms.recover_captures();
        vms.recover_runs();
        vms
    }

    /// Whether a VM depends on this process.
    pub fn is_busy(&self) -> bool {
        self.serves_memory() || self.threads.lock().iter().any(|thread| !thread.is_finished())
    }

    /// Lets go of the VMs that others launched. sbx's own stay with the holder.
    pub fn leave(&self) {
        drop(std::mem::take(&mut *self.page_servers.lock()));
    }

    /// Suspends sbx's own VMs, and lets go of the others.
    pub fn shut_down(self: &Arc<Self>) {
        self.suspend_all();
        self.leave();
        while let Some(thread) = { self.threads.lock().pop() } {
            // One that panicked has said so.
            let _ = thread.join();
        }
    }

    /// What this host can do.
    pub fn doctor(&self, firecracker: &Path) -> Result<Vec<Check>> {
        Ok(doctor::examine(firecracker, &self.make(Folder::Scratch)?, &self.tmpfs.path))
    }

    pub(crate) fn folder(&self, folder: Folder) -> PathBuf {
        self.store.path().join("vms").join(match folder {
            Folder::Runs => "runs",
            Folder::Captures => "captures",
            Folder::Parents => "parents",
            Folder::Scratch => "scratch",
        })
    }

    pub(crate) fn make(&self, folder: Folder) -> Result<PathBuf> {
        let path = self.folder(folder);
        files::make_private_dir(&path)?;
        Ok(path)
    }

    pub(crate) fn entries(&self, folder: Folder) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder(folder)).into_iter().flatten();
        entries.flatten().map(|entry| entry.path()).collect()
    }

    /// Starts work that a shutdown waits for.
    pub(crate) fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name("sbx-vm".into()).spawn(work);
        let mut threads = self.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread.doing("start a thread")?);
        Ok(())
    }
}

/// A lock, with a value, for each key that is in use.
pub(crate) struct Keyed<K, V>(Mutex<HashMap<K, Arc<Mutex<V>>>>);

impl<K, V> Default for Keyed<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Default> Keyed<K, V> {
    /// An entry lasts while anyone has it: for a running VM, its supervisor does.
    pub fn get(&self, key: K) -> Arc<Mutex<V>> {
        let mut entries = self.0.lock();
        entries.retain(|_, entry| Arc::strong_count(entry) > 1);
        entries.entry(key).or_default().clone()
    }
}

//! The store's directory: its format file, its lock and its folders.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Disk, Doubts};
use crate::{Error, IoContext, Result};

const VERSION: u32 = 1;
const FOLDERS: [&str; 4] = ["packs", "log", "tmp", "cache"];
/// Space set aside, so that a collection can start on a full disk.
const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 2 << 20;

/// An open store directory. Holding it is holding the store's lock.
pub struct Layout {
    pub root: PathBuf,
    pub disk: Arc<dyn Disk>,
    pub doubts: Doubts,
    temporaries: AtomicU64,
    lock: File,
}

impl Layout {
    pub fn open(root: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(root).context("create", root)?;
        let layout = Self::lock(root, disk)?;
        let format = layout.root.join("format");
        match fs::read(&format) {
            Ok(text) => layout.check_format(&String::from_utf8_lossy(&text))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => layout.initialise()?,
            Err(error) => return Err(error).context("read", format),
        }
        layout.clear_temporaries()?;
        layout.restore_reserve();
        Ok(layout)
    }

    fn lock(root: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        let root = root.canonicalize().context("open", root)?;
        // The kernel drops the lock with its holder, so none is ever stale.
        let lock = File::open(&root).context("open", &root)?;
        match lock.try_lock() {
            Ok(()) => {
                let doubts = Doubts::load(&root);
                Ok(Self { root, disk, doubts, temporaries: AtomicU64::new(0), lock })
            }
            Err(TryLockError::WouldBlock) => Err(Error::Busy(root)),
            Err(TryLockError::Error(error)) => Err(error).context("lock", root),
        }
    }

    /// Opens a store whose folders or format file may be lost, and puts them back.
    pub fn open_mending(root: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        let layout = Self::lock(root, disk)?;
        let text = fs::read(layout.root.join("format")).unwrap_or_default();
        let checked = layout.check_format(&String::from_utf8_lossy(&text));
        let has =
            |folder, suffix| layout.numbered(folder, suffix).is_ok_and(|found| !found.is_empty());
        match checked {
            Err(Error::NewerFormat { .. }) => return checked.map(|()| layout),
            Err(_) if !has("log", ".log") => return Err(Error::NotAStore(layout.root.clone())),
            _ => {}
        }
        layout.clear_temporaries()?;
        layout.write_format().map(|()| layout)
    }

    /// The bytes that can still be written on the store's filesystem.
    pub fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.root)
            .map_or(u64::MAX, |stat| stat.f_bavail.saturating_mul(stat.f_frsize))
    }

    /// Frees somewhat more than `bytes` of the reserve, or all that is left of it.
    pub fn release_reserve(&self, bytes: u64) {
        if let Ok(file) = File::options().write(true).open(self.root.join(RESERVE))
            && let Ok(stat) = file.metadata()
        {
            // Some filesystems hand out freed blocks only once that is on disk.
            let len = stat.len().saturating_sub(bytes.saturating_add(64 << 10));
            let _ = file.set_len(len).and_then(|()| file.sync_all());
        }
    }

    /// Takes the reserve again, if there is room to spare.
    pub fn restore_reserve(&self) {
        let path = self.root.join(RESERVE);
        if !path.metadata().is_ok_and(|stat| stat.len() == RESERVE_BYTES)
            && self.free_bytes() >= 2 * RESERVE_BYTES
            && let Ok(file) = File::create(path)
        {
            let _ =
                rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES);
        }
    }

    /// Puts `bytes` in the store's file at `path`, durably and all at once.
    pub fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let temporary = self.temporary();
        let write = || {
            let file = self.disk.open(&temporary)?;
            self.disk.write(&file, &temporary, 0, bytes)?;
            self.disk.sync(&file, &temporary)?;
            self.disk.rename(&temporary, path)
        };
        write()
            .inspect_err(|_| drop(self.disk.remove(&temporary)))
            .and_then(|()| self.disk.sync_dir(path.parent().unwrap_or(&self.root)))
            .context("create", path)
    }

    fn write_format(&self) -> Result<()> {
        for folder in FOLDERS.map(|folder| self.root.join(folder)) {
            fs::create_dir_all(&folder).context("create", &folder)?;
        }
        self.replace(&self.root.join("format"), format!("sbx store {VERSION}\n").as_bytes())
    }

    /// A fresh path for a file that the next start removes.
    pub fn temporary(&self) -> PathBuf {
        self.root.join(format!("tmp/{}", self.temporaries.fetch_add(1, Ordering::Relaxed)))
    }

    /// The numbers that name the files in `folder`, in order.
    pub fn numbered(&self, folder: &str, suffix: &str) -> Result<Vec<u64>> {
        let folder = self.root.join(folder);
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&folder).context("list", &folder)? {
            let name = entry.context("list", &folder)?.file_name();
            numbers.extend(
                name.to_str().and_then(|name| name.strip_suffix(suffix)?.parse::<u64>().ok()),
            );
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    fn check_format(&self, text: &str) -> Result<()> {
        let newer = |needs| Err(Error::NewerFormat { path: self.root.clone(), needs });
        let damaged =
            |reason| Err(Error::DamagedFile { path: self.root.join("format"), offset: 0, reason });
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        match lines.next().and_then(|line| line.strip_prefix("sbx store ")?.parse::<u32>().ok()) {
            Some(VERSION) => {}
            Some(version) if version > VERSION => {
                return newer(format!("format version {version}"));
            }
            _ => return damaged("it names no format version"),
        }
        match lines.next().map(|line| line.strip_prefix("feature ")) {
            None => Ok(()),
            Some(Some(feature)) => newer(format!("the feature {feature:?}")),
            Some(None) => damaged("it has a line that is not a feature"),
        }
    }

    fn initialise(&self) -> Result<()> {
        let root = &self.root;
        if self.numbered("log", ".log").is_ok_and(|segments| !segments.is_empty()) {
            let path = root.join("format");
            return Err(Error::DamagedFile { path, offset: 0, reason: "it is missing" });
        }
        for entry in fs::read_dir(root).context("list", root)? {
            let entry = entry.context("list", root)?;
            let name = entry.file_name();
            let ours = FOLDERS.iter().chain(&["index", "lost+found"]).any(|known| name == *known);
            if !ours && entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()) {
                return Err(Error::NotAStore(root.clone()));
            }
        }
        // Starting up empties `tmp`, which must not be somebody else's.
        if !root.join("packs").exists() && FOLDERS.iter().any(|folder| root.join(folder).exists()) {
            return Err(Error::NotAStore(root.clone()));
        }
        rustix::fs::chmod(root, rustix::fs::Mode::RWXU).context("protect", root)?;
        self.write_format()?;
        // A parent that we may not read was not made by us, and is durable already.
        for parent in root.ancestors().skip(1).take(3).filter_map(|dir| File::open(dir).ok()) {
            let _ = parent.sync_all();
        }
        Ok(())
    }

    fn clear_temporaries(&self) -> Result<()> {
        let folder = self.root.join("tmp");
        fs::create_dir_all(&folder).context("create", &folder)?;
        for entry in fs::read_dir(&folder).context("list", &folder)? {
            let path = entry.context("list", &folder)?.path();
            fs::remove_file(&path)
                .or_else(|_| fs::remove_dir_all(&path))
                .context("remove", &path)?;
        }
        Ok(())
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // Closing is not enough while a child, between its fork and its exec, has the file too.
        let _ = self.lock.unlock();
    }
}

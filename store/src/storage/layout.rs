//! The store's directory: its format file, its lock and its folders.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Disk;
use crate::{Error, IoContext, Result};

const VERSION: u32 = 1;
const FOLDERS: [&str; 4] = ["packs", "log", "tmp", "cache"];

/// An open store directory. Holding it is holding the store's lock.
pub(crate) struct Layout {
    pub root: PathBuf,
    pub disk: Arc<dyn Disk>,
    temporaries: AtomicU64,
    _lock: File,
}

impl Layout {
    pub fn open(root: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(root).context("create", root)?;
        let root = root.canonicalize().context("open", root)?;
        // The kernel drops the lock with its holder, so none is ever stale.
        let lock = File::open(&root).context("open", &root)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::Busy(root)),
            Err(TryLockError::Error(error)) => return Err(error).context("lock", root),
        }
        let layout = Self { root, disk, temporaries: AtomicU64::new(0), _lock: lock };
        let format = layout.root.join("format");
        match fs::read(&format) {
            Ok(text) => layout.check_format(&String::from_utf8_lossy(&text))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => layout.initialise()?,
            Err(error) => return Err(error).context("read", format),
        }
        layout.clear_temporaries()?;
        Ok(layout)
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
        for folder in FOLDERS {
            fs::create_dir_all(root.join(folder)).context("create", root.join(folder))?;
        }
        let write = || {
            let temporary = self.temporary();
            let file = self.disk.open(&temporary)?;
            self.disk.write(&file, &temporary, 0, format!("sbx store {VERSION}\n").as_bytes())?;
            self.disk.sync(&file, &temporary)?;
            self.disk.rename(&temporary, &root.join("format"))?;
            self.disk.sync_dir(root)
        };
        write().context("create", root.join("format"))?;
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

//! Where Firecracker writes a snapshot before it is stored.
//!
//! In a Diff a hole means "unchanged" and written zeros mean "now zero", so the filesystem must
//! tell them apart page by page. Some do not: tmpfs with `huge=always` reports 2 MiB of data
//! around one written page, and others turn written zeros into holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use sbx_store::objects::{MEMORY, VMSTATE};

use crate::error::{Context, Error, Result};
use crate::{PAGE_SIZE, files, host};

/// Bytes of RAM promised to the captures that are under way.
static RESERVED: Mutex<u64> = Mutex::new(0);

/// One directory, by our path and by Firecracker's.
pub(crate) struct StagingDir {
    pub path: PathBuf,
    seen_as: String,
    reports_holes: OnceLock<bool>,
}

impl StagingDir {
    pub fn new(path: PathBuf, seen_as: String) -> Self {
        Self { path, seen_as, reports_holes: OnceLock::new() }
    }

    pub fn has_snapshot(&self) -> bool {
        self.path.join(MEMORY).exists()
    }

    pub fn clear(&self) {
        [MEMORY, VMSTATE].into_iter().for_each(|part| files::discard(&self.path.join(part)));
    }

    /// Probes on first use.
    pub fn reports_holes(&self) -> Result<bool> {
        if let Some(known) = self.reports_holes.get() {
            return Ok(*known);
        }
        let found = reports_holes(&self.path)?;
        Ok(*self.reports_holes.get_or_init(|| found))
    }
}

/// The host's place for snapshots in RAM.
pub(crate) struct Tmpfs {
    pub path: PathBuf,
    is_fit: OnceLock<bool>,
}

impl Tmpfs {
    pub fn new(path: PathBuf) -> Self {
        Self { path, is_fit: OnceLock::new() }
    }

    /// The directory, if it is in RAM and a Diff can be read back from it.
    pub fn usable(&self) -> Option<&Path> {
        let probe = || is_in_memory(&self.path) && reports_holes(&self.path).unwrap_or(false);
        self.is_fit.get_or_init(probe).then_some(&self.path)
    }
}

/// The two files of one capture. A Diff lands on top of whatever the memory file holds, so one that
/// is left in place until it is stored loses no page to a commit that never finishes.
pub(crate) struct Slot {
    path: PathBuf,
    seen_as: String,
    room: Option<Room>,
}

/// A share of RAM for a snapshot on tmpfs.
pub(crate) struct Room(u64);

impl Room {
    /// A Diff's size is known only afterwards, so this asks for the whole guest. Captures
    /// together may take half of the memory that is free.
    pub fn reserve(tmpfs: &Path, guest_bytes: u64) -> Option<Self> {
        let space = rustix::fs::statvfs(tmpfs).ok()?;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        let budget = free.min(host::available_memory()? / 2);
        let mut reserved = RESERVED.lock();
        *reserved = reserved.checked_add(guest_bytes).filter(|&n| n < budget)?;
        Some(Self(guest_bytes))
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        *RESERVED.lock() -= self.0;
    }
}

impl Slot {
    pub fn new(dir: &StagingDir, room: Option<Room>) -> Self {
        Self { path: dir.path.clone(), seen_as: dir.seen_as.clone(), room }
    }

    pub fn is_in_memory(&self) -> bool {
        self.room.is_some()
    }

    pub fn seen_as(&self, part: &str) -> String {
        format!("{}/{part}", self.seen_as)
    }

    /// Opens what Firecracker wrote. A jailed one is not trusted to have left a plain file.
    pub fn open(&self, part: &str) -> Result<File> {
        let path = self.path.join(part);
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, Mode::empty()).at("open", &path)?);
        if !file.metadata().at("inspect", &path)?.is_file() {
            return Err(Error::invalid("snapshot", format!("{path:?} is no file")));
        }
        Ok(file)
    }
}

/// Whether a Diff written in `dir` can be read back.
pub(crate) fn reports_holes(dir: &Path) -> Result<bool> {
    let file = scratch_file(dir)?;
    let page = |index: u64| index * PAGE_SIZE..(index + 1) * PAGE_SIZE;
    let (zeros, ones) = (page(513), page(515));
    let probe = || {
        file.set_len(6 << 20)?;
        file.write_all_at(&[0; PAGE_SIZE as usize], zeros.start)?;
        file.write_all_at(&[1; PAGE_SIZE as usize], ones.start)?;
        // Filesystems that compress decide about zeros when they write back.
        file.sync_all()?;
        data_ranges(&file)
    };
    Ok(probe().at("probe", dir)? == [zeros, ones])
}

pub(crate) fn is_in_memory(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC)
}

/// A file in `dir` that has no name, so that nothing is left of it however we end.
pub(crate) fn scratch_file(dir: &Path) -> Result<File> {
    let (unnamed, mode) =
        (OFlags::RDWR | OFlags::TMPFILE | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
    if let Ok(file) = rustix::fs::open(dir, unnamed, mode) {
        return Ok(file.into());
    }
    let path = dir.join(format!(".sbx-{}", files::random_name()?));
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = rustix::fs::open(&path, flags, mode).at("write in", dir)?;
    rustix::fs::unlink(&path).at("remove", &path)?;
    Ok(file.into())
}

/// The parts of a file that are not holes.
pub(crate) fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(ranges),
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        ranges.push(start..end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_larger_than_the_budget_gets_no_room() {
        let dir = tempfile::tempdir().unwrap();
        assert!(Room::reserve(dir.path(), u64::MAX / 2).is_none());
        assert!(Room::reserve(dir.path(), 4096).is_some());
    }

    #[test]
    fn a_link_in_place_of_a_snapshot_is_not_followed() {
        let temp = tempfile::tempdir().unwrap();
        let dir = StagingDir::new(temp.path().into(), temp.path().to_str().unwrap().into());
        let slot = Slot::new(&dir, None);
        std::fs::write(slot.seen_as(MEMORY), b"pages").unwrap();
        std::os::unix::fs::symlink(slot.seen_as(MEMORY), slot.seen_as(VMSTATE)).unwrap();
        assert!(slot.open(MEMORY).is_ok() && slot.open(VMSTATE).is_err());
        dir.clear();
        assert_eq!(std::fs::read_dir(temp.path()).unwrap().count(), 0);
    }
}

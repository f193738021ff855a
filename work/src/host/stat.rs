//! What one `statx` tells, and when it can stand in for reading the file.

use std::hash::{DefaultHasher, Hasher};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, FileType, StatxFlags, statx};
use rustix::time::{ClockId, clock_gettime};
use sbx_store::objects::{Device, DirId, Meta, Timestamp};

/// A hash of a name and its status. While it is the same, so is the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stamp(pub u64);

impl Stamp {
    /// Matches nothing, so the entry is read again.
    pub const UNTRUSTED: Self = Self(0);
    /// For an entry that is not on disk, because this user could not make it.
    pub const ABSENT: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stat {
    pub kind: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub links: u32,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    /// The filesystem's device and the inode's number.
    pub inode: (u64, u64),
    pub device: Device,
}

/// The clock that file times come from, which ticks every few milliseconds.
pub(super) fn file_clock() -> Timestamp {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Timestamp { seconds: now.tv_sec, nanos: now.tv_nsec as u32 }
}

/// The ctime of our own last write. Dropping it waits for the clock to pass that, so that any
/// other program's later write shows in a ctime.
pub(crate) struct Settling(pub(super) Timestamp);

impl Drop for Settling {
    fn drop(&mut self) {
        for _ in (0..250).take_while(|_| file_clock() <= self.0) {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Stat {
    /// Of `name` in `dir`, or with an empty name of `dir` itself.
    pub fn at(dir: BorrowedFd, name: &[u8]) -> rustix::io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
        let stat = statx(dir, name, flags, StatxFlags::BASIC_STATS)?;
        Ok(Self {
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            mode: u32::from(stat.stx_mode) & 0o7777,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            size: stat.stx_size,
            links: stat.stx_nlink,
            mtime: stat.stx_mtime.into(),
            ctime: stat.stx_ctime.into(),
            inode: (rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino),
            device: Device { major: stat.stx_rdev_major, minor: stat.stx_rdev_minor },
        })
    }

    pub fn of(file: impl AsFd) -> rustix::io::Result<Self> {
        Self::at(file.as_fd(), b"")
    }

    pub fn meta(&self, xattrs: Vec<(bstr::BString, bstr::BString)>) -> Meta {
        Meta { mode: self.mode, uid: self.uid, gid: self.gid, mtime: self.mtime, xattrs }
    }

    /// A directory's stamp also covers its `contents`.
    pub fn stamp(&self, name: &[u8], contents: Option<DirId>) -> Stamp {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let fields = [
            self.inode.1,
            self.size,
            self.mtime.seconds as u64,
            self.ctime.seconds as u64,
            pair(self.mtime.nanos, self.ctime.nanos),
        ];
        // A release of Rust that hashes otherwise costs one reading of every file.
        let mut hasher = DefaultHasher::new();
        hasher.write(fields.map(u64::to_le_bytes).as_flattened());
        hasher.write(contents.as_ref().map_or(&[], |dir| &dir.0.0));
        hasher.write(name);
        Stamp(hasher.finish() | 2)
    }

    /// Whether the filesystem seems to keep whole seconds only.
    pub fn has_coarse_times(&self) -> bool {
        self.ctime.nanos == 0
    }

    /// Whether any change after `clock` was read is sure to move the ctime.
    pub fn was_settled_at(&self, clock: Timestamp) -> bool {
        if self.has_coarse_times() {
            self.ctime.seconds < clock.seconds - 2
        } else {
            self.ctime < clock
        }
    }
}

//! What an image file held when it was last read, so that an untouched disk is not read again.
//! Losing it costs time and nothing else.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use sbx_store::objects::Image;
use sbx_store::writeback;

use super::mounts::{self, Filesystem};
use super::read_file::MappedWrites;
use super::stat::{Stat, file_clock};
use super::stat_cache::BOOT;

/// An open file whose every later change will show in its status.
pub(crate) struct ImageCache<'a> {
    file: &'a File,
    stat: Stat,
    note: PathBuf,
}

impl<'a> ImageCache<'a> {
    /// Call it before reading `file`. `None` when its status cannot vouch for its bytes.
    pub fn watch(file: &'a File, folder: &Path) -> Option<Self> {
        let clock = file_clock();
        let stat = Stat::of(file).ok()?;
        let Filesystem { mapped, is_local } = mounts::filesystem(file.as_fd())?;
        let is_watchable = is_local && mapped == MappedWrites::SeenAfterWriteback;
        if !is_watchable || stat.kind != FileType::RegularFile || !stat.was_settled_at(clock) {
            return None;
        }
        writeback::rearm_timestamps(file);
        let (device, inode) = stat.inode;
        Some(Self { file, stat, note: folder.join(format!("{device:x}-{inode:x}.stat")) })
    }

    pub fn holds(&self, image: Image) -> bool {
        fs::read(&self.note).is_ok_and(|noted| noted == self.fingerprint(image))
    }

    /// Notes that reading the file gave `image`, unless it changed meanwhile.
    pub fn remember(&self, image: Image) {
        // Removing first spares the flush that ext4 starts when a file is emptied and rewritten.
        let _ = fs::remove_file(&self.note);
        if Stat::of(self.file) == Ok(self.stat) {
            let _ = fs::write(&self.note, self.fingerprint(image));
        }
    }

    fn fingerprint(&self, image: Image) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&BOOT).update(&self.stat.stamp(b"", None).0.to_le_bytes());
        hasher.update(&image.len.to_le_bytes());
        hasher.update(&image.root.map_or([0; 32], |root| root.0.0)).finalize().into()
    }
}

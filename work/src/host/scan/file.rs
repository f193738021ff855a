//! Reading one regular file: into the store, or aside if it may have to be read again.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FileType, OFlags};
use sbx_store::content::{FileSource, path};
use sbx_store::objects::{Body, Content, Entry};
use sbx_store::{IoContext, Result};

use super::instant::Manner;
use super::unfinished::{Copied, Later, Slot};
use super::{Found, Place, Scanner};
use crate::host::attributes::Handle;
use crate::host::beneath;
use crate::host::read_file::{self, Earlier, MappedWrites};
use crate::host::stat::{Stamp, Stat, file_clock};
use crate::processes::{self, Openers};

/// By then the kernel has written back a file's mapped pages, so a store through them would show.
const WRITTEN_BACK_SECONDS: i64 = 600;
/// From this size on, copying is much quicker than storing.
const WORTH_COPYING_BYTES: u64 = 256 << 10;
/// Past this, copying goes at the disk's speed and gains nothing.
const MAX_COPIED_BYTES: u64 = 1 << 30;

impl Scanner<'_> {
    /// `None` when it has to be read again. `stat` becomes the status that was read.
    pub(super) fn file(
        &self,
        place: &Place,
        name: &[u8],
        stat: &mut Stat,
    ) -> Result<Option<Found>> {
        let path = path::join(place.path, name);
        let host_path = self.host_path(&path);
        let open = || beneath::open_file(place.dir, name, OFlags::RDONLY);
        let Some(file) = self.open(place, name, *stat, 0o400, open)? else { return Ok(None) };
        let clock = file_clock();
        *stat = Stat::of(&file).context("read", &host_path)?;
        if stat.kind != FileType::RegularFile {
            return Ok(None);
        }
        let (manner, mapped) = (self.pass.manner, place.filesystem.mapped);
        let is_changing = self.pass.notice(stat, || path.clone());
        let is_idle = stat.size == 0
            || (mapped != MappedWrites::Unseen
                && stat.ctime.seconds < clock.seconds - WRITTEN_BACK_SECONDS);
        let has_writer = match manner {
            Manner::Once | Manner::Paused => None,
            _ if is_idle => Some(false),
            // A network filesystem refuses leases for reasons of its own.
            _ => processes::is_open(&file, Openers::Writers)
                .filter(|is_open| !is_open || place.filesystem.is_local),
        };
        let skipped = || Ok(Some(Found::Read(Box::new(Slot::skipped(name)))));
        if has_writer == Some(true) {
            self.pass.suspect(&path);
        }
        if manner != Manner::Once
            && self.pass.is_spoilt()
            && (is_changing || has_writer == Some(true) || manner == Manner::Paused)
        {
            return skipped();
        }

        let source = FileSource { file: &file, path: &host_path, size: stat.size };
        // Writeback would lengthen the pause, for a file that is about to change again.
        let is_trusted = manner != Manner::Paused
            && read_file::watch(&source, mapped)
            && stat.was_settled_at(clock);
        if has_writer != Some(false) {
            read_file::await_writes(&file);
            self.pass.doubt(&path, is_trusted);
        }
        let xattrs =
            Handle::Open(file.as_fd()).xattrs().context("read the xattrs of", &host_path)?;
        let previous = place.previous.get(name)?.and_then(Entry::content);
        let earlier = Earlier {
            content: match previous {
                None => place.target.get(name)?.and_then(Entry::content),
                previous => previous,
            },
            reusable: self.options.reusable && previous.is_some(),
        };
        let fits =
            |bytes| self.gathered.copied.fetch_add(bytes, Relaxed) + bytes <= MAX_COPIED_BYTES;
        let is_copied = has_writer == Some(true)
            || (manner == Manner::Paused && stat.size >= WORTH_COPYING_BYTES);
        let folder = self.options.store.join("cache");
        let copy = if is_copied { read_file::copy(&source, &folder, fits)? } else { None };
        let content = match copy {
            Some(_) => Some(Content::Blob(Default::default())),
            None => read_file::store(self.writer, &source, earlier)?,
        };

        let after = Stat::of(&file).context("read", &host_path)?;
        if after != *stat || content.is_none() {
            self.pass.spoil(&after, path);
            if manner != Manner::Once {
                return skipped();
            }
        }
        let Some(content) = content else { return Ok(None) };
        let stamp =
            if is_trusted && after == *stat { stat.stamp(name, None) } else { Stamp::UNTRUSTED };
        let mut slot =
            self.slot(place, name, stat.meta(xattrs), Body::File(content), Some(stamp))?;
        slot.later =
            copy.map(|file| Later::File(Arc::new(Copied { file, size: stat.size, earlier })));
        Ok(Some(Found::Read(slot)))
    }
}

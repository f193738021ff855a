//! Directories whose storing waits until a pass is known to be good, and the writers run again.

use std::fs::File;
use std::sync::Arc;

use rayon::prelude::*;
use sbx_store::content::{FileSource, dir, path};
use sbx_store::objects::{Body, DirId, Entry, Meta};
use sbx_store::{Error, Result};

use super::{Scanner, Status};
use crate::host::listing::Listing;
use crate::host::read_file::{self, Earlier};
use crate::host::stat::Stamp;
use crate::host::stat_cache::{Seen, path_key};

/// One entry as it was read.
#[derive(Clone)]
pub(super) struct Slot {
    pub entry: Entry,
    pub stamp: Stamp,
    /// Where the entry's body is still to come from.
    pub later: Option<Later>,
}

#[derive(Clone)]
pub(super) enum Later {
    File(Arc<Copied>),
    Dir(Status),
    /// It was not read, since its pass was spoilt already.
    Never,
}

pub(super) struct Copied {
    pub file: File,
    pub size: u64,
    pub earlier: Earlier,
}

pub(super) struct Unfinished {
    pub slots: Vec<Slot>,
    pub listing: Listing,
    pub like: Option<DirId>,
}

impl Slot {
    pub fn skipped(name: &[u8]) -> Self {
        let entry = Entry { name: name.into(), meta: Meta::default(), body: Body::Fifo };
        Self { entry, stamp: Stamp::UNTRUSTED, later: Some(Later::Never) }
    }
}

impl Scanner<'_> {
    /// Stores a directory whose entries are all known.
    pub(super) fn store_dir(&self, path: &[u8], dir: Unfinished) -> Result<DirId> {
        let Unfinished { slots, listing, like } = dir;
        let (entries, stamps): (Vec<_>, _) =
            slots.into_iter().map(|slot| (slot.entry, slot.stamp)).unzip();
        let dir = dir::write(self.writer, &entries, like)?;
        self.gathered.seen.lock().insert(path_key(path), Arc::new(Seen { dir, stamps, listing }));
        Ok(dir)
    }

    /// Stores the unfinished directory at `path`, with all that it waits for.
    pub(super) fn finish_dir(&self, path: &[u8]) -> Result<DirId> {
        let unsettled = |path: &[u8]| Error::Unsettled(path.into());
        let dir = self.gathered.unfinished.lock().remove(&path_key(path));
        let mut dir = dir.ok_or_else(|| unsettled(path))?;
        dir.slots.par_iter_mut().filter(|slot| slot.later.is_some()).try_for_each(|slot| {
            let path = path::join(path, &slot.entry.name);
            slot.entry.body = match slot.later.take() {
                Some(Later::Dir(status)) => {
                    let contents = self.finish_dir(&path)?;
                    let stamp = status.stamp(&slot.entry.name, Some(contents));
                    slot.stamp = stamp.unwrap_or(Stamp::UNTRUSTED);
                    Body::Dir(contents)
                }
                Some(Later::File(copy)) => {
                    let host_path = self.host_path(&path);
                    let source = FileSource { file: &copy.file, path: &host_path, size: copy.size };
                    let content = read_file::store(self.writer, &source, copy.earlier)?;
                    Body::File(content.ok_or_else(|| unsettled(&path))?)
                }
                Some(Later::Never) | None => return Err(unsettled(&path)),
            };
            Ok(())
        })?;
        self.store_dir(path, dir)
    }
}

//! Storing one regular file that other programs may be writing.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use sbx_store::content::{FileSource, PAGE_BYTES, blob, image};
use sbx_store::objects::{Content, Meta};
use sbx_store::storage::Writer;
use sbx_store::{Error, IoContext, Result, writeback};

use super::attributes::Handle;
use super::stat::{Stat, file_clock};

/// How a filesystem tells of stores through a shared mapping. Once a mapped page is dirty they
/// move no timestamp, until the page has been written back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MappedWrites {
    SeenAfterWriteback,
    /// An overlay passes on only a full sync.
    SeenAfterSync,
    /// Pages in memory alone are never written back.
    Unseen,
}

pub(super) enum Outcome {
    /// `trusted` when any later change will show in the status.
    Steady {
        trusted: bool,
    },
    /// Only more was added, so the part read is a state that the file had.
    Grew,
    Changed,
}

pub(super) struct Reading {
    pub stat: Stat,
    pub meta: Meta,
    /// `None` when the file shrank under the read.
    pub content: Option<Content>,
    pub outcome: Outcome,
}

/// Reads `file` once. `earlier` decides whether it is an image, and if `reusable` helps to store it.
pub(super) fn read(
    writer: &Writer,
    file: &File,
    path: &Path,
    earlier: Option<Content>,
    reusable: bool,
    mapped: MappedWrites,
) -> Result<Reading> {
    let clock = file_clock();
    let stat = Stat::of(file).context("read", path)?;
    let watched = match mapped {
        _ if stat.size == 0 => true,
        MappedWrites::SeenAfterWriteback => {
            writeback::rearm_timestamps(file);
            true
        }
        // Syncing every file would be slow, and databases that map theirs keep whole pages.
        MappedWrites::SeenAfterSync => {
            !stat.size.is_multiple_of(PAGE_BYTES as u64) || file.sync_data().is_ok()
        }
        MappedWrites::Unseen => false,
    };
    let meta = stat.meta(Handle::Open(file.as_fd()).xattrs().context("read the xattrs of", path)?);
    let source = FileSource { file, path, size: stat.size };
    let store = || {
        let content = match earlier {
            Some(Content::Image(like)) => {
                image::write(writer, &source, reusable.then_some(like)).map(Content::Image)
            }
            like => blob::write(writer, &source, like.filter(|_| reusable)).map(Content::Blob),
        };
        match content {
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::UnexpectedEof => {
                Ok(None)
            }
            content => content.map(Some),
        }
    };
    let content = store()?;
    let after = Stat::of(file).context("read", path)?;
    let outcome = match content {
        Some(_) if after == stat => {
            Outcome::Steady { trusted: watched && stat.was_settled_at(clock) }
        }
        Some(_) if after.size > stat.size && store()? == content => Outcome::Grew,
        _ => Outcome::Changed,
    };
    Ok(Reading { stat, meta, content, outcome })
}

//! Taking the bytes of one regular file that other programs may be writing.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use sbx_store::content::{FileSource, PAGE_BYTES, Source, blob, image, pages};
use sbx_store::objects::Content;
use sbx_store::storage::Writer;
use sbx_store::{Error, IoContext, Result, writeback};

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

/// Returns whether every later change of the file will show in its status.
pub(super) fn watch(source: &FileSource, mapped: MappedWrites) -> bool {
    match mapped {
        _ if source.size == 0 => true,
        MappedWrites::SeenAfterWriteback => {
            writeback::rearm_timestamps(source.file);
            true
        }
        // Syncing every file would be slow, and databases that map theirs keep whole pages.
        MappedWrites::SeenAfterSync => {
            !source.size.is_multiple_of(PAGE_BYTES as u64) || source.file.sync_data().is_ok()
        }
        MappedWrites::Unseen => false,
    }
}

/// A write moves the times before it moves the data. Looking for data waits for one under way.
pub(super) fn await_writes(file: &File) {
    let _ = rustix::fs::seek(file, rustix::fs::SeekFrom::Data(0));
}

/// What a file held before. It decides whether the file is an image, and if `reusable` helps to
/// store it.
#[derive(Clone, Copy)]
pub(super) struct Earlier {
    pub content: Option<Content>,
    pub reusable: bool,
}

/// `None` when the file shrank under the read.
pub(super) fn store(
    writer: &Writer,
    source: &FileSource,
    Earlier { content, reusable }: Earlier,
) -> Result<Option<Content>> {
    let content = match content {
        Some(Content::Image(like)) => {
            image::write(writer, source, reusable.then_some(like)).map(Content::Image)
        }
        like if source.path.ends_with(pages::FILE_NAME)
            && like.is_none_or(|like| pages::is_paged(writer, like)) =>
        {
            pages::write(writer, source, like.filter(|_| reusable)).map(Content::Blob)
        }
        like => blob::write(writer, source, like.filter(|_| reusable)).map(Content::Blob),
    };
    match content {
        Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        content => content.map(Some),
    }
}

/// A nameless copy in `folder`: a clone, or else a real one if `may_copy` allows its size.
pub(super) fn copy(
    source: &FileSource,
    folder: &Path,
    may_copy: impl FnOnce(u64) -> bool,
) -> Result<Option<File>> {
    let mut copy = tempfile::tempfile_in(folder).context("create a file in", folder)?;
    if rustix::fs::ioctl_ficlone(&copy, source.file).is_err() {
        let extents = source.extents()?;
        if !may_copy(extents.iter().map(|extent| extent.end - extent.start).sum()) {
            return Ok(None);
        }
        let mut file = source.file;
        for extent in extents {
            let at = SeekFrom::Start(extent.start);
            file.seek(at)
                .and(copy.seek(at))
                .and_then(|_| io::copy(&mut file.take(extent.end - extent.start), &mut copy))
                .context("copy", source.path)?;
        }
    }
    copy.set_len(source.size).context("copy", source.path)?;
    Ok(Some(copy))
}

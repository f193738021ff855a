//! Making sure that the store can read back the files that are about to be destroyed.

use std::os::fd::AsFd;
use std::path::Path;

use bstr::BString;
use rayon::prelude::*;
use sbx_store::content::walk::Link;
use sbx_store::content::{FileSource, path};
use sbx_store::objects::{Body, Content};
use sbx_store::storage::Writer;
use sbx_store::{ErrorKind, Fault, Result, Store, Task};

use super::beneath;
use super::read_file::{self, Earlier};

#[derive(Debug, thiserror::Error)]
#[error(
    "the stored copies of files such as {0:?} cannot be read back, even after storing them again"
)]
struct Unreadable(BString);

impl Fault for Unreadable {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Damaged
    }

    fn hint(&self) -> Option<String> {
        Some("no file was changed; check the store's disk, and see `sbx verify`".into())
    }
}

/// Each of `doomed` is a path under `dir`, and what the store is meant to hold for it. What it does
/// not hold is stored again from the file.
pub(crate) fn secure(
    store: &Store,
    task: &Task,
    dir: &Path,
    mut doomed: Vec<(BString, Content)>,
) -> Result<()> {
    let is_whole = |files: &[(BString, Content)]| {
        store.read_back(task, files.iter().flat_map(|(_, it)| Link::of_body(&Body::File(*it))))
    };
    if is_whole(&doomed)? {
        return Ok(());
    }
    let root = beneath::open_reachable(task, dir)?;
    let read = |writer: &Writer, (at, content): &(BString, Content)| {
        let Ok(file) = beneath::open_path(root.as_fd(), at) else { return Ok(None) };
        let source =
            FileSource { file: &file, path: &dir.join(path::as_host(at)), size: content.size() };
        read_file::store(writer, &source, Earlier { content: Some(*content), reusable: false })
    };
    // A file whose changes are being discarded has nothing to give.
    let dry = Writer::dry(store.objects(), task);
    doomed.retain(|file| read(&dry, file).is_ok_and(|found| found == Some(file.1)));
    let writer = Writer::new(store.objects(), task);
    doomed.par_iter().try_for_each(|file| read(&writer, file).map(drop))?;
    if writer.flush()?.objects > 0 {
        task.warn(
            "some stored data was damaged or out of reach, and was stored again from the files",
        );
    }
    match doomed.first() {
        Some((first, _)) if !is_whole(&doomed)? => Err(Unreadable(first.clone()).into()),
        _ => Ok(()),
    }
}

//! Putting back a file that programs keep open for appending, without replacing it.

use std::io::{Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::OFlags;
use sbx_store::content::diff::Change;
use sbx_store::content::path;
use sbx_store::objects::Entry;
use sbx_store::{Error, IoContext, Result, Task};

use super::attributes::{Handle, Present};
use super::beneath;
use super::fill::Filler;
use super::privileges::Privileges;
use super::stat::Stat;
use super::way::Way;
use super::written_pages::WrittenPages;
use crate::processes::{InUse, Pause};

/// What was appended since the logs were read follows what is put back, unless `discard`. A log
/// that is to go is emptied.
pub(super) fn put_back(
    objects: &WrittenPages,
    task: &Task,
    (root, root_dir): (&Path, BorrowedFd),
    way: &Way,
    discard: bool,
    privileges: Privileges,
) -> Result<()> {
    let Some(first) = way.logs.first() else { return Ok(()) };
    let pause = Pause::new()?;
    let running = pause.hold(way.appenders.clone());
    if !running.is_empty() {
        return Err(InUse::new(first.path.clone(), running).into());
    }
    for Change { path, old, new, .. } in &way.logs {
        let host_path = &root.join(path::as_host(path));
        let (dir, name) = beneath::open_parent(root_dir, path).context("open", host_path)?;
        let file =
            beneath::open_file(dir.as_fd(), name, OFlags::RDWR).context("open", host_path)?;
        let stat = Stat::of(&file).context("read", host_path)?;
        let [saved, size] = [old, new].map(|entry| entry.as_ref().map_or(0, Entry::size));
        let mut since = Vec::new();
        if !discard {
            if stat.size < saved {
                return Err(Error::ChangedMeanwhile(path.clone()));
            }
            (&file)
                .seek(SeekFrom::Start(saved))
                .and_then(|_| (&file).read_to_end(&mut since))
                .context("read", host_path)?;
        }
        file.set_len(0).context("write", host_path)?;
        let filler = Filler { objects, task, file: &file, path: host_path };
        let filled = new.iter().filter_map(Entry::content).try_for_each(|it| filler.fill(it));
        file.write_all_at(&since, size).context("write", host_path).and(filled)?;
        if let Some(new) = new {
            let handle = Handle::Open(file.as_fd());
            let meta = privileges.cut(&new.meta).unwrap_or_else(|| new.meta.clone());
            let restored = handle.restore(&meta, Present::existing(&stat), since.is_empty());
            restored.context("set the attributes of", host_path)?;
        }
    }
    Ok(())
}

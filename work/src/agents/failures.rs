//! A hook tells its agent nothing, so it leaves word for `status`. That needs no open store.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use sbx_store::content::path;

use super::{own_file, own_files, replace_file};

const FOLDER: &str = "failures";

/// Notes that a checkpoint failed in the canonical `dir`. If even this fails, nobody can be told.
pub fn note_hook_failure(store_dir: &Path, dir: &Path, why: &str) {
    let dir = dir.as_os_str().as_bytes();
    let note = [dir, b"\0", why.as_bytes()].concat();
    let _ = replace_file(&own_file(store_dir, FOLDER, dir), &note, false);
}

fn notes_under(store_dir: &Path, workspace: &Path) -> impl Iterator<Item = (PathBuf, String)> {
    own_files(store_dir, FOLDER).filter_map(move |file| {
        let note = fs::read(&file).ok()?;
        let (dir, why) = note.split_once_str("\0")?;
        path::as_host(dir).starts_with(workspace).then(|| (file, why.to_str_lossy().into_owned()))
    })
}

/// Why the last checkpoint in `workspace` failed, if it did.
pub fn hook_failure(store_dir: &Path, workspace: &Path) -> Option<String> {
    let time = |(file, _): &(PathBuf, String)| file.metadata().and_then(|it| it.modified()).ok();
    notes_under(store_dir, workspace).max_by_key(time).map(|(_, why)| why)
}

pub(super) fn clear(store_dir: &Path, workspace: &Path) {
    for (file, _) in notes_under(store_dir, workspace) {
        let _ = fs::remove_file(file);
    }
}

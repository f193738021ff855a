//! How changed paths are printed, by every command that lists them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use sbx_proto::{Change, ChangeKind, Entry, EntryKind, RestoreStats};

use crate::output::{Color, Output};
use crate::text::{Text, count, size};

/// One line for each change: git's letter, a tab and the path.
pub fn write_names<'a>(
    out: &mut Output,
    changes: impl IntoIterator<Item = &'a Change>,
) -> io::Result<()> {
    for change in changes {
        let letter = match change.kind() {
            ChangeKind::Added => out.paint(Color::Green, 'A'),
            ChangeKind::Deleted => out.paint(Color::Red, 'D'),
            ChangeKind::TypeChanged => out.paint(Color::Yellow, 'T'),
            _ => out.paint(Color::Yellow, 'M'),
        };
        writeln!(out, "{letter}\t{}", path(change))?;
    }
    Ok(())
}

/// The line that stands for the changes to generated paths, if there are any.
pub fn write_generated(out: &mut Output, paths: u64) -> io::Result<()> {
    match paths {
        0 => Ok(()),
        _ => writeln!(out, "# {} changed (--all lists them)", count(paths, "generated path")),
    }
}

/// [`write_names`], with one line for each git directory and one for the `generated` paths, unless
/// `all` are wanted.
pub fn write_folded<'a>(
    out: &mut Output,
    changes: impl IntoIterator<Item = &'a Change>,
    generated: u64,
    all: bool,
) -> io::Result<()> {
    if all {
        return write_names(out, changes);
    }
    let mut in_git = BTreeMap::new();
    for change in changes.into_iter().filter(|change| !change.generated) {
        match git_dir(&change.path) {
            Some(dir) => *in_git.entry(dir).or_default() += 1,
            None => write_names(out, [change])?,
        }
    }
    for (dir, paths) in in_git {
        writeln!(out, "# {}: {} changed (--all lists them)", Text(dir), count(paths, "path"))?;
    }
    write_generated(out, generated)
}

/// The outermost `.git/` that `path` is inside.
fn git_dir(path: &[u8]) -> Option<&[u8]> {
    let mut dirs = (1..path.len()).filter(|end| path[end - 1] == b'/').map(|end| &path[..end]);
    dirs.find(|dir| *dir == b".git/" || dir.ends_with(b"/.git/"))
}

/// The escaped path. A directory's ends in a slash.
pub fn path(change: &Change) -> String {
    let entry = change.new.as_ref().or(change.old.as_ref());
    match entry.map(Entry::kind) {
        _ if change.path.is_empty() => "./".to_owned(),
        Some(EntryKind::Directory) => format!("{}/", Text(&change.path)),
        _ => Text(&change.path).to_string(),
    }
}

pub fn kind_name(kind: EntryKind) -> &'static str {
    match kind {
        EntryKind::File | EntryKind::Unspecified => "file",
        EntryKind::Image => "image",
        EntryKind::Directory => "directory",
        EntryKind::Symlink => "symlink",
        EntryKind::Fifo => "FIFO",
        EntryKind::CharDevice => "character device",
        EntryKind::BlockDevice => "block device",
    }
}

/// "wrote 3 paths (1.2 KiB), removed 1".
pub fn restored(stats: Option<RestoreStats>) -> String {
    let stats = stats.unwrap_or_default();
    let written =
        format!("wrote {} ({})", count(stats.written_paths, "path"), size(stats.written_bytes));
    match stats.removed_paths {
        0 => written,
        removed => format!("{written}, removed {removed}"),
    }
}

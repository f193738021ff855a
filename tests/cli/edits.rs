//! Random edits over a few names, so that they often collide.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::XattrFlags;

use crate::common::noise;

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Text,
    Binary,
    Append,
    Remove,
    Mkdir,
    Rename,
    Symlink,
    HardLink,
    Chmod,
    Xattr,
}

use Edit::*;

pub const ALL: &[Edit] =
    &[Text, Binary, Append, Remove, Mkdir, Mkdir, Rename, Rename, Symlink, HardLink, Chmod, Xattr];
pub const ALL_BUT_HARD_LINKS: &[Edit] =
    &[Text, Binary, Append, Remove, Mkdir, Mkdir, Rename, Rename, Symlink, Chmod, Xattr];
/// Those that a patch can express.
pub const PATCHABLE: &[Edit] = &[Text, Text, Append, Remove, Mkdir, Rename, Symlink, Chmod];

const NAMES: [&str; 5] = ["a", "b", "c d", "a.é", "e\"q"];
const LINES: [&str; 7] = ["one\n", "two\n", "\n", "dos\r\n", "-- dashes\n", "\tthree \n", "open"];

pub fn edit_randomly(root: &Path, rng: &mut Rng, kinds: &[Edit], count: usize) {
    for _ in 0..count {
        let edit = kinds[rng.usize(..kinds.len())];
        let (path, other) = (random_path(root, rng), random_path(root, rng));
        println!("{edit:?} {path:?} {other:?}");
        match apply(edit, &path, &other, rng).map_err(|error| (error.kind(), error)) {
            // Many random renames are impossible.
            Ok(())
            | Err((
                ErrorKind::NotFound
                | ErrorKind::IsADirectory
                | ErrorKind::NotADirectory
                | ErrorKind::DirectoryNotEmpty
                | ErrorKind::InvalidInput
                | ErrorKind::CrossesDevices,
                _,
            )) => {}
            Err((_, error)) => panic!("{edit:?} of {path:?} failed: {error}"),
        }
    }
}

/// A path whose parents are all real directories.
fn random_path(root: &Path, rng: &mut Rng) -> PathBuf {
    let mut path = root.to_owned();
    loop {
        path.push(NAMES[rng.usize(..NAMES.len())]);
        if !is(&path, fs::Metadata::is_dir) || rng.u8(..3) == 0 {
            return path;
        }
    }
}

fn is(path: &Path, kind: fn(&fs::Metadata) -> bool) -> bool {
    path.symlink_metadata().is_ok_and(|stat| kind(&stat))
}

fn apply(edit: Edit, path: &Path, other: &Path, rng: &mut Rng) -> io::Result<()> {
    let (file, dir) = (is(path, fs::Metadata::is_file), is(path, fs::Metadata::is_dir));
    let remove = |path: &Path| match path.symlink_metadata() {
        Ok(stat) if stat.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    };
    let lines = String::from_iter((0..rng.usize(..12)).map(|_| LINES[rng.usize(..LINES.len())]));
    match edit {
        Text | Binary => {
            if !file {
                remove(path)?;
            }
            match edit {
                Text => fs::write(path, lines),
                _ => fs::write(path, noise(rng.u64(..4), rng.u64(..200_000))),
            }
        }
        Append if file => File::options().append(true).open(path)?.write_all(lines.as_bytes()),
        Remove => remove(path),
        Mkdir => remove(path).and_then(|()| fs::create_dir(path)),
        Rename => fs::rename(path, other),
        Symlink => remove(path).and_then(|()| symlink(NAMES[rng.usize(..NAMES.len())], path)),
        HardLink if file && !path.starts_with(other) => {
            remove(other).and_then(|()| fs::hard_link(path, other))
        }
        Chmod if file || dir => {
            let modes = if dir { [0o700, 0o1777] } else { [0o644, 0o755] };
            fs::set_permissions(path, Permissions::from_mode(modes[rng.usize(..2)]))
        }
        Xattr if file || dir => {
            let value = [rng.u8(..3)];
            Ok(rustix::fs::setxattr(path, "user.mark", &value, XattrFlags::empty())?)
        }
        Append | HardLink | Chmod | Xattr => Ok(()),
    }
}

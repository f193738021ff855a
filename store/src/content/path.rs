//! Paths inside a tree: names joined by `/`, with none in front. The root is the empty path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};

use crate::{Error, Result};

/// Directories inside one another.
pub const MAX_DEPTH: usize = 10_000;

pub fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        Err(Error::limit("the nesting of directories", MAX_DEPTH))
    } else {
        Ok(())
    }
}

pub fn join(dir: &[u8], name: &[u8]) -> BString {
    if dir.is_empty() || name.is_empty() { [dir, name].concat() } else { [dir, name].join(&b'/') }
        .into()
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

/// The directory and the last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.rsplit_once_str("/").unwrap_or((b"", path))
}

/// `path`, and each directory above it up to the root.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |path| (!path.is_empty()).then(|| split(path).0))
}

/// A path as a user typed it, with `.`, `..` and extra slashes resolved.
pub fn normalize(path: &[u8]) -> Result<BString> {
    let mut kept = Vec::new();
    for name in names(path).filter(|name| *name != b".") {
        if name.contains(&0) {
            return Err(Error::invalid("path", path, "it holds a NUL byte"));
        } else if name != b".." {
            kept.push(name);
        } else if kept.pop().is_none() {
            return Err(Error::invalid("path", path, "it leads out of the tree"));
        }
    }
    check_depth(kept.len()).map(|()| kept.join(&b'/').into())
}

/// What is left of `path` below `dir`, if it is `dir` or inside it.
pub fn below<'a>(dir: &[u8], path: &'a [u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(dir)?;
    if dir.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
}

pub fn as_host(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

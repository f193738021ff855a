//! `.sbxignore` files: gitignore syntax, each ruling its own directory and all below.

use std::collections::BTreeSet;

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use sbx_store::content::diff::Change;
use sbx_store::content::{IgnoreFile, path};
use sbx_store::{Error, Result, Task};

pub(super) const FILE_NAME: &[u8] = b".sbxignore";
pub(super) const MAX_BYTES: usize = IgnoreFile::MAX_BYTES;

pub(super) struct Rules<'a> {
    dir: &'a [u8],
    patterns: IgnoreFile,
    outer: Option<&'a Rules<'a>>,
}

pub(super) fn too_large(dir: &[u8]) -> Error {
    Error::limit(format!("the size in bytes of {:?}", path::join(dir, FILE_NAME)), MAX_BYTES)
}

impl<'a> Rules<'a> {
    /// A bad pattern is a warning: it matches nothing, as in git.
    pub fn parse(
        task: &Task,
        dir: &'a [u8],
        bytes: &[u8],
        outer: Option<&'a Self>,
    ) -> Result<Self> {
        let (file, patterns) = (path::join(dir, FILE_NAME), IgnoreFile::parse(bytes));
        for (number, reason) in &patterns.bad_lines {
            task.warn(format!("line {number} of {file:?} is disregarded: {reason}"));
        }
        task.check().map(|()| Self { dir, patterns, outer })
    }

    /// The nearest file with a pattern for `path` decides.
    pub fn exclude(&self, path: &[u8], is_dir: bool) -> bool {
        let verdict = |rules: &Self| rules.patterns.verdict(path::below(rules.dir, path)?, is_dir);
        std::iter::successors(Some(self), |rules| rules.outer).find_map(verdict).unwrap_or(false)
    }
}

/// The paths that `changes` take away and that the ignore `files`, by their directory, cover.
/// Whoever made that tree may well have had them.
pub(crate) fn newly_ignored(
    files: &HashMap<BString, Vec<u8>>,
    changes: &[Change],
) -> BTreeSet<BString> {
    if files.is_empty() {
        return BTreeSet::new();
    }
    let files = HashMap::from_iter(
        files.iter().map(|(dir, text)| (dir.as_slice(), IgnoreFile::parse(text))),
    );
    let is_excluded = |at: &[u8], is_dir| {
        let verdict = |dir: &[u8]| files.get(dir)?.verdict(path::below(dir, at)?, is_dir);
        !at.is_empty() && path::ancestors(path::split(at).0).find_map(verdict) == Some(true)
    };
    let (mut ignored, mut new_files) = (BTreeSet::<BString>::new(), BTreeSet::new());
    for Change { path, old, new, .. } in changes {
        if let Some(new) = new {
            new_files.extend(new.dir().is_none().then_some(path.as_bstr()));
            continue;
        }
        let is_dir = old.as_ref().is_some_and(|old| old.dir().is_some());
        if path::ancestors(path).any(|at| is_excluded(at, is_dir || at.len() < path.len()))
            && !path::ancestors(path).any(|at| new_files.contains(at.as_bstr()))
        {
            ignored.insert(path.clone());
        }
    }
    ignored
}

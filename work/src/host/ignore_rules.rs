//! `.sbxignore` files: gitignore syntax, each ruling its own directory and all below.

use std::collections::BTreeSet;

use bstr::BString;
use foldhash::HashMap;
use sbx_store::content::diff::Change;
use sbx_store::content::{IgnoreFile, dir, path, read};
use sbx_store::objects::Tree;
use sbx_store::storage::Objects;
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

/// The paths that `changes` take away although the ignore files that come with `to` cover them.
/// Whoever made that tree may well have had them.
pub(crate) fn newly_ignored(
    objects: &dyn Objects,
    to: &Tree,
    changes: &[Change],
) -> Result<BTreeSet<BString>> {
    let mut ignored = BTreeSet::new();
    if !changes.iter().any(|it| it.new.as_ref().is_some_and(|new| new.name == FILE_NAME)) {
        return Ok(ignored);
    }
    let (mut files, mut new_files) = (HashMap::default(), BTreeSet::new());
    for Change { path, old, new, .. } in changes {
        if let Some(new) = new {
            new_files.extend(new.dir().is_none().then_some(path.as_slice()));
            continue;
        }
        for dir in path::ancestors(path::split(path).0) {
            if !files.contains_key(dir) {
                let found = dir::lookup(objects, to, &path::join(dir, FILE_NAME))?;
                let read = |content| read::to_vec(objects, content, MAX_BYTES);
                let text = found.and_then(|it| it.content()).map(read).transpose()?.flatten();
                files.insert(dir, IgnoreFile::parse(&text.unwrap_or_default()));
            }
        }
        let is_excluded = |at: &[u8]| {
            let is_dir = at.len() < path.len() || old.as_ref().is_some_and(|it| it.dir().is_some());
            let verdict = |dir| files[dir].verdict(path::below(dir, at)?, is_dir);
            !at.is_empty() && path::ancestors(path::split(at).0).find_map(verdict) == Some(true)
        };
        if path::ancestors(path).any(is_excluded)
            && !path::ancestors(path).any(|at| new_files.contains(at))
        {
            ignored.insert(path.clone());
        }
    }
    Ok(ignored)
}

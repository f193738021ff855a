//! `.sbxignore` files: gitignore syntax, each ruling its own directory and all below.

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

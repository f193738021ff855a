//! `.sbxignore` files: gitignore syntax, each ruling its own directory and all below.

use bstr::ByteSlice;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sbx_store::content::path;
use sbx_store::{Error, Result, Task};

pub(super) const FILE_NAME: &[u8] = b".sbxignore";
pub(super) const MAX_BYTES: usize = 1 << 20;

pub(super) struct Rules<'a> {
    dir: &'a [u8],
    patterns: Gitignore,
    outer: Option<&'a Rules<'a>>,
}

pub(super) fn too_large(dir: &[u8]) -> Error {
    Error::limit(format!("the size in bytes of {:?}", path::join(dir, FILE_NAME)), MAX_BYTES)
}

/// Text as editors save it: UTF-8 or, with a byte order mark, UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => rest.to_str_lossy().into_owned(),
    }
}

impl<'a> Rules<'a> {
    /// A bad pattern is a warning: it excludes nothing, which loses nothing.
    pub fn parse(
        task: &Task,
        dir: &'a [u8],
        bytes: &[u8],
        outer: Option<&'a Self>,
    ) -> Result<Self> {
        let file = path::join(dir, FILE_NAME);
        let mut builder = GitignoreBuilder::new(".");
        for (number, line) in (1..).zip(decode(bytes).replace("\r\n", "\n").split(['\n', '\r'])) {
            if let Err(error) = builder.add_line(None, line) {
                task.warn(format!("line {number} of {file:?} is disregarded: {error}"));
            }
        }
        let patterns =
            builder.build().map_err(|error| Error::invalid("ignore file", &file, error))?;
        Ok(Self { dir, patterns, outer })
    }

    /// The nearest file with a pattern for `path` decides.
    pub fn exclude(&self, path: &[u8], is_dir: bool) -> bool {
        let verdict = |rules: &Self| {
            let found =
                rules.patterns.matched(path::as_host(path::below(rules.dir, path)?), is_dir);
            (!found.is_none()).then(|| found.is_ignore())
        };
        std::iter::successors(Some(self), |rules| rules.outer).find_map(verdict).unwrap_or(false)
    }
}

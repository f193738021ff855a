//! How the caller wants conflicts settled.

use std::collections::BTreeMap;

use bstr::BString;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use sbx_store::content::path;
use sbx_store::{Error, Result};

const MAX_GLOBS: usize = 10_000;
const MAX_GLOB_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ours = 1,
    Theirs = 2,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Ours { Self::Theirs } else { Self::Ours }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// That side wins where the two conflict. Changes that do not conflict are still combined.
    Side(Side),
    Base,
    Delete,
    /// A regular file with these bytes.
    Content(Vec<u8>),
}

#[derive(Clone, Debug, Default)]
pub struct Choices {
    /// By the path of the conflict.
    pub resolutions: BTreeMap<BString, Resolution>,
    /// For the other conflicts: globs as in `.sbxignore`, of which the longest that matches decides.
    /// An empty one matches everything.
    pub preferences: Vec<(Side, String)>,
}

pub(super) struct Chooser<'a> {
    pub choices: &'a Choices,
    globs: GlobSet,
}

impl<'a> Chooser<'a> {
    pub fn new(choices: &'a Choices) -> Result<Self> {
        if choices.preferences.len() > MAX_GLOBS {
            return Err(Error::limit("the number of globs", MAX_GLOBS));
        }
        let mut globs = GlobSetBuilder::new();
        for (side, typed) in &choices.preferences {
            if typed.len() > MAX_GLOB_BYTES {
                return Err(Error::limit("the size in bytes of a glob", MAX_GLOB_BYTES));
            }
            if choices.preferences.iter().any(|other| other.0 != *side && other.1 == *typed) {
                return Err(Error::invalid("glob", typed, "it is given for both ours and theirs"));
            }
            let pattern = match typed.trim_end_matches('/') {
                "" | "." => "**".to_owned(),
                name if !name.contains('/') => format!("**/{name}"),
                rooted => rooted.trim_start_matches("./").trim_start_matches('/').to_owned(),
            };
            let glob = GlobBuilder::new(&pattern).literal_separator(true).build();
            globs.add(glob.map_err(|error| Error::invalid("glob", typed, error.kind()))?);
        }
        let globs = globs.build().map_err(|error| Error::invalid("glob", "", error))?;
        Ok(Self { choices, globs })
    }

    /// For a conflict that concerns `paths`, its own first.
    pub fn choose(&self, paths: &[BString]) -> Option<Resolution> {
        if let Some(resolution) = self.choices.resolutions.get(paths.first()?) {
            return Some(resolution.clone());
        }
        let within = paths.iter().flat_map(|path| path::as_host(path).ancestors());
        let matches = within.flat_map(|path| self.globs.matches(path));
        let best =
            matches.map(|at| &self.choices.preferences[at]).max_by_key(|(_, glob)| glob.len());
        best.map(|(side, _)| Resolution::Side(*side))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_glob_that_matches_decides() {
        let preferences = [(Side::Ours, ""), (Side::Theirs, "*.lock"), (Side::Theirs, "/build/")];
        let preferences = preferences.map(|(side, glob)| (side, glob.to_owned())).into();
        let choices = Choices { preferences, ..Choices::default() };
        let chooser = Chooser::new(&choices).unwrap();
        for (path, side) in [
            ("", Side::Ours),
            ("a/b/Cargo.lock", Side::Theirs),
            ("build/x/y", Side::Theirs),
            ("src/build/y", Side::Ours),
        ] {
            assert_eq!(chooser.choose(&[path.into()]), Some(Resolution::Side(side)), "{path}");
        }
    }
}

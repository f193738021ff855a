//! Commits whose contents retention has dropped.

use super::Store;
use crate::Result;
use crate::objects::{Commit, CommitId};

impl Store {
    /// Whether some or all of the commit's contents were dropped on purpose.
    pub fn is_thinned(&self, _id: CommitId) -> Result<bool> {
        Ok(false)
    }

    /// What is left of `commit`; an error that says so when that is nothing.
    pub(crate) fn remains(&self, _id: CommitId, commit: Commit) -> Result<Commit> {
        Ok(commit)
    }
}

//! Commits that have lost some or all of their contents on purpose.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::objects::codec::decode;
use crate::objects::{Blob, Commit, CommitId, DirId, Tree};
use crate::storage::{Lookup, Table, Transaction};
use crate::{ErrorKind, Fault, Result};

/// By commit id, for every repo at once.
const THINNED: Table<Thinning> = Table::new("thinned");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Pruned,
    /// Nothing led to it any more, so even its description is gone.
    Collected,
    Purged,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thinning {
    pub cause: Cause,
    /// `None` when no contents are left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remains: Option<Remains>,
}

/// The tree that stands in for a commit's own, whose id cannot change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remains {
    root: DirId,
    links: BString,
    /// Whether the machine record still describes it.
    is_vm: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attachments: Option<DirId>,
    /// Only attachments were dropped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_all_files: bool,
}

impl Remains {
    pub(crate) fn new(tree: &Tree, is_vm: bool, attachments: Option<DirId>) -> Self {
        let mut links = Vec::new();
        tree.links.encode(&mut links);
        Self { root: tree.root, links: links.into(), is_vm, attachments, has_all_files: false }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("commit {} was thinned: {}", id.short(), match cause {
    Cause::Collected => "nothing led to it any more, and gc removed it",
    Cause::Pruned | Cause::Purged => "prune dropped its contents",
})]
pub struct Thinned {
    pub(super) id: CommitId,
    pub(super) cause: Cause,
}

impl Fault for Thinned {
    fn kind(&self) -> ErrorKind {
        ErrorKind::NotFound
    }

    fn hint(&self) -> Option<String> {
        let hint = match self.cause {
            Cause::Collected => {
                "its undo window had passed, or `gc --now` waived it; tag commits that must stay"
            }
            Cause::Pruned | Cause::Purged => {
                "`sbx log` marks thinned commits; use another, and tag those that must stay"
            }
        };
        Some(hint.into())
    }
}

impl Thinning {
    pub const PRUNED: Self = Self { cause: Cause::Pruned, remains: None };

    pub(crate) fn total(cause: Cause) -> Self {
        Self { cause, remains: None }
    }

    pub(crate) fn has_all_files(&self) -> bool {
        self.remains.as_ref().is_some_and(|remains| remains.has_all_files)
    }

    /// What is left of `commit`; an error that says so when that is nothing.
    pub fn apply(&self, id: CommitId, mut commit: Commit) -> Result<Commit> {
        let remains = self.remains.as_ref().ok_or(Thinned { id, cause: self.cause })?;
        commit.tree.root = remains.root;
        commit.tree.links = decode(id.0, &remains.links, Blob::decode)?;
        commit.machine.take_if(|_| !remains.is_vm);
        commit.attachments = remains.attachments;
        Ok(commit)
    }
}

impl Store {
    pub fn thinning(&self, id: CommitId) -> Result<Option<Thinning>> {
        Self::thinning_in(self.records(), id)
    }

    pub fn thinning_in(records: &impl Lookup, id: CommitId) -> Result<Option<Thinning>> {
        records.get(&THINNED, id.as_bytes())
    }

    /// Whether some or all of the commit's files were dropped on purpose.
    pub fn is_thinned(&self, id: CommitId) -> Result<bool> {
        Ok(self.thinning(id)?.is_some_and(|thinning| !thinning.has_all_files()))
    }

    pub fn set_thinning(
        transaction: &mut Transaction,
        id: CommitId,
        thinning: Option<&Thinning>,
    ) -> Result<()> {
        transaction.remove(&THINNED, id.as_bytes());
        thinning.map_or(Ok(()), |thinning| transaction.set(&THINNED, id.as_bytes(), thinning))
    }

    /// Lifts the mark of a collected commit that has come back, by a pull or an import.
    pub(super) fn revive(transaction: &mut Transaction, id: CommitId) -> Result<()> {
        if Self::thinning_in(transaction, id)? == Some(Thinning::total(Cause::Collected)) {
            transaction.remove(&THINNED, id.as_bytes());
        }
        Ok(())
    }

    /// The commit as [`hold`](Self::hold) would give it, or `None` when it has no contents.
    pub fn contents(&self, id: CommitId) -> Result<Option<Commit>> {
        match self.thinning(id)? {
            None => self.read_commit(id).map(Some),
            Some(Thinning { remains: None, .. }) => Ok(None),
            Some(thinning) => thinning.apply(id, self.read_commit(id)?).map(Some),
        }
    }
}

//! Repos, and their branches and tags.

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::{Store, check_ref_name, check_repo_name};
use crate::objects::{CommitId, Timestamp};
use crate::storage::{Lookup, Table, Transaction, key};
use crate::{Error, Result, Task};

pub const REPOS: Table<Repo> = Table::new("repo");
pub const REFS: Table<CommitId> = Table::new("ref");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repo {
    /// The operation that made it, which tells it from an earlier repo of the same name.
    pub born: u64,
    pub created: Timestamp,
}

/// The part of the log that belongs to the last repo of a name, where `born` does not say it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Life {
    /// Its first operation since a namesake's last.
    first: u64,
    deleted: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefKind {
    Branch,
    Tag,
}

impl RefKind {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Branch => "branch",
            Self::Tag => "tag",
        }
    }
}

pub fn ref_key(repo: &str, kind: RefKind, name: &str) -> Vec<u8> {
    key(&[repo.as_bytes(), &kind.noun().as_bytes()[..1], name.as_bytes()])
}

/// The repo, the kind and the name.
pub fn split_ref_key(key: &[u8]) -> Option<(&str, RefKind, &str)> {
    let mut parts = key.to_str().ok()?.splitn(3, '\0');
    Some((
        parts.next()?,
        if parts.next()? == "b" { RefKind::Branch } else { RefKind::Tag },
        parts.next()?,
    ))
}

pub fn ensure_repo(transaction: &mut Transaction, name: &str) -> Result<Repo> {
    if let Some(repo) = transaction.get(&REPOS, name.as_bytes())? {
        return Ok(repo);
    }
    check_repo_name(name)?;
    let repo = Repo { born: transaction.number, created: transaction.time };
    transaction.set(&REPOS, name.as_bytes(), &repo).map(|()| repo)
}

impl Store {
    /// By repo name.
    pub const LIVES: Table<Life> = Table::new("life");

    /// Where in the log the repo called `name` starts, for `task`. `None` if there is no such repo,
    /// unless `task` knew the one that was deleted last.
    pub(crate) fn first_operation(&self, task: &Task, name: &str) -> Result<Option<u64>> {
        let life = self.records().get(&Self::LIVES, name.as_bytes())?;
        Ok(match self.records().get(&REPOS, name.as_bytes())? {
            Some(repo) => {
                let back = life.filter(|life| life.deleted.is_none());
                Some(back.map_or(repo.born, |life| life.first.max(repo.born)))
            }
            None if task.sees_everything() => Some(0),
            None => {
                let was_known =
                    |life: &Life| life.deleted.is_some_and(|time| task.was_there_at(time));
                life.filter(was_known).map(|life| life.first)
            }
        })
    }

    /// Removes the repo's own record. The caller removes the rest.
    pub fn drop_repo(&self, task: &Task, transaction: &mut Transaction, name: &str) -> Result<()> {
        let first = self.first_operation(task, name)?.unwrap_or(transaction.number);
        let life = Life { first, deleted: Some(transaction.time) };
        transaction.remove(&REPOS, name.as_bytes());
        transaction.set(&Self::LIVES, name.as_bytes(), &life)
    }

    /// For a repo that comes back after a namesake has come and gone, of which it is to see nothing.
    pub fn restart_life(transaction: &mut Transaction, name: &[u8]) -> Result<()> {
        let life = Life { first: transaction.number, deleted: None };
        transaction.set(&Self::LIVES, name, &life)
    }

    pub fn repo(&self, task: &Task, name: &str) -> Result<Repo> {
        let repo = self.records().get(&REPOS, name.as_bytes())?;
        repo.filter(|_| task.sees(name)).ok_or_else(|| Error::not_found("repo", name))
    }

    /// The names that `task` sees, in order.
    pub fn repos(&self, task: &Task) -> Result<Vec<String>> {
        let names = self
            .records()
            .list(&REPOS, b"")?
            .into_iter()
            .map(|(name, _)| name.to_str_lossy().into_owned());
        Ok(names.filter(|name| task.sees(name)).collect())
    }

    pub fn read_ref(&self, repo: &str, kind: RefKind, name: &str) -> Result<Option<CommitId>> {
        self.records().get(&REFS, &ref_key(repo, kind, name))
    }

    /// Up to `limit` refs whose names start with `prefix`, in order, from the name `start` on.
    pub fn refs(
        &self,
        repo: &str,
        kind: RefKind,
        prefix: &str,
        start: &str,
        limit: usize,
    ) -> Result<Vec<(String, CommitId)>> {
        let found = self.records().page(
            &REFS,
            &ref_key(repo, kind, prefix),
            &ref_key(repo, kind, start),
            limit,
        )?;
        Ok(found
            .into_iter()
            .filter_map(|(key, id)| Some((split_ref_key(&key)?.2.to_owned(), id)))
            .collect())
    }

    /// Points a ref at `id`, which joins the repo with its history if it came from another.
    pub fn set_ref(
        &self,
        transaction: &mut Transaction,
        repo: &str,
        kind: RefKind,
        name: &str,
        id: CommitId,
    ) -> Result<()> {
        check_ref_name(name)?;
        self.adopt(transaction, repo, id)?;
        self.admit_history(transaction, repo, vec![id])?;
        transaction.set(&REFS, &ref_key(repo, kind, name), &id)
    }

    /// [`set_ref`](Self::set_ref) for a name that must be free.
    pub fn add_ref(
        &self,
        transaction: &mut Transaction,
        repo: &str,
        kind: RefKind,
        name: &str,
        id: CommitId,
    ) -> Result<()> {
        if transaction.get(&REFS, &ref_key(repo, kind, name))?.is_some() {
            return Err(Error::exists(kind.noun(), name));
        }
        self.set_ref(transaction, repo, kind, name, id)
    }

    /// Fails unless `branch` is at `expected`.
    pub fn expect_tip(
        records: &impl Lookup,
        repo: &str,
        branch: &str,
        expected: Option<CommitId>,
    ) -> Result<()> {
        match records.get(&REFS, &ref_key(repo, RefKind::Branch, branch))? {
            actual if actual == expected => Ok(()),
            actual => Err(Error::BranchMoved { branch: branch.to_owned(), expected, actual }),
        }
    }
}

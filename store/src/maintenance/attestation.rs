//! What an attestation says of a commit and of the operation log, and checking that against a store.
//! Signing it is the caller's business.

use std::fmt;

use super::Verified;
use crate::content::walk::Link;
use crate::history::{COMMITS, split_member_key};
use crate::objects::CommitId;
use crate::storage::Operation;
use crate::{Error, ErrorKind, Fault, Result, Store, Task};

const HEADER: &str = "sbx attestation 1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attestation {
    pub repo: String,
    /// Its id covers its contents and its ancestors.
    pub commit: CommitId,
    /// The number of the operation that gave the repo the commit.
    pub operation: u64,
    /// That operation's hash, which covers all before it.
    pub hash: String,
    /// Whether it made the commit, and did not take it in.
    pub is_origin: bool,
    /// The hash of the log's first operation, which tells one store from another.
    pub log: String,
    pub time: jiff::Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Read back, and checked against the commit's id.
    Whole,
    /// Dropped on purpose, in part or in full.
    Thinned,
}

/// What a store can confirm of an attestation.
#[derive(Clone, Debug)]
pub struct Attested {
    /// One that has the commit.
    pub repo: String,
    pub contents: Contents,
    /// Whether the log is this store's own. It was then checked.
    pub has_log: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the store does not match the attestation: {0}")]
struct Mismatch(&'static str);

impl Fault for Mismatch {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Damaged
    }

    fn hint(&self) -> Option<String> {
        Some("`sbx verify` shows what else is affected".into())
    }
}

impl fmt::Display for Attestation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { repo, commit, operation, hash, is_origin, log, time } = self;
        let how = if *is_origin { "made" } else { "received" };
        writeln!(
            out,
            "{HEADER}\nrepo {repo}\ncommit {commit}\noperation {operation} {hash} {how}"
        )?;
        writeln!(out, "log {log}\ntime {time:.0}")
    }
}

impl Attestation {
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let mut parse = || {
            lines.next().filter(|line| *line == HEADER)?;
            let mut field = |name: &str| lines.next()?.strip_prefix(name)?.strip_prefix(' ');
            let (repo, commit) = (field("repo")?.into(), field("commit")?.parse().ok()?);
            let [operation, hash, how] =
                Vec::from_iter(field("operation")?.split(' ')).try_into().ok()?;
            let (operation, hash, is_origin) =
                (operation.parse().ok()?, hash.into(), how == "made");
            let (log, time) = (field("log")?.into(), field("time")?.parse().ok()?);
            Some(Self { repo, commit, operation, hash, is_origin, log, time })
        };
        parse().ok_or_else(|| {
            Error::invalid("attestation", "...", "it is not as `sbx attest` writes one")
        })
    }
}

fn is_origin(operation: &Operation) -> bool {
    !["pull", "import", "repair"].contains(&operation.intent.command.as_str())
}

impl Store {
    /// Refuses a commit that is damaged here.
    pub fn attest(&self, task: &Task, repo: &str, commit: CommitId) -> Result<Attestation> {
        self.contents_of(task, commit)?;
        let operation = self.arrival(task, commit, Some(repo))?;
        let operation = operation.ok_or(Mismatch("its log has no record of the commit"))?;
        let hash =
            |number| self.hash_of(number)?.ok_or(Error::from(Mismatch("its log is cut short")));
        Ok(Attestation {
            repo: repo.into(),
            commit,
            operation: operation.number,
            hash: hash(operation.number)?,
            is_origin: is_origin(&operation),
            log: hash(1)?,
            time: jiff::Timestamp::now(),
        })
    }

    pub fn check_attestation(&self, task: &Task, attestation: &Attestation) -> Result<Attested> {
        let mut repos = Self::repos_with(self.records(), attestation.commit)?;
        repos.retain(|repo| task.sees(repo));
        repos.sort_by_key(|repo| *repo == attestation.repo);
        let repo = repos
            .pop()
            .ok_or_else(|| Error::not_found("commit", attestation.commit.to_string()))?;
        // A log that was rewritten from its start still claims to have made the commit.
        let has_log = self.hash_of(1)?.as_ref() == Some(&attestation.log)
            || (attestation.is_origin
                && self.arrival(task, attestation.commit, None)?.is_some_and(|it| is_origin(&it)));
        if has_log {
            let mut report = Verified::default();
            self.verify_log(task, Some(&attestation.hash), &mut report)?;
            if !report.damage.is_empty() {
                return Err(Mismatch("its operation log is damaged, or has been rewritten").into());
            }
        }
        Ok(Attested { repo, contents: self.contents_of(task, attestation.commit)?, has_log })
    }

    fn contents_of(&self, task: &Task, id: CommitId) -> Result<Contents> {
        self.read_commit(id)?;
        if self.is_thinned(id)? {
            return Ok(Contents::Thinned);
        }
        let held = self.hold(id)?;
        match self.read_back(task, Link::of_commit(&held))? {
            true => Ok(Contents::Whole),
            false => Err(Error::DamagedObject {
                id: id.0,
                reason: "some of its contents cannot be read",
            }),
        }
    }

    fn hash_of(&self, number: u64) -> Result<Option<String>> {
        Ok(self.records().operation(number)?.map(|logged| logged.hash.to_string()))
    }

    /// The last operation that gave `repo` the commit or, with none named, the first that gave it to any.
    fn arrival(
        &self,
        task: &Task,
        commit: CommitId,
        repo: Option<&str>,
    ) -> Result<Option<Operation>> {
        let newest = self.records().newest();
        for step in 0..newest {
            task.check()?;
            let number = if repo.is_some() { newest - step } else { step + 1 };
            let Some(logged) = self.records().operation(number)? else { continue };
            let added = logged
                .operation
                .changes
                .iter()
                .filter(|it| it.table == COMMITS.name && it.old.is_none());
            let mut members = added.filter_map(|change| split_member_key(&change.key));
            if members.any(|(id, of)| id == commit && repo.is_none_or(|repo| repo == of)) {
                return Ok(Some(logged.operation));
            }
        }
        Ok(None)
    }
}

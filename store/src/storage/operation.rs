//! One atomic change of records, with who asked for it and why.

use std::fmt;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::objects::{CommitId, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    /// The command, such as `commit` or `rollback`.
    pub command: String,
    pub description: String,
    pub repo: Option<String>,
    /// The id of the workspace that it was run in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<u64>,
    /// For a command that rewrote the workspace's files: a commit that holds what they were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files_before: Option<CommitId>,
    /// For the same: the commit whose files it wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files_after: Option<CommitId>,
    /// Stands for the id that the caller gave its request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
}

impl Intent {
    pub fn new(command: &str, repo: Option<&str>, description: impl Into<String>) -> Self {
        Self {
            command: command.to_owned(),
            description: description.into(),
            repo: repo.map(str::to_owned),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// Counts from 1, with no gaps.
    pub number: u64,
    pub time: Timestamp,
    pub actor: String,
    pub intent: Intent,
    /// The newest pack at the time.
    pub(crate) pack: u64,
    pub changes: Vec<RecordChange>,
}

/// A record's encoded value before and after; `None` where it is absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "ChangeTuple", into = "ChangeTuple")]
pub struct RecordChange {
    pub table: String,
    pub key: BString,
    pub old: Option<BString>,
    pub new: Option<BString>,
}

type ChangeTuple = (String, BString, Option<BString>, Option<BString>);

impl From<ChangeTuple> for RecordChange {
    fn from((table, key, old, new): ChangeTuple) -> Self {
        Self { table, key, old, new }
    }
}

impl From<RecordChange> for ChangeTuple {
    fn from(change: RecordChange) -> Self {
        (change.table, change.key, change.old, change.new)
    }
}

/// Covers an operation and every one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OperationHash(pub(super) [u8; 32]);

impl fmt::Display for OperationHash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&hex::encode(self.0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Logged {
    pub operation: Operation,
    pub hash: OperationHash,
}

//! How the parts above the history take part in it, without being named there.

use super::{Setting, Store};
use crate::objects::CommitId;
use crate::storage::Transaction;
use crate::{Result, Task};

#[derive(Clone, Copy)]
pub struct Feature {
    pub settings: &'static [Setting],
    /// Its tables whose keys start with a repo's name and a zero byte, and go with that repo.
    pub repo_tables: &'static [&'static str],
    /// Runs in an operation that adds commits to a repo's history, and may refuse it.
    pub admit: fn(&Store, &mut Transaction, &str) -> Result<()>,
    /// The commits that it relies on, which are kept as those of refs are.
    pub anchors: fn(&Store) -> Result<Vec<CommitId>>,
    /// Fetches what the store has lost and it can get, and returns the number of objects.
    pub refetch: fn(&Store, &Task) -> Result<u64>,
    /// Drops the copies of objects that it keeps outside the packs.
    pub forget_copies: fn(&Store),
}

impl Feature {
    /// Takes part in nothing.
    pub const IDLE: Self = Self {
        settings: &[],
        repo_tables: &[],
        admit: |_, _, _| Ok(()),
        anchors: |_| Ok(Vec::new()),
        refetch: |_, _| Ok(0),
        forget_copies: |_| {},
    };
}

//! How the parts above the workflows take part in them, without being named there.

use super::{Setting, Store};
use crate::Result;
use crate::storage::Transaction;

pub(crate) struct Feature {
    pub settings: &'static [Setting],
    /// Its tables whose keys start with a repo's name and a zero byte, and go with that repo.
    pub repo_tables: &'static [&'static str],
    /// Runs in the operation that gives a repo a commit on a branch, and may refuse it.
    pub admit: fn(&Store, &mut Transaction, &str) -> Result<()>,
}

impl Store {
    /// Lets each feature refuse the commits that `transaction` gives to a branch of `repo`.
    pub(crate) fn admit(&self, transaction: &mut Transaction, repo: &str) -> Result<()> {
        self.features.iter().try_for_each(|feature| (feature.admit)(self, transaction, repo))
    }
}

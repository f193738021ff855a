//! Space, retention and integrity.

mod verify;

pub use verify::{Damage, Verified};

use crate::history::Setting;
use crate::storage::{Added, Transaction};
use crate::{Result, Store};

pub(crate) const SETTINGS: &[Setting] = &[];

/// The tables whose keys start with a repo's name and a zero byte.
pub(crate) const REPO_TABLES: &[&str] = &[];

/// Runs in the operation that gives `repo` a commit on a branch, and may refuse it.
pub(crate) fn charge(
    _store: &Store,
    _transaction: &mut Transaction,
    _repo: &str,
    _added: Added,
) -> Result<()> {
    Ok(())
}

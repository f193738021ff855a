//! S3 and file remotes.

use crate::history::Setting;
use crate::{Result, Store};

pub(crate) const SETTINGS: &[Setting] = &[];

/// The tables whose keys start with a repo's name and a zero byte.
pub(crate) const REPO_TABLES: &[&str] = &[];

/// Runs whenever a store is opened.
pub(crate) fn attach(_store: &Store) -> Result<()> {
    Ok(())
}

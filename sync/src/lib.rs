//! Ways in and out of a store: remotes and archives.

pub mod archive;
pub mod remote;

use std::path::Path;
use std::sync::Arc;

use sbx_store::storage::HostDisk;
use sbx_store::{Result, Store};

/// [`Store::try_open`], for a store that has remotes and reads from them what it lacks.
pub fn open(path: &Path) -> Result<Store> {
    let store = Store::try_open_on(path, Arc::new(HostDisk), &[remote::FEATURE])?;
    remote::attach(&store).map(|()| store)
}

//! Opening a store, which puts the layers and the features together.

use std::path::Path;
use std::sync::Arc;

use crate::history::Feature;
use crate::storage::{Disk, HostDisk};
use crate::{Result, Store, maintenance, remote};

const FEATURES: &[Feature] = &[
    maintenance::FEATURE,
    Feature {
        settings: remote::SETTINGS,
        repo_tables: remote::REPO_TABLES,
        admit: |_, _, _| Ok(()),
    },
];

impl Store {
    /// Opens the store at `path`, making it if need be. Fails at once with
    /// [`Error::Busy`](crate::Error::Busy) while another process has it.
    pub fn try_open(path: &Path) -> Result<Self> {
        Self::try_open_on(path, Arc::new(HostDisk))
    }

    /// [`try_open`](Self::try_open), with every durable write going through `disk`.
    pub fn try_open_on(path: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        let store = Self::load(path, disk, FEATURES)?;
        remote::attach(&store).map(|()| store)
    }
}

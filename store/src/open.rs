//! Opening a store, which puts the layers and the features together.

use std::path::Path;
use std::sync::Arc;

use crate::history::Feature;
use crate::storage::{Disk, HostDisk};
use crate::{Result, Store, maintenance};

impl Store {
    /// Opens the store at `path`, making it if need be. Fails at once with
    /// [`Error::Busy`](crate::Error::Busy) while another process has it.
    pub fn try_open(path: &Path) -> Result<Self> {
        Self::try_open_on(path, Arc::new(HostDisk), &[])
    }

    /// [`try_open`](Self::try_open) with further `features`, and with every durable write going
    /// through `disk`.
    pub fn try_open_on(path: &Path, disk: Arc<dyn Disk>, features: &[Feature]) -> Result<Self> {
        Self::load(path, disk, [&[maintenance::FEATURE], features].concat())
    }
}

use std::path::Path;
use std::sync::Arc;

use crate::storage::{Disk, HostDisk};
use crate::{Result, Store, remote};

impl Store {
    /// Opens the store at `path`, making it if need be. Fails at once with
    /// [`Error::Busy`](crate::Error::Busy) while another process has it.
    pub fn try_open(path: &Path) -> Result<Self> {
        Self::try_open_on(path, Arc::new(HostDisk))
    }

    /// [`try_open`](Self::try_open), with every durable write going through `disk`.
    pub fn try_open_on(path: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        let store = Self::load(path, disk)?;
        remote::attach(&store).map(|()| store)
    }
}

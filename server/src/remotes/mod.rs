//! Remotes, export and import.

use std::sync::Arc;

use sbx_store::Store;

use crate::Result;
use crate::area::Area;

rpcs! { "Remotes";
}

pub(crate) struct State {}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(_store: &Arc<Store>) -> Result<Self> {
        Ok(Self {})
    }
}

impl Area for State {}

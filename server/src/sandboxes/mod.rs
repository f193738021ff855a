//! Sandboxes made from images.

use std::sync::Arc;

use sbx_store::Store;

use crate::Result;
use crate::service::Service;

rpcs! { "Sandboxes"; }

pub(crate) struct State;

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(_: &Arc<Store>, _: &Arc<sbx_fuse::Mounts>) -> Result<Self> {
        Ok(Self)
    }

    pub fn start(&self, _: &Service) -> Result<()> {
        Ok(())
    }

    pub fn holds_server(&self) -> bool {
        false
    }

    pub fn shut_down(&self) {}
}

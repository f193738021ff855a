//! Commits as filesystems.

use std::sync::Arc;

use sbx_fuse::Images;
use sbx_store::Store;

use crate::Result;
use crate::area::Area;
use crate::service::Service;

rpcs! { "Mounts";
}

pub(crate) struct State {
    images: Images,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>) -> Result<Self> {
        Ok(Self {
            images: Images::new(Arc::clone(store)),
        })
    }

    pub fn images(&self) -> &Images {
        &self.images
    }
}

impl Area for State {
    fn shutdown(&self, _: &Service) {
        self.images.release();
    }
}

//! A disk's layers, kept as they were at one instant.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sbx_holder::protocol::DiskState;

use super::{Bottom, Disk, Stack, State};

/// Dropped without [`committed`](Self::committed), its blocks stay dirty for the next seal.
pub(crate) struct Seal {
    pub state: DiskState,
    disk: Arc<Disk>,
    stack: Stack,
    /// The number of the first layer that it lacks.
    next_layer: u64,
}

impl Seal {
    /// The caller holds the disk's lock, so no write is under way.
    pub(super) fn new(disk: &Arc<Disk>, state: &State) -> Self {
        let (stack, next_layer) = (state.stack.clone(), state.next_layer);
        for layer in &stack.layers {
            layer.seals.fetch_add(1, SeqCst);
        }
        Self { state: state.describe(), disk: Arc::clone(disk), stack, next_layer }
    }

    /// Puts `stored`, which is durable, in place of the sealed blocks.
    pub fn committed(&self, stored: Bottom) {
        self.disk.rebase(stored, self.next_layer);
    }
}

impl Drop for Seal {
    fn drop(&mut self) {
        for layer in &self.stack.layers {
            layer.seals.fetch_sub(1, SeqCst);
        }
    }
}

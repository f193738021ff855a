//! A disk as it was at one instant.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sbx_store::Result;
use sbx_store::content::{Source, image};
use sbx_store::objects::Image;
use sbx_store::storage::Writer;

use super::stack::Stack;
use super::{Disk, StoredImage};

/// Dropped without [`committed`](Self::committed), its blocks stay dirty for the next seal.
pub struct Sealed {
    disk: Arc<Disk>,
    stack: Stack,
    /// The number of the first layer that it lacks.
    next_layer: u64,
}

impl Sealed {
    /// The caller holds the disk's lock, so no write is under way.
    pub(super) fn new(disk: Arc<Disk>, stack: Stack, next_layer: u64) -> Self {
        for layer in &stack.layers {
            layer.seals.fetch_add(1, SeqCst);
        }
        Self { disk, stack, next_layer }
    }

    pub(crate) fn base(&self) -> &StoredImage {
        &self.stack.base
    }

    /// Stores the disk, reading only its dirty blocks.
    pub fn store(&self, writer: &Writer) -> Result<Image> {
        self.stack.store(writer)
    }

    /// Puts `stored`, which is durable and holds these very bytes, in place of the sealed blocks.
    pub fn committed(self, stored: StoredImage) {
        self.disk.rebase(stored, self.next_layer);
    }
}

impl Drop for Sealed {
    fn drop(&mut self) {
        for layer in &self.stack.layers {
            layer.seals.fetch_sub(1, SeqCst);
        }
    }
}

impl Stack {
    pub fn store(&self, writer: &Writer) -> Result<Image> {
        if !self.is_dirty() {
            return Ok(self.base.image);
        }
        image::write_over(writer, self, self.base.image)
    }
}

/// The dirty blocks are the extents.
impl Source for Stack {
    fn size(&self) -> u64 {
        self.len()
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(self.dirty().iter().collect())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.read(buffer, offset)
    }
}

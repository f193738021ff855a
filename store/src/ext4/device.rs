//! A stored image as a block device.

use bytes::Bytes;
use quick_cache::sync::Cache;

use super::error::ensure;
use crate::content::read;
use crate::objects::{Content, Image, Kind, ObjectId};
use crate::storage::Objects;
use crate::{Result, Task};

/// Pages and nodes, so at most 16 MiB.
const CACHED_OBJECTS: usize = 4096;

pub(super) struct Device<'a> {
    objects: &'a dyn Objects,
    task: &'a Task,
    pub image: Image,
    /// Small reads keep passing through the same nodes and inode tables.
    cache: Cache<ObjectId, Bytes>,
}

impl<'a> Device<'a> {
    pub fn new(objects: &'a dyn Objects, task: &'a Task, image: Image) -> Self {
        Self { objects, task, image, cache: Cache::new(CACHED_OBJECTS) }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.task.check()?;
        let len = read::read_at(self, Content::Image(self.image), offset, buffer)?;
        ensure(len == buffer.len(), "it reaches past the end of the disk")
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_at(&mut bytes, offset).map(|()| bytes)
    }
}

impl Objects for Device<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        // Copied, since a slice would keep its whole frame alive.
        let load = || self.objects.get(id, kind).map(|bytes| Bytes::copy_from_slice(&bytes));
        self.cache.get_or_insert_with(&id, load)
    }
}

//! A stored image, or one partition of it, as a block device.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use quick_cache::sync::Cache;
use sbx_store::content::{PAGE_BYTES, read};
use sbx_store::objects::{Content, Image, Kind, ObjectId};
use sbx_store::storage::Objects;
use sbx_store::{Result, Task};

use super::error::ensure;

/// Of pages and of nodes, so at most 10 MiB in all.
const CACHED: usize = 2048;

pub(super) struct Device<'a> {
    objects: &'a dyn Objects,
    task: &'a Task,
    pub image: Image,
    /// The part of the image that offsets count in.
    pub window: Range<u64>,
    /// By offset. Small reads keep coming back to the same descriptors and inode tables.
    pages: Cache<u64, Arc<[u8]>>,
    nodes: Cache<ObjectId, Bytes>,
}

impl<'a> Device<'a> {
    pub fn new(objects: &'a dyn Objects, task: &'a Task, image: Image) -> Self {
        let (pages, nodes) = (Cache::new(CACHED), Cache::new(CACHED));
        Self { objects, task, image, window: 0..image.len, pages, nodes }
    }

    pub fn len(&self) -> u64 {
        self.window.end - self.window.start
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.task.check()?;
        let end = offset.saturating_add(buffer.len() as u64);
        ensure(end <= self.len(), "it reaches past the end of the disk")?;
        let (content, offset) = (Content::Image(self.image), self.window.start + offset);
        let within = offset as usize % PAGE_BYTES;
        if within + buffer.len() > PAGE_BYTES {
            return read::read_at(self, content, offset, buffer).map(drop);
        }
        let start = offset - within as u64;
        let page = self.pages.get_or_insert_with(&start, || {
            let mut page = vec![0; PAGE_BYTES];
            read::read_at(self, content, start, &mut page).map(|_| page.into())
        })?;
        buffer.copy_from_slice(&page[within..][..buffer.len()]);
        Ok(())
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_at(&mut bytes, offset).map(|()| bytes)
    }
}

impl Objects for Device<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        if kind != Kind::ImageNode {
            return self.objects.get(id, kind);
        }
        // Copied, since a slice would keep its whole frame alive.
        let load = || self.objects.get(id, kind).map(|bytes| Bytes::copy_from_slice(&bytes));
        self.nodes.get_or_insert_with(&id, load)
    }
}

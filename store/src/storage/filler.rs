//! Filling packs with frames, and publishing each as it becomes full.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::frame::{Frame, Slot};
use super::layout::Layout;
use super::packs::{Listing, Location, PackId, Packs};
use crate::{IoContext, Result};

const PACK_BYTES: u64 = 64 << 20;
/// Other commits wait while a pack is indexed, so this bounds their delay.
const PACK_OBJECTS: usize = 1 << 13;
/// Bytes between nudges to the disk, which leave the final sync little to wait for.
const WRITEBACK_STEP: u64 = 4 << 20;

/// Takes frames from many threads. Those that are not published when it is dropped leave nothing.
pub struct Filler<'a> {
    packs: &'a Packs,
    pack_bytes: u64,
    draft: Mutex<Option<Draft>>,
    /// The last full pack, which a thread of its own syncs while the next is filled.
    syncing: Mutex<Option<JoinHandle<Result<Draft>>>>,
    bytes: AtomicU64,
    published: AtomicU64,
}

impl<'a> Filler<'a> {
    pub(crate) fn new(packs: &'a Packs) -> Self {
        Self::with_pack_bytes(packs, PACK_BYTES)
    }

    pub fn with_pack_bytes(packs: &'a Packs, pack_bytes: u64) -> Self {
        let (draft, syncing, bytes, published) = Default::default();
        Self { packs, pack_bytes, draft, syncing, bytes, published }
    }

    /// Of all the frames that it was given.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn published_packs(&self) -> u64 {
        self.published.load(Relaxed)
    }

    /// Adds an encoded frame, and returns the frames that have become readable.
    pub fn append(&self, frame: &[u8], slots: Vec<Slot>) -> Result<Listing> {
        let layout = &self.packs.layout;
        self.bytes.fetch_add(frame.len() as u64, Relaxed);
        let mut current = self.draft.lock();
        let mut draft = current.take().map_or_else(|| Draft::create(layout), Ok)?;
        draft.append(frame, slots)?;
        if draft.len < self.pack_bytes && draft.objects < PACK_OBJECTS {
            *current = Some(draft);
            return Ok(Listing::new());
        }
        drop(current);
        let syncing = thread::Builder::new().spawn(move || draft.sync());
        self.publish_synced(Some(syncing.context("start a thread for", &layout.root)?))
    }

    /// Adds a frame of another pack as it is, unless it is damaged.
    pub(crate) fn copy(&self, at: Location, slots: &[Slot]) -> Result<()> {
        let bytes = self.packs.read(at)?;
        Frame::check(&bytes).map_err(|reason| self.packs.damage(at, reason))?;
        self.append(&bytes, slots.to_vec()).map(drop)
    }

    /// Makes the other frames durable and readable, and returns them.
    pub fn flush(&self) -> Result<Listing> {
        let mut listing = self.publish_synced(None)?;
        let draft = self.draft.lock().take();
        if let Some(draft) = draft {
            listing.extend(self.publish(draft.sync()?)?);
        }
        Ok(listing)
    }

    /// Publishes the pack that was being synced, and lets `next` take its place.
    fn publish_synced(&self, next: Option<JoinHandle<Result<Draft>>>) -> Result<Listing> {
        let Some(syncing) = std::mem::replace(&mut *self.syncing.lock(), next) else {
            return Ok(Listing::new());
        };
        self.publish(syncing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }

    fn publish(&self, mut draft: Draft) -> Result<Listing> {
        self.packs.publish(&draft.path, &mut draft.listing)?;
        draft.is_published = true;
        self.published.fetch_add(1, Relaxed);
        Ok(std::mem::take(&mut draft.listing))
    }
}

impl Drop for Filler<'_> {
    fn drop(&mut self) {
        // Its draft has to be gone before another process can have the store.
        drop(self.syncing.get_mut().take().map(JoinHandle::join));
    }
}

/// A pack being written.
struct Draft {
    layout: Arc<Layout>,
    path: PathBuf,
    file: File,
    listing: Listing,
    is_published: bool,
    len: u64,
    objects: usize,
}

impl Draft {
    fn create(layout: &Arc<Layout>) -> Result<Self> {
        let (layout, path) = (Arc::clone(layout), layout.temporary());
        let file = layout.disk.open(&path).context("create", &path)?;
        let listing = Listing::new();
        Ok(Self { layout, path, file, listing, is_published: false, len: 0, objects: 0 })
    }

    fn sync(self) -> Result<Self> {
        self.layout.disk.sync(&self.file, &self.path).context("sync", &self.path).map(|()| self)
    }

    fn append(&mut self, frame: &[u8], slots: Vec<Slot>) -> Result<()> {
        let (disk, offset) = (&self.layout.disk, self.len);
        disk.write(&self.file, &self.path, offset, frame).context("write", &self.path)?;
        self.len += frame.len() as u64;
        self.objects += slots.len();
        self.listing.push((Location { pack: PackId::default(), offset, len: frame.len() }, slots));
        if self.len / WRITEBACK_STEP > offset / WRITEBACK_STEP {
            crate::writeback::start(&self.file);
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            let _ = self.layout.disk.remove(&self.path);
        }
    }
}

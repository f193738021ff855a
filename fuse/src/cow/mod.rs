//! Copy-on-write disks: a stored image, and the pages written since.
//!
//! Writes go to the top layer. A seal freezes the layers as they are, so the next write starts a
//! new one; once the sealed layers are committed, the new image takes their place.

mod folder;
mod layer;
mod runs;
mod seal;
mod stack;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use sbx_holder::protocol::DiskState;
use sbx_store::content::PAGE_BYTES;
use sbx_store::objects::{CommitId, Image};
use sbx_store::{IoContext, Result};

pub(crate) use self::folder::sync_dir;
use self::folder::{Base, Folder};
use self::layer::Layer;
pub(crate) use self::seal::Seal;
pub(crate) use self::stack::Stack;
use crate::reader::Reader;

const PAGE: u64 = PAGE_BYTES as u64;

/// Keeps a commit from being collected.
pub(crate) type Pin = Arc<dyn Any + Send + Sync>;

/// What lies under a disk's layers: an image, and a commit that has it.
#[derive(Clone)]
pub(crate) struct Bottom {
    pub commit: CommitId,
    pub image: Image,
    pub _pin: Pin,
}

pub(crate) struct Disk {
    folder: Folder,
    /// Held through each write, and never through a sync.
    state: Mutex<State>,
    /// Held through a sync. Taken before `state`.
    durable: Mutex<Durable>,
    deferrals: AtomicUsize,
}

struct State {
    stack: Stack,
    first_layer: u64,
    next_layer: u64,
    writes: u64,
    /// The folder is no longer ours to change.
    is_closed: bool,
}

/// What the folder is known to hold even after a power cut.
#[derive(Default)]
struct Durable {
    base: Option<Base>,
    /// The names of the layers below this number.
    next_layer: u64,
    /// The kernel reports lost writes only once, so no later sync may succeed.
    has_failed: bool,
}

/// While one lives, `fsync` on its disk returns at once.
pub(crate) struct Deferral(Arc<Disk>);

impl Drop for Deferral {
    fn drop(&mut self) {
        self.0.deferrals.fetch_sub(1, SeqCst);
    }
}

impl State {
    fn base(&self) -> Base {
        let Bottom { commit, image, .. } = self.stack.base;
        Base { commit, image, first_layer: self.first_layer }
    }

    fn describe(&self) -> DiskState {
        let Bottom { commit, image, .. } = self.stack.base;
        let layers = self.stack.layers.iter().map(|layer| layer.number).collect();
        DiskState { commit, image, layers, writes: self.writes }
    }
}

impl Disk {
    /// A clean disk, in place of any other in `dir`.
    pub fn create(reader: &Reader, dir: &Path, base: Bottom) -> Result<Arc<Self>> {
        let folder = Folder::create(dir)?;
        let first_layer = folder.layer_numbers()?.last().map_or(0, |last| last.saturating_add(1));
        let record = Base { commit: base.commit, image: base.image, first_layer };
        folder.write_base(record, false)?;
        folder.remove_layers_before(first_layer)?;
        Ok(Self::new(
            folder,
            Stack { reader: reader.clone(), base, layers: Vec::new() },
            first_layer,
        ))
    }

    /// The disk that was left in `dir`.
    pub fn open(
        reader: &Reader,
        dir: &Path,
        pin: impl FnOnce(CommitId) -> Result<Pin>,
    ) -> Result<Option<Arc<Self>>> {
        let folder = Folder(dir.into());
        let Some(Base { commit, image, first_layer }) = folder.read_base()? else {
            return Ok(None);
        };
        let mut layers = folder.layer_numbers()?;
        layers.retain(|number| *number >= first_layer);
        let stack =
            Stack::open(reader, dir, Bottom { commit, image, _pin: pin(commit)? }, &layers)?;
        Ok(Some(Self::new(folder, stack, first_layer)))
    }

    fn new(folder: Folder, stack: Stack, first_layer: u64) -> Arc<Self> {
        let next_layer =
            stack.layers.last().map_or(first_layer, |top| top.number.saturating_add(1));
        let state =
            Mutex::new(State { stack, first_layer, next_layer, writes: 0, is_closed: false });
        Arc::new(Self { folder, state, durable: Mutex::default(), deferrals: AtomicUsize::new(0) })
    }

    fn stack(&self) -> Stack {
        self.state.lock().stack.clone()
    }

    pub fn len(&self) -> u64 {
        self.state.lock().stack.len()
    }

    pub fn describe(&self) -> DiskState {
        self.state.lock().describe()
    }

    /// Up to `len` bytes: fewer only at the end of the disk.
    pub fn read(&self, offset: u64, len: u32) -> Result<Vec<u8>> {
        let stack = self.stack();
        let mut bytes = vec![0; stack.len().saturating_sub(offset).min(len.into()) as usize];
        stack.read(&mut bytes, offset).map(|()| bytes)
    }

    pub fn next_data(&self, offset: u64) -> Result<Option<u64>> {
        Ok(self.stack().next_data(offset..u64::MAX)?.map(|data| data.start))
    }

    pub fn next_hole(&self, offset: u64) -> Result<u64> {
        self.stack().next_hole(offset)
    }

    /// `bytes` lie within the disk.
    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.write_locked(&mut self.state.lock(), bytes, offset)
    }

    fn write_locked(&self, state: &mut State, bytes: &[u8], offset: u64) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (top, end) = (self.top(state)?, offset + bytes.len() as u64);
        let pages = offset / PAGE * PAGE..end.next_multiple_of(PAGE);
        if pages == (offset..end) || top.with_dirty(|dirty| dirty.covers(&pages)) {
            return top.write(bytes, offset);
        }
        let mut whole = vec![0; (pages.end - pages.start) as usize];
        let (before, rest) = whole.split_at_mut((offset - pages.start) as usize);
        let (middle, after) = rest.split_at_mut(bytes.len());
        state.stack.read(before, pages.start)?;
        middle.copy_from_slice(bytes);
        state.stack.read(after, end)?;
        top.write(&whole, pages.start)
    }

    /// Blocks that are holes already stay clean, so trimming a whole disk is cheap.
    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        let mut offset = range.start;
        loop {
            let mut state = self.state.lock();
            let Some(data) = state.stack.next_data(offset..range.end)? else {
                return Ok(());
            };
            let first = data.start.next_multiple_of(PAGE).min(data.end);
            let pages = first..first.max(data.end / PAGE * PAGE);
            for edge in [data.start..pages.start, pages.end..data.end] {
                let zeros = &[0; PAGE_BYTES][..(edge.end - edge.start) as usize];
                self.write_locked(&mut state, zeros, edge.start)?;
            }
            if !pages.is_empty() {
                self.top(&mut state)?.zero(pages)?;
            }
            offset = data.end;
        }
    }

    /// The layer that takes writes.
    fn top(&self, state: &mut State) -> Result<Arc<Layer>> {
        if state.is_closed {
            return Err(io::Error::other("the disk is closed")).context("write", &self.folder.0);
        }
        state.writes += 1;
        if let Some(top) = state.stack.layers.last().filter(|top| !top.is_sealed()) {
            return Ok(Arc::clone(top));
        }
        let (number, data_bytes) = (state.next_layer, state.stack.len().next_multiple_of(PAGE));
        let top = Arc::new(Layer::create(self.folder.layer_path(number), number, data_bytes)?);
        state.stack.layers.push(Arc::clone(&top));
        state.next_layer += 1;
        Ok(top)
    }

    /// Seals them at one instant.
    pub fn seal_all(disks: &[Arc<Self>]) -> Vec<Seal> {
        let states: Vec<_> = disks.iter().map(|disk| disk.state.lock()).collect();
        disks.iter().zip(&states).map(|(disk, state)| Seal::new(disk, state)).collect()
    }

    /// Makes `base` stand for the layers below `first_layer`. Until the folder has caught up, its
    /// old base and layers give the same bytes.
    fn rebase(self: &Arc<Self>, base: Bottom, first_layer: u64) {
        let mut state = self.state.lock();
        if first_layer < state.first_layer {
            return;
        }
        let old_base = std::mem::replace(&mut state.stack.base, base);
        let old = state.stack.layers.extract_if(.., |layer| layer.number < first_layer);
        let retired = (old_base, old.collect::<Vec<_>>());
        state.first_layer = first_layer;
        drop(state);
        let disk = Arc::clone(self);
        // Should no thread start, the next sync catches up.
        let _ = std::thread::Builder::new().name("disk-rebase".into()).spawn(move || {
            if let Err(error) = disk.settle(&mut disk.durable.lock()) {
                tracing::warn!("a disk's committed blocks are kept for now: {error}");
            }
            drop(retired);
        });
    }

    /// Makes the folder's names durable, and returns the layers that it now lists.
    fn settle(&self, durable: &mut Durable) -> Result<Vec<Arc<Layer>>> {
        let state = self.state.lock();
        if state.is_closed {
            return Ok(Vec::new());
        }
        let (base, next_layer, layers) =
            (state.base(), state.next_layer, state.stack.layers.clone());
        drop(state);
        if durable.base != Some(base) {
            self.folder.write_base(base, true)?;
            if durable.base.is_none() {
                self.folder.sync_ancestors()?;
            }
            durable.base = Some(base);
            self.folder.remove_layers_before(base.first_layer)?;
        } else if durable.next_layer != next_layer {
            sync_dir(&self.folder.0)?;
        }
        durable.next_layer = next_layer;
        Ok(layers)
    }

    pub fn sync(&self) -> Result<()> {
        if self.deferrals.load(SeqCst) > 0 {
            return Ok(());
        }
        let mut durable = self.durable.lock();
        if durable.has_failed {
            return Err(io::Error::other("an earlier sync failed")).context("sync", &self.folder.0);
        }
        let synced = self.settle(&mut durable)?.iter().try_for_each(|layer| layer.sync());
        durable.has_failed = synced.is_err();
        synced
    }

    pub fn defer_sync(self: &Arc<Self>) -> Deferral {
        self.deferrals.fetch_add(1, SeqCst);
        Deferral(Arc::clone(self))
    }

    /// Afterwards nothing changes the folder.
    pub fn close(&self) {
        self.close_unless_written(None);
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Leaves it open, and returns false, if its count of writes has moved on from `seen`.
    pub fn close_unless_written(&self, seen: Option<u64>) -> bool {
        let _durable = self.durable.lock();
        let mut state = self.state.lock();
        state.is_closed |= seen.is_none_or(|seen| seen == state.writes);
        state.is_closed
    }
}

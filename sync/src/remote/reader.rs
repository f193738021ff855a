//! Frames and objects from a remote or a bundle, in few requests. Nothing read is trusted.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use sbx_store::objects::codec::Malformed;
use sbx_store::objects::{Kind, ObjectId};
use sbx_store::parallel::fan_out;
use sbx_store::storage::frame::{self, Frame, ShortId, Slot};
use sbx_store::storage::{ObjectStore, Objects, delta};
use sbx_store::{Error, Result, Task, unless_damaged};

use super::RemoteError;
use super::backend::REQUESTS;
use super::catalog::{Catalog, Entry, FrameAt};
use super::names::Name;
use super::peer::Folder;

/// The most that one request asks for, unless a single frame is larger.
const RUN_BYTES: u64 = 4 << 20;
/// Unwanted bytes that are cheaper to fetch than a second request is.
const GAP_BYTES: u64 = 64 << 10;
/// How far a read may skip and still count as in order: the threads of a commit interleave their frames.
const STRIDE_BYTES: u64 = 1 << 20;
const FIRST_WINDOW_BYTES: u64 = 64 << 10;
const MAX_WINDOW_BYTES: u64 = 8 << 20;
const STREAMS: usize = 32;
const CACHE_BYTES: u64 = 64 << 20;

pub(super) trait PackSource: Send + Sync {
    fn read(&self, task: &Task, pack: Name, range: Range<u64>) -> Result<Bytes>;
}

/// A frame that has passed its checksums. Its objects are not yet checked against their ids.
pub(super) struct Fetched {
    pub at: FrameAt,
    pub raw: Bytes,
    pub frame: Arc<Frame>,
    is_kept: bool,
}

#[derive(Clone)]
struct ByPayload;

impl quick_cache::Weighter<FrameAt, Arc<Frame>> for ByPayload {
    fn weight(&self, _: &FrameAt, frame: &Arc<Frame>) -> u64 {
        (frame.payload.len() + (frame.slots.len() + 2) * size_of::<Slot>()) as u64
    }
}

pub(super) struct Reader {
    /// For messages.
    pub origin: String,
    pub catalog: Catalog,
    source: Arc<dyn PackSource>,
    /// A remote's, which keeps fetched frames and takes note of damaged ones.
    folder: Option<Folder>,
    reads_kept: bool,
    cache: Cache<FrameAt, Arc<Frame>, ByPayload>,
    /// The ranges that the last misses fetched, to notice a read that goes through a pack in order.
    streams: Mutex<VecDeque<(Name, Range<u64>)>>,
}

impl Reader {
    pub fn new(
        origin: &str,
        source: Arc<dyn PackSource>,
        catalog: Catalog,
        folder: Option<Folder>,
    ) -> Self {
        let cache = Cache::with_weighter(1024, CACHE_BYTES, ByPayload);
        Self {
            origin: origin.to_owned(),
            catalog,
            source,
            folder,
            reads_kept: true,
            cache,
            streams: Mutex::default(),
        }
    }

    /// Takes every frame from the source, though it was fetched before.
    pub fn afresh(self) -> Self {
        Self { reads_kept: false, ..self }
    }

    fn mirror(&self, pack: Name) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.mirror(pack))
    }

    pub fn doubt(&self, at: FrameAt) {
        self.folder.iter().for_each(|folder| folder.doubts().note(at.doubt()));
    }

    pub fn lacks(&self, id: ObjectId) -> Error {
        RemoteError::Lacks { origin: self.origin.clone(), id }.into()
    }

    /// The frame that holds a delta's base, whole.
    pub fn base_frame(&self, base: ShortId) -> Result<FrameAt> {
        let entry = self.catalog.find(base).filter(|entry| !entry.is_delta);
        entry
            .map(|entry| entry.frame)
            .ok_or_else(|| RemoteError::damaged(&self.origin, "a delta's base is missing"))
    }

    /// Gives each frame to `each`, from many threads.
    pub fn frames(
        &self,
        task: &Task,
        frames: impl IntoIterator<Item = FrameAt>,
        each: impl Fn(Fetched) -> Result<()> + Sync,
    ) -> Result<()> {
        fan_out(&runs(frames), REQUESTS, |run| self.run(task, run, &each)).map(drop)
    }

    /// The same, but steps over those that are damaged or gone. `each` may see a frame twice.
    pub fn whole_frames(
        &self,
        task: &Task,
        frames: impl IntoIterator<Item = FrameAt>,
        each: impl Fn(Fetched) -> Result<()> + Sync,
    ) -> Result<()> {
        let attempt = |run: &[FrameAt]| unless_damaged(self.run(task, run, &each));
        let read = |run: &Vec<FrameAt>| match attempt(run)? {
            Some(()) => Ok(()),
            None => run.chunks(1).try_for_each(|one| attempt(one).map(drop)),
        };
        fan_out(&runs(frames), REQUESTS, read).map(drop)
    }

    fn run(
        &self,
        task: &Task,
        run: &[FrameAt],
        each: &dyn Fn(Fetched) -> Result<()>,
    ) -> Result<()> {
        let mut missing = Vec::new();
        for at in run {
            match self.kept(*at) {
                Some(fetched) => each(fetched)?,
                None => missing.push(*at),
            }
        }
        let (Some(first), Some(last)) = (missing.first(), missing.last()) else {
            return task.check();
        };
        let bytes = match self.source.read(task, first.pack, first.offset..last.end()) {
            // It is cut short or was changed, and that may spare some of the frames.
            Err(error) if matches!(error.fault(), Some(RemoteError::Damaged { .. })) => {
                if missing.len() > 1 {
                    return missing.chunks(1).try_for_each(|one| self.run(task, one, each));
                }
                self.doubt(*first);
                return Err(error);
            }
            bytes => bytes?,
        };
        missing.iter().try_for_each(|&at| {
            let raw = bytes
                .slice((at.offset - first.offset) as usize..(at.end() - first.offset) as usize);
            let frame = decode(&raw).map_err(|Malformed(reason)| {
                self.doubt(at);
                RemoteError::damaged(
                    &self.origin,
                    format!("{} at byte {}: {reason}", at.pack.pack_file(), at.offset),
                )
            })?;
            each(Fetched { at, raw, frame, is_kept: false })
        })
    }

    fn kept(&self, at: FrameAt) -> Option<Fetched> {
        let file = File::open(self.mirror(at.pack).filter(|_| self.reads_kept)?).ok()?;
        let mut raw = vec![0; at.len as usize];
        file.read_exact_at(&mut raw, at.offset).ok()?;
        Some(Fetched { at, frame: decode(&raw).ok()?, raw: raw.into(), is_kept: true })
    }

    /// Spares fetching the frame again, if there is room for it.
    pub fn keep(&self, fetched: &Fetched) {
        let Some(path) = self.mirror(fetched.at.pack).filter(|_| !fetched.is_kept) else { return };
        let write = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?
                .write_all_at(&fetched.raw, fetched.at.offset)
        };
        if let Err(error) = write() {
            tracing::debug!(%error, "cannot keep a fetched frame");
        }
    }

    /// Fetches these objects, and their deltas' bases unless `local` has them, for reading soon.
    pub fn prefetch(
        &self,
        task: &Task,
        ids: impl IntoIterator<Item = ShortId>,
        local: Option<&ObjectStore>,
    ) -> Result<()> {
        let ids: HashSet<_> = ids.into_iter().collect();
        let bases = Mutex::new(Vec::new());
        let keep = |fetched: Fetched| {
            self.keep(&fetched);
            self.cache.insert(fetched.at, fetched.frame);
            task.advance(fetched.raw.len() as u64, 0)
        };
        let frames = ids.iter().filter_map(|id| Some(self.catalog.find(*id)?.frame));
        self.frames(task, frames, |fetched| {
            let wanted =
                fetched.frame.slots.iter().filter(|slot| ids.contains(&frame::short(slot.id)));
            bases.lock().extend(wanted.filter_map(|slot| slot.base));
            keep(fetched)
        })?;
        let absent =
            |base: &ShortId| !local.is_some_and(|local| local.is_base(*base).unwrap_or(false));
        let frames = bases
            .into_inner()
            .into_iter()
            .filter(absent)
            .filter_map(|base| self.base_frame(base).ok());
        self.frames(task, frames, keep)
    }

    /// The deltas among `entries`, each with its base. Only a delta's own frame says which that is.
    pub fn deltas(
        &self,
        task: &Task,
        entries: &BTreeMap<ShortId, Entry>,
    ) -> Result<Vec<(ShortId, ShortId)>> {
        let found = Mutex::new(Vec::new());
        let frames = entries.values().filter(|entry| entry.is_delta).map(|entry| entry.frame);
        self.frames(task, frames, |fetched| {
            self.keep(&fetched);
            let deltas =
                fetched.frame.slots.iter().filter_map(|it| Some((frame::short(it.id), it.base?)));
            let is_listed = |id| entries.get(&id).is_some_and(|entry| entry.frame == fetched.at);
            found.lock().extend(deltas.filter(|(id, _)| is_listed(*id)));
            Ok(())
        })?;
        Ok(found.into_inner())
    }

    /// One object, checked. A delta's base comes from `local` if it is there.
    pub fn get(
        &self,
        task: &Task,
        id: ObjectId,
        kind: Kind,
        local: Option<&ObjectStore>,
    ) -> Result<Bytes> {
        let at = self.catalog.find(frame::short(id)).ok_or_else(|| self.lacks(id))?.frame;
        let frame = self.frame(task, at)?;
        let slot = frame
            .slots
            .iter()
            .find(|slot| slot.id == id && slot.kind == kind)
            .ok_or_else(|| self.lacks(id))?;
        let stored = frame.stored(slot);
        let Some(base) = slot.base else { return self.checked(at, slot, stored) };
        if let Some(bytes) = local.and_then(|local| local.restore(slot, stored.clone()).ok()) {
            return Ok(bytes);
        }
        let frame = self.frame(task, self.base_frame(base)?)?;
        let base =
            frame.slots.iter().find(|slot| frame::short(slot.id) == base && slot.base.is_none());
        let bytes = base.and_then(|base| delta::apply(&frame.stored(base), &stored).ok());
        self.checked(at, slot, bytes.unwrap_or_default().into())
    }

    /// `bytes`, if they are the object of `slot`.
    pub fn checked(&self, at: FrameAt, slot: &Slot, bytes: Bytes) -> Result<Bytes> {
        if slot.kind.id_of(&bytes) == slot.id { Ok(bytes) } else { Err(self.reject(at, slot)) }
    }

    /// Forgets a frame that holds a false object, so that a mended remote is read afresh.
    pub fn reject(&self, at: FrameAt, slot: &Slot) -> Error {
        self.cache.remove(&at);
        self.doubt(at);
        let _ = self.mirror(at.pack).map(fs::remove_file);
        RemoteError::damaged(&self.origin, format!("object {} fails its hash", slot.id))
    }

    fn frame(&self, task: &Task, at: FrameAt) -> Result<Arc<Frame>> {
        self.cache.get_or_insert_with(&at, || {
            if let Some(kept) = self.kept(at) {
                return Ok(kept.frame);
            }
            let found = Mutex::new(None);
            let take = |fetched: Fetched| {
                self.keep(&fetched);
                if fetched.at == at {
                    *found.lock() = Some(fetched.frame);
                }
                Ok(())
            };
            // Damage in a frame that was only read ahead is not this read's concern.
            let result = self.frames(task, self.window(at), take);
            let missing = || RemoteError::damaged(&self.origin, "a frame is missing");
            found.into_inner().ok_or_else(|| result.err().unwrap_or_else(missing))
        })
    }

    /// The frames to fetch with `first`: more each time that a read goes on where one ended.
    fn window(&self, first: FrameAt) -> Vec<FrameAt> {
        let Some(_) = self.folder else { return vec![first] };
        let mut streams = self.streams.lock();
        let continued = streams.iter().position(|(pack, range)| {
            *pack == first.pack && (range.end..=range.end + STRIDE_BYTES).contains(&first.offset)
        });
        let before =
            continued.and_then(|at| streams.remove(at)).map(|(_, range)| range.end - range.start);
        let end = first.offset
            + before.map_or(0, |len| 2 * len).clamp(FIRST_WINDOW_BYTES, MAX_WINDOW_BYTES);
        let ahead = self.catalog.frames_from(first).skip(1).take_while(|frame| frame.end() <= end);
        let frames: Vec<_> = std::iter::once(first).chain(ahead).collect();
        streams.truncate(STREAMS - 1);
        streams.push_front((first.pack, first.offset..frames[frames.len() - 1].end()));
        frames
    }
}

/// Groups frames that one request can bring.
fn runs(frames: impl IntoIterator<Item = FrameAt>) -> Vec<Vec<FrameAt>> {
    let mut frames: Vec<_> = frames.into_iter().collect();
    frames.sort();
    frames.dedup();
    let mut runs: Vec<Vec<FrameAt>> = Vec::new();
    for frame in frames {
        let continues = |run: &&mut Vec<FrameAt>| {
            let (first, last) = (run[0], run[run.len() - 1]);
            frame.pack == first.pack
                && (last.end()..=last.end() + GAP_BYTES).contains(&frame.offset)
                && frame.end() - first.offset <= RUN_BYTES
        };
        match runs.last_mut().filter(continues) {
            Some(run) => run.push(frame),
            None => runs.push(vec![frame]),
        }
    }
    runs
}

fn decode(raw: &[u8]) -> Result<Arc<Frame>, Malformed> {
    if frame::Prefix::parse(raw)?.frame_len() != raw.len() {
        return Err(Malformed("a frame has the wrong length"));
    }
    Frame::decode(raw).map(Arc::new)
}

/// A reader's objects, taken from `local` where that has them.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub reader: &'a Reader,
    pub task: &'a Task,
    pub local: Option<&'a ObjectStore>,
}

impl Reading<'_> {
    /// Fetches in bulk those that will have to come from the reader.
    pub fn prefetch(&self, ids: impl IntoIterator<Item = ShortId>) -> Result<()> {
        let is_local = |id: &ShortId| {
            self.local.is_some_and(|local| matches!(local.packs.locate(*id), Ok(Some(_))))
        };
        self.reader.prefetch(self.task, ids.into_iter().filter(|id| !is_local(id)), self.local)
    }
}

impl Objects for Reading<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        let local = self.local.and_then(|local| local.get_local(id, kind).ok());
        local.map_or_else(|| self.reader.get(self.task, id, kind, self.local), Ok)
    }
}

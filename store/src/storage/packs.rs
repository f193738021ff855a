//! Pack files: publishing one under the next number, and finding frames in it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::Doubt;
use super::frame::{self, Frame, Prefix, ShortId, Slot};
use super::index::{Batch, Index};
use super::layout::Layout;
use crate::objects::codec::{Decoded, Decoder, Encode, Malformed};
use crate::{Error, ErrorKind, IoContext, Result};

/// The index's key for the highest pack that it covers.
pub(super) const NEWEST_KEY: &[u8; 1] = b"P";
const OPEN_PACKS: usize = 256;
/// One read of this size brings most tables.
const TABLE_GUESS: usize = 1024;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct PackId(pub u64);

/// Where a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Location {
    pub pack: PackId,
    pub offset: u64,
    pub len: usize,
}

impl From<Location> for Doubt {
    fn from(at: Location) -> Self {
        (u128::from(at.pack.0) << 64 | u128::from(at.offset)).to_be_bytes()
    }
}

/// What the index knows of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub frame: Location,
    pub is_delta: bool,
}

impl Placement {
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(12);
        out.put_number(self.frame.pack.0);
        out.put_number(self.frame.offset);
        out.put_number((self.frame.len as u64) << 1 | u64::from(self.is_delta));
        out
    }

    fn decode(input: &mut Decoder) -> Decoded<Self> {
        let (pack, offset, tagged) = (input.number()?, input.number()?, input.number::<u32>()?);
        let frame = Location { pack: PackId(pack), offset, len: tagged as usize >> 1 };
        Ok(Self { frame, is_delta: tagged & 1 == 1 })
    }
}

pub(crate) fn object_key(id: ShortId) -> [u8; 17] {
    std::array::from_fn(|at| if at == 0 { b'o' } else { id[at - 1] })
}

/// A pack's frames, each with its table.
pub type Listing = Vec<(Location, Vec<Slot>)>;

pub struct Packs {
    pub layout: Arc<Layout>,
    pub index: Arc<Index>,
    newest: Mutex<PackId>,
    files: Cache<PackId, Arc<File>>,
}

impl Packs {
    pub fn new(layout: Arc<Layout>, index: Arc<Index>) -> Self {
        Self { layout, index, newest: Mutex::default(), files: Cache::new(OPEN_PACKS) }
    }

    /// Indexes the packs that the index does not cover. The log has seen those up to `logged`.
    pub fn catch_up(&self, logged: PackId) -> Result<()> {
        let mut newest = self.newest.lock();
        let covered = self.index.get(NEWEST_KEY)?.and_then(|value| Decoder(&value).number().ok());
        let last_known = match covered {
            Some(_) => logged,
            None => self.on_disk()?.last().map_or(logged, |last| logged.max(*last)),
        };
        *newest = PackId(covered.unwrap_or(0));
        loop {
            let pack = PackId(newest.0 + 1);
            match self.scan(pack) {
                Ok((listing, _)) => self.index.apply(self.entries(pack, &listing)?),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                Err(_) if pack > last_known => return Ok(()),
                Err(_) => {}
            }
            *newest = pack;
        }
    }

    /// Has the next rebuild look also for the last packs, which a start may have found missing.
    pub(crate) fn claim_all(&self) {
        let (newest, mut number) = (self.newest.lock(), Vec::new());
        number.put_number(newest.0);
        self.index.apply(vec![(NEWEST_KEY.into(), Some(number))]);
    }

    /// Indexes every pack up to the one that `cursor`, a value of [`NEWEST_KEY`], names.
    pub(super) fn refill(&self, cursor: &[u8]) -> Result<()> {
        let newest = PackId(Decoder(cursor).number().unwrap_or(0));
        for pack in self.up_to(newest)? {
            match self.scan(pack) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                scanned => self.index.apply(self.entries(pack, &scanned?.0)?),
            }
        }
        self.index.apply(vec![(NEWEST_KEY.into(), Some(cursor.into()))]);
        Ok(())
    }

    /// Deletes the index entries that point into these frames.
    pub fn unindex(&self, frames: &[(Location, Vec<Slot>)]) -> Result<()> {
        // No pack is published between a look-up and its deletion.
        let _newest = self.newest.lock();
        let mut batch = Batch::new();
        for (frame, slots) in frames {
            for slot in slots {
                if self.is_indexed_at(slot, *frame)? {
                    batch.push((object_key(frame::short(slot.id)).into(), None));
                }
            }
        }
        self.index.apply(batch);
        Ok(())
    }

    /// Whether this is the copy that readers get.
    pub fn is_indexed_at(&self, slot: &Slot, frame: Location) -> Result<bool> {
        Ok(self.locate(frame::short(slot.id))?.is_some_and(|found| found.frame == frame))
    }

    /// Cuts a condemned pack at a frame's start; at zero, removes it. The caller syncs the folder.
    pub fn cut(&self, pack: PackId, len: u64) -> Result<()> {
        let (disk, path) = (&self.layout.disk, self.path(pack));
        let truncate =
            |file: File| disk.truncate(&file, &path, len).and_then(|()| disk.sync(&file, &path));
        let done = if len == 0 { disk.remove(&path) } else { disk.open(&path).and_then(truncate) };
        self.files.remove(&pack);
        done.context("remove", &path)
    }

    /// Makes later reads open their pack again.
    pub(super) fn close_files(&self) {
        self.files.clear();
    }

    pub fn size(&self, pack: PackId) -> Result<u64> {
        Ok(self.file(pack).and_then(|file| file.metadata()).context("open", self.path(pack))?.len())
    }

    pub fn newest(&self) -> PackId {
        *self.newest.lock()
    }

    /// The packs that the index covers. One that is being published has its name a moment earlier,
    /// and all in it would pass for unused copies.
    pub fn list(&self) -> Result<Vec<PackId>> {
        self.up_to(self.newest())
    }

    pub(crate) fn up_to(&self, newest: PackId) -> Result<Vec<PackId>> {
        Ok(self.on_disk()?.into_iter().take_while(|pack| *pack <= newest).collect())
    }

    fn on_disk(&self) -> Result<Vec<PackId>> {
        Ok(self.layout.numbered("packs", ".pack")?.into_iter().map(PackId).collect())
    }

    pub fn path(&self, pack: PackId) -> PathBuf {
        self.layout.root.join(format!("packs/{:010}.pack", pack.0))
    }

    pub fn locate(&self, id: ShortId) -> Result<Option<Placement>> {
        let Some(value) = self.index.get(&object_key(id))? else { return Ok(None) };
        let placement = Placement::decode(&mut Decoder(&value));
        placement.map(Some).map_err(|Malformed(reason)| Error::Index(reason.into()))
    }

    pub fn read_frame(&self, at: Location) -> Result<Frame> {
        Frame::decode(&self.read(at)?).map_err(|reason| self.damage(at, reason))
    }

    pub fn read_table(&self, at: Location) -> Result<Vec<Slot>> {
        let mut head = self.read(Location { len: at.len.min(TABLE_GUESS), ..at })?;
        let len = Prefix::parse(&head).map_err(|reason| self.damage(at, reason))?.head_len();
        if len > head.len() {
            head = self.read(Location { len, ..at })?;
        }
        frame::parse_table(&head).map_err(|reason| self.damage(at, reason))
    }

    pub(crate) fn is_compacted(&self, at: Location) -> Result<bool> {
        let prefix = self.read(Location { len: frame::PREFIX_LEN, ..at })?;
        let head = Prefix::parse(&prefix).map_err(|reason| self.damage(at, reason))?.head_len();
        let len = at.len.saturating_sub(head).min(frame::ZSTD_HEADER_LEN);
        let header = self.read(Location { offset: at.offset + head as u64, len, ..at })?;
        Ok(frame::is_compacted(&header))
    }

    /// The raw bytes at `at`.
    pub fn read(&self, at: Location) -> Result<Vec<u8>> {
        let mut bytes = vec![0; at.len];
        match self.file(at.pack).and_then(|file| file.read_exact_at(&mut bytes, at.offset)) {
            Ok(()) => Ok(bytes),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound => Err(self.damage(at, Malformed("the pack is missing"))),
                io::ErrorKind::UnexpectedEof => {
                    Err(self.damage(at, Malformed("the pack is cut short")))
                }
                _ if error.raw_os_error() == Some(libc::EIO) => {
                    Err(self.damage(at, Malformed("the disk cannot read it")))
                }
                _ => Err(error).context("read", self.path(at.pack)),
            },
        }
    }

    /// Lists a pack from its own tables, stepping over damage, of which it returns the first.
    pub fn scan(&self, pack: PackId) -> Result<(Listing, Option<Error>)> {
        let size = self.size(pack)?;
        let (mut listing, mut first_damage, mut offset) = (Vec::new(), None, 0);
        while offset < size {
            match self.frame_at(pack, offset, size) {
                Ok(frame) => {
                    offset += frame.0.len as u64;
                    listing.push(frame);
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    first_damage.get_or_insert(error);
                    offset = self.next_magic(pack, offset + 1, size)?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok((listing, first_damage))
    }

    fn frame_at(&self, pack: PackId, offset: u64, size: u64) -> Result<(Location, Vec<Slot>)> {
        let start = Location { pack, offset, len: frame::PREFIX_LEN };
        let prefix =
            Prefix::parse(&self.read(start)?).map_err(|reason| self.damage(start, reason))?;
        let at = Location { len: prefix.frame_len(), ..start };
        if offset + at.len as u64 > size {
            return Err(self.damage(at, Malformed("the pack is cut short")));
        }
        Ok((at, self.read_table(at)?))
    }

    fn next_magic(&self, pack: PackId, mut offset: u64, size: u64) -> Result<u64> {
        while size - offset >= frame::PREFIX_LEN as u64 {
            let window =
                self.read(Location { pack, offset, len: (size - offset).min(1 << 16) as usize })?;
            let mut starts = window.windows(frame::PREFIX_LEN);
            if let Some(found) = starts.position(|start| Prefix::parse(start).is_ok()) {
                return Ok(offset + found as u64);
            }
            offset += (window.len() + 1 - frame::PREFIX_LEN) as u64;
        }
        Ok(size)
    }

    /// Makes the synced file at `draft` the next pack, and points `listing` at that.
    pub(super) fn publish(&self, draft: &Path, listing: &mut Listing) -> Result<()> {
        let (disk, mut newest) = (&self.layout.disk, self.newest.lock());
        let pack = PackId(newest.0 + 1);
        listing.iter_mut().for_each(|(frame, _)| frame.pack = pack);
        let (entries, path) = (self.entries(pack, listing)?, self.path(pack));
        disk.rename(draft, &path).context("publish", &path)?;
        if let Err(error) = disk.sync_dir(&self.layout.root.join("packs")) {
            // Once the lock is released, the name may be another writer's.
            let _ = disk.remove(&path);
            return Err(error).context("sync", path);
        }
        *newest = pack;
        self.index.apply(entries);
        Ok(())
    }

    fn entries(&self, pack: PackId, listing: &Listing) -> Result<Batch> {
        let mut batch = Batch::new();
        for (frame, slots) in listing {
            for slot in slots {
                let (id, is_delta) = (frame::short(slot.id), slot.base.is_some());
                // Other deltas may stand on the whole copy, and a base is never a delta.
                if is_delta && self.locate(id)?.is_some_and(|known| !known.is_delta) {
                    continue;
                }
                batch.push((
                    object_key(id).into(),
                    Some(Placement { frame: *frame, is_delta }.encode()),
                ));
            }
        }
        let mut number = Vec::new();
        number.put_number(pack.0);
        batch.push((NEWEST_KEY.into(), Some(number)));
        Ok(batch)
    }

    fn file(&self, pack: PackId) -> io::Result<Arc<File>> {
        self.files.get_or_insert_with(&pack, || File::open(self.path(pack)).map(Arc::new))
    }

    pub fn damage(&self, at: Location, Malformed(reason): Malformed) -> Error {
        Error::DamagedFile { path: self.path(at.pack), offset: at.offset, reason }
    }
}

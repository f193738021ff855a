//! Reading objects straight from the packs. The server only says where their frames are.
//!
//! Whatever does not come out whole is asked of the server, which fetches it or says what is wrong.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bstr::BString;
use bytes::Bytes;
use quick_cache::sync::Cache;
use sbx_store::objects::{Kind, ObjectId, PAGE_BYTES, page_ids};
use sbx_store::storage::frame::{self, Frame, Prefix, ShortId, Slot};
use sbx_store::storage::{Objects, delta};
use sbx_store::{Error, Result};

use super::Server;
use crate::protocol::{Place, Query};

const CACHE_BYTES: u64 = 128 << 20;
const KNOWN_PLACES: usize = 1 << 18;

#[derive(Clone)]
struct ByPayload;

impl quick_cache::Weighter<Place, Arc<Frame>> for ByPayload {
    fn weight(&self, _: &Place, frame: &Arc<Frame>) -> u64 {
        (frame.payload.len() + (frame.slots.len() + 2) * size_of::<Slot>()) as u64
    }
}

pub struct Packs {
    server: Arc<Server>,
    frames: Cache<Place, Arc<Frame>, ByPayload>,
    /// Of every object in the frames that were read, so that one query serves a whole frame.
    places: Cache<ShortId, Place>,
}

/// The packs alone, for work that must fetch nothing.
pub struct Local(pub Arc<Packs>);

impl Packs {
    pub(super) fn new(server: &Arc<Server>) -> Self {
        Self {
            server: Arc::clone(server),
            frames: Cache::with_weighter(2048, CACHE_BYTES, ByPayload),
            places: Cache::new(KNOWN_PLACES),
        }
    }

    pub(super) fn forget_copies(&self) {
        self.places.clear();
        self.frames.clear();
    }

    /// As many of `ids`, from the first on, as are whole in the packs.
    fn read(&self, ids: &[ObjectId], kind: Kind) -> Vec<Bytes> {
        let mut found: Vec<_> = ids.iter().map_while(|id| self.unchecked(*id)).collect();
        let is_page = |bytes: &Bytes| kind == Kind::Chunk && bytes.len() == PAGE_BYTES;
        let pages = found.iter().filter(|bytes| is_page(bytes));
        let pages: Vec<_> = pages.filter_map(|bytes| bytes.first_chunk()).collect();
        let mut page_ids = page_ids(&pages).into_iter();
        let is_whole = |(bytes, id): &(&Bytes, &ObjectId)| match is_page(bytes) {
            true => page_ids.next() == Some(**id),
            false => kind.id_of(bytes) == **id,
        };
        let whole = found.iter().zip(ids).take_while(is_whole).count();
        found.truncate(whole);
        found
    }

    fn read_or_ask(&self, ids: &[ObjectId], kind: Kind) -> Result<Vec<Bytes>> {
        let mut found = self.read(ids, kind);
        if found.len() < ids.len() {
            let query = Query::Get { kind: kind as u8, ids: ids[found.len()..].into() };
            let rest: Vec<BString> = self.server.ask(&query)?;
            found.extend(rest.into_iter().map(|bytes| Bytes::from(Vec::from(bytes))));
        }
        Ok(found)
    }

    fn unchecked(&self, id: ObjectId) -> Option<Bytes> {
        match self.find(frame::short(id), false)? {
            (None, whole) => Some(whole),
            (Some(base), stored) => {
                delta::apply(&self.find(base, true)?.1, &stored).ok().map(Bytes::from)
            }
        }
    }

    /// Its stored bytes, after the base on which they are a delta.
    fn find(&self, id: ShortId, whole_only: bool) -> Option<(Option<ShortId>, Bytes)> {
        let wanted =
            |slot: &Slot| slot.id.0.starts_with(&id) && !(whole_only && slot.base.is_some());
        let pick = |place| {
            let frame = self.frame(place)?;
            let slot = frame.slots.iter().find(|slot| wanted(slot))?;
            Some((slot.base, frame.stored(slot)))
        };
        if let Some(found) = self.places.get(&id).and_then(pick) {
            return Some(found);
        }
        let place = loop {
            match self.server.ask_unless_stuck::<Option<Place>>(&Query::Locate(id)) {
                Some(answer) => break answer.ok()??,
                None => match self.search(wanted) {
                    None if !self.server.is_stuck() => {}
                    found => break found?,
                },
            }
        };
        self.places.insert(id, place);
        pick(place)
    }

    fn frame(&self, at: Place) -> Option<Arc<Frame>> {
        let load = || {
            // Not kept open, which would keep a collection from freeing its space.
            let frame = Frame::decode(&bytes_at(&self.open(at.pack)?, at.offset, at.len)?).ok()?;
            frame.slots.iter().for_each(|slot| self.places.insert(frame::short(slot.id), at));
            Some(Arc::new(frame))
        };
        self.frames.get_or_insert_with(&at, || load().ok_or(())).ok()
    }

    fn open(&self, pack: u64) -> Option<File> {
        File::open(self.server.store_dir.join(format!("packs/{pack:010}.pack"))).ok()
    }

    /// Goes through the packs' own tables, newest first, for as long as the server is stuck.
    fn search(&self, wanted: impl Fn(&Slot) -> bool) -> Option<Place> {
        let entries = fs::read_dir(self.server.store_dir.join("packs")).ok()?.flatten();
        let number = |entry: fs::DirEntry| entry.path().file_stem()?.to_str()?.parse().ok();
        let mut packs: Vec<u64> = entries.filter_map(number).collect();
        packs.sort_unstable();
        packs.into_iter().rev().take_while(|_| self.server.is_stuck()).find_map(|pack| {
            let (file, mut offset) = (self.open(pack)?, 0);
            loop {
                // No frame is shorter than its prefix and one id.
                let prefix =
                    Prefix::parse(&bytes_at(&file, offset, size_of::<ObjectId>())?).ok()?;
                let slots =
                    frame::parse_table(&bytes_at(&file, offset, prefix.head_len())?).ok()?;
                if slots.iter().any(&wanted) {
                    return Some(Place { pack, offset, len: prefix.frame_len() });
                }
                offset += prefix.frame_len() as u64;
            }
        })
    }
}

fn bytes_at(file: &File, offset: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

impl Objects for Packs {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        self.read_or_ask(&[id], kind)?.pop().ok_or(Error::MissingObject(id))
    }

    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        self.read_or_ask(ids, Kind::Chunk)
    }
}

impl Objects for Local {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        self.0.read(&[id], kind).pop().ok_or(Error::MissingObject(id))
    }

    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        let found = self.0.read(ids, Kind::Chunk);
        ids.get(found.len()).map_or(Ok(found), |id| Err(Error::MissingObject(*id)))
    }
}

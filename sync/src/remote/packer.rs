//! Putting a pack together from whole frames and single objects.

use std::collections::HashSet;

use bytes::Bytes;
use sbx_store::objects::{Kind, ObjectId};
use sbx_store::storage::Shelf;
use sbx_store::storage::frame::{self, Frame, FrameBuilder, ShortId, Slot};
use sbx_store::{IoContext, Result};

use super::catalog::{Entry, FrameAt, Listing};
use super::names::Name;

/// Large enough to fill a connection, and small enough that an interruption loses little.
pub(super) const PACK_BYTES: u64 = 8 << 20;
/// Packs being built and uploaded at one time.
pub(super) const UPLOADS: usize = 8;

/// A pack's frames come in this order, so that a reader finds what it needs first side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Commits,
    Structure,
    Data,
}

impl Class {
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Commit => Self::Commits,
            Kind::Chunk => Self::Data,
            Kind::Dir | Kind::FileNode | Kind::ImageNode => Self::Structure,
        }
    }
}

/// Encoded frames, each with its table.
pub(super) type Frames = Vec<(Bytes, Vec<Slot>)>;

#[derive(Default)]
pub(super) struct Packer {
    open: [FrameBuilder; 3],
    sealed: [Frames; 3],
}

impl Packer {
    /// Takes `slots` of `frame`. If that is all of it, `raw` is used and nothing is compressed.
    pub fn take(&mut self, raw: &Bytes, frame: &Frame, slots: &[&Slot]) -> Result<()> {
        let classes: HashSet<_> = slots.iter().map(|slot| Class::of(slot.kind) as usize).collect();
        // Crumbs compress better together.
        let stands_alone = slots.len() == frame.slots.len() && raw.len() >= 4096;
        if let (true, &[class]) = (stands_alone, Vec::from_iter(classes).as_slice()) {
            self.sealed[class].push((raw.clone(), frame.slots.clone()));
            return Ok(());
        }
        let is_files = frame.payload.len() > 2 * Shelf::Pages.frame_bytes();
        let shelf = if is_files { Shelf::Files } else { Shelf::Pages };
        slots.iter().try_for_each(|slot| {
            self.add(shelf, slot.id, slot.kind, slot.base, &frame.stored(slot))
        })
    }

    pub fn add_whole(&mut self, id: ObjectId, kind: Kind, bytes: &[u8]) -> Result<()> {
        let is_page = bytes.len() == sbx_store::content::PAGE_BYTES;
        self.add(if is_page { Shelf::Pages } else { Shelf::Files }, id, kind, None, bytes)
    }

    fn add(
        &mut self,
        shelf: Shelf,
        id: ObjectId,
        kind: Kind,
        base: Option<ShortId>,
        stored: &[u8],
    ) -> Result<()> {
        let class = Class::of(kind);
        let shelf = if class == Class::Data { shelf } else { Shelf::Structure };
        let open = &mut self.open[class as usize];
        open.push(id, kind, base, stored);
        if open.is_full(shelf.frame_bytes()) { self.seal(class as usize) } else { Ok(()) }
    }

    fn seal(&mut self, class: usize) -> Result<()> {
        if !self.open[class].is_empty() {
            let (raw, slots) = self.open[class].seal().context("compress", "a frame")?;
            self.sealed[class].push((raw.into(), slots));
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Frames> {
        (0..self.open.len()).try_for_each(|class| self.seal(class))?;
        Ok(self.take_sealed())
    }

    /// The frames that are full so far.
    pub fn take_sealed(&mut self) -> Frames {
        std::mem::take(&mut self.sealed).into_iter().flatten().collect()
    }
}

/// A pack without its data: each frame's length and table.
pub(super) struct PackTables {
    pub name: Name,
    pub frames: Vec<(FrameAt, Vec<Slot>)>,
}

impl PackTables {
    pub fn new(name: Name) -> Self {
        Self { name, frames: Vec::new() }
    }

    pub fn len(&self) -> u64 {
        self.frames.last().map_or(0, |(at, _)| at.end())
    }

    pub fn push(&mut self, len: usize, slots: Vec<Slot>) {
        let at = FrameAt {
            pack: self.name,
            offset: self.len(),
            len: len as u32,
            objects: slots.len() as u32,
        };
        self.frames.push((at, slots));
    }

    /// Adds `frames`, and returns their bytes.
    pub fn append(&mut self, frames: Frames) -> Bytes {
        let mut bytes = Vec::with_capacity(frames.iter().map(|(raw, _)| raw.len()).sum());
        for (raw, slots) in frames {
            bytes.extend_from_slice(&raw);
            self.push(raw.len(), slots);
        }
        bytes.into()
    }

    pub fn slots(&self) -> impl Iterator<Item = (FrameAt, &Slot)> {
        self.frames.iter().flat_map(|(at, slots)| slots.iter().map(|slot| (*at, slot)))
    }

    pub fn list_frames(&self, listing: &mut Listing) {
        listing.packs.insert(self.name, self.frames.iter().map(|(at, _)| *at).collect());
    }

    pub fn list(&self, listing: &mut Listing) {
        self.list_frames(listing);
        self.slots().for_each(|(at, slot)| listing.add(frame::short(slot.id), Entry::of(at, slot)));
    }
}

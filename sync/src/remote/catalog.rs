//! Which objects a remote or a bundle has, and in which frames: sorted index files, read in place.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use sbx_store::history::{Cause, Thinning};
use sbx_store::objects::codec::{Decoded, Decoder, Encode, Malformed, ensure};
use sbx_store::objects::{CommitId, Kind, ObjectId};
use sbx_store::storage::Doubt;
use sbx_store::storage::frame::{self, ShortId, Slot};
use sbx_store::{Error, Result};

use super::names::Name;
use super::notes::Notes;

const ENTRY_BYTES: usize = 20;
const BIN_ENTRIES: usize = 2;
const FLAG_BITS: u32 = 3;
const MAX_FRAMES: usize = 1 << (32 - FLAG_BITS);
const MAX_FRAME_BYTES: u32 = 3 * frame::MAX_OBJECT_BYTES as u32;
pub(super) const MAX_INDEX_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct FrameAt {
    pub pack: Name,
    pub offset: u64,
    pub len: u32,
    /// How many it holds, listed or not.
    pub objects: u32,
}

impl FrameAt {
    pub fn end(self) -> u64 {
        self.offset + u64::from(self.len)
    }

    /// Its pack's own doubt is the pack's name.
    pub fn doubt(self) -> Doubt {
        (u128::from_le_bytes(self.pack.0) ^ (u128::from(self.offset) + 1)).to_le_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub frame: FrameAt,
    pub is_delta: bool,
    pub is_commit: bool,
    /// It is kept only as a delta's base. Any other entry promises all that its object names.
    pub is_bare: bool,
}

impl Entry {
    pub fn of(frame: FrameAt, slot: &Slot) -> Self {
        Self {
            frame,
            is_delta: slot.base.is_some(),
            is_commit: slot.kind == Kind::Commit,
            is_bare: false,
        }
    }

    /// The better of two copies: deltas may stand on a whole one.
    fn or(self, other: Self) -> Self {
        Self { is_bare: self.is_bare && other.is_bare, ..if self.is_delta { other } else { self } }
    }
}

/// Every frame of each pack, in order.
pub(super) type PackFrames = HashMap<Name, Vec<FrameAt>>;

/// An index being put together.
#[derive(Default)]
pub(super) struct Listing {
    pub packs: PackFrames,
    pub entries: BTreeMap<ShortId, Entry>,
    pub thinned: BTreeMap<CommitId, Thinning>,
    pub notes: BTreeMap<CommitId, Notes>,
}

impl Listing {
    pub fn add(&mut self, id: ShortId, entry: Entry) {
        self.entries.entry(id).and_modify(|known| *known = known.or(entry)).or_insert(entry);
    }

    /// Adds what an older index has.
    pub fn absorb(&mut self, index: &Index) {
        self.packs.extend(index.packs());
        for (id, thinning) in &index.thinned {
            self.thinned.entry(*id).or_insert_with(|| thinning.clone());
        }
        for (id, notes) in &index.notes {
            self.notes.entry(*id).or_insert_with(|| notes.clone());
        }
        index.entries().for_each(|(id, entry)| self.add(id, entry));
    }

    /// Packs in which no entry lies are left out.
    pub fn encode(&self) -> Result<Index> {
        let mut first_frames: BTreeMap<_, _> =
            self.entries.values().map(|entry| (entry.frame.pack, 0)).collect();
        let frames_of = |pack: &Name| self.packs.get(pack).map_or(&[][..], Vec::as_slice);
        let mut out = Name::random()?.0.to_vec();
        let mut count = 0;
        out.put_number(first_frames.len() as u64);
        for (pack, first) in &mut first_frames {
            *first = count;
            count += frames_of(pack).len();
            out.extend(pack.0);
            out.put_number(frames_of(pack).len() as u64);
            for frame in frames_of(pack) {
                out.put_number(frame.len.into());
                out.put_number(frame.objects.into());
            }
        }
        if count > MAX_FRAMES {
            return Err(Error::limit("the number of frames in a remote", MAX_FRAMES));
        }
        out.put_number(self.thinned.len() as u64);
        for (id, thinning) in &self.thinned {
            out.put_id(id.0);
            out.put_bytes(
                &rmp_serde::to_vec_named(thinning)
                    .map_err(|error| Error::invalid("record", "", error))?,
            );
        }
        out.put_number(self.notes.len() as u64);
        for (id, notes) in &self.notes {
            out.put_id(id.0);
            out.put_number(notes.len() as u64);
            for (key, value) in notes {
                out.put_bytes(key.as_bytes());
                out.put_bytes(value.as_bytes());
            }
        }
        for (id, entry) in &self.entries {
            let at = frames_of(&entry.frame.pack)
                .partition_point(|frame| frame.offset < entry.frame.offset);
            let flags = u32::from(entry.is_delta)
                | u32::from(entry.is_commit) << 1
                | u32::from(entry.is_bare) << 2;
            out.extend(id);
            out.extend(
                (((first_frames[&entry.frame.pack] + at) as u32) << FLAG_BITS | flags)
                    .to_le_bytes(),
            );
        }
        if out.len() as u64 > MAX_INDEX_BYTES {
            return Err(Error::limit(
                "the size in bytes of a remote's index",
                MAX_INDEX_BYTES as usize,
            ));
        }
        Index::decode(out.into()).map_err(|Malformed(reason)| Error::invalid("index", "", reason))
    }
}

pub(super) struct Index {
    pub name: Name,
    pub bytes: Bytes,
    frames: Vec<FrameAt>,
    thinned: BTreeMap<CommitId, Thinning>,
    notes: BTreeMap<CommitId, Notes>,
    entries_start: usize,
    /// Where the entries of each [`bin`] start, and where the last ends. A binary search of the
    /// whole index would miss the processor's cache at nearly every step.
    bins: Vec<u32>,
}

impl Index {
    pub fn decode(bytes: Bytes) -> Decoded<Self> {
        let mut input = Decoder(&bytes);
        let _nonce: [u8; 16] = input.array()?;
        let packs = input.list(|input| {
            let (pack, mut offset) = (Name(input.array()?), 0);
            input.list(|input| {
                let frame =
                    FrameAt { pack, offset, len: input.number()?, objects: input.number()? };
                offset = frame.end();
                ensure(
                    (1..=MAX_FRAME_BYTES).contains(&frame.len),
                    "a frame has an impossible length",
                )
                .map(|()| frame)
            })
        })?;
        let frames = packs.concat();
        ensure(frames.is_sorted_by(|a, b| a < b), "its packs are out of order")?;
        let thinned = input.list(|input| {
            let id = CommitId(input.id()?);
            let thinning = rmp_serde::from_slice::<Thinning>(input.bytes()?).ok();
            let thinning = thinning.filter(|thinning| thinning.cause != Cause::Collected);
            Ok((id, thinning.ok_or(Malformed("a thinned commit's record is malformed"))?))
        })?;
        let notes = input.list(|input| {
            let id = CommitId(input.id()?);
            Ok((id, Notes::from_iter(input.list(|input| Ok((input.text()?, input.text()?)))?)))
        })?;
        let (entries, rest) = input.0.as_chunks::<ENTRY_BYTES>();
        let sound = rest.is_empty()
            && entries.is_sorted_by(|a, b| id_of(a) < id_of(b))
            && entries.iter().all(|entry| ((place(entry) >> FLAG_BITS) as usize) < frames.len());
        ensure(sound, "its entries are malformed")?;
        let entries_start = bytes.len() - input.0.len();
        let count = entries.len() / BIN_ENTRIES + 1;
        let mut bins = vec![0; count + 1];
        entries.iter().for_each(|entry| bins[bin(id_of(entry), count) + 1] += 1);
        (0..count).for_each(|at| bins[at + 1] += bins[at]);
        Ok(Self {
            name: Name::of_contents(&bytes),
            bytes,
            frames,
            thinned: thinned.into_iter().collect(),
            notes: notes.into_iter().collect(),
            entries_start,
            bins,
        })
    }

    fn raw_entries(&self) -> &[[u8; ENTRY_BYTES]] {
        self.bytes[self.entries_start..].as_chunks().0
    }

    fn entry(&self, raw: &[u8; ENTRY_BYTES]) -> (ShortId, Entry) {
        let (place, id) = (place(raw), id_of(raw).to_be_bytes());
        let frame = self.frames[(place >> FLAG_BITS) as usize];
        (
            id,
            Entry {
                frame,
                is_delta: place & 1 != 0,
                is_commit: place & 2 != 0,
                is_bare: place & 4 != 0,
            },
        )
    }

    pub fn len(&self) -> usize {
        self.raw_entries().len()
    }

    pub fn entries(&self) -> impl Iterator<Item = (ShortId, Entry)> {
        self.raw_entries().iter().map(|raw| self.entry(raw))
    }

    pub fn packs(&self) -> impl Iterator<Item = (Name, Vec<FrameAt>)> {
        self.frames
            .chunk_by(|a, b| a.pack == b.pack)
            .map(|frames| (frames[0].pack, frames.to_vec()))
    }

    /// Whether at least half of a base's index is among the `live` entries.
    pub fn is_worth_keeping(&self, live: &BTreeMap<ShortId, Entry>) -> bool {
        2 * self.entries().filter(|(id, _)| live.contains_key(id)).count() >= self.len()
    }

    /// Takes the copies that it lists out of `entries`.
    pub fn take_from(&self, entries: &mut BTreeMap<ShortId, Entry>) {
        entries.retain(|id, entry| self.find(*id).is_none_or(|own| own.frame != entry.frame));
    }

    pub fn find(&self, id: ShortId) -> Option<Entry> {
        let id = u128::from_be_bytes(id);
        let bin = bin(id, self.bins.len() - 1);
        let entries = &self.raw_entries()[self.bins[bin] as usize..self.bins[bin + 1] as usize];
        entries.binary_search_by_key(&id, id_of).ok().map(|at| self.entry(&entries[at]).1)
    }
}

fn id_of(entry: &[u8; ENTRY_BYTES]) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|at| entry[at]))
}

/// Ids are hashes, so equal ranges of them hold about as many each.
fn bin(id: u128, bins: usize) -> usize {
    (((id >> 64) * bins as u128) >> 64) as usize
}

fn place(entry: &[u8; ENTRY_BYTES]) -> u32 {
    u32::from_le_bytes([entry[16], entry[17], entry[18], entry[19]])
}

/// Several indexes as one.
#[derive(Clone, Default)]
pub(super) struct Catalog {
    /// That of a base, on a shared remote.
    pub base: Option<Arc<Index>>,
    /// These two are oldest first.
    pub cold: Vec<Arc<Index>>,
    pub hot: Vec<Arc<Index>>,
    /// There are cold ones, and they have not been fetched.
    pub is_partial: bool,
}

impl Catalog {
    pub fn of(hot: Vec<Arc<Index>>) -> Self {
        Self { hot, ..Self::default() }
    }

    /// Newest first.
    pub fn indexes(&self) -> impl Iterator<Item = &Arc<Index>> {
        self.base.iter().chain(&self.cold).chain(&self.hot).rev()
    }

    /// The number of entries, repeats included.
    pub fn len(&self) -> usize {
        self.indexes().map(|index| index.len()).sum()
    }

    /// What a new reader has to fetch.
    pub fn hot_bytes(&self) -> u64 {
        self.base.iter().chain(&self.hot).map(|index| index.bytes.len() as u64).sum()
    }

    pub fn find(&self, id: ShortId) -> Option<Entry> {
        let mut copies = self.indexes().filter_map(|index| index.find(id));
        let mut best = copies.next()?;
        while (best.is_delta || best.is_bare)
            && let Some(copy) = copies.next()
        {
            best = best.or(copy);
        }
        Some(best)
    }

    /// Where the object is, if it is there with all that it names.
    pub fn frame_of(&self, id: ObjectId) -> Option<FrameAt> {
        self.find(frame::short(id)).filter(|entry| !entry.is_bare).map(|entry| entry.frame)
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.frame_of(id).is_some()
    }

    pub fn thinning(&self, id: CommitId) -> Option<&Thinning> {
        self.indexes().find_map(|index| index.thinned.get(&id))
    }

    /// Each commit's annotations, as the newest index that has any for it says.
    pub fn notes(&self) -> BTreeMap<CommitId, &Notes> {
        let mut newest = BTreeMap::new();
        for (id, notes) in self.indexes().flat_map(|index| &index.notes) {
            newest.entry(*id).or_insert(notes);
        }
        newest
    }

    pub fn commits(&self) -> impl Iterator<Item = (ShortId, Entry)> {
        self.hot.iter().flat_map(|index| {
            index.raw_entries().iter().filter(|raw| place(raw) & 2 != 0).map(|raw| index.entry(raw))
        })
    }

    /// `first` and the frames after it in its pack.
    pub fn frames_from(&self, first: FrameAt) -> impl Iterator<Item = FrameAt> {
        let rest = self
            .indexes()
            .find_map(|index| Some(&index.frames[index.frames.binary_search(&first).ok()?..]));
        rest.unwrap_or_default().iter().copied().take_while(move |frame| frame.pack == first.pack)
    }

    pub fn packs(&self) -> PackFrames {
        self.indexes().flat_map(|index| index.packs()).collect()
    }

    pub fn listing(&self) -> Listing {
        let mut listing = Listing::default();
        self.indexes().for_each(|index| listing.absorb(index));
        listing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_listing(random: &mut fastrand::Rng) -> Listing {
        let (mut listing, pack, mut offset) = (Listing::default(), Name::random().unwrap(), 0);
        for _ in 0..random.usize(1..9) {
            let frame = FrameAt { pack, offset, len: random.u32(1..999), objects: 3 };
            offset = frame.end();
            listing.packs.entry(pack).or_default().push(frame);
            for _ in 0..random.usize(..4) {
                let entry = Entry {
                    frame,
                    is_delta: random.bool(),
                    is_commit: false,
                    is_bare: random.bool(),
                };
                listing.add([random.u8(..18) * 15; 16], entry);
            }
        }
        let notes = Notes::from([("reward".into(), random.u8(..).to_string())]);
        listing.notes.insert(CommitId(ObjectId([random.u8(..2); 32])), notes);
        listing
    }

    #[test]
    fn merged_indexes_keep_every_whole_copy_and_every_promise() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..100 {
            let parts: Vec<_> = (0..3).map(|_| random_listing(&mut random)).collect();
            let apart =
                Catalog::of(parts.iter().map(|part| Arc::new(part.encode().unwrap())).collect());
            let merged = Catalog::of(vec![Arc::new(apart.listing().encode().unwrap())]);
            assert_eq!(merged.notes(), apart.notes());
            assert!(parts[2].notes.iter().all(|(id, notes)| merged.notes()[id] == notes));
            for id in (0..18).map(|step| [step * 15; 16]) {
                let copies: Vec<_> =
                    parts.iter().filter_map(|part| part.entries.get(&id)).collect();
                assert_eq!(merged.find(id), apart.find(id));
                assert_eq!(merged.find(id).is_some(), !copies.is_empty());
                let Some(found) = merged.find(id) else { continue };
                assert_eq!(found.is_delta, copies.iter().all(|copy| copy.is_delta));
                assert_eq!(found.is_bare, copies.iter().all(|copy| copy.is_bare));
                assert!(
                    copies
                        .iter()
                        .any(|copy| (copy.frame, copy.is_delta) == (found.frame, found.is_delta))
                );
            }
        }
    }

    #[test]
    fn a_garbled_index_is_refused_or_usable() {
        let mut random = fastrand::Rng::with_seed(9);
        let mut refused = 0;
        for _ in 0..2000 {
            let mut bytes = random_listing(&mut random).encode().unwrap().bytes.to_vec();
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            match Index::decode(bytes.into()) {
                Ok(index) => drop(Catalog::of(vec![Arc::new(index)]).listing().encode().unwrap()),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 200, "{refused}");
    }
}

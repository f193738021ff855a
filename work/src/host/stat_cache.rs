//! What the last scan of a directory saw, so that the next reads only what changed.
//! Losing it costs time and nothing else.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foldhash::HashMap;
use sbx_store::history::Validity;
use sbx_store::objects::DirId;
use sbx_store::objects::codec::{Decoded, Decoder, Encode, ensure};

use super::listing::Listing;
use super::stat::Stamp;

/// Checkouts are not synced, so after a power cut a file's status proves nothing about its data.
pub(super) static BOOT: LazyLock<Vec<u8>> =
    LazyLock::new(|| fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());

/// A directory as it was stored, with a stamp for each of its entries, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Seen {
    pub dir: DirId,
    pub stamps: Vec<Stamp>,
    pub listing: Listing,
}

pub(super) type PathKey = [u8; 16];

pub(super) fn path_key(path: &[u8]) -> PathKey {
    let hash = blake3::hash(path);
    std::array::from_fn(|at| hash.as_bytes()[at])
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct StatCache(pub(super) HashMap<PathKey, Arc<Seen>>);

impl StatCache {
    /// Empty unless its ids are sure to be in the store, as all under `alive` are.
    pub fn load(file: &Path, now: Validity, alive: Option<DirId>) -> Self {
        let decoded = fs::read(file).ok().and_then(|bytes| Self::decode(&bytes.into()).ok());
        let usable = |(cache, then): &(Self, Validity)| {
            then.epoch == now.epoch
                && (then.sweep == now.sweep || cache.root().is_some_and(|root| Some(root) == alive))
        };
        decoded.filter(usable).map(|(cache, _)| cache).unwrap_or_default()
    }

    /// Call it only once everything that the cache names is in the store.
    pub fn save(&self, file: &Path, validity: Validity) {
        let size = |seen: &Arc<Seen>| 64 + 8 * seen.stamps.len() + seen.listing.packed.len();
        let mut out = Vec::with_capacity(128 + self.0.values().map(size).sum::<usize>());
        out.put_bytes(&BOOT);
        out.put_number(validity.epoch);
        out.put_number(validity.sweep);
        out.put_number(self.0.len() as u64);
        for (key, seen) in &self.0 {
            out.extend_from_slice(key);
            out.put_id(seen.dir.0);
            out.put_number(seen.stamps.len() as u64);
            seen.stamps.iter().for_each(|stamp| out.extend_from_slice(&stamp.0.to_le_bytes()));
            out.extend_from_slice(&seen.listing.stamp.0.to_le_bytes());
            out.put_bytes(&seen.listing.packed);
        }
        out.extend(crc32c::crc32c(&out).to_le_bytes());
        // In place, since freeing the old blocks would wait for the disk. The checksum shows a tear.
        let overwrite = |mut open: File| open.write_all(&out).and(open.set_len(out.len() as u64));
        let opened = File::options().write(true).create(true).truncate(false).open(file);
        if opened.and_then(overwrite).is_err() {
            let _ = fs::remove_file(file);
        }
    }

    fn root(&self) -> Option<DirId> {
        self.0.get(&path_key(b"")).map(|seen| seen.dir)
    }

    fn decode(bytes: &Bytes) -> Decoded<(Self, Validity)> {
        let (body, checksum) = bytes.split_at(bytes.len().saturating_sub(4));
        ensure(crc32c::crc32c(body).to_le_bytes() == checksum, "it fails its checksum")?;
        let mut input = Decoder(body);
        ensure(input.bytes()? == *BOOT, "it is from another boot")?;
        let validity = Validity { epoch: input.number()?, sweep: input.number()? };
        let dirs = input.list(|input| {
            let (key, dir) = (input.array()?, DirId(input.id()?));
            let count: u32 = input.number()?;
            let stamps = input.take(count as usize * 8)?.as_chunks().0;
            let stamps = stamps.iter().map(|stamp| Stamp(u64::from_le_bytes(*stamp))).collect();
            let stamp = Stamp(u64::from_le_bytes(input.array()?));
            let listing = Listing { stamp, packed: bytes.slice_ref(input.bytes()?) };
            Ok((key, Arc::new(Seen { dir, stamps, listing })))
        })?;
        Ok((Self(dirs.into_iter().collect()), validity))
    }
}

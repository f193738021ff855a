//! Uploading packs, with a note of each, so that the push after an unfinished one need not send
//! them again.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use sbx_store::parallel::fan_out;
use sbx_store::storage::frame::{self, Prefix, ShortId};
use sbx_store::{Result, Task};

use super::manifest::Manifest;
use super::names::Name;
use super::packer::{Frames, PackTables, UPLOADS};
use super::peer::Peer;
use super::send::Sender;

const FOLDER: &str = "sent";
/// The pin on the base that the packs go into.
const PIN: &str = "sent-pin";
/// An upload that takes less than this leaves room for more at once, and one that takes four times
/// as long for fewer.
const QUICK: Duration = Duration::from_secs(4);

/// Keeps few uploads going at once on a slow link, so that packs finish one after another.
struct Pace {
    /// How many run, and how many may.
    counts: Mutex<(usize, usize)>,
    changed: Condvar,
}

impl Pace {
    fn run<T>(&self, upload: impl FnOnce() -> T) -> T {
        let mut counts = self.counts.lock();
        self.changed.wait_while(&mut counts, |(running, width)| running >= width);
        counts.0 += 1;
        drop(counts);
        let start = Instant::now();
        let result = upload();
        let (running, width) = &mut *self.counts.lock();
        *running -= 1;
        if start.elapsed() < QUICK {
            *width = UPLOADS.min(2 * *width);
        } else if start.elapsed() > 4 * QUICK {
            *width = width.div_ceil(2);
        }
        self.changed.notify_all();
        result
    }
}

fn file(name: Name) -> String {
    format!("{FOLDER}/{name}")
}

impl Peer {
    /// Uploads the sender's parcels, into a `base` or as the repo's own packs.
    pub(super) fn send(
        &self,
        task: &Task,
        sender: &Sender,
        base: Option<Name>,
        has_whole: &(dyn Fn(ShortId) -> bool + Sync),
    ) -> Result<Vec<PackTables>> {
        task.begin("uploading", sender.stored_bytes());
        let pace = Pace { counts: Mutex::new((0, 2)), changed: Condvar::new() };
        fan_out(&sender.parcels, UPLOADS, |parcel| {
            let name = base.map_or_else(Name::random, Name::member)?;
            let frames = sender.build(parcel, has_whole)?;
            let tables = pace.run(|| self.upload(task, name, frames))?;
            task.advance(parcel.stored_bytes, 0).map(|()| tables)
        })
    }

    fn upload(&self, task: &Task, name: Name, frames: Frames) -> Result<PackTables> {
        let head = |raw: &[u8]| Prefix::parse(raw).map_or(0, |prefix| prefix.head_len());
        let heads: Vec<u8> =
            frames.iter().flat_map(|(raw, _)| &raw[..head(raw)]).copied().collect();
        let mut tables = PackTables::new(name);
        let bytes = tables.append(frames);
        // Noted first, for a reply that is lost: an upload that never arrived is found out later.
        self.folder.write(&file(tables.name), &heads)?;
        self.bucket.put_pack(task, name, bytes).map(|()| tables)
    }

    /// The noted packs that are there and that gc has not retired. If `manifest` is still the newest
    /// when the next is published, gc cannot have touched them since.
    pub(super) fn uploaded(
        &self,
        task: &Task,
        manifest: &Manifest,
        base: Option<Name>,
    ) -> Result<Vec<PackTables>> {
        let (names, mut sizes, mut found) = (self.folder.names(FOLDER), HashMap::new(), Vec::new());
        for place in BTreeSet::from_iter(names.iter().map(|name| self.bucket.base_of(*name))) {
            if place.is_none() || place == base {
                sizes.extend(self.bucket.packs(task, place)?);
            }
        }
        for name in names {
            let tables = self.folder.read(&file(name)).and_then(|heads| parse(name, &heads));
            let tables = tables.filter(|_| !manifest.retired.contains_key(&name.pack_file()));
            match tables.filter(|tables| sizes.get(&name) == Some(&tables.len())) {
                Some(tables) => found.push(tables),
                None => self.forget_upload(name),
            }
        }
        Ok(found)
    }

    pub(super) fn note_pin(&self, pin: Name) -> Result<()> {
        self.folder.write(PIN, &pin.0)
    }

    /// The noted pin, on the same terms.
    pub(super) fn resumed_pin(&self, task: &Task, manifest: &Manifest) -> Result<Option<Name>> {
        let pin = self.folder.read(PIN).and_then(|bytes| bytes[..].try_into().ok()).map(Name);
        match pin.filter(|pin| !manifest.retired.contains_key(&pin.pin_file())) {
            Some(pin) if self.bucket.has(task, &pin.pin_file())? => Ok(Some(pin)),
            _ => Ok(None),
        }
    }

    pub(super) fn forget_pin(&self) {
        self.folder.remove(PIN);
    }

    pub(super) fn forget_upload(&self, name: Name) {
        self.folder.remove(&file(name));
    }
}

fn parse(name: Name, mut heads: &[u8]) -> Option<PackTables> {
    let mut tables = PackTables::new(name);
    while !heads.is_empty() {
        let prefix = Prefix::parse(heads).ok()?;
        tables.push(
            prefix.frame_len(),
            frame::parse_table(heads.split_off(..prefix.head_len())?).ok()?,
        );
    }
    Some(tables)
}

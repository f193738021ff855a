//! The stored copies that a read has found damaged or gone, here or on a remote. Nothing new is
//! built on one, and readers still try it.
//!
//! They are not in the log, since the read that finds one may be part of an operation.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::layout::Layout;
use crate::Result;

/// Names a frame, a remote's pack, or an object by the start of its id.
pub type Doubt = [u8; 16];

pub struct Doubts {
    path: PathBuf,
    /// Each with whether it has been met since the last full check began.
    known: RwLock<HashMap<Doubt, bool>>,
    fingerprint: AtomicU64,
}

fn fingerprint<'a>(doubts: impl IntoIterator<Item = &'a Doubt>) -> u64 {
    let hash = |doubt: &Doubt| {
        let hash = blake3::hash(doubt);
        u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]))
    };
    doubts.into_iter().map(hash).fold(0, u64::wrapping_add)
}

impl Doubts {
    pub(super) fn load(store: &Path) -> Self {
        let path = store.join("doubts");
        let bytes = fs::read(&path).unwrap_or_default();
        let known: HashMap<_, _> = bytes.as_chunks().0.iter().map(|doubt| (*doubt, true)).collect();
        Self { path, fingerprint: fingerprint(known.keys()).into(), known: known.into() }
    }

    /// Differs for each set of doubts, and is zero for none.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.fingerprint.load(Acquire)
    }

    pub fn is_empty(&self) -> bool {
        self.fingerprint() == 0
    }

    pub fn has(&self, doubt: impl Into<Doubt>) -> bool {
        !self.is_empty() && self.known.read().contains_key(&doubt.into())
    }

    /// Cannot fail: what a full disk does not take is still known to this process.
    pub fn note(&self, doubt: impl Into<Doubt>) {
        let (doubt, mut known) = (doubt.into(), self.known.write());
        if known.insert(doubt, true).is_none() {
            self.fingerprint.fetch_add(fingerprint([&doubt]), Release);
            let opened = File::options().append(true).create(true).open(&self.path);
            if let Err(error) = opened.and_then(|mut file| file.write_all(&doubt)) {
                tracing::warn!(%error, "damage that was found is not on record");
            }
        }
    }

    /// Starts a check that notes every doubt which still holds.
    pub(crate) fn begin_check(&self) {
        self.known.write().values_mut().for_each(|is_met| *is_met = false);
    }

    /// Makes the doubts durable. If the check `was_full`, those that it did not meet are dropped.
    pub(crate) fn end_check(&self, layout: &Layout, was_full: bool) -> Result<()> {
        let mut known = self.known.write();
        if known.is_empty() {
            return Ok(());
        }
        known.retain(|_, is_met| *is_met || !was_full);
        self.fingerprint.store(fingerprint(known.keys()), Release);
        layout.replace(&self.path, Vec::from_iter(known.keys().copied()).as_flattened())
    }
}

//! The paths that a commit may have changed, as a few hashes.

use std::collections::{HashSet, VecDeque};

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::dir::{self, Part};
use sbx_store::content::path;
use sbx_store::objects::{DirId, Entry, Tree};
use sbx_store::storage::{Local, ObjectStore, Objects};
use serde::{Deserialize, Serialize};

/// Past either of these a footprint gets coarser, and names whole directories.
const MAX_LOADS: usize = 48;
const MAX_HASHES: usize = 64;

/// It may name a path that did not change, but never leaves out one that did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Footprint {
    /// Directories whose changed entries are all named too.
    opened: Vec<u32>,
    /// Paths at or under which anything may have changed.
    closed: Vec<u32>,
}

fn hash(path: &[u8]) -> u32 {
    crc32c::crc32c(path)
}

impl Footprint {
    pub fn everything() -> Self {
        Self { opened: Vec::new(), closed: vec![hash(b"")] }
    }

    /// It is not worth a download, so it fails on a tree that was pulled lazily.
    pub fn between(objects: &ObjectStore, old: &Tree, new: &Tree) -> Result<Self> {
        if old.links != new.links {
            return Ok(Self::everything());
        }
        let mut footprint = Self { opened: Vec::new(), closed: Vec::new() };
        let mut pending = VecDeque::from([(BString::default(), [old.root, new.root])]);
        let mut loads = 0;
        while let Some((at, dirs)) = pending.pop_front() {
            let Some([old, new]) = unshared_entries(&Local(objects), dirs, &mut loads)? else {
                footprint.closed.push(hash(&at));
                continue;
            };
            let changed = Vec::from_iter(dir::pair(&old, &new).filter(|(old, new)| old != new));
            if footprint.closed.len() + pending.len() + changed.len() > MAX_HASHES {
                footprint.closed.push(hash(&at));
                continue;
            }
            footprint.opened.push(hash(&at));
            for (old, new) in changed {
                let Some(entry) = old.or(new) else { continue };
                let path = path::join(&at, &entry.name);
                match (old.and_then(Entry::dir), new.and_then(Entry::dir)) {
                    (Some(old), Some(new)) => pending.push_back((path, [old, new])),
                    _ => footprint.closed.push(hash(&path)),
                }
            }
        }
        Ok(footprint)
    }

    pub fn may_touch(&self, path: &[u8]) -> bool {
        let slashes = (0..path.len()).filter(|at| path[*at] == b'/');
        let mut ends = [0, path.len()].into_iter().chain(slashes);
        self.opened.contains(&hash(path))
            || ends.any(|end| self.closed.contains(&hash(&path[..end])))
    }
}

/// The entries in those parts of two directories that they do not share, unless that takes too
/// many loads.
fn unshared_entries(
    objects: &dyn Objects,
    dirs: [DirId; 2],
    loads: &mut usize,
) -> Result<Option<[Vec<Entry>; 2]>> {
    let (mut parts, mut entries) = (dirs.map(|dir| HashSet::from([dir])), [Vec::new(), Vec::new()]);
    while parts[0] != parts[1] {
        let unshared = [&parts[0] - &parts[1], &parts[1] - &parts[0]];
        *loads += unshared[0].len() + unshared[1].len();
        if *loads > MAX_LOADS {
            return Ok(None);
        }
        for (side, unshared) in unshared.into_iter().enumerate() {
            parts[side].clear();
            for id in unshared {
                match dir::load_part(objects, id)? {
                    Part::Entries(found) => entries[side].extend(found),
                    Part::Children(_, found) => parts[side].extend(found.iter().map(|it| it.1)),
                }
            }
        }
    }
    entries.iter_mut().for_each(|entries| entries.sort_by(|a, b| a.name.cmp(&b.name)));
    Ok(Some(entries))
}

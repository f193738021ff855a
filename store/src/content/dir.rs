//! Directories. A large one is a tree of parts, cut by name, so one changed entry rewrites little.

use bstr::BString;

use super::path;
use crate::objects::codec::{Encode, decode, ensure};
use crate::objects::{DirId, Entry, Kind, Tree, check_name};
use crate::storage::{Objects, Writer};
use crate::{Error, Result};

const UNSPLIT_ITEMS: usize = 128;
const AVERAGE_ITEMS: u8 = 64;
const MAX_ITEMS: usize = 512;
const MAX_LEVEL: u8 = 8;

/// One directory object.
pub enum Part {
    Entries(Vec<Entry>),
    /// Its level, and each child with the first name under it.
    Children(u8, Vec<(BString, DirId)>),
}

pub fn load_part(objects: &dyn Objects, id: DirId) -> Result<Part> {
    decode(id.0, &objects.get(id.0, Kind::Dir)?, |input| {
        let level = input.byte()?;
        if level == 0 {
            let entries = input.list(Entry::decode)?;
            ensure(entries.is_sorted_by(|a, b| a.name < b.name), "its names are out of order")?;
            return Ok(Part::Entries(entries));
        }
        let children =
            input.list(|input| Ok((BString::from(input.bytes()?), DirId(input.id()?))))?;
        let sound =
            level <= MAX_LEVEL && !children.is_empty() && children.is_sorted_by(|a, b| a.0 < b.0);
        ensure(sound, "its parts are out of order").map(|()| Part::Children(level, children))
    })
}

impl Part {
    /// Loads a child that this part's `level` and its own `first` name must fit.
    fn child(objects: &dyn Objects, level: u8, (first, id): &(BString, DirId)) -> Result<Self> {
        let child = load_part(objects, *id)?;
        let (own, start) = match &child {
            Self::Entries(entries) => (0, entries.first().map(|entry| &entry.name)),
            Self::Children(own, children) => (*own, children.first().map(|(name, _)| name)),
        };
        if own + 1 != level || start != Some(first) {
            return Err(Error::DamagedObject { id: id.0, reason: "it does not fit its directory" });
        }
        Ok(child)
    }

    fn collect(self, objects: &dyn Objects, id: DirId, out: &mut Vec<Entry>) -> Result<()> {
        match self {
            Self::Entries(entries) if out.is_empty() => *out = entries,
            Self::Entries(entries)
                if out.last().map(|e| &e.name) < entries.first().map(|e| &e.name) =>
            {
                out.extend(entries)
            }
            Self::Entries(_) => {
                return Err(Error::DamagedObject { id: id.0, reason: "its parts overlap" });
            }
            Self::Children(level, children) => {
                for child in &children {
                    Self::child(objects, level, child)?.collect(objects, id, out)?;
                }
            }
        }
        Ok(())
    }
}

/// Every entry, sorted by name. No directory has none.
pub fn load(objects: &dyn Objects, dir: impl Into<Option<DirId>>) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    if let Some(id) = dir.into() {
        load_part(objects, id)?.collect(objects, id, &mut entries)?;
    }
    Ok(entries)
}

/// The entry called `name` among sorted `entries`.
pub fn named<'a>(entries: &'a [Entry], name: &[u8]) -> Option<&'a Entry> {
    entries.binary_search_by(|entry| entry.name.as_slice().cmp(name)).ok().map(|at| &entries[at])
}

/// Pairs the entries of two sorted lists by name.
pub fn pair<'a>(
    old: &'a [Entry],
    new: &'a [Entry],
) -> impl Iterator<Item = (Option<&'a Entry>, Option<&'a Entry>)> {
    let (mut old, mut new) = (old.iter().peekable(), new.iter().peekable());
    std::iter::from_fn(move || {
        let first =
            old.peek().into_iter().chain(new.peek()).map(|entry: &&'a Entry| &entry.name).min()?;
        Some((old.next_if(|entry| entry.name == *first), new.next_if(|entry| entry.name == *first)))
    })
}

/// Loads only the parts on the way to `name`.
pub fn find(objects: &dyn Objects, dir: DirId, name: &[u8]) -> Result<Option<Entry>> {
    let mut part = load_part(objects, dir)?;
    loop {
        part = match part {
            Part::Entries(entries) => return Ok(named(&entries, name).cloned()),
            Part::Children(level, children) => {
                match children.partition_point(|(first, _)| first.as_slice() <= name) {
                    0 => return Ok(None),
                    after => Part::child(objects, level, &children[after - 1])?,
                }
            }
        };
    }
}

/// The entry at `path`, following no symlink.
pub fn lookup(objects: &dyn Objects, tree: &Tree, path: &[u8]) -> Result<Option<Entry>> {
    path::names(path).try_fold(Some(tree.root_entry()), |entry, name| {
        entry.and_then(|entry| entry.dir()).map_or(Ok(None), |dir| find(objects, dir, name))
    })
}

/// Stores `entries`, which are sorted by name. `like` is an earlier version that is whole in the store.
pub fn write(writer: &Writer, entries: &[Entry], like: Option<DirId>) -> Result<DirId> {
    for (at, entry) in entries.iter().enumerate() {
        let in_order = at == 0 || entries[at - 1].name < entry.name;
        if !in_order || !check_name(&entry.name) || !entry.meta.is_canonical() {
            return Err(Error::invalid(
                "entry",
                &entry.name,
                "its name, mode or xattrs cannot be stored",
            ));
        }
    }
    let put = |level: u8, count: usize, like: Option<DirId>, items: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = vec![level];
        bytes.put_number(count as u64);
        items(&mut bytes);
        writer.put(Kind::Dir, &bytes, like.map(|like| like.0)).map(DirId)
    };
    let put_entries = |entries: &[Entry], like| {
        put(0, entries.len(), like, &|out| entries.iter().for_each(|entry| entry.encode(out)))
    };
    if entries.len() <= UNSPLIT_ITEMS {
        return put_entries(entries, like);
    }
    let old_parts = match like.map(|like| load_part(writer, like)) {
        Some(Ok(Part::Children(1, parts))) => parts,
        _ => Vec::new(),
    };
    let mut parts = Vec::new();
    for run in split(entries, 0, |entry| &entry.name) {
        let old = old_parts.binary_search_by(|(first, _)| first.cmp(&run[0].name)).ok();
        parts.push((run[0].name.clone(), put_entries(run, old.map(|at| old_parts[at].1))?));
    }
    let mut level = 1;
    loop {
        let put_parts = |parts: &[(BString, DirId)], like| {
            put(level, parts.len(), like, &|out| {
                for (first, id) in parts {
                    out.put_bytes(first);
                    out.put_id(id.0);
                }
            })
        };
        if parts.len() <= UNSPLIT_ITEMS || level == MAX_LEVEL {
            return put_parts(&parts, like);
        }
        let runs = split(&parts, level, |(first, _)| first);
        parts =
            runs.map(|run| Ok((run[0].0.clone(), put_parts(run, None)?))).collect::<Result<_>>()?;
        level += 1;
    }
}

/// Ends a run after each name whose checksum says so.
fn split<T>(items: &[T], level: u8, name: impl Fn(&T) -> &BString) -> impl Iterator<Item = &[T]> {
    let ends_run = move |item: &T| {
        blake3::hash(name(item)).as_bytes()[usize::from(level)].is_multiple_of(AVERAGE_ITEMS)
    };
    items.split_inclusive(ends_run).flat_map(|run| run.chunks(MAX_ITEMS))
}

//! A database's files make sense only together, so they all come from one side.

use std::collections::BTreeSet;

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::diff::alike;
use sbx_store::content::{dir, path, read};
use sbx_store::objects::{Entry, Tree};
use sbx_store::storage::Objects;

use super::tree::{Merger, Sides};
use super::{ConflictKind, Resolution, Side, Three, graft};
use crate::generated::{SQLITE_SUFFIXES, is_database};

const SQLITE_HEADER: &[u8; 16] = b"SQLite format 3\0";

pub(super) fn is_sqlite(objects: &dyn Objects, entry: &Entry) -> Result<bool> {
    let mut header = [0; SQLITE_HEADER.len()];
    entry.content().map(|content| read::read_at(objects, content, 0, &mut header)).transpose()?;
    Ok(header == *SQLITE_HEADER)
}

/// Whether ours and theirs are a database's own directory.
pub(super) fn is_cluster(lists: &Three<Vec<Entry>>) -> bool {
    lists[1..].iter().all(|list| is_database(list))
}

/// `paths`, and for each that is a SQLite database in `from`, the journals that it has there or in
/// `onto`.
pub(super) fn with_journals(
    objects: &dyn Objects,
    paths: &[BString],
    from: &Tree,
    onto: &Tree,
) -> Result<Vec<BString>> {
    let mut all = paths.to_vec();
    for path in paths {
        for suffix in SQLITE_SUFFIXES {
            let journal = BString::from([path, suffix.as_bytes()].concat());
            let find = |tree, path| dir::lookup(objects, tree, path);
            if find(from, &journal)?.or(find(onto, &journal)?).is_some()
                && !all.contains(&journal)
                && find(from, path)?.map_or(Ok(false), |entry| is_sqlite(objects, &entry))?
            {
                all.push(journal);
            }
        }
    }
    Ok(all)
}

/// A SQLite database that has a journal on some side.
pub(super) struct Family<'a> {
    name: BString,
    /// The database, and then the files with each of its suffixes.
    files: Vec<Sides<'a>>,
}

impl<'a> Family<'a> {
    pub fn find(objects: &dyn Objects, lists: &'a Three<Vec<Entry>>) -> Result<Vec<Self>> {
        let stem = |entry: &'a Entry| {
            SQLITE_SUFFIXES.iter().find_map(|suffix| entry.name.strip_suffix(suffix.as_bytes()))
        };
        let mut found = Vec::new();
        for name in lists.iter().flatten().filter_map(stem).collect::<BTreeSet<_>>() {
            let named = |suffix: &str| {
                lists.each_ref().map(|list| dir::named(list, &[name, suffix.as_bytes()].concat()))
            };
            let files: Vec<_> = [""].into_iter().chain(SQLITE_SUFFIXES).map(named).collect();
            if files.iter().flatten().flatten().all(|entry| entry.content().is_some())
                && let Some(database) = files[0].iter().flatten().max_by_key(|entry| entry.size())
                && is_sqlite(objects, database)?
            {
                found.push(Self { name: name.into(), files });
            }
        }
        Ok(found)
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.files.iter().flatten().flatten().any(|entry| entry.name == name)
    }

    /// The last file is only an index of the others, which mere readers change.
    fn is_alike(&self, one: usize, other: usize) -> bool {
        let filled = |entry: Option<&'a Entry>| entry.filter(|entry| entry.size() > 0);
        let data = &self.files[..self.files.len() - 1];
        data.iter().all(|sides| alike(filled(sides[one]), filled(sides[other])))
    }

    fn side(&self, side: usize) -> Vec<Entry> {
        self.files.iter().filter_map(|sides| sides[side].cloned()).collect()
    }
}

impl Merger<'_> {
    /// The entries that `family`, which is in `dir`, is left with.
    pub(super) fn database(&mut self, dir: &[u8], family: &Family) -> Result<Vec<Entry>> {
        let (ours, theirs) = (Side::Ours as usize, Side::Theirs as usize);
        if family.is_alike(0, theirs) || family.is_alike(ours, theirs) {
            return Ok(family.side(ours));
        } else if family.is_alike(0, ours) {
            return Ok(family.side(theirs));
        }
        let (sides, present) = (family.files[0], family.files[0][ours].map_or(theirs, |_| ours));
        let kind = match sides {
            [_, None, _] | [_, _, None] => ConflictKind::ModifyDelete,
            [None, ..] => ConflictKind::AddAdd,
            _ => ConflictKind::Binary,
        };
        let conflict = self.conflict(&path::join(dir, &family.name), kind, sides);
        let resolution = self.choose(&conflict.paths());
        self.record(conflict, resolution.is_some());
        Ok(match (resolution, sides[present]) {
            (Some(Resolution::Side(side)), _) => family.side(side as usize),
            (Some(Resolution::Base), _) => family.side(0),
            (Some(other), Some(like)) => Vec::from_iter(self.resolved(other, sides, like)?),
            _ => family.side(present),
        })
    }

    /// A directory that is taken whole: from the side that changed it, or else as a conflict.
    pub(super) fn as_one(
        &mut self,
        at: &[u8],
        sides: Sides,
        ours: &Entry,
    ) -> Result<Option<Entry>> {
        let is_unchanged = |side: Side| match [0, side as usize].map(|it| sides[it]?.dir()) {
            [Some(base), Some(side)] => {
                graft::dir_changes(self.writer, base, side).map(|it| it.is_empty())
            }
            _ => Ok(false),
        };
        if is_unchanged(Side::Theirs)? {
            Ok(Some(ours.clone()))
        } else if is_unchanged(Side::Ours)? {
            Ok(sides[Side::Theirs as usize].cloned())
        } else {
            self.whole(at, ConflictKind::Binary, sides, ours)
        }
    }
}

//! Hard links: one table of path groups for a whole tree.

use bstr::BString;

use super::{blob, dir, path, read};
use crate::objects::codec::{Decoder, Encode, Malformed, ensure};
use crate::objects::{Blob, Content, Entry, Tree};
use crate::storage::{Objects, Writer};
use crate::{Error, Result};

const MAX_TABLE_BYTES: usize = 1 << 30;

/// Two or more paths that share an inode, sorted.
pub type Group = Vec<BString>;

/// Groups of one are dropped.
pub fn write(writer: &Writer, mut groups: Vec<Group>) -> Result<Blob> {
    groups.iter_mut().for_each(|group| {
        group.sort();
        group.dedup();
    });
    groups.retain(|group| group.len() > 1);
    groups.sort();
    let mut bytes = Vec::new();
    for group in &groups {
        bytes.put_number(group.len() as u64);
        group.iter().for_each(|path| bytes.put_bytes(path));
    }
    if bytes.len() > MAX_TABLE_BYTES {
        return Err(Error::limit("the size in bytes of the table of hard links", MAX_TABLE_BYTES));
    }
    blob::write_bytes(writer, &bytes)
}

/// The groups, sorted.
pub fn load(objects: &dyn Objects, tree: &Tree) -> Result<Vec<Group>> {
    let damaged = |Malformed(reason)| Error::DamagedObject { id: tree.root.0, reason };
    let bytes = read::to_vec(objects, Content::Blob(tree.links), MAX_TABLE_BYTES)?;
    let bytes = bytes.ok_or(damaged(Malformed("its table of hard links is too large")))?;
    let mut input = Decoder(&bytes);
    let mut groups = Vec::new();
    while !input.is_empty() {
        let group: Group = input.list(|input| input.bytes().map(BString::from)).map_err(damaged)?;
        let is_plain = |path: &BString| {
            !path.is_empty() && path::normalize(path).is_ok_and(|plain| plain == *path)
        };
        ensure(group.len() > 1 && group.iter().all(is_plain), "a group of hard links is malformed")
            .map_err(damaged)?;
        groups.push(group);
    }
    Ok(groups)
}

/// The directory at `top` as a tree of its own, with the links inside it.
pub fn subtree(writer: &Writer, tree: &Tree, top: &[u8]) -> Result<Option<Tree>> {
    let found = dir::lookup(writer, tree, top)?.and_then(|entry| Some((entry.dir()?, entry.meta)));
    let Some((root, meta)) = found else { return Ok(None) };
    let inner = |group: &Group| {
        group.iter().filter_map(|link| path::below(top, link).map(BString::from)).collect()
    };
    let links = write(writer, load(writer, tree)?.iter().map(inner).collect())?;
    Ok(Some(Tree { meta, root, links }))
}

/// Splits each group into those of its paths that exist in `tree` and are alike, for use after
/// entries were changed one by one.
pub fn regroup(objects: &dyn Objects, tree: &Tree, groups: Vec<Group>) -> Result<Vec<Group>> {
    let mut kept = Vec::new();
    for group in groups {
        let mut alike: Vec<(Entry, Group)> = Vec::new();
        for path in group {
            let Some(entry) =
                dir::lookup(objects, tree, &path)?.filter(|entry| entry.dir().is_none())
            else {
                continue;
            };
            match alike
                .iter_mut()
                .find(|(first, _)| (&first.meta, &first.body) == (&entry.meta, &entry.body))
            {
                Some((_, paths)) => paths.push(path),
                None => alike.push((entry, vec![path])),
            }
        }
        kept.extend(alike.into_iter().map(|(_, paths)| paths));
    }
    Ok(kept)
}

/// The paths in the groups that only one of two trees has, sorted.
pub fn regrouped(objects: &dyn Objects, old: Option<&Tree>, new: &Tree) -> Result<Vec<BString>> {
    if old.map_or(Blob::default(), |old| old.links) == new.links {
        return Ok(Vec::new());
    }
    let old = old.map_or(Ok(Vec::new()), |old| load(objects, old))?;
    let new = load(objects, new)?;
    let only = |these: &[Group], those: &[Group]| -> Vec<BString> {
        these
            .iter()
            .filter(|group| those.binary_search(group).is_err())
            .flatten()
            .cloned()
            .collect()
    };
    let mut paths = [only(&old, &new), only(&new, &old)].concat();
    paths.sort();
    paths.dedup();
    Ok(paths)
}

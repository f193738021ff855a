//! What differs between two trees. Equal subtrees are skipped by id, and mtimes are disregarded.

use std::collections::BTreeMap;

use bstr::BString;

use super::{dir, links, path};
use crate::objects::{Body, DirId, Entry, Tree};
use crate::storage::Objects;
use crate::{Result, parallel};

/// Under a directory that only one side has, every entry is a change of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// Empty for the root's own mode, owner and xattrs.
    pub path: BString,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
    /// It gained or lost a hard link to another path that both trees have.
    pub relinked: bool,
}

/// The changes at or under `paths` (everywhere, if there are none), sorted by path.
/// With no `old`, everything is new.
pub fn trees(
    objects: &dyn Objects,
    old: Option<&Tree>,
    new: &Tree,
    paths: &[BString],
) -> Result<Vec<Change>> {
    compare(objects, old, new, paths, false)
}

/// As [`trees`], and with `mtimes` also the entries that differ in nothing else.
pub fn compare(
    objects: &dyn Objects,
    old: Option<&Tree>,
    new: &Tree,
    paths: &[BString],
    mtimes: bool,
) -> Result<Vec<Change>> {
    if old == Some(new) {
        return Ok(Vec::new());
    }
    let mut differ = Differ { objects, paths, mtimes, changes: Vec::new() };
    parallel::run(|| match old {
        Some(old) => {
            differ.entry(BString::default(), Some(&old.root_entry()), Some(&new.root_entry()), 0)
        }
        None => differ.dir(b"", None, Some(new.root), 0),
    })?;
    differ.changes.sort_by(|a, b| a.path.cmp(&b.path));
    if let Some(old) = old.filter(|old| old.links != new.links) {
        differ.mark_relinked(old, new)?;
    }
    Ok(differ.changes)
}

/// Whether two entries are the same, leaving aside mtimes and what directories hold.
pub fn alike(old: Option<&Entry>, new: Option<&Entry>) -> bool {
    let (Some(old), Some(new)) = (old, new) else { return old.is_none() && new.is_none() };
    let same_body =
        old.body == new.body || matches!((&old.body, &new.body), (Body::Dir(_), Body::Dir(_)));
    same_body && old.meta.equal_but_for_mtime(&new.meta)
}

struct Differ<'a> {
    objects: &'a dyn Objects,
    paths: &'a [BString],
    mtimes: bool,
    changes: Vec<Change>,
}

impl Differ<'_> {
    fn selects(&self, path: &[u8]) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|wanted| path::below(wanted, path).is_some())
    }

    fn entry(
        &mut self,
        path: BString,
        old: Option<&Entry>,
        new: Option<&Entry>,
        depth: usize,
    ) -> Result<()> {
        let selected = self.selects(&path);
        let (old_dir, new_dir) = (old.and_then(Entry::dir), new.and_then(Entry::dir));
        if old_dir != new_dir
            && (selected || self.paths.iter().any(|wanted| path::below(&path, wanted).is_some()))
        {
            self.dir(&path, old_dir, new_dir, depth)?;
        }
        let touched = self.mtimes && old.map(|old| old.meta.mtime) != new.map(|new| new.meta.mtime);
        if selected && (touched || !alike(old, new)) {
            self.changes.push(Change {
                path,
                old: old.cloned(),
                new: new.cloned(),
                relinked: false,
            });
        }
        Ok(())
    }

    fn dir(
        &mut self,
        path: &[u8],
        old: Option<DirId>,
        new: Option<DirId>,
        depth: usize,
    ) -> Result<()> {
        path::check_depth(depth)?;
        let (old, new) = (dir::load(self.objects, old)?, dir::load(self.objects, new)?);
        for (old, new) in dir::pair(&old, &new).filter(|(old, new)| old != new) {
            if let Some(entry) = old.or(new) {
                self.entry(path::join(path, &entry.name), old, new, depth + 1)?;
            }
        }
        Ok(())
    }

    fn mark_relinked(&mut self, old: &Tree, new: &Tree) -> Result<()> {
        let moved = links::regrouped(self.objects, Some(old), new)?;
        let mut shared = BTreeMap::new();
        for path in moved {
            if let (Some(old), Some(new)) =
                (dir::lookup(self.objects, old, &path)?, dir::lookup(self.objects, new, &path)?)
            {
                shared.insert(path, (old, new));
            }
        }
        // A name that was only added or removed is a change already; its partners are not.
        let partners = |tree| -> Result<Vec<links::Group>> {
            let mut groups = links::load(self.objects, tree)?;
            groups.iter_mut().for_each(|group| group.retain(|path| shared.contains_key(path)));
            groups.retain(|group| group.len() > 1);
            groups.sort();
            Ok(groups)
        };
        let (before, after) = (partners(old)?, partners(new)?);
        let differs = |group: &&links::Group| {
            before.binary_search(group).is_err() || after.binary_search(group).is_err()
        };
        let mut unlisted = Vec::new();
        for path in before.iter().chain(&after).filter(differs).flatten() {
            let Some((old, new)) = shared.remove(path).filter(|_| self.selects(path)) else {
                continue;
            };
            match self.changes.binary_search_by(|change| change.path.cmp(path)) {
                Ok(at) => self.changes[at].relinked = true,
                Err(_) => unlisted.push(Change {
                    path: path.clone(),
                    old: Some(old),
                    new: Some(new),
                    relinked: true,
                }),
            }
        }
        self.changes.extend(unlisted);
        self.changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(())
    }
}

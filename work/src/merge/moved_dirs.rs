//! What one side added to a directory that the other renamed.
//!
//! As in git, it moves to the directory's new place, and that is a conflict: whether it belongs
//! there is a guess.

use std::collections::{BTreeMap, HashMap, HashSet};

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::{dir, path};
use sbx_store::objects::{Entry, Tree};

use super::graft::{self, Grafter};
use super::renames::detect;
use super::tree::{Merger, Sides, by_name};
use super::{Conflict, ConflictKind, Resolution, Side, Three, Version, git, try_each};

/// By directory: the entries that a side added to it, while the other side has it no more.
type Strays = BTreeMap<BString, Vec<Entry>>;

impl Merger<'_> {
    pub(super) fn follow_moved_dirs(&mut self, mut trees: Three<Tree>) -> Result<Three<Tree>> {
        let (roots, mut found) =
            (trees.each_ref().map(Tree::root_entry), Three::<Strays>::default());
        self.find_strays(b"", roots.each_ref().map(Some), 0, &mut found)?;
        // As in git, new directories alone, such as caches, are not worth a conflict.
        let has_file = |entries: &[Entry]| entries.iter().any(|entry| entry.dir().is_none());
        found.iter_mut().for_each(|strays| strays.retain(|_, entries| has_file(entries)));
        let before = trees.clone();
        for side in
            [Side::Ours, Side::Theirs].into_iter().filter(|side| !found[*side as usize].is_empty())
        {
            let (own, other) = (side as usize, side.other() as usize);
            let is_wanted =
                |file: &[u8]| graft::parents(file).any(|dir| found[own].contains_key(dir));
            let renames = detect(self.writer, &before[0], &before[other], &is_wanted)?;
            let (mut grafter, mut claimed) =
                (Grafter::new(self.writer, &before[own])?, HashSet::new());
            for (dir, new_dir) in destinations(&found[own], &renames) {
                for entry in &found[own][&dir] {
                    let (old, new) =
                        (path::join(&dir, &entry.name), path::join(&new_dir, &entry.name));
                    if self.has_room(&before, side, &new)?
                        && claimed.insert(new.clone())
                        && let Some(moved) = self.place_stray(side, &old, &new, entry)?
                    {
                        grafter.put(&old, None, &[])?;
                        grafter.put(&new, moved.as_ref(), &[&before[other]])?;
                    }
                }
            }
            trees[own] = grafter.finish()?;
        }
        Ok(trees)
    }

    /// Whether `side` could have put something at `path` itself.
    fn has_room(&self, trees: &Three<Tree>, side: Side, path: &[u8]) -> Result<bool> {
        let [base, own] = [&trees[0], &trees[side as usize]];
        let has = |tree, path| dir::lookup(self.writer, tree, path).map(|entry| entry.is_some());
        let taken = try_each(trees.each_ref(), |tree| has(tree, path))?.contains(&true);
        let was_removed = has(base, path::split(path).0)? && !has(own, path::split(path).0)?;
        Ok(!taken && !was_removed && graft::obstacle(self.writer, own, path)?.is_none())
    }

    /// Records the conflict. Returns what is to be at `new` instead, unless the entry stays at `old`.
    fn place_stray(
        &mut self,
        side: Side,
        old: &BString,
        new: &BString,
        entry: &Entry,
    ) -> Result<Option<Option<Entry>>> {
        let mut versions = [None, None, None];
        versions[side as usize] = Some(Version { path: old.clone(), entry: entry.clone() });
        let mut conflict = Conflict::new(old, ConflictKind::Rename, versions);
        conflict.displaced = Some(new.clone());
        let resolution = self.choose(&conflict.paths());
        self.record(conflict, resolution.is_some());
        Ok(match resolution {
            Some(Resolution::Side(winner)) if winner == side => None,
            Some(Resolution::Base) => None,
            Some(Resolution::Side(_)) | None => Some(Some(entry.clone())),
            Some(other) => Some(self.resolved(other, [None; 3], entry)?),
        })
    }

    fn find_strays(
        &self,
        path: &[u8],
        sides: Sides,
        depth: usize,
        found: &mut Three<Strays>,
    ) -> Result<()> {
        let [base, ours, theirs] = sides.map(|entry| entry.and_then(Entry::dir));
        if base.is_none() || base == ours || base == theirs || ours == theirs {
            return Ok(());
        }
        path::check_depth(depth)?;
        let lists = self.load(sides)?;
        if git::is_repository(&lists[0]) {
            return Ok(());
        }
        let alone = match (ours, theirs) {
            (_, None) => Some(Side::Ours as usize),
            (None, _) => Some(Side::Theirs as usize),
            _ => None,
        };
        for (name, sides) in by_name(&lists) {
            match (sides[0], alone) {
                (Some(before), _) if before.dir().is_some() => {
                    self.find_strays(&path::join(path, name), sides, depth + 1, found)?
                }
                (None, Some(side)) => {
                    found[side].entry(path.into()).or_default().extend(sides[side].cloned())
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// For each of `dirs`, the one directory that more of its files went to than to any other.
fn destinations(dirs: &Strays, renames: &HashMap<BString, Version>) -> Vec<(BString, BString)> {
    let mut votes = BTreeMap::<&[u8], HashMap<&[u8], usize>>::new();
    for (old, new) in renames {
        let (mut old, mut new) = (path::split(old).0, path::split(&new.path).0);
        // `a/b/f` to `c/b/f` speaks for `a/b` to `c/b`, and for `a` to `c`.
        loop {
            if dirs.contains_key(old) {
                *votes.entry(old).or_default().entry(new).or_default() += 1;
            }
            let [(old_parent, old_name), (new_parent, new_name)] = [old, new].map(path::split);
            if old_name != new_name || old_name.is_empty() {
                break;
            }
            (old, new) = (old_parent, new_parent);
        }
    }
    let winner = |(dir, votes): (&[u8], HashMap<&[u8], usize>)| {
        let (new, most) = votes.iter().max_by_key(|(_, count)| **count)?;
        let is_tied = votes.values().filter(|count| *count == most).count() > 1;
        (!is_tied).then(|| (dir.into(), (*new).into()))
    };
    votes.into_iter().filter_map(winner).collect()
}

//! The table of hard links for a tree whose entries came from several.

use std::collections::{HashMap, HashSet};

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::links::{self, Group};
use sbx_store::content::{diff, path};
use sbx_store::objects::Tree;
use sbx_store::storage::Writer;

use super::Three;
use super::graft::tree_of;

/// Gives `merged` our groups, less those that theirs broke up, and the groups that theirs made.
pub(super) fn merge(
    writer: &Writer,
    [base, ours, theirs]: Three<&Tree>,
    merged: Tree,
) -> Result<Tree> {
    let (mut kept, mut made) = (links::load(writer, ours)?, Vec::new());
    if base.links != theirs.links {
        let (before, after) = (links::load(writer, base)?, links::load(writer, theirs)?);
        kept.retain(|group| {
            before.binary_search(group).is_err() || after.binary_search(group).is_ok()
        });
        made = after.into_iter().filter(|group| before.binary_search(group).is_err()).collect();
    }
    finish(writer, ours, kept, made, merged)
}

/// Gives `edited`, which is `old` with `paths` as in `source`, the groups of both.
pub(super) fn take(
    writer: &Writer,
    old: &Tree,
    source: &Tree,
    paths: &[BString],
    edited: Tree,
) -> Result<Tree> {
    let is_taken = |link: &BString| paths.iter().any(|path| path::below(path, link).is_some());
    let (mut kept, mut made) = (links::load(writer, old)?, links::load(writer, source)?);
    kept.iter_mut().for_each(|group| group.retain(|link| !is_taken(link)));
    made.retain(|group| group.iter().any(is_taken));
    finish(writer, old, kept, made, edited)
}

/// Joins groups that share a path, and splits those whose entries have come to differ. A group of
/// `old` that nothing has touched is not looked into.
fn finish(
    writer: &Writer,
    old: &Tree,
    kept: Vec<Group>,
    made: Vec<Group>,
    new: Tree,
) -> Result<Tree> {
    if kept.is_empty() && made.is_empty() {
        return Ok(tree_of(&new.meta, new.root));
    }
    let [before, after] = [old, &new].map(|tree| tree_of(&tree.meta, tree.root));
    let changes = diff::compare(writer, Some(&before), &after, &[], true)?;
    let touched: HashSet<_> =
        changes.iter().map(|change| &change.path).chain(made.iter().flatten()).collect();
    let (doubtful, mut sound): (Vec<_>, Vec<_>) =
        kept.into_iter().partition(|group| group.iter().any(|link| touched.contains(link)));
    let mut joined: Vec<Group> = Vec::new();
    let mut home: HashMap<BString, usize> = HashMap::new();
    for mut group in doubtful.into_iter().chain(made) {
        let met: Vec<_> = group.iter().filter_map(|link| home.get(link).copied()).collect();
        met.into_iter().for_each(|at| group.append(&mut joined[at]));
        home.extend(group.iter().map(|link| (link.clone(), joined.len())));
        joined.push(group);
    }
    sound.extend(links::regroup(writer, &new, joined)?);
    Ok(Tree { links: links::write(writer, sound)?, ..new })
}

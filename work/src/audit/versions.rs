//! Following one path through a history in which some commits have lost their contents.

use std::slice;

use bstr::BString;
use sbx_store::content::diff::Change;
use sbx_store::content::{PathFilter, dir, path};
use sbx_store::history::Held;
use sbx_store::objects::{CommitId, Content, Tree};
use sbx_store::{Result, Store, Task};

use super::{Summaries, Summary};
use crate::ext4;
use crate::ext4::{Descent, View};

const GAP_WARNING: &str =
    "some commits were thinned: what they changed is put down to the next one that is whole";

/// The nearest commit, among one and its first parents, that still says what was at a path.
pub(super) struct Witness {
    pub commit: Option<Held>,
    /// Thinned commits were passed over.
    pub after_gap: bool,
}

/// `None` if what the commit had at `path` was dropped.
fn hold_for(store: &Store, id: CommitId, path: &[u8]) -> Result<Option<Held>> {
    let Some(thinning) = store.thinning(id)? else { return store.hold(id).map(Some) };
    if thinning.remains.is_none() {
        return Ok(None);
    }
    // Retention drops whole parts of a VM, such as its memory.
    let (commit, part) = (store.hold(id)?, path::names(path).next().unwrap_or_default());
    Ok(dir::lookup(store.objects().as_ref(), &commit.tree, part)?.map(|_| commit))
}

pub(super) fn witness(
    store: &Store,
    task: &Task,
    mut id: Option<CommitId>,
    path: &[u8],
) -> Result<Witness> {
    let (mut summaries, mut after_gap) = (Summaries::new(store, task, true), false);
    while let Some(candidate) = id {
        task.check()?;
        if let commit @ Some(_) = hold_for(store, candidate, path)? {
            return Ok(Witness { commit, after_gap });
        }
        (id, after_gap) = (summaries.take(candidate)?.parents.first().copied(), true);
    }
    Ok(Witness { commit: None, after_gap })
}

/// Whether the summary alone shows that the first parent had the same at `path`.
pub(super) fn surely_kept(store: &Store, summary: &Summary, path: &[u8]) -> Result<bool> {
    match summary.parents.first() {
        Some(parent) if !summary.may_touch(path) => Ok(!store.is_thinned(*parent)?),
        _ => Ok(false),
    }
}

/// Whether the commit changed anything that `filter` selects. With no paths, every commit did.
pub(crate) fn changed_path(
    store: &Store,
    task: &Task,
    id: CommitId,
    summary: &Summary,
    filter: &PathFilter,
) -> Result<bool> {
    for root in filter.roots() {
        if changed_under(store, task, (id, summary), root, filter)? {
            return Ok(true);
        }
    }
    Ok(filter.roots().is_empty())
}

fn changed_under(
    store: &Store,
    task: &Task,
    (id, summary): (CommitId, &Summary),
    path: &BString,
    filter: &PathFilter,
) -> Result<bool> {
    if surely_kept(store, summary, path)? {
        return Ok(false);
    }
    let Some(new) = hold_for(store, id, path)? else {
        task.warn(GAP_WARNING);
        return Ok(false);
    };
    let old = witness(store, task, summary.parents.first().copied(), path)?;
    if old.after_gap {
        task.warn(GAP_WARNING);
    }
    let trees = (old.commit.as_ref().map(|old| &old.tree), &new.tree);
    let view = ext4::view(store, task);
    Ok(!view
        .selected_changes(trees, slice::from_ref(path), filter, false, Descent::WhenAsked)?
        .is_empty())
}

impl View<'_> {
    /// As [`Self::changes`], for what `filter` selects under some or all of its `roots`.
    pub(crate) fn selected_changes(
        &self,
        trees: (Option<&Tree>, &Tree),
        roots: &[BString],
        filter: &PathFilter,
        mtimes: bool,
        descent: Descent,
    ) -> Result<Vec<Change>> {
        if !filter.has_wildcards() {
            return self.changes(trees, roots, mtimes, descent);
        }
        // A wildcard may match in any disk.
        let descent = if descent == Descent::Never { descent } else { Descent::Always };
        let stands_in = |change: &Change| {
            let is_above = |root: &BString| {
                path::below(&change.path, root)
                    .is_some_and(|rest| !rest.is_empty() || descent == Descent::Never)
            };
            change
                .new
                .as_ref()
                .is_some_and(|entry| matches!(entry.content(), Some(Content::Image(_))))
                && roots.iter().any(is_above)
        };
        let mut changes = self.changes(trees, roots, mtimes, descent)?;
        changes.retain(|change| filter.selects(&change.path) || stands_in(change));
        Ok(changes)
    }
}

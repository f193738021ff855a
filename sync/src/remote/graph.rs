//! Walking history, in a store or on a remote.

use std::collections::{BinaryHeap, HashMap, HashSet};

use sbx_store::content::walk::{self, Link};
use sbx_store::history::Thinning;
use sbx_store::objects::{Commit, CommitId, Kind};
use sbx_store::storage::Objects;
use sbx_store::{Result, Store, Task};

/// The tops of what is left of these commits' trees.
pub(super) fn roots_of(
    store: &Store,
    commits: impl IntoIterator<Item = CommitId>,
) -> Result<Vec<Link>> {
    let mut roots = Vec::new();
    for id in commits {
        roots.extend(store.contents(id)?.iter().flat_map(Link::of_commit));
    }
    Ok(roots)
}

/// What is left of a commit in that `form`.
pub(super) fn contents_as(
    id: CommitId,
    commit: &Commit,
    form: Option<&Thinning>,
) -> Result<Option<Commit>> {
    match form {
        None => Ok(Some(commit.clone())),
        Some(Thinning { remains: None, .. }) => Ok(None),
        Some(thinning) => thinning.apply(id, commit.clone()).map(Some),
    }
}

/// The top of that.
pub(super) fn roots_as(
    id: CommitId,
    commit: &Commit,
    form: Option<&Thinning>,
) -> Result<Vec<Link>> {
    Ok(contents_as(id, commit, form)?.iter().flat_map(Link::of_commit).collect())
}

pub(super) fn read_commit(objects: &dyn Objects, id: CommitId) -> Result<Commit> {
    Commit::decode(id, &objects.get(id.0, Kind::Commit)?)
}

/// `tips` and their ancestors, short of those at which `stops`.
pub(super) fn ancestry(
    task: &Task,
    objects: &dyn Objects,
    tips: impl IntoIterator<Item = CommitId>,
    mut stops: impl FnMut(CommitId) -> Result<bool>,
) -> Result<HashMap<CommitId, Commit>> {
    let mut found = HashMap::new();
    walk::ancestry(task, &mut HashSet::new(), tips, |id| match stops(id)? {
        true => Ok(Vec::new()),
        false => Ok(found.entry(id).or_insert(read_commit(objects, id)?).parents.clone()),
    })?;
    Ok(found)
}

/// The commits that `tip` contains and none of `bases` does, newest first.
pub(super) fn beyond(
    objects: &dyn Objects,
    tip: CommitId,
    bases: &[CommitId],
) -> Result<Vec<CommitId>> {
    let (mut queue, mut is_shared, mut found) = (BinaryHeap::new(), HashMap::new(), Vec::new());
    let mut arriving: Vec<_> =
        bases.iter().map(|base| (*base, true)).chain([(tip, false)]).collect();
    let mut unshared = 0;
    loop {
        for (id, shared) in arriving.drain(..) {
            match is_shared.get_mut(&id) {
                Some(known @ false) if shared => (*known, unshared) = (true, unshared - 1),
                Some(_) => {}
                None => {
                    let commit = read_commit(objects, id)?;
                    queue.push((commit.generation, id, commit.parents));
                    is_shared.insert(id, shared);
                    unshared += usize::from(!shared);
                }
            }
        }
        let Some((_, id, parents)) = queue.pop().filter(|_| unshared > 0) else { return Ok(found) };
        // Marked, so that a history with false generations cannot count it twice.
        let shared = is_shared.insert(id, true) == Some(true);
        if !shared {
            unshared -= 1;
            found.push(id);
        }
        arriving.extend(parents.into_iter().map(|parent| (parent, shared)));
    }
}

/// Whether `ancestor` is `tip` or lies before it.
pub(super) fn contains(objects: &dyn Objects, tip: CommitId, ancestor: CommitId) -> Result<bool> {
    Ok(beyond(objects, ancestor, &[tip])?.is_empty())
}

//! Finding the best common ancestors.

use std::collections::BTreeMap;

use sbx_store::objects::CommitId;
use sbx_store::{Result, Store, Task};

const OURS: u8 = 1;
const THEIRS: u8 = 2;
/// An ancestor of a common ancestor.
const STALE: u8 = 4;

/// The common ancestors that are not ancestors of another one, newest first.
///
/// Commits are visited by falling generation, so each has all its marks when its turn comes.
pub(super) fn find(
    store: &Store,
    task: &Task,
    ours: &[CommitId],
    theirs: CommitId,
) -> Result<Vec<CommitId>> {
    let mut queue: BTreeMap<(u64, CommitId), (u8, Vec<CommitId>)> = BTreeMap::new();
    let mark = |queue: &mut BTreeMap<_, (u8, _)>, id: CommitId, marks: u8| {
        let commit = store.read_commit(id)?;
        queue.entry((commit.generation, id)).or_insert((0, commit.parents)).0 |= marks;
        task.check()
    };
    ours.iter().try_for_each(|id| mark(&mut queue, *id, OURS))?;
    mark(&mut queue, theirs, THEIRS)?;
    let mut found = Vec::new();
    while [OURS, THEIRS].iter().all(|side| queue.values().any(|(m, _)| m & (side | STALE) == *side))
        && let Some(((_, id), (mut marks, parents))) = queue.pop_last()
    {
        if marks == OURS | THEIRS {
            found.push(id);
            marks |= STALE;
        }
        parents.into_iter().try_for_each(|parent| mark(&mut queue, parent, marks))?;
    }
    Ok(found)
}

/// The commit that follows `ancestor` on `tip`'s line of first parents.
pub(super) fn step_towards(
    store: &Store,
    ancestor: CommitId,
    mut tip: CommitId,
) -> Result<Option<CommitId>> {
    let floor = store.read_commit(ancestor)?.generation;
    loop {
        let commit = store.read_commit(tip)?;
        match commit.parents.first() {
            Some(parent) if *parent == ancestor => return Ok(Some(tip)),
            Some(parent) if commit.generation > floor => tip = *parent,
            _ => return Ok(None),
        }
    }
}

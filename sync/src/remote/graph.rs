//! Walking trees a level at a time, so that each level can be fetched in bulk, and walking history.

use std::collections::{BinaryHeap, HashMap};

use foldhash::HashSet;
use rayon::prelude::*;
use sbx_store::content::path;
use sbx_store::content::walk::Link;
use sbx_store::objects::{Commit, CommitId, Kind};
use sbx_store::storage::Objects;
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::{Result, Store, Task};

pub(super) fn short(link: Link) -> ShortId {
    frame::short(link.object().0)
}

pub(super) struct Levels<'a> {
    pub task: &'a Task,
    pub objects: &'a dyn Objects,
    /// Told of the objects that are about to be read.
    pub prefetch: &'a dyn Fn(Vec<ShortId>) -> Result<()>,
    /// Trees whose objects need no visit, and where to read them. Only those that lie at the same
    /// depth are noticed, so that the cost follows the difference.
    pub known: Option<(&'a dyn Objects, Vec<Link>)>,
}

impl<'a> Levels<'a> {
    pub fn new(task: &'a Task, objects: &'a dyn Objects) -> Self {
        Self { task, objects, prefetch: &|_| Ok(()), known: None }
    }

    /// Offers each object under `roots` once, and goes below those for which `enter` says `true`.
    pub fn walk(self, roots: Vec<Link>, mut enter: impl FnMut(Link) -> Result<bool>) -> Result<()> {
        let (known_objects, known) = self.known.unwrap_or((self.objects, Vec::new()));
        let is_inner = |link: &Link| !matches!(link, Link::Chunk(_));
        let (mut level, mut known, mut seen) =
            (roots, HashSet::<Link>::from_iter(known), HashSet::default());
        for depth in 0.. {
            // A directory may take a few levels of parts, and a file some of nodes.
            path::check_depth(depth / 2)?;
            let mut entered = Vec::new();
            for link in level {
                self.task.check()?;
                if seen.insert(link) && !known.remove(&link) && enter(link)? && is_inner(&link) {
                    entered.push(link);
                }
            }
            if entered.is_empty() {
                break;
            }
            (self.prefetch)(entered.iter().copied().map(short).collect())?;
            let children: Result<Vec<_>> =
                entered.par_iter().map(|link| link.children(self.objects)).collect();
            level = children?.concat();
            let replaced = known.into_par_iter().filter(is_inner);
            known = replaced
                .flat_map_iter(|link| link.children(known_objects).unwrap_or_default())
                .collect();
        }
        Ok(())
    }
}

/// The tops of what is left of these commits' trees.
pub(super) fn roots_of(
    store: &Store,
    commits: impl IntoIterator<Item = CommitId>,
) -> Result<Vec<Link>> {
    let mut roots = Vec::new();
    for id in commits {
        roots.extend(store.contents(id)?.iter().flat_map(|commit| Link::roots(&commit.tree)));
    }
    Ok(roots)
}

fn read_commit(objects: &dyn Objects, id: CommitId) -> Result<Commit> {
    Commit::decode(id, &objects.get(id.0, Kind::Commit)?)
}

/// `tips` and their ancestors, short of those at which `stops`.
pub(super) fn ancestry(
    task: &Task,
    objects: &dyn Objects,
    tips: impl IntoIterator<Item = CommitId>,
    mut stops: impl FnMut(CommitId) -> Result<bool>,
) -> Result<HashMap<CommitId, Commit>> {
    let (mut ahead, mut found) = (Vec::from_iter(tips), HashMap::new());
    while let Some(id) = ahead.pop() {
        task.check()?;
        if !found.contains_key(&id) && !stops(id)? {
            let commit = read_commit(objects, id)?;
            ahead.extend(&commit.parents);
            found.insert(id, commit);
        }
    }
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

//! Taking in history from a remote or a bundle.
//!
//! Knowing an id gives no access: every object must come with the history, or be reachable in the
//! same repo. Only a caller who may read every repo is spared objects that another repo has.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use sbx_store::content::walk::{Levels, Link};
use sbx_store::history::{Cause, Held, Role, Thinning};
use sbx_store::maintenance::Room;
use sbx_store::objects::{Commit, CommitId, ObjectId};
use sbx_store::storage::{Added, Local, Transaction, Writer, frame};
use sbx_store::{Result, Store, Task};
use sbx_work::capture::Description;

use super::RemoteError;
use super::graph::{ancestry, roots_as};
use super::install::{Installer, Wanted};
use super::reader::{Reader, Reading};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// The new commits alone.
    Commits,
    /// The new commits, with their contents.
    Contents,
    /// The contents of old commits too.
    Everything,
}

pub(super) struct Receiver<'a, 'r> {
    pub store: &'a Store,
    pub task: &'a Task,
    pub repo: &'r str,
    pub reader: &'r Reader,
    pub depth: Depth,
    pub trusts_store: bool,
    /// Objects that the repo is known to reach.
    pub reachable: HashSet<ObjectId>,
}

/// Commits whose objects are durable, and that no repo has yet.
pub(super) struct Received<'a> {
    /// Newest first.
    new: Vec<(CommitId, Option<Thinning>)>,
    /// Every commit whose contents are now all in the store.
    pub complete: HashSet<CommitId>,
    pub added: Added,
    epoch: u64,
    _holds_off_gc: (Writer<'a>, Vec<Held>),
}

impl<'a> Receiver<'a, '_> {
    pub fn receive(&self, tips: &[CommitId]) -> Result<Received<'a>> {
        let Self { store, task, reader, .. } = *self;
        let (writer, epoch) = (Writer::new(store.objects(), task), store.validity()?.epoch);
        let objects = store.objects().as_ref();
        let reading = Reading { reader, task, local: self.trusts_store.then_some(objects) };
        task.begin("counting", 0);
        let (commits, edge) = self.history(&reading, tips)?;
        let (mut needed, mut roots, mut new) = (Vec::new(), Vec::new(), Vec::new());
        let mut in_order: Vec<_> = commits.iter().collect();
        in_order.sort_by_key(|(_, commit)| std::cmp::Reverse(commit.generation));
        for (&id, commit) in in_order {
            needed.push(id.0);
            let theirs = reader.catalog.thinning(id);
            let ours = match self.is_member(id, tips)? {
                true => store.thinning(id)?,
                false => self
                    .admit(id, commit, &commits)
                    .inspect(|thinning| new.push((id, thinning.clone())))?,
            };
            // Otherwise the store's own form of it stands, and is here.
            if ours.as_ref() == theirs {
                roots.extend(roots_as(id, commit, theirs)?);
            }
        }
        let mut held: Vec<_> = edge.into_iter().filter_map(|id| store.hold(id).ok()).collect();
        held.retain(|commit| store.is_reusable(commit).unwrap_or(false));
        if self.depth != Depth::Commits {
            let (local, known) =
                (Local(objects), held.iter().flat_map(|commit| Link::of_commit(commit)).collect());
            let levels = Levels {
                task,
                objects: &reading,
                prefetch: &|ids| reading.prefetch(ids),
                known: Some((&local, known)),
            };
            levels.walk(roots, |link| {
                let unreached = Some(link.object().0).filter(|id| !self.reachable.contains(id));
                needed.extend(unreached);
                Ok(unreached.is_some())
            })?;
        }
        let wanted = self.locate(needed)?;
        let added = Installer::new(objects, task, reader, self.trusts_store).install(wanted)?;
        let complete = commits.into_keys().filter(|_| self.depth != Depth::Commits).collect();
        // Contents that stay on the remote have not been looked into.
        let epoch = if self.depth == Depth::Commits { 0 } else { epoch };
        Ok(Received { new, complete, added, epoch, _holds_off_gc: (writer, held) })
    }

    /// Where the reader has those of `needed` that must come from it. It has to have them all.
    fn locate(&self, needed: Vec<ObjectId>) -> Result<Wanted> {
        let add = |mut wanted: Wanted, id| {
            self.task.check()?;
            let at = self.reader.catalog.frame_of(id).ok_or_else(|| self.reader.lacks(id))?;
            if !(self.trusts_store && self.store.objects().settled(frame::short(id))?.is_some()) {
                wanted.add(id, at);
            }
            Ok(wanted)
        };
        let parts = needed.into_par_iter().try_fold(Wanted::default, add);
        parts.try_reduce(Wanted::default, |all, part| Ok(all.merge(part)))
    }

    /// A tip that was pruned here and is whole there comes anew.
    fn is_member(&self, id: CommitId, tips: &[CommitId]) -> Result<bool> {
        let is_gone = self.store.thinning(id)?.is_some_and(|thinning| {
            let is_back = || tips.contains(&id) && self.reader.catalog.thinning(id).is_none();
            thinning.cause == Cause::Collected
                || (thinning == Thinning::PRUNED && self.reader.catalog.has(id.0) && is_back())
        });
        Ok(!is_gone && Store::member(self.store.records(), self.repo, id)?.is_some())
    }

    /// The commits to look at, and the repo's own at which the search ended.
    fn history(
        &self,
        reading: &Reading,
        tips: &[CommitId],
    ) -> Result<(HashMap<CommitId, Commit>, HashSet<CommitId>)> {
        let (mut edge, mut is_first) = (HashSet::new(), true);
        let commits = ancestry(self.task, reading, tips.iter().copied(), |id| {
            if self.is_member(id, tips)?
                && (self.depth != Depth::Everything || !self.reader.catalog.has(id.0))
            {
                edge.insert(id);
                return Ok(true);
            }
            // Parents are found one at a time, and each may be in another pack.
            if std::mem::take(&mut is_first) {
                let absent = |id: &_| matches!(self.store.objects().packs.locate(*id), Ok(None));
                reading.prefetch(self.reader.catalog.commits().map(|(id, _)| id).filter(absent))?;
            }
            Ok(false)
        })?;
        Ok((commits, edge))
    }

    /// Checks a commit that is new to the repo, and says how much of it there is to be.
    fn admit(
        &self,
        id: CommitId,
        commit: &Commit,
        commits: &HashMap<CommitId, Commit>,
    ) -> Result<Option<Thinning>> {
        let Self { store, reader, .. } = *self;
        let malformed = |reason: &dyn std::fmt::Display| {
            RemoteError::damaged(&reader.origin, format!("commit {}: {reason}", id.short()))
        };
        let description = Description {
            message: &commit.message,
            time: None,
            author: Some(&commit.author),
            metadata: &commit.metadata,
        };
        description.check().map_err(|error| malformed(&error))?;
        let mut highest = 0;
        for parent in &commit.parents {
            let generation = commits.get(parent).map(|parent| Ok(parent.generation));
            highest = generation
                .unwrap_or_else(|| store.read_commit(*parent).map(|parent| parent.generation))?
                .max(highest);
        }
        if highest.checked_add(1) != Some(commit.generation) {
            return Err(malformed(&"its generation does not follow its parents'"));
        }
        let ours = store.thinning(id)?.filter(|ours| ours.cause != Cause::Collected);
        let is_known = !Store::repos_with(store.records(), id)?.is_empty();
        match (reader.catalog.thinning(id), ours) {
            (None, ours) => Ok(ours.filter(|ours| ours.cause == Cause::Purged)),
            (Some(theirs), Some(ours)) if *theirs == ours => Ok(Some(ours)),
            // The record is shared by every repo: one may neither thin another's commit nor gain it.
            (Some(_), _) if is_known && !self.task.sees_everything() => {
                Err(RemoteError::Restricted("taking in a thinned commit that another repo has")
                    .into())
            }
            (Some(_), ours) if is_known => Ok(ours),
            (Some(theirs), _) => Ok(Some(theirs.clone())),
        }
    }
}

impl Received<'_> {
    pub fn commits(&self) -> u64 {
        self.new.len() as u64
    }

    pub fn ids(&self) -> impl Iterator<Item = CommitId> {
        self.new.iter().map(|(id, _)| *id)
    }

    /// See [`Store::check_quota`].
    pub fn check_quota<'s>(&self, store: &'s Store, task: &Task, repo: &str) -> Result<Room<'s>> {
        // What is left of a thinned commit is known only to the operation, which then measures.
        let remains =
            |(_, thinning): &(_, Option<Thinning>)| thinning.iter().any(|it| it.remains.is_some());
        let is_plain = !self.new.iter().any(remains);
        store.check_quota(task, repo, self.ids().filter(|_| is_plain))
    }

    /// Gives the commits to `repo`.
    pub fn enrol(&self, store: &Store, transaction: &mut Transaction, repo: &str) -> Result<()> {
        let mut added = self.added;
        for (id, thinning) in &self.new {
            Store::enrol(
                transaction,
                repo,
                *id,
                Role::Normal,
                self.epoch,
                std::mem::take(&mut added),
            )?;
            Store::set_thinning(transaction, *id, thinning.as_ref())?;
        }
        if self.new.is_empty() { Ok(()) } else { store.admit(transaction, repo) }
    }
}

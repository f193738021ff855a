//! What keeps a commit alive, and dropping those that nothing does.

use std::collections::{HashMap, HashSet};

use super::repair::LOST;
use super::{OPERATION_ITEMS, prune, quota};
use crate::content::walk::ancestry;
use crate::history::{
    COMMITS, Cause, HEADS, Head, NOTES, REFS, REQUESTS, SAVED, TIES, Thinned, Thinning,
    split_member_key,
};
use crate::objects::{CommitId, Timestamp};
use crate::storage::{Intent, Lookup, Operation, Transaction, key};
use crate::{ErrorKind, Result, Store, Task};

pub(super) fn of_head(head: Head) -> impl Iterator<Item = CommitId> {
    head.commit.into_iter().chain(head.merging)
}

/// When each repo's undo window begins.
struct Windows {
    repos: HashMap<String, Timestamp>,
    deleted_repos: Timestamp,
}

impl Windows {
    fn new(store: &Store) -> Result<Self> {
        let now = Timestamp::now();
        let start = |repo: &str| store.undo_window(repo).map(|window| now.minus(window));
        let repos = store.repos(&Task::new(""))?.into_iter();
        Ok(Self {
            repos: repos.map(|repo| Ok((repo.clone(), start(&repo)?))).collect::<Result<_>>()?,
            deleted_repos: start("")?,
        })
    }

    fn holds(&self, repo: &str, time: Timestamp) -> bool {
        time >= *self.repos.get(repo).unwrap_or(&self.deleted_repos)
    }

    fn earliest(&self) -> Timestamp {
        self.repos.values().copied().fold(self.deleted_repos, Timestamp::min)
    }
}

/// The commits that `operation` made, or that undoing it would bring back.
fn named_by(operation: &Operation) -> Result<Vec<CommitId>> {
    let mut ids = Vec::from_iter(operation.intent.files_before);
    for change in &operation.changes {
        match (change.table.as_str(), &change.old) {
            (table, Some(old)) if table == REFS.name => ids.push(REFS.decode(old)?),
            (table, Some(old)) if table == HEADS.name => ids.extend(of_head(HEADS.decode(old)?)),
            (table, Some(old)) if table == TIES.name => {
                ids.extend(TIES.decode(old)?.overlay.map(|overlay| overlay.base));
            }
            (table, _) if table == COMMITS.name && change.new.is_some() => {
                ids.extend(split_member_key(&change.key).map(|(id, _)| id));
            }
            _ => {}
        }
    }
    Ok(ids)
}

/// The commits that the roots seen so far lead to.
struct Reach<'a> {
    store: &'a Store,
    task: &'a Task,
    reached: HashSet<CommitId>,
    /// The last operation whose effect has been taken in.
    seen: u64,
    /// A commit on the way is lost, so its ancestors cannot be told from the unreachable.
    is_cut: bool,
}

impl Reach<'_> {
    fn extend(&mut self, roots: impl IntoIterator<Item = CommitId>) -> Result<()> {
        ancestry(self.task, &mut self.reached, roots, |id| {
            self.task.advance(0, 1)?;
            match self.store.read_commit(id) {
                Ok(commit) => return Ok(commit.parents),
                Err(error) if error.fault::<Thinned>().is_some() => {}
                Err(_) if self.store.is_lost(id.0)? => self.is_cut = true,
                Err(error) => return Err(error),
            }
            Ok(Vec::new())
        })
    }

    fn catch_up(&mut self) -> Result<()> {
        let records = self.store.records();
        while let Some(logged) = records.operation(self.seen + 1)? {
            self.extend(named_by(&logged.operation)?)?;
            self.seen += 1;
        }
        self.extend(self.store.anchors()?)
    }

    fn add_undo_history(&mut self, windows: &Windows) -> Result<()> {
        let earliest = windows.earliest();
        for number in (1..=self.seen).rev() {
            let Some(logged) = self.store.records().operation(number)? else { continue };
            let operation = logged.operation;
            if operation.time < earliest {
                break;
            }
            if windows.holds(operation.intent.repo.as_deref().unwrap_or_default(), operation.time) {
                self.extend(named_by(&operation)?)?;
            }
        }
        Ok(())
    }
}

impl Store {
    /// The commits that must keep their contents: those of refs, workspaces and leases.
    pub(super) fn anchors(&self) -> Result<HashSet<CommitId>> {
        let records = self.records();
        let mut ids: HashSet<_> = self.pinned().into_iter().map(|(id, _)| id).collect();
        ids.extend(records.list(&REFS, b"")?.into_iter().map(|(_, id)| id));
        for (_, head) in records.list(&HEADS, b"")? {
            // An unfinished merge is a draft commit, whose parents are the two sides.
            if let Some(draft) = head.merging
                && !self.is_lost(draft.0)?
            {
                ids.extend(self.read_commit(draft)?.parents);
            }
            ids.extend(of_head(head));
        }
        let overlays = records.list(&TIES, b"")?.into_iter().filter_map(|(_, tie)| tie.overlay);
        ids.extend(overlays.map(|overlay| overlay.base));
        for feature in &self.features {
            ids.extend((feature.anchors)(self)?);
        }
        Ok(ids)
    }

    /// Takes the commits that nothing leads to out of their repos, and returns them.
    pub(super) fn drop_unreachable(
        &self,
        task: &Task,
        now: bool,
        dry_run: bool,
    ) -> Result<HashSet<CommitId>> {
        task.begin("tracing history", 0);
        let (windows, seen) = (Windows::new(self)?, self.records().newest());
        let mut reach = Reach { store: self, task, reached: HashSet::new(), seen, is_cut: false };
        let mut members = Vec::new();
        self.for_each_member(|id, repo, member| {
            members.push(id);
            reach.extend((!now && windows.holds(repo, member.since)).then_some(id))
        })?;
        if !now {
            reach.add_undo_history(&windows)?;
        }
        reach.catch_up()?;
        members.dedup();
        members.retain(|id| !reach.reached.contains(id));
        if reach.is_cut && !members.is_empty() {
            task.warn("a lost commit hides its ancestors, so commits on no branch are all kept");
            return Ok(HashSet::new());
        }
        if dry_run {
            return Ok(members.into_iter().collect());
        }
        // Children go first, so that no commit is ever left without its parents.
        let generation = |id| self.read_commit(id).map_or(0, |commit| commit.generation);
        members.sort_by_cached_key(|id| std::cmp::Reverse(generation(*id)));
        let mut dropped = HashSet::new();
        for batch in members.chunks(OPERATION_ITEMS) {
            let intent = Intent::new("gc", None, "drop unreachable commits");
            let logged = self.records().transact(task, intent, |transaction| {
                reach.catch_up()?;
                let gone: HashSet<_> =
                    batch.iter().filter(|id| !reach.reached.contains(id)).copied().collect();
                // Or a repair would take one that was once lost for one that has returned.
                gone.iter().for_each(|id| transaction.remove(&LOST, id.as_bytes()));
                Self::forget_commits(transaction, &gone).map(|()| gone)
            });
            match logged {
                // What is logged so far may free enough for the next run.
                Err(error) if error.kind() == ErrorKind::NoSpace && !dropped.is_empty() => {
                    task.warn("the disk is too full to drop every commit at once; run gc again");
                    break;
                }
                gone => dropped.extend(gone?),
            }
        }
        Ok(dropped)
    }

    pub(super) fn forget_commits(
        transaction: &mut Transaction,
        ids: &HashSet<CommitId>,
    ) -> Result<()> {
        for id in ids {
            for (member, _) in transaction.list(&COMMITS, id.as_bytes())? {
                let in_repo = key(&[&member[id.as_bytes().len()..], id.as_bytes()]);
                transaction.remove(&NOTES, &in_repo);
                transaction.remove(&prune::RELEASED, &in_repo);
                transaction.remove(&COMMITS, &member);
            }
            Self::set_thinning(transaction, *id, Some(&Thinning::total(Cause::Collected)))?;
        }
        for (key, _) in transaction.list(&SAVED, b"")?.iter().filter(|(_, id)| ids.contains(id)) {
            transaction.remove(&SAVED, key);
        }
        Ok(())
    }

    /// Drops expired request ids, and has every quota measured afresh.
    pub(super) fn drop_stale_records(&self, task: &Task) -> Result<()> {
        let windows = Windows::new(self)?;
        let intent = || Intent::new("gc", None, "drop expired records");
        let mut start = Vec::new();
        loop {
            let page = self.records().transact(task, intent(), |transaction| {
                let page = transaction.page(&REQUESTS, b"", &start, OPERATION_ITEMS)?;
                for (key, answered) in &page {
                    let repo = key.split(|byte| *byte == 0).next().unwrap_or_default();
                    if !windows.holds(&String::from_utf8_lossy(repo), answered.time) {
                        transaction.remove(&REQUESTS, key);
                    }
                }
                Ok(page)
            })?;
            let Some((last, _)) = page.last() else { break };
            start = [last, &[0][..]].concat();
        }
        self.records().transact(task, intent(), |transaction| {
            for (key, _) in transaction.list(&quota::CHARGED, b"")? {
                transaction.remove(&quota::CHARGED, &key);
            }
            Ok(())
        })
    }
}

//! A limit on the distinct data that a repo's history holds.
//!
//! It counts bytes before compression and with no regard to other repos. So a refusal tells nothing
//! about them, and a retry gains nothing from the packs that a refused commit left.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use crate::content::walk::{Levels, Link};
use crate::history::{Guard, Setting, Thinning, parse_size};
use crate::objects::CommitId;
use crate::storage::frame::ShortId;
use crate::storage::{Local, Lookup, Table, Transaction, key};
use crate::{Error, ErrorKind, Fault, Result, Store, Task, format_size, parallel};

pub(super) const QUOTA: Setting =
    Setting { key: "quota", default: "", check: |value| parse_size(value).map(drop) };
/// By repo: its use when last measured, plus an upper bound for each commit since.
pub(super) const CHARGED: Table<u64> = Table::new("charged");

#[derive(Debug, thiserror::Error)]
#[error(
    "repo {repo:?} holds {}, and this would bring it to {}, past its quota of {}",
    size(*used), size(*needed), size(*quota)
)]
struct OverQuota {
    repo: String,
    used: u64,
    needed: u64,
    quota: u64,
}

fn size(bytes: u64) -> String {
    format!("{} ({bytes} bytes)", format_size(bytes))
}

impl Fault for OverQuota {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some(
            "make room with `sbx prune` and `sbx gc`, or raise it with `sbx config set quota SIZE`"
                .into(),
        )
    }
}

/// By repo: what [`Store::check_quota`] has found, for the operation that follows.
#[derive(Default)]
struct Verdicts(Mutex<HashMap<String, Verdict>>);

struct Verdict {
    commits: HashSet<CommitId>,
    /// What the repo was charged with, and is to be once it has the commits.
    before: Option<u64>,
    after: u64,
}

/// Room in a repo's quota. Keep it until the operation that takes the room is logged.
#[must_use]
pub struct Room<'a>(Option<(&'a Store, String, Guard<'a>)>);

impl Drop for Room<'_> {
    fn drop(&mut self) {
        if let Some((store, repo, _)) = &self.0 {
            store.extension::<Verdicts>().0.lock().remove(repo);
        }
    }
}

fn charged_key(repo: &str) -> Vec<u8> {
    key(&[repo.as_bytes(), b""])
}

/// Runs in each operation that adds commits to the history of `repo`, and may refuse it.
pub(super) fn charge(store: &Store, transaction: &mut Transaction, repo: &str) -> Result<()> {
    let Some(quota) = store.quota(repo)? else {
        transaction.remove(&CHARGED, &charged_key(repo));
        return Ok(());
    };
    let mut new = Vec::new();
    for id in Store::members_written(transaction, repo) {
        if is_admitted(transaction, repo, id)? && !is_admitted(store.records(), repo, id)? {
            new.push(id);
        }
    }
    let before = store.records().get(&CHARGED, &charged_key(repo))?;
    // A collection takes the record away, and only ever frees.
    let holds = |verdict: &&Verdict| {
        before.is_none_or(|before| verdict.before == Some(before))
            && new.iter().all(|id| verdict.commits.contains(id))
    };
    let known = store.extension::<Verdicts>().0.lock().get(repo).filter(holds).map(|it| it.after);
    let scale = Scale { store, task: &Task::new(""), records: &*transaction };
    let after = known.map_or_else(|| scale.weigh(repo, quota, before, &new), Ok)?;
    transaction.set(&CHARGED, &charged_key(repo), &after)
}

fn is_admitted(records: &impl Lookup, repo: &str, id: CommitId) -> Result<bool> {
    Ok(Store::member(records, repo, id)?.is_some_and(|member| member.is_admitted()))
}

impl Store {
    pub(super) fn quota(&self, repo: &str) -> Result<Option<u64>> {
        let value = self.setting(Some(repo), &QUOTA)?;
        (!value.is_empty()).then(|| parse_size(&value)).transpose()
    }

    /// Refuses `tips`, which need not be enrolled yet, if their history does not fit in `repo`.
    ///
    /// The operation that points a ref at them enforces the quota in any case. This refuses before any
    /// file is rewritten, and spares it the measuring, for which every other operation would wait.
    pub fn check_quota(
        &self,
        task: &Task,
        repo: &str,
        tips: impl IntoIterator<Item = CommitId>,
    ) -> Result<Room<'_>> {
        let Some(quota) = self.quota(repo)? else { return Ok(Room(None)) };
        let new = self.unadmitted(self.records(), repo, tips.into_iter().collect())?;
        if new.is_empty() {
            return Ok(Room(None));
        }
        let guard = self.locks.take(task, key(&[b"quota", repo.as_bytes(), b"", b""]))?;
        let before = self.records().get(&CHARGED, &charged_key(repo))?;
        let scale = Scale { store: self, task, records: self.records() };
        let after = scale.weigh(repo, quota, before, &new)?;
        let verdict = Verdict { commits: new.into_iter().collect(), before, after };
        self.extension::<Verdicts>().0.lock().insert(repo.into(), verdict);
        Ok(Room(Some((self, repo.into(), guard))))
    }
}

/// Counts only what is in this store.
struct Scale<'a, L> {
    store: &'a Store,
    task: &'a Task,
    records: &'a L,
}

impl<L: Lookup + Sync> Scale<'_, L> {
    /// What to charge a repo with, which is charged with `before`, once it has the `new` commits.
    fn weigh(&self, repo: &str, quota: u64, before: Option<u64>, new: &[CommitId]) -> Result<u64> {
        parallel::run(|| {
            if let Some(before) = before {
                let add = |sum: u64, id: &_| self.growth(*id).map(|more| sum.saturating_add(more));
                let bound = new.iter().try_fold(before, add)?;
                if bound <= quota || bound == before {
                    return Ok(bound);
                }
            }
            let (mut seen, mut used) = (HashSet::new(), 0u64);
            self.store.for_each_member(|id, of, _| {
                if of == repo && is_admitted(self.store.records(), repo, id)? {
                    used = used.saturating_add(self.unseen_bytes(id, &mut seen)?);
                }
                Ok(())
            })?;
            let mut needed = used;
            for id in new {
                needed = needed.saturating_add(self.unseen_bytes(*id, &mut seen)?);
            }
            if needed > quota && needed > used {
                return Err(OverQuota { repo: repo.into(), used, needed, quota }.into());
            }
            Ok(needed)
        })
    }

    /// The top of what is left of a commit's tree, and of its attachments.
    fn tops(&self, id: CommitId) -> Result<Vec<Link>> {
        let commit = match Store::thinning_in(self.records, id)? {
            _ if self.store.is_lost(id.0)? => return Ok(Vec::new()),
            Some(Thinning { remains: None, .. }) => return Ok(Vec::new()),
            Some(thinning) => thinning.apply(id, self.store.read_commit(id)?)?,
            None => self.store.read_commit(id)?,
        };
        Ok([commit.tree.root].into_iter().chain(commit.attachments).map(Link::Dir).collect())
    }

    fn unseen_bytes(&self, id: CommitId, seen: &mut HashSet<ShortId>) -> Result<u64> {
        let (mut next, mut bytes) =
            (Vec::from_iter(self.tops(id)?.into_iter().map(|top| (Some(top), 0))), 0u64);
        while let Some((link, len)) = next.pop() {
            match link.filter(|link| seen.insert(link.short_id())) {
                None => {}
                Some(Link::Chunk(_)) => bytes = bytes.saturating_add(len),
                Some(link) => match link.spans(&Local(self.store.objects())) {
                    Err(Error::MissingObject(_)) => {}
                    spans => next.extend(self.task.check().and(spans)?),
                },
            }
        }
        Ok(bytes)
    }

    /// At least the data that a commit has and its parents lack.
    fn growth(&self, id: CommitId) -> Result<u64> {
        let (objects, mut bytes) = (self.store.objects(), 0u64);
        let parents = self.store.read_commit(id)?.parents.into_iter();
        let known = parents.map(|id| self.tops(id)).collect::<Result<Vec<_>>>()?.concat();
        let local = Local(objects);
        let levels = Levels { known: Some((&local, known)), ..Levels::new(self.task, &local) };
        levels.walk_spans(self.tops(id)?, |link, len| {
            bytes = bytes.saturating_add(if link.is_chunk() { len } else { 0 });
            Ok(!link.is_chunk() && objects.contains(link.object().0)?)
        })?;
        Ok(bytes)
    }
}

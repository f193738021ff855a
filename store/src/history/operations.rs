//! Reading the operation log.

use crate::history::{HEADS, REFS, SAVED, SETTINGS, split_ref_key};
use crate::objects::CommitId;
use crate::storage::{Logged, Operation};
use crate::{Error, Result, Store, Task};

const MIN_HASH_DIGITS: usize = 6;

/// How an operation moved a ref; `None` where it did not exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefUpdate {
    /// `branch`, `tag` or `head`.
    pub kind: &'static str,
    /// For a head, the branch that it follows.
    pub name: String,
    pub old: Option<CommitId>,
    pub new: Option<CommitId>,
}

impl Operation {
    pub fn ref_updates(&self) -> Result<Vec<RefUpdate>> {
        let mut updates = Vec::new();
        for change in &self.changes {
            let sides = [&change.old, &change.new].map(Option::as_ref);
            if let Some((_, kind, name)) =
                split_ref_key(&change.key).filter(|_| change.table == REFS.name)
            {
                let [old, new] =
                    sides.map(|value| value.map(|value| REFS.decode(value)).transpose());
                updates.push(RefUpdate {
                    kind: kind.noun(),
                    name: name.into(),
                    old: old?,
                    new: new?,
                });
            } else if change.table == HEADS.name {
                let [old, new] = sides
                    .map(|value| value.map_or(Ok(Default::default()), |value| HEADS.decode(value)));
                let (old, new) = (old?, new?);
                updates.push(RefUpdate {
                    kind: "head",
                    name: new.branch.unwrap_or_default(),
                    old: old.commit,
                    new: new.commit,
                });
            }
        }
        Ok(updates)
    }

    /// The names of the settings that it changed.
    pub fn settings_changed(&self) -> impl Iterator<Item = &[u8]> {
        let changes = self.changes.iter().filter(|change| change.table == SETTINGS.name);
        changes.filter_map(|change| change.key.rsplit(|&byte| byte == 0).next())
    }

    /// The safety commit that it made.
    pub fn saved(&self) -> Option<CommitId> {
        let made = self
            .changes
            .iter()
            .filter(|change| change.table == SAVED.name && self.intent.command == "save");
        made.into_iter().find_map(|change| SAVED.decode(change.new.as_ref()?).ok())
    }
}

impl Store {
    /// Whether `task` sees `operation`, and it is one of `repo` if that is given. Those of a deleted
    /// repo are not its namesake's.
    pub fn shows(&self, task: &Task, repo: Option<&str>, operation: &Operation) -> Result<bool> {
        let Some(own) = operation.intent.repo.as_deref() else {
            return Ok(task.sees_everything() && repo.is_none());
        };
        Ok(match repo {
            None if task.sees_everything() => true,
            _ if !task.sees(own) || repo.is_some_and(|repo| repo != own) => false,
            _ => self.first_operation(task, own)?.is_some_and(|first| first <= operation.number),
        })
    }

    fn shown(&self, task: &Task, repo: Option<&str>, number: u64) -> Result<Option<Logged>> {
        let Some(logged) = self.records().operation(number)? else { return Ok(None) };
        Ok(self.shows(task, repo, &logged.operation)?.then_some(logged))
    }

    /// The operations numbered `newest` and below that `task` sees, newest first.
    pub fn operations<'a>(
        &'a self,
        task: &'a Task,
        repo: Option<&'a str>,
        newest: u64,
    ) -> impl Iterator<Item = Result<Logged>> + 'a {
        let numbers = (1..=newest.min(self.records().newest())).rev();
        numbers.filter_map(move |number| {
            task.check().and_then(|()| self.shown(task, repo, number)).transpose()
        })
    }

    /// By its number, or a prefix of its hash.
    pub fn find_operation(&self, task: &Task, name: &str) -> Result<Logged> {
        let mut found =
            name.parse().ok().map(|number| self.shown(task, None, number)).transpose()?.flatten();
        if found.is_none()
            && name.len() >= MIN_HASH_DIGITS
            && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            let digits = name.to_ascii_lowercase();
            let matches = |logged: &Result<Logged>| {
                logged.as_ref().map_or(true, |logged| logged.hash.to_string().starts_with(&digits))
            };
            found = self.operations(task, None, u64::MAX).find(matches).transpose()?;
        }
        found.ok_or_else(|| Error::not_found("operation", name))
    }
}

//! Pushing by itself: which repos have branches that their `auto-push` remote lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use sbx_store::history::{NOTES, REFS, RefKind, SETTINGS, split_ref_key};
use sbx_store::parallel::fan_out;
use sbx_store::{ErrorKind, Result, Store, Task};

use super::notes::has_unpushed_notes;
use super::push::push_branches;
use super::registry::{self, REMOTES, is_pushed};
use super::{AUTO_PUSH, PushOptions};

const PUSHES: usize = 8;
const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(300);

/// Follows the operation log. Commits made during one push go together in the next.
#[derive(Default)]
pub struct AutoPusher {
    /// The last operation looked at.
    seen: Option<u64>,
    /// Repos whose push failed: when to try again, and the delay that led there.
    failed: BTreeMap<String, (Instant, Duration)>,
}

impl AutoPusher {
    /// Waits up to `patience` for an operation, and pushes what is due. Returns whether the store
    /// has changed. A push that fails is logged, and tried again later; none is ever forced.
    pub fn step(&mut self, store: &Store, task: &Task, patience: Duration) -> Result<bool> {
        let newest = store.records().wait_after(self.seen.unwrap_or(0), patience);
        let seen = self.seen.replace(newest);
        let mut due = changed_repos(store, task, seen, newest).inspect_err(|_| self.seen = None)?;
        let now = Instant::now();
        due.retain(|repo| !self.failed.contains_key(repo));
        due.extend(
            self.failed.iter().filter(|(_, (at, _))| *at <= now).map(|(repo, _)| repo.clone()),
        );
        let due = Vec::from_iter(due);
        let results =
            fan_out(&due, PUSHES, |repo| task.check().map(|()| push_repo(store, task, repo)))?;
        for (repo, result) in due.into_iter().zip(results) {
            let delay = self
                .failed
                .remove(&repo)
                .map_or(FIRST_DELAY, |(_, delay)| MAX_DELAY.min(2 * delay));
            if let Err(error) = result {
                task.check()?;
                tracing::warn!(repo, %error, "auto-push failed");
                // A refusal lasts until somebody acts, and must not hold up the other branches.
                if error.kind() != ErrorKind::Refused {
                    self.failed.insert(repo, (Instant::now() + delay, delay));
                }
            }
        }
        Ok(seen != Some(newest))
    }
}

fn changed_repos(
    store: &Store,
    task: &Task,
    seen: Option<u64>,
    newest: u64,
) -> Result<BTreeSet<String>> {
    let everything = || store.repos(task).map(BTreeSet::from_iter);
    let (Some(seen), mut repos) = (seen, BTreeSet::new()) else { return everything() };
    for number in seen + 1..=newest {
        let Some(logged) = store.records().operation(number)? else { return everything() };
        for change in &logged.operation.changes {
            if [SETTINGS.name, REMOTES.name, NOTES.name].contains(&change.table.as_str()) {
                match &logged.operation.intent.repo {
                    Some(repo) => repos.insert(repo.clone()),
                    None => return everything(),
                };
            } else if change.table == REFS.name {
                repos.extend(split_ref_key(&change.key).map(|(repo, ..)| repo.to_owned()));
            }
        }
    }
    Ok(repos)
}

fn push_repo(store: &Store, task: &Task, repo: &str) -> Result<()> {
    let remote = store.setting(Some(repo), &AUTO_PUSH)?;
    if remote.is_empty() || registry::remote(store, task, repo, Some(&remote)).is_err() {
        return Ok(());
    }
    let mut branches = Vec::new();
    for (name, _) in store.refs(repo, RefKind::Branch, "", "", usize::MAX)? {
        // What a pull put aside came from the remote in the first place.
        if !name.starts_with(&format!("{remote}/")) && !is_pushed(store, repo, &remote, &name)? {
            branches.push(name);
        }
    }
    if branches.is_empty() && !has_unpushed_notes(store, repo, &remote)? {
        return Ok(());
    }
    let options = PushOptions { remote: Some(remote), ..PushOptions::default() };
    let push =
        |branches: &[String]| push_branches(store, task, repo, branches.into(), &options).map(drop);
    match push(&branches) {
        Err(error) if error.kind() == ErrorKind::Refused && branches.len() > 1 => {
            let mut failures: Vec<_> =
                branches.chunks(1).filter_map(|branch| push(branch).err()).collect();
            failures.sort_by_key(|error| error.kind() != ErrorKind::Refused);
            failures.pop().map_or(Ok(()), Err)
        }
        result => result,
    }
}

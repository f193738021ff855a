//! Pushing by itself: which repos have work that their `auto-push` remote lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sbx_store::history::{NOTES, REFS, REPOS, RefKind, SETTINGS, split_ref_key};
use sbx_store::storage::{Lookup, key};
use sbx_store::{Error, ErrorKind, IoContext, Result, Store, Task};

use super::jumps::Trail;
use super::notes::has_unpushed_notes;
use super::push::push_trails;
use super::registry::{self, DECLINED, REMOTES, TRACKED, is_pushed, lock_remote, remote_key};
use super::{AUTO_PUSH, Remote};

const PUSHES: usize = 8;
const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(60);
/// One request is tried for only so long, so that an outage shows soon.
const PATIENCE: Duration = Duration::from_secs(5);

/// What others may know of the pusher.
#[derive(Default)]
struct Health {
    is_running: AtomicBool,
    /// By repo, why its last push failed.
    failures: Mutex<BTreeMap<String, String>>,
}

/// Follows the operation log. Commits made during one push go together in the next.
pub struct AutoPusher {
    store: Arc<Store>,
    /// The last operation looked at.
    seen: Option<u64>,
    /// Repos that may have something to push, and since when.
    due: BTreeMap<String, Instant>,
    /// How long each repo whose last push failed has had to wait.
    delays: BTreeMap<String, Duration>,
    running: BTreeMap<String, (Task, JoinHandle<Result<()>>)>,
}

impl AutoPusher {
    pub fn new(store: Arc<Store>) -> Self {
        store.extension::<Health>().is_running.store(true, Relaxed);
        let (due, delays, running) = Default::default();
        Self { store, seen: None, due, delays, running }
    }

    /// Waits up to `patience` for an operation, and starts the pushes that are due. One that fails
    /// is tried again later.
    pub fn step(&mut self, task: &Task, patience: Duration) -> Result<()> {
        let is_crowded = self.running.len() == PUSHES;
        let patience = if is_crowded { patience / 20 } else { patience };
        let newest = self.store.records().wait_after(self.seen.unwrap_or(0), patience);
        let changed = changed_repos(&self.store, task, self.seen.replace(newest), newest);
        let now = Instant::now();
        for repo in changed.inspect_err(|_| self.seen = None)? {
            let is_failing = self.delays.contains_key(&repo);
            let since = self.due.entry(repo).or_insert(now);
            if !is_failing {
                *since = now.min(*since);
            }
        }
        self.reap(now);
        let mut ready = Vec::from_iter(self.due.iter().map(|(repo, since)| (*since, repo.clone())));
        ready.retain(|(since, repo)| *since <= now && !self.running.contains_key(repo));
        ready.sort();
        for (_, repo) in ready.into_iter().take(PUSHES - self.running.len()) {
            let (store, own) = (Arc::clone(&self.store), Task::new(task.actor()));
            let (task, name) = (own.clone(), repo.clone());
            let thread = thread::Builder::new().name("auto-push".into());
            let thread = thread.spawn(move || push_repo(&store, &task, &name));
            self.running.insert(repo.clone(), (own, thread.context("start", "a thread")?));
            self.due.remove(&repo);
        }
        Ok(())
    }

    fn reap(&mut self, now: Instant) {
        let health = self.store.extension::<Health>();
        for (repo, (task, thread)) in self.running.extract_if(.., |_, (_, it)| it.is_finished()) {
            task.take_warnings().iter().for_each(|warning| tracing::warn!(repo, warning));
            let delay = self.delays.remove(&repo).map_or(FIRST_DELAY, |it| MAX_DELAY.min(2 * it));
            let Err(error) = thread.join().unwrap_or(Err(Error::Cancelled)) else {
                health.failures.lock().remove(&repo);
                continue;
            };
            tracing::warn!(repo, %error, "auto-push failed");
            let hint = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
            health.failures.lock().insert(repo.clone(), format!("{error}{hint}"));
            // What it takes a person to settle must not hold up the commits that follow.
            if error.kind() == ErrorKind::Refused {
                self.due.entry(repo).or_insert(now + MAX_DELAY);
            } else {
                self.due.insert(repo.clone(), now + delay);
                self.delays.insert(repo, delay);
            }
        }
    }
}

impl Drop for AutoPusher {
    fn drop(&mut self) {
        self.running.values().for_each(|(task, _)| task.cancel());
        std::mem::take(&mut self.running).into_values().for_each(|(_, thread)| drop(thread.join()));
        self.store.extension::<Health>().is_running.store(false, Relaxed);
    }
}

/// Why the repo's commits are not reaching its `auto-push` remote, if they are not.
pub fn auto_push_failure(store: &Store, task: &Task, repo: &str) -> Result<Option<String>> {
    let (health, remote) = (store.extension::<Health>(), store.setting(Some(repo), &AUTO_PUSH)?);
    if remote.is_empty() {
        return Ok(None);
    }
    // A repo with no remote at all, or that has declined this one, is not meant to be pushed.
    let remotes = registry::remotes(store, task, repo)?;
    let has_declined = store.records().get(&DECLINED, &remote_key(repo, &remote))?.is_some();
    if remotes.iter().all(|it| it.name != remote)
        && !has_declined
        && (!remotes.is_empty() || registry::default_remote(store)?.is_some())
    {
        return Ok(Some(format!(
            "the repo has no remote {remote:?}; add it with `sbx remote add`"
        )));
    }
    if health.is_running.load(Relaxed) {
        return Ok(health.failures.lock().get(repo).cloned());
    }
    let remote = match target(store, task, repo) {
        Ok(Some(remote)) => remote.name,
        other => return Ok(other.err().map(|error| error.to_string())),
    };
    for branch in branches(store, repo, &remote)? {
        if !is_pushed(store, repo, &remote, &branch)? {
            return Ok(Some("no server is running; start one with `sbx serve`".into()));
        }
    }
    Ok(None)
}

/// The number of repos whose last automatic push failed.
pub fn auto_push_failures(store: &Store) -> u64 {
    store.extension::<Health>().failures.lock().len() as u64
}

fn changed_repos(
    store: &Store,
    task: &Task,
    seen: Option<u64>,
    newest: u64,
) -> Result<BTreeSet<String>> {
    let everything = || store.repos(task).map(BTreeSet::from_iter);
    let (Some(seen), mut repos) = (seen, BTreeSet::new()) else { return everything() };
    let watched = [SETTINGS.name, REMOTES.name, NOTES.name, TRACKED.name, REPOS.name];
    for number in seen + 1..=newest {
        let Some(logged) = store.records().operation(number)? else { return everything() };
        for change in &logged.operation.changes {
            if watched.contains(&change.table.as_str()) {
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

/// The store's setting is for those of its repos that have such a remote.
fn target(store: &Store, task: &Task, repo: &str) -> Result<Option<Remote>> {
    let name = store.setting(Some(repo), &AUTO_PUSH)?;
    if name.is_empty() || store.repo(task, repo).is_err() {
        return Ok(None);
    }
    let own = store.records().get(&SETTINGS, &key(&[repo.as_bytes(), AUTO_PUSH.key.as_bytes()]))?;
    match registry::remote(store, task, repo, Some(&name)) {
        Err(error) if error.kind() == ErrorKind::NotFound && own.is_none() => Ok(None),
        remote => remote.map(Some),
    }
}

/// What a pull put aside came from the remote in the first place.
fn branches(store: &Store, repo: &str, remote: &str) -> Result<impl Iterator<Item = String>> {
    let (all, aside) =
        (store.refs(repo, RefKind::Branch, "", "", usize::MAX)?, format!("{remote}/"));
    Ok(all.into_iter().map(|(name, _)| name).filter(move |name| !name.starts_with(&aside)))
}

fn push_repo(store: &Store, task: &Task, repo: &str) -> Result<()> {
    let Some(remote) = target(store, task, repo)? else { return Ok(()) };
    let _guard = lock_remote(store, task, &remote.address)?;
    let mut trails = Vec::new();
    for branch in branches(store, repo, &remote.name)? {
        trails.extend(Trail::of(store, task, repo, &remote.name, &branch)?);
    }
    if trails.is_empty()
        && !has_unpushed_notes(store, repo, &remote.name)?
        && !registry::has_new_tags(store, repo, &remote)?
    {
        return Ok(());
    }
    push_trails(store, task, repo, &remote, trails, PATIENCE)
}

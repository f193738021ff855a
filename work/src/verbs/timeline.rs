//! What happened in a repo, newest first. It follows the operation log, which also has the steps
//! that no branch leads to any more.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bstr::ByteSlice;
use sbx_store::history::{COMMITS, Member, RefUpdate, Role, Thinned, split_member_key};
use sbx_store::objects::{Commit, CommitId, Timestamp};
use sbx_store::storage::Operation;
use sbx_store::{Error, Result, Store, Task, unless_damaged};

use super::log::Ancestry;

#[derive(Clone, Debug, Default)]
pub struct TimelineQuery {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Text that a step's description, metadata or output must contain, in any case.
    pub text: Option<String>,
    pub only_failed: bool,
    /// The [`Timeline::next_page`] of the page before.
    pub page: Option<String>,
}

/// A commit that an operation brought, or the operation itself.
pub struct Moment {
    pub operation: Arc<Operation>,
    pub updates: Arc<[RefUpdate]>,
    pub step: Option<Step>,
}

pub struct Step {
    pub id: CommitId,
    /// With its details.
    pub commit: Commit,
    pub role: Role,
    /// No branch, tag or workspace leads to it.
    pub is_abandoned: bool,
}

pub struct Timeline<'a> {
    store: &'a Store,
    task: &'a Task,
    repo: &'a str,
    query: &'a TimelineQuery,
    text: Option<String>,
    born: u64,
    /// The operation that is being read, and how many of its moments have been.
    at: (u64, usize),
    current: Option<Arrivals>,
    alive: Ancestry<'a>,
}

/// One operation's moments. A pull may bring a whole history, which is read only as far as asked.
struct Arrivals {
    operation: Arc<Operation>,
    updates: Arc<[RefUpdate]>,
    is_event: bool,
    unread: HashMap<CommitId, Member>,
    frontier: BTreeMap<(Timestamp, u64, CommitId), (Commit, Role)>,
}

/// The commits that `operation` gave to `repo`.
pub(super) fn arrivals(operation: &Operation, repo: &str) -> Result<HashMap<CommitId, Member>> {
    let mut found = HashMap::new();
    for change in operation.changes.iter().filter(|change| change.table == COMMITS.name) {
        if let (None, Some(new)) = (&change.old, &change.new)
            && let Some((id, _)) = split_member_key(&change.key).filter(|(_, of)| of == repo)
        {
            found.insert(id, COMMITS.decode(new)?);
        }
    }
    Ok(found)
}

/// The operations of `repo`, newest first.
pub(super) fn operations<'a>(
    store: &'a Store,
    task: &'a Task,
    repo: &'a str,
) -> Result<impl Iterator<Item = Result<Operation>> + 'a> {
    let numbers = (store.repo(task, repo)?.born..=store.records().newest()).rev();
    Ok(numbers.filter_map(move |number| operation(store, task, repo, number).transpose()))
}

fn operation(store: &Store, task: &Task, repo: &str, number: u64) -> Result<Option<Operation>> {
    task.check()?;
    let found = store.records().operation(number)?.map(|logged| logged.operation);
    Ok(found.filter(|operation| operation.intent.repo.as_deref() == Some(repo)))
}

/// When commits came to `repo`, and the bytes that they added to the store. Oldest first.
pub fn growth(store: &Store, task: &Task, repo: &str) -> Result<Vec<(Timestamp, u64, u64)>> {
    let mut steps = Vec::new();
    for operation in operations(store, task, repo)? {
        let operation = operation?;
        let new = arrivals(&operation, repo)?;
        let bytes = new.values().map(|member| member.added.stored_bytes).sum();
        steps.extend((!new.is_empty()).then_some((operation.time, new.len() as u64, bytes)));
    }
    steps.reverse();
    Ok(steps)
}

/// Whether the commit is that of a command or a tool call that failed.
pub fn has_failed(commit: &Commit) -> bool {
    let value = |key| commit.metadata.get(key).map(String::as_str);
    value("exit_code").is_some_and(|code| code != "0") || value("failed") == Some("true")
}

impl Arrivals {
    fn new(store: &Store, operation: Operation, repo: &str) -> Result<Self> {
        let (updates, unread) = (operation.ref_updates()?, arrivals(&operation, repo)?);
        let tips = Vec::from_iter(updates.iter().filter_map(|update| update.new));
        let is_plain_commit = unread.len() == 1
            && tips.iter().any(|tip| unread.contains_key(tip))
            && !matches!(operation.intent.command.as_str(), "pull" | "import");
        let mut arrivals = Self {
            is_event: !is_plain_commit
                && (!updates.is_empty() || operation.intent.files_before.is_some())
                && operation.intent.command != "init",
            operation: Arc::new(operation),
            updates: updates.into(),
            unread,
            frontier: BTreeMap::new(),
        };
        arrivals.reach(store, &tips).map(|()| arrivals)
    }

    fn reach(&mut self, store: &Store, ids: &[CommitId]) -> Result<()> {
        for &id in ids {
            let Some(Member { role, .. }) = self.unread.remove(&id) else { continue };
            match store.read_commit(id) {
                Err(error) if error.fault::<Thinned>().is_some() => {}
                Ok(_) if role == Role::Base => {}
                commit => self.frontier.extend(
                    unless_damaged(commit)?.map(|it| ((it.time, it.generation, id), (it, role))),
                ),
            }
        }
        Ok(())
    }

    fn next(&mut self, store: &Store) -> Result<Option<Moment>> {
        let mut step = None;
        if !std::mem::take(&mut self.is_event) {
            if self.frontier.is_empty() {
                self.reach(store, &Vec::from_iter(self.unread.keys().copied()))?;
            }
            let Some(((_, _, id), (commit, role))) = self.frontier.pop_last() else {
                return Ok(None);
            };
            self.reach(store, &commit.parents)?;
            step = Some(Step { id, commit, role, is_abandoned: false });
        }
        let (operation, updates) = (Arc::clone(&self.operation), Arc::clone(&self.updates));
        Ok(Some(Moment { operation, updates, step }))
    }
}

impl Moment {
    pub fn time(&self) -> Timestamp {
        self.step.as_ref().map_or(self.operation.time, |step| step.commit.time)
    }
}

impl<'a> Timeline<'a> {
    pub fn new(
        store: &'a Store,
        task: &'a Task,
        repo: &'a str,
        query: &'a TimelineQuery,
    ) -> Result<Self> {
        let (born, newest) = (store.repo(task, repo)?.born, store.records().newest());
        let parse = |page: &String| {
            let at = page.split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
            at.filter(|(number, _)| *number <= newest).ok_or_else(|| {
                Error::invalid("page token", page, "it is not one that this query gave")
            })
        };
        let at = query.page.as_ref().map_or(Ok((newest, 0)), parse)?;
        let text = query.text.as_deref().map(str::to_lowercase);
        let alive = Ancestry::of_repo(store, task, repo)?;
        Ok(Self { store, task, repo, query, text, born, at, current: None, alive })
    }

    pub fn next_moment(&mut self) -> Result<Option<Moment>> {
        while let Some(mut moment) = self.advance()? {
            if let Some(step) = &mut moment.step {
                step.commit = self.store.detailed(step.id, step.commit.clone())?;
            }
            if !self.selects(&moment)? {
                continue;
            }
            if let Some(step) = moment.step.as_mut().filter(|step| step.role == Role::Normal) {
                step.is_abandoned = !self.alive.has_commit(step.id, &step.commit)?;
            }
            return Ok(Some(moment));
        }
        Ok(None)
    }

    pub fn next_page(&self) -> Option<String> {
        (self.at.0 >= self.born).then(|| format!("{}.{}", self.at.0, self.at.1))
    }

    fn advance(&mut self) -> Result<Option<Moment>> {
        let Self { store, task, repo, .. } = *self;
        while self.at.0 >= self.born.max(1) {
            if self.current.is_none()
                && let Some(operation) = operation(store, task, repo, self.at.0)?
            {
                if self.query.since.is_some_and(|since| operation.time < since) {
                    break;
                }
                let current = self.current.insert(Arrivals::new(store, operation, repo)?);
                for _ in 0..self.at.1 {
                    let Some(_given_before) = current.next(store)? else { break };
                }
            }
            task.check()?;
            if let Some(moment) = self.current.as_mut().map_or(Ok(None), |it| it.next(store))? {
                self.at.1 += 1;
                return Ok(Some(moment));
            }
            (self.at, self.current) = ((self.at.0 - 1, 0), None);
        }
        self.at = (0, 0);
        Ok(None)
    }

    fn selects(&self, moment: &Moment) -> Result<bool> {
        let TimelineQuery { since, until, only_failed, .. } = *self.query;
        if since.is_some_and(|since| moment.time() < since)
            || until.is_some_and(|until| moment.time() > until)
            || (only_failed && !moment.step.iter().any(|step| has_failed(&step.commit)))
        {
            return Ok(false);
        }
        let Some(text) = &self.text else { return Ok(true) };
        let has = |words: &[u8]| words.to_lowercase().contains_str(text);
        let Some(Step { id, commit, .. }) = &moment.step else {
            let intent = &moment.operation.intent;
            return Ok(has(format!("{} {}", intent.command, intent.description).as_bytes()));
        };
        let values = commit.metadata.iter().filter(|(key, _)| !key.starts_with("sbx."));
        let mut words = values.map(|(_, value)| value).chain([&commit.message, &commit.author]);
        if id.to_string().starts_with(text) || words.any(|words| has(words.as_bytes())) {
            return Ok(true);
        }
        let kept = commit.attachments.map(|_| self.store.contents(*id)).transpose()?.flatten();
        let output = kept.map_or(Ok(None), |kept| self.store.output_of(&kept));
        Ok(unless_damaged(output)?.flatten().is_some_and(|output| has(&output)))
    }
}

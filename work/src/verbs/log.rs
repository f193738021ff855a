//! Walking history, newest first.

mod condition;

use std::collections::{BTreeMap, HashSet};
use std::vec;

use sbx_store::content::PathFilter;
use sbx_store::history::{Context, RefKind, Role, SAVED};
use sbx_store::objects::{Commit, CommitId, Timestamp};
use sbx_store::storage::{Lookup, key};
use sbx_store::{Error, Result, Store, Task};

use self::condition::Condition;
use super::timeline;
use crate::audit;
use crate::audit::{Summaries, Summary};

#[derive(Clone, Debug, Default)]
pub struct LogQuery {
    /// Where to start. `^A` leaves out the history of A, `A..B` is `^A` and `B`, and `A...B` is
    /// what only one of them has.
    pub revisions: Vec<String>,
    /// Start from every branch and tag.
    pub all: bool,
    /// The same, and from every commit that they have left behind.
    pub abandoned: bool,
    /// List the repo's safety commits instead.
    pub saved: bool,
    /// Follow only the first parent of a merge.
    pub first_parent: bool,
    /// Only merges, or only others.
    pub merges: Option<bool>,
    /// Metadata or annotations that a commit must have.
    pub labels: BTreeMap<String, String>,
    /// Others that it must meet, such as `exit!=0`.
    pub conditions: Vec<String>,
    /// Paths of which it must have changed one, against its first parent. They may lead into disks.
    pub paths: PathFilter,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Text that its author must contain.
    pub author: Option<String>,
    /// Text that its message must contain, in any case.
    pub text: Option<String>,
    /// The [`LogPage::next_page`] of the page before.
    pub page: Option<String>,
}

/// Reads commits only as they are asked for, so that its caller decides where it ends.
pub struct LogPage<'a> {
    pub repo: String,
    store: &'a Store,
    task: &'a Task,
    query: &'a LogQuery,
    conditions: Vec<Condition>,
    order: Order<'a>,
    /// For a query that includes abandoned commits.
    alive: Option<Ancestry<'a>>,
}

enum Order<'a> {
    History(Box<Walk<'a>>),
    /// Each with its key in the repo's list.
    Saved(vec::IntoIter<(Vec<u8>, CommitId)>),
}

struct Walk<'a> {
    summaries: Summaries<'a>,
    seen: HashSet<CommitId>,
    frontier: BTreeMap<(Timestamp, u64, CommitId), Summary>,
    since: Option<Timestamp>,
    first_parent: bool,
    /// A commit is left out if all in one group have it.
    left_out: Vec<Vec<Ancestry<'a>>>,
}

/// A commit and its ancestors, read only as far back as they are asked about.
pub(super) struct Ancestry<'a> {
    summaries: Summaries<'a>,
    found: HashSet<CommitId>,
    /// The parents of those that were found last, by their child's generation.
    frontier: BTreeMap<(u64, CommitId), Vec<CommitId>>,
}

pub fn log<'a>(
    store: &'a Store,
    task: &'a Task,
    context: &Context,
    query: &'a LogQuery,
) -> Result<LogPage<'a>> {
    let labels = query.labels.iter().map(|(key, value)| Ok(Condition::equal(key, value)));
    let conditions: Vec<_> =
        labels.chain(query.conditions.iter().map(|text| text.parse())).collect::<Result<_>>()?;
    let (repo, order) = if query.saved {
        let repo = context.repo()?;
        (repo.to_owned(), Order::Saved(saved(store, task, repo, query)?.into_iter()))
    } else {
        let skips = !conditions.is_empty()
            || !query.paths.roots().is_empty()
            || query.author.is_some()
            || query.until.is_some();
        let (repo, walk) = Walk::start(store, task, context, query, skips)?;
        (repo, Order::History(Box::new(walk)))
    };
    let alive = query.abandoned.then(|| Ancestry::of_repo(store, task, &repo)).transpose()?;
    Ok(LogPage { repo, store, task, query, conditions, order, alive })
}

impl LogPage<'_> {
    /// With its details.
    pub fn next_commit(&mut self) -> Result<Option<(CommitId, Commit)>> {
        loop {
            self.task.check()?;
            let next = match &mut self.order {
                Order::History(walk) => walk.next()?,
                Order::Saved(saved) => match saved.next() {
                    Some((_, id)) => Some((id, Summary::of(self.store.read_commit(id)?))),
                    None => None,
                },
            };
            let Some((id, summary)) = next else { return Ok(None) };
            if let Some(commit) = self.select(id, &summary)? {
                return Ok(Some((id, commit)));
            }
        }
    }

    pub fn is_abandoned(&mut self, id: CommitId, commit: &Commit) -> Result<bool> {
        self.alive.as_mut().map_or(Ok(false), |alive| Ok(!alive.has_commit(id, commit)?))
    }

    /// Where a page that ends here is followed by another.
    pub fn next_page(&self) -> Option<String> {
        match &self.order {
            Order::History(walk) => {
                let ids = Vec::from_iter(walk.frontier.keys().map(|(_, _, id)| id.to_string()));
                (!ids.is_empty()).then(|| ids.join(","))
            }
            Order::Saved(saved) => saved.as_slice().first().map(|(key, _)| hex::encode(key)),
        }
    }

    /// The commit, if it passes the filters. It is read only once its summary cannot rule it out.
    fn select(&self, id: CommitId, summary: &Summary) -> Result<Option<Commit>> {
        let Self { store, task, query, .. } = *self;
        if query.since.is_some_and(|since| summary.time < since)
            || query.until.is_some_and(|until| summary.time > until)
            || query.merges.is_some_and(|merges| merges != (summary.parents.len() > 1))
            || query.author.as_ref().is_some_and(|author| !summary.author.contains(author))
        {
            return Ok(None);
        }
        let notes = match self.conditions.is_empty() {
            true => BTreeMap::new(),
            false => store.annotations(&self.repo, id)?,
        };
        let may_be_met = |it: &Condition| {
            notes.contains_key(&it.key)
                || summary.has_attachments
                || it.only_value().is_none_or(|value| summary.may_have_label(&it.key, value))
        };
        if !self.conditions.iter().all(may_be_met)
            || !audit::changed_path(store, task, id, summary, &query.paths)?
        {
            return Ok(None);
        }
        let commit = store.detailed(id, store.read_commit(id)?)?;
        let is_met = |it: &Condition| {
            notes
                .get(&it.key)
                .or(commit.metadata.get(&it.key))
                .is_some_and(|value| it.is_met_by(value))
        };
        let says = |text: &String| commit.message.to_lowercase().contains(&text.to_lowercase());
        Ok((self.conditions.iter().all(is_met) && query.text.iter().all(says)).then_some(commit))
    }
}

impl<'a> Walk<'a> {
    /// One that `skips` commits goes by their summaries.
    fn start(
        store: &'a Store,
        task: &'a Task,
        context: &Context,
        query: &LogQuery,
        skips: bool,
    ) -> Result<(String, Self)> {
        let ancestry = |revision| {
            let mut ancestry = Ancestry::new(store, task);
            ancestry.add(store.resolve(task, context, revision)?.id).map(|()| ancestry)
        };
        let (mut left_out, mut tips) = (Vec::new(), Vec::new());
        for revision in &query.revisions {
            if let Some((one, other)) = revision.split_once("...") {
                left_out.push(vec![ancestry(one)?, ancestry(other)?]);
                tips.extend([other, one]);
            } else if let Some((from, to)) = revision.split_once("..") {
                left_out.push(vec![ancestry(from)?]);
                tips.push(to);
            } else if let Some(from) = revision.strip_prefix('^').filter(|from| !from.is_empty()) {
                left_out.push(vec![ancestry(from)?]);
            } else {
                tips.push(revision);
            }
        }
        let (first, others) = tips.split_first().unwrap_or((&"", &[]));
        let (repo, mut ids) = starts(store, task, context, first, query.all || query.abandoned)?;
        for other in others {
            ids.push(store.resolve(task, context, other)?.id);
        }
        if query.abandoned && query.page.is_none() {
            ids.extend(former_tips(store, task, &repo, query.since)?);
        } else if let Some(page) = &query.page {
            let member = |id: &str| {
                id.parse().ok().filter(|id| {
                    Store::member(store.records(), &repo, *id).is_ok_and(|found| found.is_some())
                })
            };
            ids =
                page.split(',').map(member).collect::<Option<_>>().ok_or_else(|| bad_page(page))?;
        }
        let summaries = Summaries::new(store, task, skips);
        let (seen, frontier) = Default::default();
        let mut walk = Self {
            summaries,
            seen,
            frontier,
            since: query.since,
            first_parent: query.first_parent,
            left_out,
        };
        walk.reach(&ids).map(|()| (repo, walk))
    }

    fn reach(&mut self, ids: &[CommitId]) -> Result<()> {
        for &id in ids.iter().filter(|id| self.seen.insert(**id)) {
            let summary = self.summaries.take(id)?;
            let mut is_left_out = false;
            for group in &mut self.left_out {
                let has = |it: &mut Ancestry| it.has(id, summary.generation);
                is_left_out |=
                    !group.iter_mut().map(has).collect::<Result<Vec<_>>>()?.contains(&false);
            }
            if self.since.is_none_or(|since| summary.time >= since) && !is_left_out {
                self.frontier.insert((summary.time, summary.generation, id), summary);
            }
        }
        Ok(())
    }

    fn next(&mut self) -> Result<Option<(CommitId, Summary)>> {
        let Some(((_, _, id), summary)) = self.frontier.pop_last() else { return Ok(None) };
        let followed = if self.first_parent { 1 } else { usize::MAX }.min(summary.parents.len());
        self.reach(&summary.parents[..followed]).map(|()| Some((id, summary)))
    }
}

impl<'a> Ancestry<'a> {
    fn new(store: &'a Store, task: &'a Task) -> Self {
        let (found, frontier) = Default::default();
        Self { summaries: Summaries::new(store, task, true), found, frontier }
    }

    /// All that the repo's branches, tags and workspaces lead to.
    pub fn of_repo(store: &'a Store, task: &'a Task, repo: &str) -> Result<Self> {
        let mut ancestry = Self::new(store, task);
        let heads = store.workspaces(task, Some(repo))?.into_iter().map(|it| it.head);
        let mut tips =
            Vec::from_iter(heads.flat_map(|head| head.commit.into_iter().chain(head.merging)));
        tips.extend(starts(store, task, &Context::of_branch(repo, ""), "", true)?.1);
        tips.into_iter().try_for_each(|tip| ancestry.add(tip)).map(|()| ancestry)
    }

    /// Asked of children before their parents, it reads little more than those.
    pub fn has_commit(&mut self, id: CommitId, commit: &Commit) -> Result<bool> {
        let is_found = self.found.contains(&id) || self.has(id, commit.generation)?;
        commit.parents.iter().filter(|_| is_found).try_for_each(|parent| self.add(*parent))?;
        Ok(is_found)
    }

    fn add(&mut self, id: CommitId) -> Result<()> {
        if self.found.insert(id) {
            let summary = self.summaries.take(id)?;
            self.frontier.insert((summary.generation, id), summary.parents);
        }
        Ok(())
    }

    fn has(&mut self, id: CommitId, generation: u64) -> Result<bool> {
        while let Some(newest) = self.frontier.last_entry().filter(|it| it.key().0 > generation) {
            newest.remove().into_iter().try_for_each(|parent| self.add(parent))?;
        }
        Ok(self.found.contains(&id))
    }
}

fn starts(
    store: &Store,
    task: &Task,
    context: &Context,
    revision: &str,
    all: bool,
) -> Result<(String, Vec<CommitId>)> {
    let is_unborn =
        context.workspace.as_ref().is_some_and(|workspace| workspace.head.commit.is_none());
    if !(all || (is_unborn && revision.is_empty())) {
        return store.resolve(task, context, revision).map(|found| (found.repo, vec![found.id]));
    }
    let repo = context.repo()?;
    store.repo(task, repo)?;
    let mut starts: Vec<_> =
        context.workspace.iter().filter_map(|workspace| workspace.head.commit).collect();
    for kind in [RefKind::Branch, RefKind::Tag].into_iter().filter(|_| all) {
        starts.extend(store.refs(repo, kind, "", "", usize::MAX)?.into_iter().map(|(_, id)| id));
    }
    Ok((repo.to_owned(), starts))
}

/// Where the repo's refs and workspaces have been since then, as far as it still has those commits.
fn former_tips(
    store: &Store,
    task: &Task,
    repo: &str,
    since: Option<Timestamp>,
) -> Result<Vec<CommitId>> {
    let mut tips = HashSet::new();
    for operation in timeline::operations(store, task, repo)? {
        let operation = operation?;
        if since.is_some_and(|since| operation.time < since) {
            break;
        }
        // A commit leaves behind only its own parent.
        if operation.intent.command != "commit" {
            tips.extend(operation.ref_updates()?.into_iter().filter_map(|update| update.old));
        }
    }
    let mut kept = Vec::new();
    for id in tips {
        let member = Store::member(store.records(), repo, id)?;
        kept.extend(member.filter(|member| member.role == Role::Normal).map(|_| id));
    }
    Ok(kept)
}

fn saved(
    store: &Store,
    task: &Task,
    repo: &str,
    query: &LogQuery,
) -> Result<Vec<(Vec<u8>, CommitId)>> {
    store.repo(task, repo)?;
    let prefix = key(&[repo.as_bytes(), b""]);
    let start = query
        .page
        .as_ref()
        .map_or(Ok(Vec::new()), |page| hex::decode(page).map_err(|_| bad_page(page)))?;
    let rest =
        store.records().page(&SAVED, &prefix, &[&prefix[..], &start].concat(), usize::MAX)?;
    Ok(rest.into_iter().map(|(key, id)| (key[prefix.len()..].to_vec(), id)).collect())
}

fn bad_page(token: &str) -> Error {
    Error::invalid("page token", token, "it is not one that this query gave")
}

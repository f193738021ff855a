//! Walking history, newest first.

use std::collections::{BTreeMap, HashSet};

use bstr::BString;
use sbx_store::history::{Context, RefKind, SAVED};
use sbx_store::objects::{Commit, CommitId, Timestamp};
use sbx_store::storage::{Lookup, key};
use sbx_store::{Error, Result, Store, Task};

use crate::audit;
use crate::audit::{Summaries, Summary};

#[derive(Clone, Debug, Default)]
pub struct LogQuery {
    pub revision: String,
    /// Start from every branch and tag.
    pub all: bool,
    /// List the repo's safety commits instead.
    pub saved: bool,
    /// Metadata or annotations that a commit must have.
    pub labels: BTreeMap<String, String>,
    /// Paths of which it must have changed one, against its first parent. They may lead into disks.
    pub paths: Vec<BString>,
    pub since: Option<Timestamp>,
    /// Text that its author must contain.
    pub author: Option<String>,
    pub limit: usize,
    /// The [`LogPage::next`] of the page before.
    pub page: Option<String>,
}

#[derive(Debug, Default)]
pub struct LogPage {
    pub repo: String,
    pub commits: Vec<(CommitId, Commit)>,
    pub next: Option<String>,
}

pub fn log(store: &Store, task: &Task, context: &Context, query: &LogQuery) -> Result<LogPage> {
    if query.saved {
        return saved_log(store, task, context.repo()?, query);
    }
    let (repo, mut starts) = log_starts(store, task, context, query)?;
    if let Some(page) = &query.page {
        let member = |id: &str| {
            id.parse().ok().filter(|id| {
                Store::member(store.records(), &repo, *id).is_ok_and(|found| found.is_some())
            })
        };
        starts =
            page.split(',').map(member).collect::<Option<_>>().ok_or_else(|| bad_page(page))?;
    }
    let mut summaries = Summaries::new(store, task, query.has_filters());
    let mut seen = HashSet::new();
    let mut frontier = BTreeMap::new();
    let mut page = LogPage { repo, ..LogPage::default() };
    loop {
        for id in starts.drain(..).filter(|id| seen.insert(*id)) {
            let summary = summaries.take(id)?;
            if query.since.is_none_or(|since| summary.time >= since) {
                frontier.insert((summary.time, summary.generation, id), summary);
            }
        }
        if page.commits.len() >= query.limit && !frontier.is_empty() {
            page.next = Some(
                frontier.keys().map(|(_, _, id)| id.to_string()).collect::<Vec<_>>().join(","),
            );
            return Ok(page);
        }
        let Some(((_, _, id), summary)) = frontier.pop_last() else { return Ok(page) };
        task.check()?;
        starts.extend(&summary.parents);
        page.commits.extend(log_select(store, task, &page.repo, id, &summary, query)?);
    }
}

fn log_starts(
    store: &Store,
    task: &Task,
    context: &Context,
    query: &LogQuery,
) -> Result<(String, Vec<CommitId>)> {
    let is_unborn =
        context.workspace.as_ref().is_some_and(|workspace| workspace.head.commit.is_none());
    if !(query.all || (is_unborn && query.revision.is_empty())) {
        return store
            .resolve(task, context, &query.revision)
            .map(|resolved| (resolved.repo, vec![resolved.id]));
    }
    let repo = context.repo()?;
    store.repo(task, repo)?;
    let mut starts: Vec<_> =
        context.workspace.iter().filter_map(|workspace| workspace.head.commit).collect();
    for kind in [RefKind::Branch, RefKind::Tag].into_iter().filter(|_| query.all) {
        starts.extend(store.refs(repo, kind, "", "", usize::MAX)?.into_iter().map(|(_, id)| id));
    }
    Ok((repo.to_owned(), starts))
}

fn saved_log(store: &Store, task: &Task, repo: &str, query: &LogQuery) -> Result<LogPage> {
    store.repo(task, repo)?;
    let prefix = key(&[repo.as_bytes(), b""]);
    let start = query
        .page
        .as_ref()
        .map_or(Ok(Vec::new()), |page| hex::decode(page).map_err(|_| bad_page(page)))?;
    let mut page = LogPage { repo: repo.to_owned(), ..LogPage::default() };
    for (key, id) in
        store.records().page(&SAVED, &prefix, &[&prefix[..], &start].concat(), usize::MAX)?
    {
        if page.commits.len() >= query.limit {
            page.next = Some(hex::encode(&key[prefix.len()..]));
            break;
        }
        let summary = Summary::of(store.read_commit(id)?);
        if query.since.is_none_or(|since| summary.time >= since) {
            page.commits.extend(log_select(store, task, repo, id, &summary, query)?);
        }
    }
    Ok(page)
}

/// The commit, if it passes the filters. It is read only once its summary cannot rule it out.
fn log_select(
    store: &Store,
    task: &Task,
    repo: &str,
    id: CommitId,
    summary: &Summary,
    query: &LogQuery,
) -> Result<Option<(CommitId, Commit)>> {
    if query.author.as_ref().is_some_and(|author| !summary.author.contains(author)) {
        return Ok(None);
    }
    if !query.labels.is_empty() {
        let notes = store.annotations(repo, id)?;
        for (key, value) in &query.labels {
            let has_label = match notes.get(key) {
                Some(note) => note == value,
                None => {
                    summary.may_have_label(key, value)
                        && store.read_commit(id)?.metadata.get(key) == Some(value)
                }
            };
            if !has_label {
                return Ok(None);
            }
        }
    }
    let mut is_selected = query.paths.is_empty();
    for path in &query.paths {
        is_selected = is_selected || audit::changed_path(store, task, id, summary, path)?;
    }
    is_selected.then(|| Ok((id, store.read_commit(id)?))).transpose()
}

impl LogQuery {
    fn has_filters(&self) -> bool {
        self.author.is_some() || !self.labels.is_empty() || !self.paths.is_empty()
    }
}

fn bad_page(token: &str) -> Error {
    Error::invalid("page token", token, "it is not one that this query gave")
}

//! `Log`, `Show`, `Resolve` and `Annotate`.

use std::collections::HashMap;

use sbx_proto::{
    self as proto, AnnotateReply, AnnotateRequest, LogReply, LogRequest, ResolveReply,
    ResolveRequest, ShowReply, ShowRequest,
};
use sbx_store::Store;
use sbx_store::content::PathFilter;
use sbx_store::history::{Context, RefKind, parse_time};
use sbx_store::objects::{Commit, CommitId};

use sbx_work::verbs;
use sbx_work::verbs::LogQuery;

use super::convert;
use super::place::{self, given};
use crate::Result;
use crate::call::Call;
use crate::paging::Page;
use crate::service::Service;

/// Each that is left out is asked about every commit.
const MAX_REVISIONS: usize = 1000;

/// Metadata that sbx keeps for itself starts so.
const OWN_KEYS: &str = "sbx.";

pub(super) fn log(service: &Service, call: &Call, mut request: LogRequest) -> Result<LogReply> {
    let context = place::context(service, call, &request.scope)?;
    place::look_inside(service, call, &context, &request.rev, &mut request.paths)?;
    let query = query(&context, &request)?;
    let mut found = verbs::log(&service.store, &call.task, &context, &query)?;
    let repo = found.repo.clone();
    let describer = Describer::new(&service.store, &repo)?;
    let mut page = Page::new(request.page_size, "")?;
    let mut to_skip = if request.page_token.is_empty() { request.skip } else { 0 };
    while to_skip > 0 && found.next_commit()?.is_some() {
        to_skip -= 1;
    }
    while !page.is_full()
        && let Some((id, commit)) = found.next_commit()?
    {
        let abandoned = found.is_abandoned(id, &commit)?;
        page.push(&[], proto::Commit { abandoned, ..describer.commit(id, &commit)? });
    }
    Ok(LogReply {
        commits: page.items,
        next_page_token: found.next_page().unwrap_or_default(),
        ..LogReply::default()
    })
}

/// The paths after `--`.
pub(super) fn path_filter(context: &Context, typed: &[Vec<u8>]) -> Result<PathFilter> {
    let paths = typed.iter().map(|path| context.tree_path(path)).collect::<Result<_, _>>()?;
    Ok(PathFilter::new(&context.subdir, paths)?)
}

fn query(context: &Context, request: &LogRequest) -> Result<LogQuery> {
    if request.more_revs.len() >= MAX_REVISIONS {
        return Err(sbx_store::Error::limit("the number of revisions", MAX_REVISIONS).into());
    }
    Ok(LogQuery {
        revisions: [&request.rev].into_iter().chain(&request.more_revs).cloned().collect(),
        all: request.all,
        abandoned: request.abandoned,
        saved: request.saved,
        first_parent: request.first_parent,
        merges: request.merges,
        labels: request.r#where.clone(),
        conditions: request.conditions.clone(),
        paths: path_filter(context, &request.paths)?,
        since: given(&request.since).map(parse_time).transpose()?,
        until: given(&request.until).map(parse_time).transpose()?,
        author: given(&request.author).map(str::to_owned),
        text: given(&request.grep).map(str::to_owned),
        page: given(&request.page_token).map(str::to_owned),
    })
}

pub(super) fn show(service: &Service, call: &Call, request: ShowRequest) -> Result<ShowReply> {
    let (store, context) = (&*service.store, place::context(service, call, &request.scope)?);
    let resolved = store.resolve(&call.task, &context, &request.rev)?;
    let commit = store.detailed(resolved.id, store.read_commit(resolved.id)?)?;
    let member = Store::member(store.records(), &resolved.repo, resolved.id)?;
    let mut reply = ShowReply {
        commit: Some(Describer::new(store, &resolved.repo)?.commit(resolved.id, &commit)?),
        stats: member.map(|member| convert::stats(call, member.added)),
        ..ShowReply::default()
    };
    let parent = commit.parents.first().copied();
    for id in parent.into_iter().chain([resolved.id]) {
        if store.is_thinned(id)? {
            return Ok(reply);
        }
    }
    let (old, new) = (parent.map(|id| store.hold(id)).transpose()?, store.hold(resolved.id)?);
    let old = old.as_ref().map(|old| &old.tree);
    let changes = verbs::Described::between(store.objects().as_ref(), old, &new.tree)?;
    reply.generated_count = convert::generated_count(&changes);
    (reply.changes, reply.truncated) = convert::changes(&changes, request.max_changes);
    Ok(reply)
}

pub(super) fn resolve(
    service: &Service,
    call: &Call,
    request: ResolveRequest,
) -> Result<ResolveReply> {
    let context = place::context(service, call, &request.scope)?;
    let resolved = service.store.resolve(&call.task, &context, &request.rev)?;
    Ok(ResolveReply { id: convert::id(resolved.id), repo: resolved.repo })
}

pub(super) fn annotate(
    service: &Service,
    call: &Call,
    request: AnnotateRequest,
) -> Result<AnnotateReply> {
    let context = place::context(service, call, &request.scope)?;
    let (id, annotations) =
        verbs::annotate(&service.store, &call.task, &context, &request.rev, &request.annotations)?;
    Ok(AnnotateReply { id: convert::id(id), annotations })
}

/// Describes commits of one repo, with the refs that point at them.
pub(crate) struct Describer<'a> {
    store: &'a Store,
    repo: &'a str,
    branches: HashMap<CommitId, Vec<String>>,
    tags: HashMap<CommitId, Vec<String>>,
}

impl<'a> Describer<'a> {
    pub fn new(store: &'a Store, repo: &'a str) -> Result<Self> {
        let by_commit = |kind| -> Result<_> {
            let mut names: HashMap<_, Vec<_>> = HashMap::new();
            for (name, id) in store.refs(repo, kind, "", "", usize::MAX)? {
                names.entry(id).or_default().push(name);
            }
            Ok(names)
        };
        Ok(Self {
            store,
            repo,
            branches: by_commit(RefKind::Branch)?,
            tags: by_commit(RefKind::Tag)?,
        })
    }

    pub fn commit(&self, id: CommitId, commit: &Commit) -> Result<proto::Commit> {
        Ok(proto::Commit {
            id: convert::id(id),
            tree: commit.tree.root.to_string(),
            parents: commit.parents.iter().copied().map(convert::id).collect(),
            time: convert::time(commit.time),
            author: commit.author.clone(),
            message: commit.message.clone(),
            metadata: commit
                .metadata
                .clone()
                .into_iter()
                .filter(|(key, _)| !key.starts_with(OWN_KEYS))
                .collect(),
            annotations: self.store.annotations(self.repo, id)?,
            machine: commit.machine.clone().unwrap_or_default(),
            branches: self.branches.get(&id).cloned().unwrap_or_default(),
            tags: self.tags.get(&id).cloned().unwrap_or_default(),
            changing: commit.unsettled.iter().map(|path| path.to_vec()).collect(),
            thinned: self.store.is_thinned(id)?,
            abandoned: false,
        })
    }
}

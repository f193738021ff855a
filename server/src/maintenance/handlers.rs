use sbx_proto::{
    GcReply, GcRequest, PruneReply, PruneRequest, PurgeReply, PurgeRequest, PurgedPath,
    RepairReply, RepairRequest,
};
use sbx_store::history::parse_duration;
use sbx_store::maintenance::{
    Found, GcOptions, Policy, PruneOptions, Pruned, PurgeOptions, Purged,
};
use sbx_store::objects::CommitId;

use crate::Result;
use crate::call::Call;
use crate::handlers::admin;
use crate::handlers::place::{self, given};
use crate::service::Service;

/// Keeps a reply small enough for one message.
const MAX_LISTED: usize = 10_000;

fn listed(ids: &[CommitId]) -> Vec<String> {
    ids.iter().take(MAX_LISTED).map(CommitId::to_string).collect()
}

pub(super) fn prune(service: &Service, call: &Call, request: PruneRequest) -> Result<PruneReply> {
    prune_with(service, call, request, |repo, options| {
        service.store.prune(&call.task, repo, options)
    })
}

pub(crate) fn prune_with(
    service: &Service,
    call: &Call,
    request: PruneRequest,
    prune: impl FnOnce(&str, &PruneOptions) -> sbx_store::Result<Pruned>,
) -> Result<PruneReply> {
    let context = place::context(service, call, &request.scope)?;
    let options = PruneOptions {
        policy: Policy {
            keep_last: request.keep_last,
            keep_within: given(&request.keep_within).map(parse_duration).transpose()?,
            keep_hourly: request.keep_hourly,
            keep_daily: request.keep_daily,
            memory_only: request.memory_only,
        },
        branch: request.scope.map(|scope| scope.branch).filter(|branch| !branch.is_empty()),
        dry_run: request.dry_run,
    };
    let repo = context.repo()?;
    let pruned = prune(repo, &options)?;
    Ok(PruneReply {
        repo: repo.to_owned(),
        thinned: listed(&pruned.thinned),
        thinned_count: pruned.thinned.len() as u64,
        kept_count: pruned.kept,
        shared_count: pruned.shared,
        warnings: Vec::new(),
    })
}

pub(super) fn gc(service: &Service, call: &Call, request: GcRequest) -> Result<GcReply> {
    let GcRequest { now, dry_run, compact } = request;
    let collected = service.store.gc(&call.task, GcOptions { now, dry_run, compact })?;
    Ok(GcReply {
        dropped_commits: collected.commits,
        freed_bytes: collected.freed_bytes,
        removed_packs: collected.removed_packs,
        written_packs: collected.written_packs,
        written_bytes: collected.written_bytes,
        warnings: Vec::new(),
    })
}

pub(super) fn purge(service: &Service, call: &Call, request: PurgeRequest) -> Result<PurgeReply> {
    purge_with(service, call, request, |repo, path, options| {
        service.store.purge(&call.task, repo, path, options)
    })
}

pub(crate) fn purge_with(
    service: &Service,
    call: &Call,
    mut request: PurgeRequest,
    purge: impl FnOnce(&str, &[u8], &PurgeOptions) -> sbx_store::Result<Purged>,
) -> Result<PurgeReply> {
    let (store, context) = (&service.store, place::context(service, call, &request.scope)?);
    let resolved =
        given(&request.rev).map(|rev| store.resolve(&call.task, &context, rev)).transpose()?;
    place::look_inside(
        service,
        call,
        &context,
        &request.rev,
        std::slice::from_mut(&mut request.path),
    )?;
    let (repo, path) = match &resolved {
        Some(resolved) => (resolved.repo.as_str(), request.path.as_slice().into()),
        None => (context.repo()?, context.tree_path(&request.path)?),
    };
    let options = PurgeOptions {
        commit: resolved.as_ref().map(|resolved| resolved.id),
        steps: request.steps,
        dry_run: !request.confirm,
    };
    if request.steps && !request.path.is_empty() {
        return Err(crate::Error::invalid("give a path or steps, not both"));
    }
    let purged = purge(repo, &path, &options)?;
    if request.steps && request.confirm {
        sbx_work::agents::forget_prompts(store)?;
    } else if request.confirm {
        crate::grpc::forget_replies(store)?;
    }
    let describe = |Found { repo, path, commits }| PurgedPath { repo, path: path.into(), commits };
    Ok(PurgeReply {
        purged: request.confirm,
        versions: purged.versions,
        commits: listed(&purged.commits),
        commit_count: purged.commits.len() as u64,
        paths: purged.found.into_iter().take(MAX_LISTED).map(describe).collect(),
        out_of_reach: purged.out_of_reach,
        warnings: Vec::new(),
    })
}

pub(super) fn repair(
    service: &Service,
    call: &Call,
    request: RepairRequest,
) -> Result<RepairReply> {
    let repaired = service.store.repair(&call.task, request.recover)?;
    Ok(RepairReply {
        rewrote_log: repaired.rewrote_log,
        lost_operations: repaired.lost_operations,
        rewritten_packs: repaired.rewritten_packs,
        fetched_objects: repaired.fetched_objects,
        lost_objects: repaired.lost_objects,
        unchecked_objects: repaired.unchecked_objects,
        recovered: listed(&repaired.recovered),
        damage: repaired.damage.into_iter().map(admin::damage).collect(),
        warnings: Vec::new(),
    })
}

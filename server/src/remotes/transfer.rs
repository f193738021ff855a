//! `Push`, `Pull`, `CollectRemote` and `Evict`.

use sbx_proto::{
    self as proto, CollectRemoteReply, CollectRemoteRequest, EvictReply, EvictRequest, PullRequest,
    PushRequest, RefUpdate, TransferReply,
};
use sbx_store::history::{Context, WorkspaceError, parse_size};
use sbx_store::objects::CommitId;
use sbx_sync::remote;
use sbx_sync::remote::{
    CollectOptions, Credentials, Moved, PullOptions, PushOptions, Traffic, Transferred,
};

use super::{credentials, is_behind};
use crate::call::Call;
use crate::handlers::place::{self, given};
use crate::service::Service;
use crate::{Error, Result};

/// With the longest names, a reply stays under the limit on one message.
const MAX_LISTED_REFS: usize = 3000;

/// None stands for all.
fn branches(context: &Context, named: Vec<String>, all: bool) -> Result<Vec<String>> {
    let follows_none =
        context.workspace.as_ref().is_some_and(|workspace| workspace.head.branch.is_none());
    match (named.is_empty(), all) {
        (false, true) => Err(Error::invalid("name branches or ask for all, not both")),
        (true, false) if follows_none => {
            Err(Error::from(sbx_store::Error::from(WorkspaceError::NoBranch))
                .with_hint("name a branch"))
        }
        (true, false) => Ok(vec![context.branch.clone()]),
        _ => Ok(named),
    }
}

pub(super) fn traffic(
    Traffic { requests, sent_bytes, received_bytes }: Traffic,
) -> Option<proto::Traffic> {
    Some(proto::Traffic { requests, sent_bytes, received_bytes })
}

fn reply(call: &Call, transferred: Transferred) -> TransferReply {
    let Transferred { remote, refs, commits, traffic: counted } = transferred;
    if refs.len() > MAX_LISTED_REFS {
        call.task.warn(format!("only {MAX_LISTED_REFS} of {} refs are listed", refs.len()));
    }
    let id = |id: Option<CommitId>| id.map(|id| id.to_string()).unwrap_or_default();
    let update = |Moved { kind, name, old, new }| RefUpdate {
        kind: kind.noun().into(),
        name,
        old: id(old),
        new: id(new),
    };
    let refs = refs.into_iter().take(MAX_LISTED_REFS).map(update).collect();
    TransferReply { remote, refs, commits, traffic: traffic(counted), ..TransferReply::default() }
}

/// A server does this in the background; a lone command has to do it before it ends.
fn trim_cache(service: &Service, call: &Call, credentials: &Credentials) {
    if service.require_server().is_err()
        && let Err(error) = remote::trim_cache(&service.store, &call.task, credentials)
    {
        call.task.warn(format!("the store is still over its cache-size: {error}"));
    }
}

pub(super) fn push(service: &Service, call: &Call, request: PushRequest) -> Result<TransferReply> {
    let context = place::context(service, call, &request.scope)?;
    if request.delete && request.branches.is_empty() {
        return Err(Error::invalid("name the branches or tags to delete")
            .with_hint("try `sbx push origin --delete NAME`"));
    }
    let options = PushOptions {
        remote: given(&request.remote).map(str::to_owned),
        branches: branches(&context, request.branches, request.all)?,
        force_with_lease: request.force_with_lease,
        delete: request.delete,
        credentials: credentials(call, request.credentials)?,
    };
    let pushed = remote::push(&service.store, &call.task, context.repo()?, &options)?;
    trim_cache(service, call, &options.credentials);
    Ok(reply(call, pushed))
}

pub(super) fn pull(service: &Service, call: &Call, request: PullRequest) -> Result<TransferReply> {
    let context = place::context(service, call, &request.scope)?;
    let options = PullOptions {
        remote: given(&request.remote).map(str::to_owned),
        branches: branches(&context, request.branches, request.all)?,
        lazy: request.lazy,
        credentials: credentials(call, request.credentials)?,
    };
    let pulled = remote::pull(&service.store, &call.task, &context, &options)?;
    trim_cache(service, call, &options.credentials);
    Ok(TransferReply {
        workspace_behind: is_behind(&service.store, &context)?,
        ..reply(call, pulled)
    })
}

pub(super) fn collect(
    service: &Service,
    call: &Call,
    request: CollectRemoteRequest,
) -> Result<CollectRemoteReply> {
    let context = place::context(service, call, &request.scope)?;
    let options = CollectOptions {
        remote: given(&request.remote).map(str::to_owned),
        now: request.now,
        dry_run: request.dry_run,
        credentials: credentials(call, request.credentials)?,
    };
    let collected = remote::collect_remote(&service.store, &call.task, context.repo()?, &options)?;
    Ok(CollectRemoteReply {
        remote: collected.remote,
        commits: collected.commits,
        live_bytes: collected.live_bytes,
        repacked_bytes: collected.repacked_bytes,
        retired_bytes: collected.retired_bytes,
        deleted_bytes: collected.deleted_bytes,
        traffic: traffic(collected.traffic),
        ..CollectRemoteReply::default()
    })
}

pub(super) fn evict(service: &Service, call: &Call, request: EvictRequest) -> Result<EvictReply> {
    let size = given(&request.size)
        .map_or_else(|| remote::cache_size(&service.store), |size| parse_size(size).map(Some))?;
    let evicted = remote::evict(
        &service.store,
        &call.task,
        size.unwrap_or(0),
        &credentials(call, request.credentials)?,
    )?;
    if size.is_some_and(|size| size > 0 && evicted.stored_bytes > size) {
        call.task.warn("the rest is not pushed, or is history's structure, and stays");
    }
    Ok(EvictReply {
        freed_bytes: evicted.freed_bytes,
        stored_bytes: evicted.stored_bytes,
        ..EvictReply::default()
    })
}

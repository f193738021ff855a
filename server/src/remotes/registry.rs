//! `AddRemote`, `RemoveRemote`, `ListRemotes` and `ShowRemote`.

use sbx_proto::{
    self as proto, AddRemoteRequest, ListRemotesReply, ListRemotesRequest, RemoteRef, RemoteReply,
    RemoveRemoteRequest, ShowRemoteReply, ShowRemoteRequest,
};
use sbx_sync::remote;
use sbx_sync::remote::{Address, Remote};

use super::credentials;
use crate::Result;
use crate::call::Call;
use crate::handlers::place::{self, given};
use crate::service::Service;

/// With the longest names, a page stays under the limit on one message.
const PAGE_REFS: usize = 3000;

fn message(Remote { name, address }: Remote) -> proto::Remote {
    let Address { url, endpoint, region } = address;
    proto::Remote {
        name,
        url,
        endpoint: endpoint.unwrap_or_default(),
        region: region.unwrap_or_default(),
    }
}

fn reply(repo: &str, remote: Remote) -> RemoteReply {
    RemoteReply { repo: repo.into(), remote: Some(message(remote)), ..RemoteReply::default() }
}

pub(super) fn add(
    service: &Service,
    call: &Call,
    request: AddRemoteRequest,
) -> Result<RemoteReply> {
    let context = place::context(service, call, &request.scope)?;
    let proto::Remote { name, url, endpoint, region } = request.remote.unwrap_or_default();
    let remote = Remote { name, address: Address::new(&url, given(&endpoint), given(&region))? };
    remote::add_remote(&service.store, &call.task, context.repo()?, &remote)?;
    Ok(reply(context.repo()?, remote))
}

pub(super) fn remove(
    service: &Service,
    call: &Call,
    request: RemoveRemoteRequest,
) -> Result<RemoteReply> {
    let context = place::context(service, call, &request.scope)?;
    let repo = context.repo()?;
    Ok(reply(repo, remote::remove_remote(&service.store, &call.task, repo, &request.name)?))
}

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListRemotesRequest,
) -> Result<ListRemotesReply> {
    let context = place::context(service, call, &request.scope)?;
    let remotes = remote::remotes(&service.store, &call.task, context.repo()?)?;
    Ok(ListRemotesReply { remotes: remotes.into_iter().map(message).collect() })
}

pub(super) fn show(
    service: &Service,
    call: &Call,
    request: ShowRemoteRequest,
) -> Result<ShowRemoteReply> {
    let (context, keys) =
        (place::context(service, call, &request.scope)?, credentials(call, request.credentials)?);
    let found = remote::remote_refs(
        &service.store,
        &call.task,
        context.repo()?,
        given(&request.remote),
        &keys,
    )?;
    let token = |found: &RemoteRef| format!("{} {}", found.kind, found.name);
    let mut refs = [("branch", found.branches), ("tag", found.tags)]
        .into_iter()
        .flat_map(|(kind, refs)| {
            refs.into_iter().map(move |(name, id)| RemoteRef {
                kind: kind.into(),
                name,
                id: id.to_string(),
            })
        })
        .skip_while(|found| token(found) < request.page_token);
    let size = Some(request.page_size as usize).filter(|size| (1..PAGE_REFS).contains(size));
    Ok(ShowRemoteReply {
        remote: Some(message(found.remote)),
        refs: refs.by_ref().take(size.unwrap_or(PAGE_REFS)).collect(),
        next_page_token: refs.next().as_ref().map(token).unwrap_or_default(),
    })
}

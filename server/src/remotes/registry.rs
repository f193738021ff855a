//! `AddRemote`, `RemoveRemote`, `ListRemotes`, `ShowRemote` and `Keys`.

use sbx_proto::{
    self as proto, AddRemoteRequest, KeysReply, KeysRequest, ListRemotesReply, ListRemotesRequest,
    RemoteRef, RemoteReply, RemoveRemoteRequest, ShowRemoteReply, ShowRemoteRequest,
};
use sbx_sync::remote;
use sbx_sync::remote::{Address, KeyChange, Remote};

use super::credentials;
use crate::call::Call;
use crate::grant::Need;
use crate::handlers::place::{self, given};
use crate::service::Service;
use crate::{Error, Result};

/// With the longest names, a page stays under the limit on one message.
const PAGE_REFS: usize = 3000;

fn message(Remote { name, address }: Remote) -> proto::Remote {
    let Address { url, endpoint, region, virtual_hosted, repo, key_file } = address;
    proto::Remote {
        name,
        url,
        endpoint: endpoint.unwrap_or_default(),
        region: region.unwrap_or_default(),
        shared: repo.is_some(),
        key_file: key_file.unwrap_or_default().into_os_string().into_encoded_bytes(),
        virtual_hosted,
    }
}

/// If it is shared, `repo` is the name to go by there.
pub(super) fn parse(call: &Call, remote: Option<proto::Remote>, repo: &str) -> Result<Remote> {
    let proto::Remote { name, url, endpoint, region, shared, key_file, virtual_hosted } =
        remote.unwrap_or_default();
    let address = Address {
        virtual_hosted,
        repo: shared.then(|| repo.into()),
        key_file: call.optional_host_path(&key_file)?,
        ..Address::new(&url, given(&endpoint), given(&region))?
    };
    Ok(Remote { name, address })
}

fn reply(repo: &str, remote: Remote) -> RemoteReply {
    RemoteReply { repo: repo.into(), remote: Some(message(remote)), ..RemoteReply::default() }
}

pub(super) fn add(
    service: &Service,
    call: &Call,
    request: AddRemoteRequest,
) -> Result<RemoteReply> {
    if request.for_new_repos {
        let remote = parse(call, request.remote, "")?;
        if remote.address.repo.is_none() {
            return Err(Error::invalid("only a shared remote can be that of new repos")
                .with_hint("add --shared"));
        }
        remote::set_default_remote(&service.store, &call.task, Some(&remote))?;
        return Ok(reply("", remote));
    }
    let context = place::context(service, call, &request.scope)?;
    let remote = parse(call, request.remote, context.repo()?)?;
    remote::add_remote(&service.store, &call.task, context.repo()?, &remote)?;
    Ok(reply(context.repo()?, remote))
}

pub(super) fn remove(
    service: &Service,
    call: &Call,
    request: RemoveRemoteRequest,
) -> Result<RemoteReply> {
    if request.for_new_repos {
        call.require(Need::Owner)?;
        let remote = remote::default_remote(&service.store)?.filter(|it| it.name == request.name);
        let remote =
            remote.ok_or_else(|| Error::not_found("new repos get no remote of that name"))?;
        remote::set_default_remote(&service.store, &call.task, None)?;
        return Ok(reply("", remote));
    }
    let context = place::context(service, call, &request.scope)?;
    let repo = context.repo()?;
    Ok(reply(repo, remote::remove_remote(&service.store, &call.task, repo, &request.name)?))
}

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListRemotesRequest,
) -> Result<ListRemotesReply> {
    let remotes = if request.for_new_repos {
        call.require(Need::Owner)?;
        Vec::from_iter(remote::default_remote(&service.store)?)
    } else {
        let context = place::context(service, call, &request.scope)?;
        remote::remotes(&service.store, &call.task, context.repo()?)?
    };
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

pub(super) fn keys(service: &Service, call: &Call, request: KeysRequest) -> Result<KeysReply> {
    let context = place::context(service, call, &request.scope)?;
    let new = call.optional_host_path(&request.new_key_file)?;
    let change = KeyChange {
        new: new.as_deref(),
        keep_old: request.keep_old,
        remove: given(&request.remove),
    };
    let (credentials, repo) = (&credentials(call, request.credentials)?, context.repo()?);
    let on = remote::OnRemote { repo, remote: given(&request.remote), credentials };
    let remote::RemoteKeys { remote, ids, own } =
        remote::remote_keys(&service.store, &call.task, on, change)?;
    Ok(KeysReply { remote, ids, own, ..KeysReply::default() })
}

//! `PruneRemote` and `PurgeRemote`.

use sbx_proto::{PruneRemoteRequest, PruneReply, PurgeRemoteRequest, PurgeReply};
use sbx_sync::remote::{OnRemote, prune_remote, purge_remote};

use super::credentials;
use crate::Result;
use crate::call::Call;
use crate::handlers::place::given;
use crate::maintenance::handlers::{prune_with, purge_with};
use crate::service::Service;

pub(super) fn prune(
    service: &Service,
    call: &Call,
    request: PruneRemoteRequest,
) -> Result<PruneReply> {
    let (remote, credentials) = (given(&request.remote), &credentials(call, request.credentials)?);
    prune_with(service, call, request.prune.unwrap_or_default(), |repo, options| {
        prune_remote(&service.store, &call.task, OnRemote { repo, remote, credentials }, options)
    })
}

pub(super) fn purge(
    service: &Service,
    call: &Call,
    request: PurgeRemoteRequest,
) -> Result<PurgeReply> {
    let (remote, credentials) = (given(&request.remote), &credentials(call, request.credentials)?);
    purge_with(service, call, request.purge.unwrap_or_default(), |repo, path, options| {
        purge_remote(
            &service.store,
            &call.task,
            OnRemote { repo, remote, credentials },
            path,
            options,
        )
    })
}

//! The core RPCs, as far as lazy workspaces differ.

use sbx_proto::{
    CheckoutReply, CheckoutRequest, ForkReply, ForkRequest, RemoveWorkspaceReply,
    RemoveWorkspaceRequest, Scope,
};
use sbx_store::history::Workspace;
use sbx_work::verbs::{NewWorkspace, WorkingCopy};

use crate::Result;
use crate::area::Offer;
use crate::call::Call;
use crate::handlers::place::{self, given};
use crate::handlers::{convert, workspaces};
use crate::service::Service;

/// Runs `work` if the scope is a lazy VM workspace. Any other lazy one is left mounted, and the
/// core then treats it as the overlay that it is.
pub(super) fn in_vm<T>(
    service: &Service,
    call: &Call,
    scope: &Option<Scope>,
    work: impl FnOnce(Option<&mut dyn WorkingCopy>) -> Result<T>,
) -> Offer<T> {
    let copy = service.mounts.mounts.enter(&place::context(service, call, scope)?)?;
    copy.map(|mut copy| work(Some(&mut copy))).transpose()
}

pub(super) fn checkout(
    service: &Service,
    call: &Call,
    request: &CheckoutRequest,
) -> Result<CheckoutReply> {
    let context = place::context(service, call, &request.scope)?;
    let branch = given(&request.new_branch).map(str::to_owned);
    let dir = Some(call.host_path(&request.to)?);
    let new = NewWorkspace { dir, is_new_branch: branch.is_some(), branch };
    service.require_server()?;
    let mounts = &service.mounts.mounts;
    let made = mounts.checkout(&call.task, &context, &request.rev, new, request.allow_other)?;
    Ok(CheckoutReply { workspace: made.first().map(convert::workspace), ..Default::default() })
}

pub(super) fn fork(service: &Service, call: &Call, request: &ForkRequest) -> Result<ForkReply> {
    let context = place::context(service, call, &request.scope)?;
    let forks = workspaces::planned_forks(call, request)?;
    service.require_server()?;
    let mounts = &service.mounts.mounts;
    let (commit, made) =
        mounts.fork(&call.task, &context, &request.rev, &forks, request.allow_other)?;
    let forks = made.iter().map(convert::workspace).collect();
    Ok(ForkReply { id: convert::id(commit.id), forks, ..Default::default() })
}

pub(super) fn remove(
    service: &Service,
    call: &Call,
    request: &RemoveWorkspaceRequest,
) -> Offer<RemoveWorkspaceReply> {
    let found = Workspace::at(service.store.records(), &call.host_path(&request.dir)?)?;
    let is_ours = |found: &Workspace| sbx_fuse::is_lazy(found) && call.task.sees(&found.tie.repo);
    let Some(workspace) = found.filter(is_ours) else {
        return Ok(None);
    };
    let options = convert::remove_options(request);
    Ok(Some(convert::removed(&service.mounts.mounts.remove(&call.task, workspace, options)?)))
}

//! The core's commands, where they meet a live VM.

use std::sync::Arc;

use sbx_proto::commit_request::Source;
use sbx_proto::{
    CheckoutReply, CheckoutRequest, CommitReply, CommitRequest, ForkReply, ForkRequest,
    RemoveWorkspaceReply, RemoveWorkspaceRequest, RollbackReply, RollbackRequest, Scope,
    StatusReply, StatusRequest, UndoReply, UndoRequest,
};
use sbx_store::history::Workspace;
use sbx_vmm::{VmState, is_vm};
use sbx_work::verbs;

use super::State;
use crate::Result;
use crate::area::{Area, Offer};
use crate::call::Call;
use crate::grant::Need;
use crate::handlers::{commit, convert, place, switch, workspaces};
use crate::service::Service;

/// The scope's workspace, if it is a VM's.
fn vm_at(service: &Service, call: &Call, scope: &Option<Scope>) -> Offer<Workspace> {
    Ok(place::context(service, call, scope)?.workspace.filter(is_vm))
}

impl Area for State {
    fn start(&self, service: &Service) -> Result<()> {
        self.server.get_or_init(|| Arc::downgrade(&service.handle()));
        Ok(())
    }

    fn holds_server(&self, _: &Service) -> bool {
        self.vms.is_busy()
    }

    fn shutdown(&self, _: &Service) {
        self.vms.shut_down();
    }

    fn commit(
        &self,
        service: &Service,
        call: &Call,
        request: &CommitRequest,
    ) -> Offer<CommitReply> {
        if !matches!(request.source, None | Some(Source::Firecracker(_))) {
            return Ok(None);
        }
        let context = place::context(service, call, &request.scope)?;
        let options = || commit::options(service, call, &context, request);
        let done = match (&request.source, &context.workspace) {
            (Some(Source::Firecracker(source)), _) => {
                // Whatever answers on that socket gets to name the host files that are read.
                call.require(Need::Owner)?;
                let socket = call.host_path(&source.socket)?;
                self.vms.commit_foreign(&call.task, &context, &options()?, &socket, source.diff)?
            }
            (_, Some(workspace)) if is_vm(workspace) => {
                self.vms.commit(&call.task, workspace, &options()?)?
            }
            _ => return Ok(None),
        };
        let paused_micros = done.pause.as_micros() as u64;
        Ok(Some(CommitReply { paused_micros, ..commit::reply(call, &context, done.committed)? }))
    }

    fn status(
        &self,
        service: &Service,
        call: &Call,
        request: &StatusRequest,
    ) -> Offer<StatusReply> {
        let Some(workspace) = vm_at(service, call, &request.scope)? else {
            return Ok(None);
        };
        let reply = self.vms.with_copy(&call.task, &workspace, false, |vm| {
            workspaces::plain_status(service, call, request, Some(vm))
        })?;
        let state = self.vms.describe(&workspace)?.state;
        Ok(Some(StatusReply {
            vm_state: state.to_string(),
            clean: state != VmState::Running,
            ..reply
        }))
    }

    fn checkout(
        &self,
        service: &Service,
        call: &Call,
        request: &CheckoutRequest,
    ) -> Offer<CheckoutReply> {
        let Some(workspace) =
            vm_at(service, call, &request.scope)?.filter(|_| request.to.is_empty())
        else {
            return Ok(None);
        };
        service.require_server()?;
        // A running VM always has unsaved work, so refusing for that would refuse every time.
        let request = CheckoutRequest { save: true, ..request.clone() };
        self.vms.with_copy(&call.task, &workspace, request.force, |vm| {
            let reply = switch::plain_checkout(service, call, &request, Some(vm))?;
            // No file is written.
            Ok(Some(CheckoutReply { stats: None, ..reply }))
        })
    }

    fn rollback(
        &self,
        service: &Service,
        call: &Call,
        request: &RollbackRequest,
    ) -> Offer<RollbackReply> {
        let Some(workspace) = vm_at(service, call, &request.scope)? else {
            return Ok(None);
        };
        if request.dry_run {
            call.task
                .warn("this compares HEAD; whatever the VM has done since would be replaced too");
        } else {
            service.require_server()?;
        }
        self.vms.with_copy(&call.task, &workspace, request.force, |vm| {
            let reply = switch::plain_rollback(service, call, request, Some(vm))?;
            Ok(Some(RollbackReply { stats: None, ..reply }))
        })
    }

    fn undo(&self, service: &Service, call: &Call, request: &UndoRequest) -> Offer<UndoReply> {
        let Some(workspace) = vm_at(service, call, &request.scope)? else {
            return Ok(None);
        };
        service.require_server()?;
        self.vms.with_copy(&call.task, &workspace, false, |vm| {
            switch::plain_undo(service, call, request, Some(vm)).map(Some)
        })
    }

    fn fork(&self, service: &Service, call: &Call, request: &ForkRequest) -> Offer<ForkReply> {
        let Some(workspace) = vm_at(service, call, &request.scope)? else {
            return Ok(None);
        };
        if request.to.is_empty() {
            return self.vms.with_copy(&call.task, &workspace, false, |vm| {
                workspaces::plain_fork(service, call, request, Some(vm)).map(Some)
            });
        }
        service.require_server()?;
        let forks = workspaces::planned_forks(call, request)?;
        let forked = self.vms.fork(&call.task, &workspace, &request.rev, forks, request.force)?;
        let forks = forked.workspaces.iter().map(convert::workspace).collect();
        Ok(Some(ForkReply { id: convert::id(forked.commit.id), forks, ..ForkReply::default() }))
    }

    fn remove_workspace(
        &self,
        service: &Service,
        call: &Call,
        request: &RemoveWorkspaceRequest,
    ) -> Offer<RemoveWorkspaceReply> {
        let workspace =
            verbs::workspace_at(&service.store, &call.task, &call.host_path(&request.dir)?)?;
        if !is_vm(&workspace) {
            return Ok(None);
        }
        let removed = self.vms.remove(&call.task, &workspace, convert::remove_options(request))?;
        Ok(Some(convert::removed(&removed)))
    }
}

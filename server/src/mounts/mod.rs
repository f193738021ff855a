//! Commits as filesystems.

mod lazy;
mod views;

use std::sync::Arc;

use sbx_fuse::{Images, Mounts};
use sbx_proto::{
    CheckoutReply, CheckoutRequest, CommitReply, CommitRequest, DiffReply, DiffRequest, ForkReply,
    ForkRequest, HostCheck, RemoveWorkspaceReply, RemoveWorkspaceRequest, RollbackReply,
    RollbackRequest, StatusReply, StatusRequest, UndoReply, UndoRequest,
};
use sbx_store::Store;
use sbx_work::verbs;

use crate::Result;
use crate::area::{Area, Offer};
use crate::call::Call;
use crate::handlers::{commit, diff, place, switch, workspaces};
use crate::rpc::Sink;
use crate::service::Service;

rpcs! { "Mounts";
    unary Mount(MountRequest) -> MountReply, Write, views::mount;
    unary Unmount(UnmountRequest) -> UnmountReply, Write, views::unmount;
    unary ListMounts(ListMountsRequest) -> ListMountsReply, Read, views::list;
}

pub(crate) struct State {
    mounts: Mounts,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>) -> Result<Self> {
        Ok(Self { mounts: Mounts::new(Arc::clone(store)) })
    }

    pub fn images(&self) -> &Images {
        self.mounts.images()
    }

    /// For `Doctor`: whether views and lazy workspaces can be mounted.
    pub fn checks(&self) -> [HostCheck; 2] {
        let fuse = sbx_fuse::fuse_available().map(|()| "/dev/fuse can be mounted".to_owned());
        let overlay = self.mounts.overlay_driver().map(|driver| driver.to_string());
        [("fuse", fuse), ("overlay", overlay)].map(|(name, found)| {
            let (ok, detail, fix) = match found {
                Ok(detail) => (true, detail, String::new()),
                Err(lack) => (false, lack.to_string(), lack.hint().unwrap_or_default()),
            };
            HostCheck { name: name.into(), ok, detail, fix }
        })
    }
}

impl Area for State {
    fn wants_server(&self, _: &Service) -> Result<bool> {
        Ok(self.mounts.has_work()?)
    }

    fn start(&self, _: &Service) -> Result<()> {
        Ok(self.mounts.resume()?)
    }

    fn holds_server(&self, _: &Service) -> bool {
        self.mounts.is_in_use()
    }

    fn shutdown(&self, _: &Service) {
        self.mounts.suspend();
    }

    fn commit(
        &self,
        service: &Service,
        call: &Call,
        request: &CommitRequest,
    ) -> Offer<CommitReply> {
        if request.source.is_some() {
            return Ok(None);
        }
        lazy::in_vm(service, call, &request.scope, |copy| {
            let context = place::context(service, call, &request.scope)?;
            let options = commit::options(service, call, &context, request)?;
            let committed =
                verbs::commit_workspace(&service.store, &call.task, &context, &options, copy)?;
            commit::reply(call, &context, committed)
        })
    }

    fn status(
        &self,
        service: &Service,
        call: &Call,
        request: &StatusRequest,
    ) -> Offer<StatusReply> {
        lazy::in_vm(service, call, &request.scope, |copy| {
            workspaces::plain_status(service, call, request, copy)
        })
    }

    fn checkout(
        &self,
        service: &Service,
        call: &Call,
        request: &CheckoutRequest,
    ) -> Offer<CheckoutReply> {
        if !request.to.is_empty() {
            return request.lazy.then(|| lazy::checkout(service, call, request)).transpose();
        }
        lazy::in_vm(service, call, &request.scope, |copy| {
            switch::plain_checkout(service, call, request, copy)
        })
    }

    fn rollback(
        &self,
        service: &Service,
        call: &Call,
        request: &RollbackRequest,
    ) -> Offer<RollbackReply> {
        lazy::in_vm(service, call, &request.scope, |copy| {
            switch::plain_rollback(service, call, request, copy)
        })
    }

    fn undo(&self, service: &Service, call: &Call, request: &UndoRequest) -> Offer<UndoReply> {
        lazy::in_vm(service, call, &request.scope, |copy| {
            switch::plain_undo(service, call, request, copy)
        })
    }

    fn fork(&self, service: &Service, call: &Call, request: &ForkRequest) -> Offer<ForkReply> {
        if request.lazy && !request.to.is_empty() {
            return lazy::fork(service, call, request).map(Some);
        }
        lazy::in_vm(service, call, &request.scope, |copy| {
            workspaces::plain_fork(service, call, request, copy)
        })
    }

    fn diff(
        &self,
        service: &Service,
        call: &Call,
        request: &DiffRequest,
        sink: Sink<DiffReply>,
    ) -> Offer<()> {
        lazy::in_vm(service, call, &request.scope, |copy| {
            diff::plain(service, call, request, sink, copy)
        })
    }

    fn remove_workspace(
        &self,
        service: &Service,
        call: &Call,
        request: &RemoveWorkspaceRequest,
    ) -> Offer<RemoveWorkspaceReply> {
        lazy::remove(service, call, request)
    }
}

//! How a feature with its own gRPC service takes part in the server's life and in the core RPCs.

use sbx_proto as proto;

use crate::Result;
use crate::call::Call;
use crate::rpc::Sink;
use crate::service::Service;

/// `Ok(None)` passes the request on to the next area, and in the end to the core.
pub(crate) type Offer<T> = Result<Option<T>>;

/// Every method has a default that does nothing.
#[allow(unused_variables)]
pub(crate) trait Area {
    /// Asked before each command that would run in process: must a server take over first, as
    /// when a killed one has left something to recover?
    fn wants_server(&self, service: &Service) -> Result<bool> {
        Ok(false)
    }

    /// Runs once in a server, before its first call. An error is logged, and the server goes on.
    fn start(&self, service: &Service) -> Result<()> {
        Ok(())
    }

    /// Whether a server started on demand must stay. It is asked ten times a second.
    fn holds_server(&self, service: &Service) -> bool {
        false
    }

    /// Runs once in a server, after its last call. It must end the area's threads.
    fn shutdown(&self, service: &Service) {}

    fn commit(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::CommitRequest,
    ) -> Offer<proto::CommitReply> {
        Ok(None)
    }

    fn status(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::StatusRequest,
    ) -> Offer<proto::StatusReply> {
        Ok(None)
    }

    /// Adds to a status, whoever made it.
    fn amend_status(
        &self,
        service: &Service,
        call: &Call,
        reply: &mut proto::StatusReply,
    ) -> Result<()> {
        Ok(())
    }

    fn checkout(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::CheckoutRequest,
    ) -> Offer<proto::CheckoutReply> {
        Ok(None)
    }

    fn rollback(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::RollbackRequest,
    ) -> Offer<proto::RollbackReply> {
        Ok(None)
    }

    fn undo(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::UndoRequest,
    ) -> Offer<proto::UndoReply> {
        Ok(None)
    }

    fn fork(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::ForkRequest,
    ) -> Offer<proto::ForkReply> {
        Ok(None)
    }

    fn remove_workspace(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::RemoveWorkspaceRequest,
    ) -> Offer<proto::RemoveWorkspaceReply> {
        Ok(None)
    }

    fn diff(
        &self,
        service: &Service,
        call: &Call,
        request: &proto::DiffRequest,
        sink: Sink<proto::DiffReply>,
    ) -> Offer<()> {
        Ok(None)
    }
}

//! Merging, restoring and reverting.

mod merge;
mod restore;

use std::sync::Arc;

use sbx_proto as proto;
use sbx_store::Store;

use crate::Result;
use crate::area::Area;
use crate::call::Call;
use crate::service::Service;

rpcs! { "Merges";
    unary Merge(MergeRequest) -> MergeReply, Write, merge::merge;
    unary Revert(RevertRequest) -> MergeReply, Write, merge::revert;
    unary ContinueMerge(ContinueMergeRequest) -> MergeReply, Write, merge::finish;
    unary AbortMerge(AbortMergeRequest) -> MergeReply, Write, merge::abort;
    unary Restore(RestoreRequest) -> RestoreReply, Write, restore::restore;
}

/// A merge in progress is kept in the store, so there is none.
pub(crate) struct State;

impl State {
    pub fn new(_store: &Arc<Store>) -> Result<Self> {
        Ok(Self)
    }
}

impl Area for State {
    fn amend_status(
        &self,
        service: &Service,
        call: &Call,
        reply: &mut proto::StatusReply,
    ) -> Result<()> {
        merge::amend_status(service, call, reply)
    }
}

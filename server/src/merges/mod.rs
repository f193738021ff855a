//! Merging, restoring and reverting.

mod merge;
mod restore;

rpcs! { "Merges";
    unary Merge(MergeRequest) -> MergeReply, Write, merge::merge;
    unary Revert(RevertRequest) -> MergeReply, Write, merge::revert;
    unary ContinueMerge(ContinueMergeRequest) -> MergeReply, Write, merge::finish;
    unary AbortMerge(AbortMergeRequest) -> MergeReply, Write, merge::abort;
    unary Restore(RestoreRequest) -> RestoreReply, Write, restore::restore;
}

pub(crate) use merge::amend_status;

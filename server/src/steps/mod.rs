//! The handlers of the `Steps` service.

mod agents;
mod timeline;

rpcs! { "Steps";
    unary Timeline(TimelineRequest) -> TimelineReply, Read, timeline::timeline;
    unary ReadOutput(ReadOutputRequest) -> ReadOutputReply, Read, timeline::read_output;
    unary Growth(GrowthRequest) -> GrowthReply, Read, timeline::growth;

    unary SetHook(SetHookRequest) -> SetHookReply, Owner, agents::set_hook;
    unary Checkpoint(CheckpointRequest) -> CheckpointReply, Owner, agents::checkpoint;
    unary Rewind(RewindRequest) -> RewindReply, Owner, agents::rewind;
}

use sbx_proto::StopVmRequest;

use super::vm::{Target, announce};
use crate::context::Context;
use crate::failure::Result;

/// End the workspace's sandbox, keeping its present state as a safety commit
///
/// The branch does not move, and `resume` starts from HEAD. A container's files just stay as they are.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx sandbox stop
  sbx sandbox stop try/3 --discard")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Make no safety commit: whatever the guest did since its last commit is lost
    #[arg(long)]
    discard: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(StopVmRequest { scope: args.target.scope(cx)?, discard: args.discard })?;
    cx.note_saved(&reply.saved)?;
    cx.print(&reply, "", |out| announce(out, "Stopped", &reply.vm))
}

use sbx_proto::SuspendVmRequest;

use super::vm::{Target, announce};
use crate::context::Context;
use crate::failure::Result;

/// Commit the workspace's sandbox and end its processes, which frees all of its memory
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx sandbox suspend
  sbx sandbox suspend agent -m 'waiting for review'")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The commit's message
    #[arg(short, long, value_name = "MSG")]
    message: Option<String>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(SuspendVmRequest {
        scope: args.target.scope(cx)?,
        message: args.message.unwrap_or_default(),
    })?;
    cx.print(&reply, &reply.id, |out| announce(out, "Suspended", &reply.vm))
}

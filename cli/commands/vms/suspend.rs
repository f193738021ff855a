use sbx_proto::SuspendVmRequest;

use super::announce;
use crate::context::Context;
use crate::failure::Result;

/// Commit the workspace's VM and end its process, which frees all of its memory
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx vm suspend
  sbx -C agent vm suspend -m 'waiting for review'")]
pub struct Args {
    /// The commit's message
    #[arg(short, long, value_name = "MSG")]
    message: Option<String>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply =
        cx.call(SuspendVmRequest { scope: cx.scope(), message: args.message.unwrap_or_default() })?;
    cx.print(&reply, &reply.id, |out| announce(out, "Suspended", &reply.vm))
}

use std::path::PathBuf;

use sbx_proto::ResumeVmRequest;

use super::vm::{Target, announce, find_program};
use crate::context::Context;
use crate::failure::Result;

/// Start the workspace's sandbox again
///
/// A VM starts from its last commit. This works after a suspend, a stop, a crash or a reboot of the host.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx sandbox resume
  sbx vm resume agent --firecracker-bin /opt/firecracker-1.16")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Use this Firecracker from now on [default: the one that the VM was started with]
    #[arg(long, value_name = "PATH")]
    firecracker_bin: Option<PathBuf>,
    /// Restore even if the snapshot's format or CPU does not fit
    #[arg(long)]
    force: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let firecracker = args.firecracker_bin.map(|name| find_program(cx, &name)).transpose()?;
    let reply = cx.call(ResumeVmRequest {
        scope: args.target.scope(cx)?,
        firecracker: firecracker.unwrap_or_default(),
        force: args.force,
    })?;
    cx.print(&reply, "", |out| announce(out, "Resumed", &reply.vm))
}

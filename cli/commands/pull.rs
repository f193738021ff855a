use sbx_proto::PullRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::print::transfer;
use crate::text::{count, size};

/// Create or fast-forward branches from a remote
///
/// No workspace's files change. If a branch has diverged, the remote's becomes the branch
/// REMOTE/BRANCH and this exits 3.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx pull && sbx checkout main
  sbx pull origin main --repo agent-7 --lazy")]
pub struct Args {
    /// The remote [default: the only one, else origin]
    remote: Option<String>,
    /// The branches [default: the current one]
    #[arg(value_name = "BRANCH")]
    branches: Vec<String>,
    /// Pull every branch of the remote
    #[arg(long, conflicts_with = "branches")]
    all: bool,
    /// Bring only the commits, and fetch their contents when they are read
    #[arg(long)]
    lazy: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(PullRequest {
        scope: cx.scope(),
        remote: args.remote.unwrap_or_default(),
        branches: args.branches,
        all: args.all,
        lazy: args.lazy,
        credentials: transfer::credentials(),
    })?;
    let (commits, received) =
        (count(reply.commits, "commit"), size(reply.traffic.unwrap_or_default().received_bytes));
    transfer::print(cx, &reply, &format!("Pulled {commits} from {} ({received})", reply.remote))
}

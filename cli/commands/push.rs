use sbx_proto::PushRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::print::transfer;
use crate::text::{count, size};

/// Upload branches to a remote
///
/// Only what the remote lacks is sent, and an interrupted push goes on where it stopped. Tags go
/// with the commits that they name. If the remote's branch has moved, this exits 3.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx push
  sbx push origin main experiment
  sbx rollback HEAD~3 && sbx push --force-with-lease
  sbx push origin --delete experiment")]
pub struct Args {
    /// The remote [default: the only one, else origin]
    remote: Option<String>,
    /// The branches [default: the current one]
    #[arg(value_name = "BRANCH")]
    branches: Vec<String>,
    /// Push every branch
    #[arg(long, conflicts_with_all = ["branches", "delete"])]
    all: bool,
    /// Move the branch anywhere, provided that it is where this store last saw it
    #[arg(long)]
    force_with_lease: bool,
    /// Remove these branches or tags from the remote
    #[arg(short, long)]
    delete: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(PushRequest {
        scope: cx.scope(),
        remote: args.remote.unwrap_or_default(),
        branches: args.branches,
        all: args.all,
        force_with_lease: args.force_with_lease,
        delete: args.delete,
        credentials: transfer::credentials(),
    })?;
    let (commits, remote) = (count(reply.commits, "commit"), &reply.remote);
    let summary = match reply.traffic.unwrap_or_default().sent_bytes {
        0 => format!("Nothing to push to {remote}"),
        sent => format!("Pushed {commits} to {remote} ({})", size(sent)),
    };
    transfer::print(cx, &reply, &summary)
}

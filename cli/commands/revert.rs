use sbx_proto::RevertRequest;

use super::merge::{Shared, report};
use crate::context::Context;
use crate::failure::Result;
use crate::parse;

/// Commit the inverse of one commit
///
/// Later changes stay. Conflicts are as for `sbx merge`, and end with `sbx merge --continue` or
/// `sbx merge --abort`.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx revert HEAD~2
  sbx revert 4be1a0c2 -- config")]
pub struct Args {
    /// The commit to take back
    #[arg(value_parser = parse::revision)]
    rev: String,
    /// For a merge commit: the parent to go back to
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    mainline: u32,
    #[command(flatten)]
    shared: Shared,
}

pub fn run(cx: &Context, Args { rev, mainline, shared }: Args) -> Result {
    let reply = cx.call(RevertRequest {
        scope: cx.scope(),
        rev,
        options: shared.options(),
        paths: shared.paths(),
        dry_run: shared.dry_run,
        parent: mainline,
    })?;
    report(cx, "revert", &reply, shared.dry_run)
}

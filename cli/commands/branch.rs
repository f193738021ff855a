use sbx_proto::RefKind;

use super::refs::{self, RefArgs};
use crate::context::Context;
use crate::failure::Result;

/// List, make or delete branches
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx branch
  sbx branch retry HEAD~2
  sbx branch -d retry")]
pub struct Args {
    #[command(flatten)]
    refs: RefArgs,
}

pub fn run(cx: &Context, args: Args) -> Result {
    refs::run(cx, RefKind::Branch, args.refs)
}

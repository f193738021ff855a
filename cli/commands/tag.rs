use sbx_proto::RefKind;

use super::refs::{self, RefArgs};
use crate::context::Context;
use crate::failure::Result;

/// List, make or delete tags
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx tag
  sbx tag golden HEAD~2
  sbx tag -d golden")]
pub struct Args {
    #[command(flatten)]
    refs: RefArgs,
}

pub fn run(cx: &Context, args: Args) -> Result {
    refs::run(cx, RefKind::Tag, args.refs)
}

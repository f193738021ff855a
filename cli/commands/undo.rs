use std::io::Write;

use sbx_proto::UndoRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, short};

/// Reverse the last operation, unsaved work included
///
/// Repeating it walks further back.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx undo
  sbx op log && sbx undo 42")]
pub struct Args {
    /// The number or hash of an operation in `sbx op log`
    #[arg(value_name = "OP", value_parser = parse::non_empty)]
    operation: Option<String>,
    /// End the processes that are in the way
    #[arg(long)]
    kill: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(UndoRequest {
        scope: cx.scope(),
        operation: args.operation.unwrap_or_default(),
        kill: args.kill,
    })?;
    let undone = reply.undone.clone().unwrap_or_default();
    cx.note_saved(&reply.saved)?;
    cx.print(&reply, &reply.head, |out| {
        writeln!(
            out,
            "Undid operation {}: {}",
            undone.sequence,
            Text(super::op::summary(&undone))
        )?;
        match reply.head.as_str() {
            "" => Ok(()),
            head => writeln!(out, "HEAD is at {}", short(head)),
        }
    })
}

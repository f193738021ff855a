use std::io::Write;
use std::path::PathBuf;

use sbx_proto::RewindRequest;

use super::hook;
use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, short};

/// Put back an agent's step: the files, and the conversation up to there
///
/// The files go back as in a rollback. The conversation is a new one, and the old one stays as it is.
/// Quit the agent first, and go on with the command that is printed.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx rewind HEAD~3
  sbx rewind 3f2a9c --fork ../second-try")]
pub struct Args {
    /// The step [default: HEAD]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// Do it in a new workspace at DIR, on a branch of that name, and leave this one as it is
    #[arg(long, value_name = "DIR")]
    fork: Option<PathBuf>,
    /// End the processes that are in the way
    #[arg(long, conflicts_with = "fork")]
    kill: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(RewindRequest {
        scope: cx.scope(),
        rev: args.rev.unwrap_or_default(),
        fork: cx.optional_host_path(args.fork)?,
        kill: args.kill,
        environment: hook::environment(),
    })?;
    cx.note_saved(&reply.saved)?;
    if cx.quiet && !cx.json && !reply.files_only.is_empty() {
        eprintln!("warning: only the files were rewound: {}", Text(&reply.files_only));
    }
    cx.print(&reply, &reply.resume, |out| {
        let dir = reply.workspace.clone().unwrap_or_default().dir;
        writeln!(out, "Rewound {} to {}", Text(&dir), short(&reply.id))?;
        match reply.files_only.as_str() {
            "" => {
                writeln!(out, "Resume the conversation from there with:\n  {}", Text(&reply.resume))
            }
            why => writeln!(out, "Only the files were rewound: {}", Text(why)),
        }
    })
}

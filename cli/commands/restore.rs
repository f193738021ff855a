use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use sbx_proto::RestoreRequest;

use crate::context::{Context, bytes};
use crate::failure::Result;
use crate::parse;
use crate::print::changes;
use crate::text::short;

/// Take files or directories from another commit
///
/// The rest of the workspace stays as it is, and nothing is committed. Unsaved work is stored as a
/// safety commit first, and `sbx undo` reverses it all. With --branch and no workspace, the branch
/// gets a commit.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx restore HEAD~3 src/parser.py
  sbx restore tries/2 docs tests
  sbx restore --repo vm main disks/root/etc/passwd --to out")]
pub struct Args {
    /// The commit to take them from
    #[arg(value_parser = parse::revision)]
    rev: String,
    /// What to take; a directory is replaced as a whole
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<OsString>,
    /// Copy into this empty or absent directory instead; paths are then from the root, and may lead
    /// into a VM's disk
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Give rewritten files the present time, build output included
    #[arg(long, conflicts_with = "to")]
    touch: bool,
    /// End the processes that are in the way
    #[arg(long, conflicts_with = "to")]
    kill: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(RestoreRequest {
        scope: cx.scope(),
        rev: args.rev,
        paths: args.paths.into_iter().map(bytes).collect(),
        to: cx.optional_host_path(args.to)?,
        touch: args.touch,
        kill: args.kill,
    })?;
    cx.note_saved(&reply.saved)?;
    cx.print(&reply, &reply.id, |out| {
        write!(out, "Restored from {}", short(&reply.source))?;
        if !reply.id.is_empty() {
            write!(out, " as {}", short(&reply.id))?;
        }
        writeln!(out, "; {}", changes::restored(reply.stats))
    })
}

use std::io::Write;

use sbx_proto::RollbackRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::print::changes;
use crate::text::{Text, short};

/// Put the workspace and its branch back at a commit
///
/// Unsaved work is stored as a safety commit first, and `sbx undo` reverses it all. With --branch
/// and no workspace, only the branch moves.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx rollback                   # set aside what changed since HEAD
  sbx rollback 'main@{10m ago}' --dry-run
  sbx rollback --exact --discard # reset between two episodes")]
pub struct Args {
    /// The commit [default: HEAD, which moves no ref]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// Only list what would change
    #[arg(long)]
    dry_run: bool,
    /// Disregard .sbxignore, which the sandbox can edit
    #[arg(long)]
    exact: bool,
    /// Make no safety commit: unsaved work is lost
    #[arg(long)]
    discard: bool,
    /// Give every rewritten file the present time, build output too
    #[arg(long)]
    touch: bool,
    /// End the processes that are in the way
    #[arg(long)]
    kill: bool,
    /// Refuse unless the branch is at REV
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    expect: Option<String>,
    /// Restore a live VM even if the snapshot's format or CPU does not fit
    #[arg(long)]
    force: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(RollbackRequest {
        scope: cx.scope(),
        rev: args.rev.unwrap_or_default(),
        dry_run: args.dry_run,
        exact: args.exact,
        discard: args.discard,
        touch: args.touch,
        force: args.force,
        kill: args.kill,
        max_changes: u32::MAX,
        expect: args.expect.unwrap_or_default(),
    })?;
    cx.note_saved(&reply.saved)?;
    cx.print(&reply, &reply.id, |out| {
        write!(out, "{}", if args.dry_run { "Would roll back" } else { "Rolled back" })?;
        if !reply.branch.is_empty() && reply.previous != reply.id {
            write!(out, " {} from {}", Text(&reply.branch), short(&reply.previous))?;
        }
        write!(out, " to {}", short(&reply.id))?;
        match reply.stats {
            Some(_) if !args.dry_run => writeln!(out, "; {}", changes::restored(reply.stats)),
            _ => writeln!(out),
        }?;
        changes::write_names(out, &reply.changes)
    })
}

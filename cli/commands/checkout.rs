use std::io::Write;
use std::path::PathBuf;

use sbx_proto::CheckoutRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::print::changes;
use crate::text::{Text, short};

/// Switch the workspace to another commit, or make a new workspace
///
/// Only what differs is rewritten. Checking out a tag or an id follows no branch. A VM commit gives
/// memory, vmstate and disks/NAME, as sparse files.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx checkout try/2
  sbx checkout HEAD~3 -b retry --save
  sbx checkout main --repo web --to /srv/copy")]
pub struct Args {
    /// The branch, tag or commit
    #[arg(required_unless_present_any = ["new_branch", "to"], value_parser = parse::revision)]
    rev: Option<String>,
    /// Make a branch at REV and follow it
    #[arg(short = 'b', long, value_name = "NAME", value_parser = parse::non_empty)]
    new_branch: Option<String>,
    /// Make a new workspace in DIR, which must be empty or absent
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Store unsaved changes as a safety commit instead of refusing
    #[arg(long, conflicts_with = "to")]
    save: bool,
    /// End the processes that are in the way
    #[arg(long, conflicts_with = "to")]
    kill: bool,
    /// Mount instead of copying
    #[arg(long, requires = "to")]
    lazy: bool,
    /// Let other users, such as a container runtime, into the mount
    #[arg(long, requires = "lazy")]
    allow_other: bool,
    /// Restore a live VM even if the snapshot's format or CPU does not fit
    #[arg(long)]
    force: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(CheckoutRequest {
        scope: cx.scope(),
        rev: args.rev.unwrap_or_default(),
        new_branch: args.new_branch.unwrap_or_default(),
        to: cx.optional_host_path(args.to)?,
        save: args.save,
        lazy: args.lazy,
        allow_other: args.allow_other,
        force: args.force,
        kill: args.kill,
    })?;
    let workspace = reply.workspace.clone().unwrap_or_default();
    cx.note_saved(&reply.saved)?;
    cx.print(&reply, &workspace.head, |out| {
        write!(out, "{} is at {}", Text(&workspace.dir), short(&workspace.head))?;
        match workspace.branch.as_str() {
            "" => write!(out, ", on no branch")?,
            branch => write!(out, ", on branch {}", Text(branch))?,
        }
        match reply.stats {
            Some(_) => writeln!(out, "; {}", changes::restored(reply.stats)),
            None => writeln!(out),
        }
    })
}

use std::io::Write;
use std::path::PathBuf;

use sbx_proto::ForkRequest;
use sbx_server::ErrorKind;

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, count, short};

const TAKEN_HINT: &str = "choose another --to or --prefix, or remove each old fork with \
    `sbx workspace rm DIR --delete --with-branch`";

/// Make many branches from one commit, each with its own workspace
///
/// The branches are P/1 to P/N, and their workspaces DIR/1 to DIR/N.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx fork -n 3 --to ../try
  sbx fork golden -n 32 --to /srv/episodes --lazy")]
pub struct Args {
    /// The commit [default: the workspace as it is now, unsaved work included]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// How many forks to make
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// Where to put the workspaces. A sandbox's forks can do without, and go by their branches
    #[arg(long, value_name = "DIR", required_unless_present = "prefix")]
    to: Option<PathBuf>,
    /// What the branches' names start with [default: DIR's name]
    #[arg(long, value_name = "P", value_parser = parse::non_empty)]
    prefix: Option<String>,
    /// Mount instead of copying
    #[arg(long)]
    lazy: bool,
    /// Let other users, such as a container runtime, into the mounts
    #[arg(long, requires = "lazy")]
    allow_other: bool,
    /// Restore live VMs even if the snapshot's format or CPU does not fit
    #[arg(long)]
    force: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let request = ForkRequest {
        scope: cx.scope(),
        rev: args.rev.unwrap_or_default(),
        count: args.count,
        place: args.to.is_none(),
        to: cx.optional_host_path(args.to)?,
        prefix: args.prefix.unwrap_or_default(),
        lazy: args.lazy,
        allow_other: args.allow_other,
        force: args.force,
    };
    let reply = cx.call(request).map_err(|failure| {
        failure.rehint(|error| (error.kind() == ErrorKind::Exists).then_some(TAKEN_HINT))
    })?;
    cx.print_with(&reply, |out| {
        if cx.quiet {
            return reply.forks.iter().try_for_each(|fork| writeln!(out, "{}", Text(&fork.dir)));
        }
        writeln!(out, "Made {} of {}", count(reply.forks.len() as u64, "fork"), short(&reply.id))?;
        out.table(
            reply
                .forks
                .iter()
                .map(|fork| [format!("  {}", Text(&fork.branch)), Text(&fork.dir).to_string()]),
        )
    })
}

use std::io::Write;

use sbx_proto::{PruneRemoteRequest, PruneRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::print::transfer;
use crate::text::{Text, count, short};

/// Drop the contents of old commits, and keep their ids, messages and graph
///
/// A commit stays if any rule keeps it; counts are per branch. Tips, tags, workspaces' commits,
/// mounted commits and merge bases always stay. With no rule, the repo's settings of the same names
/// apply. With --branch, commits that another branch has are left alone. This cannot be undone, and
/// `sbx gc` then frees the space.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx prune --keep-last 10 --keep-hourly 24 --keep-daily 30 --dry-run
  sbx prune --repo vm-7 --keep-within 2h --memory-only
  sbx prune --remote origin && sbx gc --remote origin")]
pub struct Args {
    /// Keep the newest N commits
    #[arg(long, value_name = "N")]
    keep_last: Option<u32>,
    /// Keep the commits of the last DURATION, such as 12h
    #[arg(long, value_name = "DURATION", value_parser = parse::non_empty)]
    keep_within: Option<String>,
    /// Keep the newest commit of each of the last N hours that have one
    #[arg(long, value_name = "N")]
    keep_hourly: Option<u32>,
    /// Keep the newest commit of each of the last N days (UTC) that have one
    #[arg(long, value_name = "N")]
    keep_daily: Option<u32>,
    /// Drop only memory and vmstate, and keep the disks
    #[arg(long)]
    memory_only: bool,
    /// Do it on this remote of the repo instead [default: the only one, else origin]
    #[arg(long, value_name = "REMOTE", num_args = 0..=1, default_missing_value = "")]
    remote: Option<String>,
    /// List what would be thinned, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let request = PruneRequest {
        scope: cx.scope(),
        keep_last: args.keep_last,
        keep_within: args.keep_within.unwrap_or_default(),
        keep_hourly: args.keep_hourly,
        keep_daily: args.keep_daily,
        memory_only: args.memory_only,
        dry_run: args.dry_run,
    };
    let gc = if args.remote.is_some() { "gc --remote" } else { "gc" };
    let reply = match args.remote {
        Some(remote) => cx.call(PruneRemoteRequest {
            prune: Some(request),
            remote,
            credentials: transfer::credentials(),
        })?,
        None => cx.call(request)?,
    };
    cx.print(&reply, &reply.thinned.join("\n"), |out| {
        if args.dry_run {
            reply.thinned.iter().try_for_each(|id| writeln!(out, "{}", short(id)))?;
        }
        let (thin, keep) = if args.dry_run { ("Would thin", "keep") } else { ("Thinned", "kept") };
        let thinned = count(reply.thinned_count, "commit");
        write!(out, "{thin} {thinned} of {} and {keep} {}", Text(&reply.repo), reply.kept_count)?;
        if reply.shared_count > 0 {
            write!(out, ", {} of them until other repos prune them too", reply.shared_count)?;
        }
        if !args.dry_run && reply.thinned_count > 0 {
            write!(out, "; `sbx {gc}` frees the space")?;
        }
        writeln!(out)
    })
}

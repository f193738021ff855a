use std::io::Write;

use sbx_proto::GcRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::text::{count, size};

/// Free the space that no commit needs, and merge small packs
///
/// It runs beside commits, mounts and VMs, works on a full disk, and may be killed at any point.
/// Commits on no branch, such as safety commits, stay for the undo window.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx gc
  sbx gc --compact
  sbx gc --now --dry-run
  sbx gc --remote origin")]
pub struct Args {
    /// Waive the undo window: safety commits and deleted branches go for good
    #[arg(long)]
    now: bool,
    /// Also compress the data again, for size: slow, and at low priority
    #[arg(long, conflicts_with_all = ["remote", "dry_run"])]
    compact: bool,
    /// Collect on this remote of the repo instead [default: the only one, else origin]
    #[arg(long, value_name = "REMOTE", num_args = 0..=1, default_missing_value = "")]
    remote: Option<String>,
    /// Report what would go, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
}

pub fn run(cx: &Context, Args { now, compact, remote, dry_run }: Args) -> Result {
    if let Some(remote) = remote {
        return super::gc_remote::collect(cx, &remote, now, dry_run);
    }
    let reply = cx.call(GcRequest { now, dry_run, compact })?;
    cx.print(&reply, &reply.freed_bytes.to_string(), |out| {
        let (freed, packs) = (size(reply.freed_bytes), count(reply.removed_packs, "pack"));
        let commits = count(reply.dropped_commits, "unreachable commit");
        match dry_run {
            true => writeln!(out, "Would free about {freed}: drop {commits} and rewrite {packs}"),
            false => writeln!(
                out,
                "Freed {freed}: dropped {commits} and rewrote {packs} as {}",
                reply.written_packs
            ),
        }
    })
}

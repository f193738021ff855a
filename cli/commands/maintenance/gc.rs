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
  sbx gc --now --dry-run")]
pub struct Args {
    /// Waive the undo window: safety commits and deleted branches go for good
    #[arg(long)]
    now: bool,
    /// Also drop the local copies of data that a lazy pull can fetch again
    #[arg(long)]
    evict: bool,
    /// Report what would go, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
}

pub fn run(
    cx: &Context,
    Args {
        now,
        evict,
        dry_run,
    }: Args,
) -> Result {
    let reply = cx.call(GcRequest {
        now,
        dry_run,
        evict,
    })?;
    cx.print(&reply, &reply.freed_bytes.to_string(), |out| {
        let (freed, packs) = (size(reply.freed_bytes), count(reply.removed_packs, "pack"));
        let commits = count(reply.dropped_commits, "unreachable commit");
        match dry_run {
            true => writeln!(
                out,
                "Would free about {freed}: drop {commits} and rewrite {packs}"
            ),
            false => writeln!(
                out,
                "Freed {freed}: dropped {commits} and rewrote {packs} as {}",
                reply.written_packs
            ),
        }
    })
}

use std::io::Write;

use sbx_proto::CollectRemoteRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::print::transfer;
use crate::text::{Text, count, size};

/// `gc --remote`. An empty name stands for the default remote.
pub fn collect(cx: &Context, remote: &str, now: bool, dry_run: bool) -> Result {
    let credentials = transfer::credentials();
    let reply = cx.call(CollectRemoteRequest {
        scope: cx.scope(),
        remote: remote.into(),
        now,
        dry_run,
        credentials,
    })?;
    cx.print(&reply, &reply.deleted_bytes.to_string(), |out| {
        let verb = if dry_run { "Would delete" } else { "Deleted" };
        let (deleted, kept, commits) =
            (size(reply.deleted_bytes), size(reply.live_bytes), count(reply.commits, "commit"));
        writeln!(
            out,
            "{verb} {deleted} from {}, which keeps {commits} in {kept}",
            Text(&reply.remote)
        )?;
        if reply.retired_bytes > 0 {
            writeln!(out, "{} more can go in a run a day from now", size(reply.retired_bytes))?;
        }
        Ok(())
    })
}

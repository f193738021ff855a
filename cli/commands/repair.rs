use std::io::Write;

use sbx_proto::{RepairReply, RepairRequest};
use sbx_server::ErrorKind;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::text::{Text, count, short};

/// Rebuild the index, salvage what is whole, and mark what is lost
///
/// Committing lost data again then heals the older commits too. Copy the store first if you can:
/// what cannot be salvaged from a damaged pack is removed.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx verify || sbx repair")]
pub struct Args {
    /// Give branches to commits that the log does not know, as after restoring an older log
    #[arg(long)]
    recover: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = match cx.call(RepairRequest { recover: args.recover }) {
        Err(Failure::Error(error))
            if error.kind() == ErrorKind::Damaged && !cx.client.is_remote() =>
        {
            // If the store is in use, it did open, and the first error is the one to tell.
            let lost = cx.client.mend_store().map_err(|_| Failure::from(error))?;
            let reply = cx.call(RepairRequest { recover: true })?;
            RepairReply { lost_operations: reply.lost_operations + lost, ..reply }
        }
        reply => reply?,
    };
    cx.print(&reply, "", |out| {
        writeln!(out, "Rebuilt the index")?;
        if reply.rewrote_log || reply.lost_operations > 0 {
            writeln!(
                out,
                "Rewrote the log, and lost {}",
                count(reply.lost_operations, "operation")
            )?;
        }
        let done = [
            ("Salvaged", reply.rewritten_packs, "damaged pack", ""),
            ("Fetched", reply.fetched_objects, "object", " from remotes"),
            (
                "Recovered",
                reply.recovered.len() as u64,
                "commit",
                " onto branches named recovered/ID",
            ),
        ];
        for (verb, number, noun, rest) in done.into_iter().filter(|(_, number, ..)| *number > 0) {
            writeln!(out, "{verb} {}{rest}", count(number, noun))?;
        }
        for damage in &reply.damage {
            writeln!(
                out,
                "lost: {} {}:{}",
                Text(&damage.repo),
                short(&damage.commit),
                Text(&damage.path)
            )?;
        }
        match reply.lost_objects {
            0 if reply.unchecked_objects > 0 => Ok(()),
            0 => writeln!(out, "No data is lost"),
            lost => writeln!(
                out,
                "Lost {}; committing the same data again heals these commits",
                count(lost, "object")
            ),
        }
    })?;
    match reply.unchecked_objects {
        0 => Ok(()),
        objects => Err(super::verify::unreached(objects)),
    }
}

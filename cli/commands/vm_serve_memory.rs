use std::io::Write;
use std::path::PathBuf;

use sbx_proto::{ServeMemoryRequest, StopServingMemoryRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, count, short, size};

/// Serve a commit's memory to Firecrackers that something else launches
///
/// Returns once the socket accepts. Load the snapshot with the Uffd backend and the socket as its
/// backend_path; any number of VMs may do so.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx vm serve-memory golden --repo agent --socket /run/golden.sock
  sbx vm serve-memory --stop --socket /run/golden.sock")]
pub struct Args {
    /// The commit
    #[arg(required_unless_present = "stop", value_parser = parse::revision)]
    rev: Option<String>,
    /// Where to listen
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Stop serving; VMs that are still running get all of their memory first
    #[arg(long, conflicts_with = "rev")]
    stop: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let socket = cx.host_path(args.socket)?;
    let Some(rev) = args.rev else {
        let reply = cx.call(StopServingMemoryRequest { socket })?;
        return cx.print(&reply, "", |out| {
            writeln!(out, "Stopped serving; released {}", count(reply.released_vms.into(), "VM"))
        });
    };
    let reply = cx.call(ServeMemoryRequest { scope: cx.scope(), rev, socket })?;
    cx.print(&reply, "", |out| {
        let (size, id) = (size(reply.memory_bytes), short(&reply.id));
        writeln!(out, "Serving the {size} of memory in {id} at {}", Text(&reply.socket))
    })
}

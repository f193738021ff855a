use std::path::PathBuf;

use sbx_net::{gateway, link};
use sbx_server::Error;

use crate::context::Context;
use crate::failure::Result;

/// Carry a sandbox's network; sbx starts this by itself
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    /// Where the sandbox keeps its network's state
    #[arg(required_unless_present = "enter")]
    dir: Option<PathBuf>,
    /// Only make the link, in the network namespace of this process
    #[arg(long, value_name = "PID", conflicts_with = "dir")]
    enter: Option<u32>,
    /// Make it a device for a VMM
    #[arg(long, requires = "enter")]
    tap: bool,
}

pub fn run(_: &Context, args: Args) -> Result {
    let result = match args.enter {
        Some(pid) => link::make_and_send(pid, args.tap),
        None => gateway::run(&args.dir.unwrap_or_default()),
    };
    Ok(result.map_err(Error::failed)?)
}

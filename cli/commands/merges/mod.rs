//! Commands that merge, restore and revert, and those made for agents.

mod child;
mod exec;
mod mcp;
mod merge;
mod restore;
mod revert;

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Merge(merge::Args),
    Restore(restore::Args),
    Revert(revert::Args),
    Exec(exec::Args),
    Mcp(mcp::Args),
}

pub fn run(cx: &Context, command: Command) -> Result {
    match command {
        Command::Merge(args) => merge::run(cx, args),
        Command::Restore(args) => restore::run(cx, args),
        Command::Revert(args) => revert::run(cx, args),
        Command::Exec(args) => exec::run(cx, args),
        Command::Mcp(args) => mcp::run(cx, args),
    }
}

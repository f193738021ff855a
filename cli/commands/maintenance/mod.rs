//! Commands for space, retention and repair.

mod du;
mod gc;
mod prune;
mod purge;
mod repair;

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Du(du::Args),
    Prune(prune::Args),
    Gc(gc::Args),
    Purge(purge::Args),
    Repair(repair::Args),
}

pub fn run(cx: &Context, command: Command) -> Result {
    match command {
        Command::Du(args) => du::run(cx, args),
        Command::Prune(args) => prune::run(cx, args),
        Command::Gc(args) => gc::run(cx, args),
        Command::Purge(args) => purge::run(cx, args),
        Command::Repair(args) => repair::run(cx, args),
    }
}

//! Commands that find out which commit did what.

mod bisect;
mod blame;
mod trial;

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Blame(blame::Args),
    Bisect(bisect::Args),
}

pub fn run(cx: &Context, command: Command) -> Result {
    match command {
        Command::Blame(args) => blame::run(cx, args),
        Command::Bisect(args) => bisect::run(cx, args),
    }
}

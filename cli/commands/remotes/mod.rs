//! Commands for remotes, export and import.

mod collect;
mod export;
mod import;
mod pull;
mod push;
mod remote;
mod transfer;

pub use collect::collect;

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Remote(remote::Args),
    Push(push::Args),
    Pull(pull::Args),
    Export(export::Args),
    Import(import::Args),
}

pub fn run(cx: &Context, command: Command) -> Result {
    match command {
        Command::Remote(args) => remote::run(cx, args),
        Command::Push(args) => push::run(cx, args),
        Command::Pull(args) => pull::run(cx, args),
        Command::Export(args) => export::run(cx, args),
        Command::Import(args) => import::run(cx, args),
    }
}

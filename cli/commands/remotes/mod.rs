//! Commands for remotes, export and import.

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(_cx: &Context, command: Command) -> Result {
    match command {}
}

//! Commands that mount commits.

mod mount;
mod unmount;

use crate::context::Context;
use crate::failure::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    Mount(mount::Args),
    #[command(alias = "umount")]
    Unmount(unmount::Args),
}

pub fn run(cx: &Context, command: Command) -> Result {
    match command {
        Command::Mount(args) => mount::run(cx, args),
        Command::Unmount(args) => unmount::run(cx, args),
    }
}

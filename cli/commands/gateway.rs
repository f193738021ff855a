use crate::context::Context;
use crate::failure::Result;

/// Carry a sandbox's network; sbx starts this by itself
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {}

pub fn run(_: &Context, _: Args) -> Result {
    Ok(())
}

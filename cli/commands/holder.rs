use crate::context::Context;
use crate::failure::Result;

/// Keep mounts and sandboxes; sbx starts this by itself
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {}

pub fn run(_: &Context, _: Args) -> Result {
    Ok(())
}

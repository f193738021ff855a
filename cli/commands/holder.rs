use sbx_fuse::Served;
use tracing_subscriber::filter::LevelFilter;

use super::serve::{LogFormat, start_logging};
use crate::context::Context;
use crate::failure::Result;

/// Keep mounts and sandboxes; sbx starts this by itself
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    /// The least severe events to log
    #[arg(long, value_name = "LEVEL", env = "SBX_LOG", default_value = "warn")]
    log_level: LevelFilter,
}

pub fn run(cx: &Context, args: Args) -> Result {
    start_logging(cx, args.log_level, Some(LogFormat::Json));
    let held = sbx_holder::daemon::run(cx.client.store_dir(), Served::new);
    Ok(held.map_err(sbx_server::Error::from)?)
}

use std::io::Write;
use std::net::SocketAddr;

use sbx_server::Ui;

use crate::context::Context;
use crate::failure::Result;

/// Serve a web view of the store, and print its address
///
/// It shows repos, sandboxes, each step with its output and changes, files and storage, and can tag,
/// fork and roll back. Whoever has the address acts as the store's owner, unless a token is given.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx ui
  sbx ui --listen 127.0.0.1:7421")]
pub struct Args {
    /// A loopback address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// Give only the rights of the token with this secret
    #[arg(long, value_name = "SECRET", env = "SBX_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    cx.require_local("ui")?;
    let ui = Ui::bind(cx.client.store_dir().into(), args.listen, args.token)?;
    let url = ui.url();
    cx.print(&serde_json::json!({ "url": url }), &url, |out| writeln!(out, "{url}"))?;
    match ui.serve()? {}
}

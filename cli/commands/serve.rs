use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use sbx_server::{Address, ServeOptions, Tls};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::context::{Context, bytes};
use crate::failure::Result;

/// Own the store and serve the gRPC API
///
/// The store's own Unix socket is always served, and other sbx commands forward to it. TCP needs a
/// bearer token (see `sbx token`), and TLS unless the address is loopback. SIGTERM or SIGINT lets
/// running calls finish first. Mounts and sandboxes keep running when a server stops. A server that
/// sbx started by itself gives way to this one.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx serve
  sbx serve --listen 127.0.0.1:7420 --metrics 127.0.0.1:9420
  sbx serve --listen 0.0.0.0:7420 --tls-cert cert.pem --tls-key key.pem
  sbx serve --stop")]
pub struct Args {
    /// Also listen on unix:PATH or HOST:PORT
    #[arg(long, value_name = "ADDR")]
    listen: Vec<Address>,
    /// The certificate chain for TCP, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// How long running calls get to finish at shutdown
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain_timeout: u32,
    /// How long a streaming client may make no progress
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    stall_timeout: u32,
    /// The most that one call may stream in
    #[arg(long, value_name = "MIB", default_value_t = 1 << 20)]
    max_upload: u32,
    /// How to write logs to stderr [default: text on a terminal, else json]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// The least severe events to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "SBX_LOG", default_value = "info")]
    log_level: LevelFilter,
    /// Start one in the background unless one is running, and print its socket. It leaves when idle
    #[arg(long, conflicts_with_all = ["listen", "tls_cert", "metrics", "on_demand", "stop"])]
    start: bool,
    /// Stop the store's server, and return once it has ended
    #[arg(long, conflicts_with_all = ["listen", "tls_cert", "metrics", "on_demand"])]
    stop: bool,
    /// With --stop: also suspend every sandbox and unmount everything
    #[arg(long, requires = "stop")]
    all: bool,
    /// Leave once nothing needs a server. For servers that sbx starts itself
    #[arg(long, hide = true)]
    on_demand: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

pub fn run(cx: &Context, args: Args) -> Result {
    cx.require_local("serve")?;
    if args.start {
        let socket = bytes(cx.client.start_server()?);
        let reply = serde_json::json!({ "socket": String::from_utf8_lossy(&socket) });
        return cx.print_with(&reply, |out| out.write_all(&socket).and_then(|()| writeln!(out)));
    }
    if args.stop {
        let stopped = sbx_server::stop(cx.client.store_dir(), args.all)?;
        let text = if stopped { "Stopped" } else { "No server is running" };
        let reply = serde_json::json!({ "stopped": stopped });
        return cx.print(&reply, "", |out| writeln!(out, "{text}"));
    }
    start_logging(cx, args.log_level, args.log_format);
    let tls = match (args.tls_cert, args.tls_key) {
        (Some(certificate), Some(key)) => {
            Some(Tls { certificate: cx.absolute(certificate)?, key: cx.absolute(key)? })
        }
        _ => None,
    };
    let options = ServeOptions {
        listen: args.listen,
        tls,
        metrics: args.metrics,
        drain_timeout: Duration::from_secs(args.drain_timeout.into()),
        stall_timeout: Duration::from_secs(args.stall_timeout.into()),
        max_upload_bytes: u64::from(args.max_upload) << 20,
        on_demand: args.on_demand,
    };
    Ok(sbx_server::serve(cx.client.store_dir(), options)?)
}

pub(super) fn start_logging(cx: &Context, level: LevelFilter, format: Option<LogFormat>) {
    let terminal = io::stderr().is_terminal();
    let level = if cx.quiet { level.min(LevelFilter::WARN) } else { level };
    let filter = Targets::new()
        .with_target("sbx", level)
        // It warns of each optional request that a filesystem leaves to the kernel.
        .with_target("fuser", level.min(LevelFilter::ERROR))
        .with_default(level.min(LevelFilter::WARN));
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    match format.unwrap_or(if terminal && !cx.json { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => registry.with(logs.with_ansi(terminal)).init(),
        LogFormat::Json => registry.with(logs.json().flatten_event(true)).init(),
    }
}

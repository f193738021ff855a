use std::io::Write;
use std::path::PathBuf;

use sbx_proto::CloneRequest;

use super::remote::Location;
use super::vm::{Binary, announce, runsc};
use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::print::transfer;
use crate::text::{Text, short};

/// Make a workspace, or a running sandbox, from a remote
///
/// Makes a repo with the remote origin, pulls every branch, and checks out --branch, else main. A
/// sandbox that `run` made is started, with no network unless one is given here. On a shared remote,
/// --repo says which to take.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx clone s3://sandboxes/agent-7
  sbx clone s3://fleet box --repo agent-7 --key ~/fleet.key --lazy")]
pub struct Args {
    #[command(flatten)]
    location: Location,
    /// An empty or absent directory [default: the repo's name]
    dir: Option<PathBuf>,
    /// Mount it, and fetch data only when it is read
    #[arg(long)]
    lazy: bool,
    /// Check out a sandbox's files, and start nothing
    #[arg(long, conflicts_with_all = ["kind", "net", "allow", "publish"])]
    no_start: bool,
    /// The least isolation to start a sandbox with [default: the setting sandbox-kind]
    #[arg(long, value_parser = parse::non_empty)]
    kind: Option<String>,
    /// A sandbox's network: none, or public [default: none]
    #[arg(long, value_name = "ACCESS", value_parser = parse::non_empty)]
    net: Option<String>,
    /// Let it reach this public host, and none that is not named
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Publish a TCP port, on loopback unless an address is named
    #[arg(short, long, value_name = "[ADDR:]PORT:INSIDE")]
    publish: Vec<String>,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(CloneRequest {
        scope: cx.scope(),
        remote: Some(args.location.remote(cx)?),
        to: cx.optional_host_path(args.dir)?,
        lazy: args.lazy,
        credentials: transfer::credentials(),
        no_start: args.no_start,
        kind: args.kind.unwrap_or_default(),
        network: args.net.unwrap_or_default(),
        allow: args.allow,
        publish: args.publish,
        firecracker: args.binary.find(cx)?,
        runsc: runsc(cx)?,
    })?;
    let workspace = reply.workspace.clone().unwrap_or_default();
    cx.print(&reply, &workspace.head, |out| {
        if let Some(sandbox) = &reply.sandbox {
            announce(out, "Started", &reply.sandbox)?;
            return sandbox
                .ports
                .iter()
                .try_for_each(|port| writeln!(out, "Published {}", Text(port)));
        }
        let (repo, branch) = (Text(&workspace.repo), Text(&workspace.branch));
        let (dir, head) = (Text(&workspace.dir), short(&workspace.head));
        writeln!(out, "Cloned repo {repo} into {dir}, on branch {branch} at {head}")
    })
}

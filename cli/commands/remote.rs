use std::io::Write;
use std::path::Path;

use sbx_proto::{
    AddRemoteRequest, EvictRequest, ListRemotesRequest, Remote, RemoveRemoteRequest,
    ShowRemoteRequest,
};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::print::transfer;
use crate::text::{Text, short, size};

/// List, add or remove a repo's remotes
///
/// A URL holds one repo. Keys come from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
/// AWS_SESSION_TOKEN, and are never stored.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx remote add origin s3://sandboxes/agent-7
  sbx remote add origin s3://sandboxes/agent-7 --endpoint http://127.0.0.1:8333
  sbx remote add backup file:///mnt/backup/agent-7
  sbx remote show origin
  sbx remote evict --to 20G")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the repo's remotes
    #[command(alias = "ls")]
    List,
    /// Name a place to push to and pull from; makes the repo if it is new
    Add {
        name: String,
        /// s3://BUCKET/PREFIX, file:///DIR or a directory's path
        url: String,
        /// The S3 server [default: $AWS_ENDPOINT_URL when it is used, else Amazon's]
        #[arg(long, value_name = "URL")]
        endpoint: Option<String>,
        /// The S3 region [default: $AWS_REGION when it is used, else us-east-1]
        #[arg(long, value_name = "NAME")]
        region: Option<String>,
    },
    /// Forget a remote; nothing on it is deleted
    #[command(alias = "remove")]
    Rm { name: String },
    /// Ask a remote for its branches and tags
    Show { name: Option<String> },
    /// Drop the store's copies of pushed data, in every repo; reads fetch it again
    Evict {
        /// Stop at this size [default: the setting cache-size, else 0]
        #[arg(long, value_name = "SIZE")]
        to: Option<String>,
    },
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(Command::List) {
        Command::List => list(cx),
        Command::Add { name, url, endpoint, region } => {
            // As in git, a colon before any slash is a mistyped URL.
            let is_path = url.split('/').next().is_some_and(|start| !start.contains(':'));
            let url = match is_path && !url.is_empty() {
                true => directory_url(&cx.absolute(url)?)?,
                false => url,
            };
            let remote = Remote {
                name,
                url,
                endpoint: endpoint.unwrap_or_default(),
                region: region.unwrap_or_default(),
            };
            let reply =
                cx.call(AddRemoteRequest { scope: cx.scope(), remote: Some(remote.clone()) })?;
            cx.print(&reply, "", |out| {
                writeln!(out, "Added remote {} to repo {}", Text(&remote.name), Text(&reply.repo))
            })
        }
        Command::Rm { name } => {
            let reply = cx.call(RemoveRemoteRequest { scope: cx.scope(), name: name.clone() })?;
            cx.print(&reply, "", |out| writeln!(out, "Removed remote {}", Text(&name)))
        }
        Command::Show { name } => show(cx, name.unwrap_or_default()),
        Command::Evict { to } => {
            let reply = cx.call(EvictRequest {
                size: to.unwrap_or_default(),
                credentials: transfer::credentials(),
            })?;
            cx.print(&reply, &reply.freed_bytes.to_string(), |out| {
                writeln!(
                    out,
                    "Freed {}; the store holds {}",
                    size(reply.freed_bytes),
                    size(reply.stored_bytes)
                )
            })
        }
    }
}

/// Links and `..` are resolved as far as the path exists, so the URL outlasts the current directory.
fn directory_url(path: &Path) -> Result<String> {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    let url = path
        .ancestors()
        .find_map(resolve)
        .and_then(|real| Some(format!("file://{}", real.to_str()?)));
    url.ok_or_else(|| Failure::usage(format!("{path:?} is not UTF-8"), "choose another directory"))
}

fn list(cx: &Context) -> Result {
    let reply = cx.call(ListRemotesRequest { scope: cx.scope() })?;
    let names: Vec<_> = reply.remotes.iter().map(|remote| remote.name.as_str()).collect();
    cx.print(&reply, &names.join("\n"), |out| {
        out.table(reply.remotes.iter().map(|remote| {
            [&remote.name, &remote.url, &remote.endpoint, &remote.region]
                .map(|text| Text(text).to_string())
        }))
    })
}

fn show(cx: &Context, remote: String) -> Result {
    let request = ShowRemoteRequest {
        scope: cx.scope(),
        remote,
        credentials: transfer::credentials(),
        ..ShowRemoteRequest::default()
    };
    cx.print_pages(request, |out, page| {
        if cx.quiet {
            return page.refs.iter().try_for_each(|found| writeln!(out, "{}", Text(&found.name)));
        }
        out.table(page.refs.iter().map(|found| {
            [found.kind.clone(), Text(&found.name).to_string(), short(&found.id).into()]
        }))
    })
}

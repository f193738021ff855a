use std::io::Write;
use std::path::{Path, PathBuf};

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
/// A URL holds one repo, or many if it is shared. Keys to a bucket come from the AWS variables or
/// an AWS profile, and are never stored.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx remote add origin s3://sandboxes/agent-7
  sbx remote add origin s3://sandboxes/agent-7 --endpoint http://127.0.0.1:8333
  sbx remote add backup file:///mnt/backup/agent-7
  sbx remote add origin s3://fleet --shared --key ~/fleet.key --default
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
    List {
        /// List the one that new repos get instead
        #[arg(long)]
        default: bool,
    },
    /// Name a place to push to and pull from; makes the repo if it is new
    Add {
        name: String,
        #[command(flatten)]
        location: Location,
        /// It holds many repos by name, and what they have in common once
        #[arg(long)]
        shared: bool,
        /// Give it to each repo that is made from now on, and not to this one
        #[arg(long, requires = "shared")]
        default: bool,
    },
    /// Forget a remote; nothing on it is deleted
    #[command(alias = "remove")]
    Rm {
        name: String,
        /// Only stop giving it to new repos
        #[arg(long)]
        default: bool,
    },
    /// Ask a remote for its branches and tags
    Show { name: Option<String> },
    /// Drop the store's copies of pushed data, in every repo; reads fetch it again
    Evict {
        /// Stop at this size [default: the setting cache-size, else 0]
        #[arg(long, value_name = "SIZE")]
        to: Option<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct Location {
    /// s3://BUCKET/PREFIX, file:///DIR or a directory's path
    url: String,
    /// The S3 server [default: $AWS_ENDPOINT_URL when it is used, else Amazon's]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The S3 region [default: $AWS_REGION when it is used, else us-east-1]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,
    /// Put the bucket's name before the server's, and not in the path
    #[arg(long)]
    virtual_hosted: bool,
    /// It is encrypted, with the key in this file; the file is read at each use
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Location {
    pub(super) fn remote(self, cx: &Context) -> Result<Remote> {
        // As in git, a colon before any slash is a mistyped URL.
        let is_path = self.url.split('/').next().is_some_and(|start| !start.contains(':'));
        let url = match is_path && !self.url.is_empty() {
            true => directory_url(&cx.absolute(self.url)?)?,
            false => self.url,
        };
        Ok(Remote {
            url,
            endpoint: self.endpoint.unwrap_or_default(),
            region: self.region.unwrap_or_default(),
            virtual_hosted: self.virtual_hosted,
            key_file: cx.optional_host_path(self.key)?,
            ..Remote::default()
        })
    }
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(Command::List { default: false }) {
        Command::List { default } => list(cx, default),
        Command::Add { name, location, shared, default } => {
            let remote = Some(Remote { name: name.clone(), shared, ..location.remote(cx)? });
            let reply =
                cx.call(AddRemoteRequest { scope: cx.scope(), remote, for_new_repos: default })?;
            cx.print(&reply, "", |out| match default {
                true => writeln!(out, "New repos get the remote {}", Text(&name)),
                false => {
                    writeln!(out, "Added remote {} to repo {}", Text(&name), Text(&reply.repo))
                }
            })
        }
        Command::Rm { name, default } => {
            let request = RemoveRemoteRequest {
                scope: cx.scope(),
                name: name.clone(),
                for_new_repos: default,
            };
            cx.print(&cx.call(request)?, "", |out| match default {
                true => writeln!(out, "New repos no longer get the remote {}", Text(&name)),
                false => writeln!(out, "Removed remote {}", Text(&name)),
            })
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

fn list(cx: &Context, for_new_repos: bool) -> Result {
    let reply = cx.call(ListRemotesRequest { scope: cx.scope(), for_new_repos })?;
    let names: Vec<_> = reply.remotes.iter().map(|remote| remote.name.as_str()).collect();
    cx.print(&reply, &names.join("\n"), |out| {
        out.table(reply.remotes.iter().map(|remote| {
            let traits = [("shared", remote.shared), ("encrypted", !remote.key_file.is_empty())];
            let traits = Vec::from_iter(traits.iter().filter(|it| it.1).map(|it| it.0)).join(", ");
            [&remote.name, &remote.url, &remote.endpoint, &remote.region, &traits]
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

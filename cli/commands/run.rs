use std::io::Write;
use std::path::{Path, PathBuf};

use sbx_proto::{RunRequest, Workspace};

use super::exec::Setting;
use super::vm::{Binary, announce, runsc};
use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::Text;

/// Make a running sandbox from an image
///
/// DIR becomes its workspace, with a first commit. There, exec, shell and cp act inside it, and
/// commit, fork, merge and rollback act on it. The image's own command is not started.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx run python:3.12 --to box --net public
  sbx run root.tar --to box --kind container -p 8080:80
  sbx -C box run HEAD~2 --to ../older")]
pub struct Args {
    /// A reference to a registry, an OCI or `docker save` archive, a tar of a root, or a REV
    #[arg(value_parser = parse::non_empty)]
    image: String,
    /// The new workspace: an empty or absent directory. Without it, --repo and --branch name it
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// The repo in which IMAGE is a REV. The sandbox gets none of its history
    #[arg(long, value_name = "REPO", value_parser = parse::non_empty)]
    template: Option<String>,
    /// vm, gvisor or container [default: the setting sandbox-kind, which is vm unless set]
    #[arg(long, value_parser = parse::non_empty)]
    kind: Option<String>,
    /// Limit it to this many CPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Limit its memory, as in 512M
    #[arg(long, alias = "memory", value_name = "SIZE", value_parser = parse::non_empty)]
    mem: Option<String>,
    /// The size of a VM's disk
    #[arg(long, value_name = "SIZE", value_parser = parse::non_empty)]
    disk_size: Option<String>,
    #[command(flatten)]
    setting: Setting,
    /// none, or public for all but the host's and private addresses [default: none]
    #[arg(long, value_name = "ACCESS", value_parser = parse::non_empty)]
    net: Option<String>,
    /// Let it reach this public host, and none that is not named
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Publish a TCP port, on loopback unless an address is named
    #[arg(short, long, value_name = "[ADDR:]PORT:INSIDE")]
    publish: Vec<String>,
    /// Suspend it once it has been unused for this long; using it wakes it
    #[arg(long, value_name = "DURATION", value_parser = parse::non_empty)]
    idle: Option<String>,
    /// Commit and remove it once no command has named it for this long
    #[arg(long, value_name = "DURATION", value_parser = parse::non_empty)]
    expire: Option<String>,
    /// A VM's kernel [default: the host's]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// That kernel's modules
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
    /// Ask the registry even if the store has the image
    #[arg(long)]
    pull: bool,
    /// Start from REV's files, without its memory
    #[arg(long)]
    from_files: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    // A directory that merely has an image's name is not that image.
    let is_archive = |path: &Path| path.is_file() || path.join("index.json").is_file();
    let is_local = !cx.client.is_remote();
    let archive = cx.absolute(&args.image).ok().filter(|path| is_local && is_archive(path));
    let is_placed = args.to.is_none();
    let mut request = RunRequest {
        scope: cx.scope(),
        archive: cx.optional_host_path(archive)?,
        image: args.image,
        to: cx.optional_host_path(args.to)?,
        template: args.template.unwrap_or_default(),
        expire: args.expire.unwrap_or_default(),
        kind: args.kind.unwrap_or_default(),
        env: args.setting.env,
        user: args.setting.user.unwrap_or_default(),
        workdir: args.setting.workdir.unwrap_or_default(),
        cpus: args.cpus.unwrap_or_default(),
        memory: args.mem.unwrap_or_default(),
        disk_size: args.disk_size.unwrap_or_default(),
        network: args.net.unwrap_or_default(),
        allow: args.allow,
        publish: args.publish,
        idle: args.idle.unwrap_or_default(),
        kernel: cx.optional_host_path(args.kernel)?,
        modules: cx.optional_host_path(args.modules)?,
        pull: args.pull,
        from_files: args.from_files,
        ..RunRequest::default()
    };
    if is_local {
        (request.firecracker, request.runsc) = (args.binary.find(cx)?, runsc(cx)?);
        request.docker_config = cx.optional_host_path(parse::docker_config())?;
    }
    let reply = cx.call(request)?;
    let sandbox = reply.sandbox.clone().unwrap_or_default();
    let Workspace { repo, branch, head, .. } = &sandbox.workspace.unwrap_or_default();
    cx.print(&reply, head, |out| {
        announce(out, "Started", &reply.sandbox)?;
        if is_placed {
            writeln!(out, "Reach it with --repo {} --branch {}", Text(repo), Text(branch))?;
        }
        sandbox.ports.iter().try_for_each(|port| writeln!(out, "Published {}", Text(port)))
    })
}

use std::io::Write;
use std::path::PathBuf;

use clap::ArgGroup;
use sbx_proto::{StartVmRequest, VmJailer, VmSettings};

use super::vm::{Binary, announce, find_program};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;

/// Boot a VM, or restore a commit, in a new workspace
///
/// DIR gets console.log, console.in (a FIFO), firecracker.log, disks/ and, for a guest with vsock,
/// vsock/v.sock. In --net, --netns and --vsock, {n} stands for a number that no other VM of the
/// store has, so that forks get devices of their own.
#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").args(["rev", "config"]).required(true)))]
#[command(after_help = "\
Examples:
  sbx vm start --config vm.json --to agent --commit-every 30s
  sbx vm start main~2 --repo agent --to retry -b retry
  sbx vm start golden --repo agent --to run --net 'eth0=tap{n}'")]
pub struct Args {
    /// The commit to restore
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// Boot from Firecracker's JSON configuration; its disks are imported, and never written to
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The VM's workspace: an empty or absent directory
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Make this branch and follow it
    #[arg(short = 'b', long, value_name = "NAME", value_parser = parse::non_empty)]
    new_branch: Option<String>,
    /// Commit this often, such as 500ms, 30s or 5m
    #[arg(long, value_name = "DURATION", value_parser = milliseconds)]
    commit_every: Option<u64>,
    /// Connect a guest interface to this tap device
    #[arg(long, value_name = "IFACE=TAP", value_parser = parse::pair)]
    net: Vec<(String, String)>,
    /// Run in this network namespace, such as /var/run/netns/vm{n}
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// The vsock device's host socket [default: DIR/vsock/v.sock]
    #[arg(long, value_name = "PATH")]
    vsock: Option<PathBuf>,
    /// Where restored memory comes from [default: the first that the host and the guest allow]
    #[arg(long, value_name = "BACKEND", value_parser = ["fuse", "uffd", "copy"], ignore_case = true)]
    memory: Option<String>,
    /// Keep disks as plain files, and not copy-on-write on the mount
    #[arg(long)]
    copy_disks: bool,
    /// Move a restored guest's wall clock on to the present
    #[arg(long)]
    sync_clock: bool,
    /// Restore even if the snapshot's format or CPU does not fit
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    binary: Binary,
    /// One more argument for Firecracker, such as --enable-pci
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    firecracker_arg: Vec<String>,
    /// Run under this jailer
    #[arg(long, value_name = "PATH", requires_all = ["uid", "gid"])]
    jailer: Option<PathBuf>,
    /// The user that the jailer switches to
    #[arg(long, requires = "jailer")]
    uid: Option<u32>,
    /// Add each VM's {n} to --uid, so that no two share a user
    #[arg(long, requires = "jailer")]
    uid_per_vm: bool,
    /// The group that the jailer switches to
    #[arg(long, requires = "jailer")]
    gid: Option<u32>,
    /// One more argument for the jailer, such as --cgroup
    #[arg(long, value_name = "ARG", requires = "jailer", allow_hyphen_values = true)]
    jailer_arg: Vec<String>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let template = |path: Option<PathBuf>| {
        String::from_utf8(cx.optional_host_path(path)?).map_err(|_| {
            Failure::usage("Firecracker takes only UTF-8 paths", "choose another path")
        })
    };
    let jailer = args.jailer.map(|name| find_program(cx, &name)).transpose()?;
    let settings = VmSettings {
        firecracker: args.binary.find(cx)?,
        firecracker_args: args.firecracker_arg,
        jailer: jailer.map(|program| VmJailer {
            program,
            uid: args.uid.unwrap_or_default(),
            gid: args.gid.unwrap_or_default(),
            args: args.jailer_arg,
            uid_per_vm: args.uid_per_vm,
        }),
        memory: args.memory.unwrap_or_default().to_lowercase(),
        copy_disks: args.copy_disks,
        taps: args.net.into_iter().collect(),
        netns: template(args.netns)?,
        vsock: template(args.vsock)?,
        sync_clock: args.sync_clock,
        commit_every_millis: args.commit_every.unwrap_or_default(),
    };
    let reply = cx.call(StartVmRequest {
        scope: cx.scope(),
        rev: args.rev.unwrap_or_default(),
        config: cx.optional_host_path(args.config)?,
        to: cx.host_path(args.to)?,
        new_branch: args.new_branch.unwrap_or_default(),
        settings: Some(settings),
        force: args.force,
    })?;
    cx.print(&reply, "", |out| {
        announce(out, "Started", &reply.vm)?;
        writeln!(out, "Its console is console.log and console.in there")
    })
}

fn milliseconds(text: &str) -> std::result::Result<u64, &'static str> {
    let duration = text.parse::<jiff::SignedDuration>().ok();
    let millis = duration.and_then(|duration| u64::try_from(duration.as_millis()).ok());
    millis.filter(|&millis| millis > 0).ok_or("expected a duration such as 500ms, 30s, 5m or 2h")
}

use std::ffi::{OsStr, OsString};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::ArgGroup;
use sbx_proto::commit_request::Source;
use sbx_proto::{
    CommitRequest, Dialect, Disk, FirecrackerSource, IdRange, OverlaySource, SnapshotSource,
};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, short, size, subject};

/// Store a workspace, a directory, an overlay or a VM
///
/// Everything is captured, .git and git-ignored files too; only .sbxignore excludes. With nothing
/// changed and no --meta, this succeeds and prints the current commit.
#[derive(clap::Args)]
#[command(
    group(ArgGroup::new("snapshot").args(["memory", "memory_diff"])),
    group(ArgGroup::new("under").args(["lower", "base"])),
    after_help = "\
Examples:
  sbx commit -m 'tests pass' --meta step=12
  sbx commit --repo web --branch main --dir /srv/web
  sbx commit --repo box --upper /ctr/upper --lower /images/debian
  sbx commit --repo vm --memory mem --vmstate state --disk root=root.ext4
  sbx commit --repo vm --memory-diff diff --expect main --vmstate state --disk root=root.ext4"
)]
pub struct Args {
    /// Describe the commit; each further one is a paragraph
    #[arg(short, long, value_name = "MSG", allow_hyphen_values = true)]
    message: Vec<String>,
    /// Changes nothing; it is here for those who are used to git
    #[arg(short = 'a', hide = true)]
    _all: bool,
    /// Commit to a new branch
    #[arg(short = 'b', long, value_name = "NEW", value_parser = parse::non_empty)]
    new_branch: Option<String>,
    /// Attach searchable metadata
    #[arg(long, value_name = "K=V", value_parser = parse::pair)]
    meta: Vec<(String, String)>,
    /// Record this author instead of the user's name
    #[arg(long, value_name = "NAME")]
    author: Option<String>,
    /// Record this time instead of the present
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    date: Option<String>,
    /// Make a retry return the first result instead of committing again
    #[arg(long, value_name = "ID", value_parser = parse::non_empty)]
    request_id: Option<String>,
    /// Refuse unless the branch is at REV ("none": unless it does not exist)
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    expect: Option<String>,
    /// Start a new branch from REV
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    parent: Option<String>,
    /// Commit even if nothing changed
    #[arg(long)]
    allow_empty: bool,
    /// Store files that never stop changing, and name them in the commit
    #[arg(long)]
    allow_changing: bool,
    /// Commit DIR, which need not be a workspace; with a VM, store it as files/
    #[arg(long, value_name = "DIR", conflicts_with_all = ["upper", "firecracker"])]
    dir: Option<PathBuf>,

    /// Commit the merged tree of the overlay with this upper
    #[arg(long, value_name = "DIR", help_heading = "Overlays", requires = "under", conflicts_with_all = ["snapshot", "firecracker"])]
    upper: Option<PathBuf>,
    /// The overlay's lower directories, top first
    #[arg(long, value_name = "DIR", num_args = 1.., help_heading = "Overlays", requires = "upper")]
    lower: Vec<PathBuf>,
    /// The commit that the upper was mounted on
    #[arg(long, value_name = "REV", help_heading = "Overlays", requires = "upper", value_parser = parse::revision)]
    base: Option<String>,
    /// How the upper marks deletions [default: as it was mounted]
    #[arg(long, help_heading = "Overlays", requires = "upper")]
    dialect: Option<DialectArg>,
    /// Store owners as a container with this mapping sees them
    #[arg(long, value_name = "CONTAINER:HOST:COUNT", value_delimiter = ',', value_parser = parse::id_range, help_heading = "Overlays")]
    uid_map: Vec<IdRange>,
    /// The same for groups
    #[arg(long, value_name = "CONTAINER:HOST:COUNT", value_delimiter = ',', value_parser = parse::id_range, help_heading = "Overlays")]
    gid_map: Vec<IdRange>,

    /// The memory file of a Full snapshot
    #[arg(long, value_name = "FILE", help_heading = "VMs", requires = "vmstate")]
    memory: Option<PathBuf>,
    /// The memory file of a Diff snapshot; --expect must name the VM's previous snapshot
    #[arg(long, value_name = "FILE", help_heading = "VMs", requires_all = ["vmstate", "expect"])]
    memory_diff: Option<PathBuf>,
    /// The snapshot's device state
    #[arg(long, value_name = "FILE", help_heading = "VMs", requires = "snapshot")]
    vmstate: Option<PathBuf>,
    /// A disk of the same instant
    #[arg(long, value_name = "NAME=FILE", help_heading = "VMs", requires = "snapshot")]
    disk: Vec<OsString>,
    /// Leave out a disk that the parent has
    #[arg(long, value_name = "NAME", help_heading = "VMs", requires = "snapshot")]
    drop_disk: Vec<String>,
    /// The machine record: JSON, or a file that holds it
    #[arg(long, value_name = "JSON", help_heading = "VMs", requires = "snapshot")]
    machine: Option<String>,
    /// Snapshot the running Firecracker behind this API socket. A paused VM stays paused. Any
    /// snapshot resets Firecracker's dirty-page tracking and the guest's vsock connections
    #[arg(long, value_name = "SOCKET", help_heading = "VMs", conflicts_with = "snapshot")]
    firecracker: Option<PathBuf>,
    /// Take a Diff, which is right only if nothing else snapshots that Firecracker
    #[arg(long, help_heading = "VMs", requires = "firecracker")]
    diff: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DialectArg {
    Kernel,
    Userxattr,
    FuseOverlayfs,
    Oci,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let source = source(cx, &args)?;
    let message = args.message.join("\n\n");
    let reply = cx.call(CommitRequest {
        scope: cx.scope(),
        message: message.clone(),
        metadata: args.meta.into_iter().collect(),
        author: args.author.unwrap_or_default(),
        time: args.date.unwrap_or_default(),
        new_branch: args.new_branch.unwrap_or_default(),
        parent: args.parent.unwrap_or_default(),
        expect: args.expect.unwrap_or_default(),
        request_id: args.request_id.unwrap_or_default(),
        output: None,
        allow_empty: args.allow_empty,
        allow_changing: args.allow_changing,
        uid_map: args.uid_map,
        gid_map: args.gid_map,
        source,
    })?;
    cx.print(&reply, &reply.id, |out| {
        let (branch, id) = (Text(&reply.branch), short(&reply.id));
        if reply.replayed {
            return writeln!(out, "Already done: this request gave {id} on {branch}");
        }
        if !reply.created {
            return writeln!(out, "Nothing changed: {branch} is at {id}");
        }
        writeln!(out, "{}", format!("[{branch} {id}] {}", subject(&message)).trim_end())?;
        let stats = reply.stats.unwrap_or_default();
        write!(out, " {} new, stored in {}", size(stats.new_bytes), size(stats.stored_bytes))?;
        if reply.paused_micros > 0 {
            write!(out, "; paused for {:.1} ms", reply.paused_micros as f64 / 1e3)?;
        }
        writeln!(out)
    })
}

fn source(cx: &Context, args: &Args) -> Result<Option<Source>> {
    Ok(Some(if let Some(upper) = &args.upper {
        let dialect = match args.dialect {
            None => Dialect::Unspecified,
            Some(DialectArg::Kernel) => Dialect::Kernel,
            Some(DialectArg::Userxattr) => Dialect::Userxattr,
            Some(DialectArg::FuseOverlayfs) => Dialect::FuseOverlayfs,
            Some(DialectArg::Oci) => Dialect::Oci,
        };
        Source::Overlay(OverlaySource {
            upper: cx.host_path(upper)?,
            lowers: args.lower.iter().map(|lower| cx.host_path(lower)).collect::<Result<_>>()?,
            base: args.base.clone().unwrap_or_default(),
            dialect: dialect.into(),
        })
    } else if let Some(memory) = args.memory.as_ref().or(args.memory_diff.as_ref()) {
        Source::Snapshot(SnapshotSource {
            memory: cx.host_path(memory)?,
            memory_is_diff: args.memory_diff.is_some(),
            vmstate: cx.optional_host_path(args.vmstate.as_ref())?,
            disks: args.disk.iter().map(|arg| disk(cx, arg)).collect::<Result<_>>()?,
            drop_disks: args.drop_disk.clone(),
            dir: cx.optional_host_path(args.dir.as_ref())?,
            machine: args.machine.as_deref().map_or(Ok(String::new()), |arg| machine(cx, arg))?,
        })
    } else if let Some(socket) = &args.firecracker {
        Source::Firecracker(FirecrackerSource { socket: cx.host_path(socket)?, diff: args.diff })
    } else if let Some(dir) = &args.dir {
        Source::Dir(cx.host_path(dir)?)
    } else {
        return Ok(None);
    }))
}

fn disk(cx: &Context, argument: &OsString) -> Result<Disk> {
    let mut parts = argument.as_bytes().splitn(2, |&byte| byte == b'=');
    match (parts.next().map(str::from_utf8), parts.next()) {
        (Some(Ok(name)), Some(path)) if !name.is_empty() && !path.is_empty() => {
            Ok(Disk { name: name.to_owned(), path: cx.host_path(OsStr::from_bytes(path))? })
        }
        _ => Err(Failure::usage(
            format!("--disk {} is not NAME=FILE", Text(argument.as_bytes())),
            "name the disk, as in --disk root=rootfs.ext4",
        )),
    }
}

fn machine(cx: &Context, argument: &str) -> Result<String> {
    // More than the store takes, so that a longer record is refused, and not cut.
    const MAX_BYTES: u64 = 2 << 20;
    if argument.trim_start().starts_with('{') {
        return Ok(argument.to_owned());
    }
    let path = cx.host_path(argument)?;
    let mut json = String::new();
    std::fs::File::open(OsStr::from_bytes(&path))
        .and_then(|file| file.take(MAX_BYTES).read_to_string(&mut json))
        .map_err(|error| {
            Failure::usage(
                format!(
                    "--machine {argument} is neither a JSON object nor a readable file: {error}"
                ),
                "give the record itself, as in --machine '{\"firecracker_version\": \"1.13.0\"}'",
            )
        })?;
    Ok(json.trim_start_matches('\u{feff}').to_owned())
}

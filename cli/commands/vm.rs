//! Commands for the sandboxes and Firecracker VMs that sbx runs.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sbx_proto::{Scope, Vm};

use super::{vm_list, vm_logs, vm_resume, vm_serve_memory, vm_start, vm_stop, vm_suspend};
use crate::context::{Context, bytes};
use crate::failure::Result;
use crate::text::{Text, short};

/// List, suspend, resume and stop sandboxes, or start a Firecracker VM of your own
///
/// In a sandbox's workspace, commit, fork, checkout, rollback and undo act on the live sandbox.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx sandbox list
  sbx sandbox suspend box
  sbx vm start --config vm.json --to agent")]
pub struct Args {
    #[command(subcommand)]
    command: Option<VmCommand>,
}

#[derive(clap::Subcommand)]
enum VmCommand {
    Start(Box<vm_start::Args>),
    Suspend(vm_suspend::Args),
    Resume(vm_resume::Args),
    Stop(vm_stop::Args),
    #[command(alias = "ls")]
    List(vm_list::Args),
    Logs(vm_logs::Args),
    ServeMemory(vm_serve_memory::Args),
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(VmCommand::List(vm_list::Args {})) {
        VmCommand::Start(args) => vm_start::run(cx, *args),
        VmCommand::Suspend(args) => vm_suspend::run(cx, args),
        VmCommand::Resume(args) => vm_resume::run(cx, args),
        VmCommand::Stop(args) => vm_stop::run(cx, args),
        VmCommand::List(args) => vm_list::run(cx, args),
        VmCommand::Logs(args) => vm_logs::run(cx, args),
        VmCommand::ServeMemory(args) => vm_serve_memory::run(cx, args),
    }
}

#[derive(clap::Args)]
pub(super) struct Target {
    /// The sandbox's workspace [default: the one that you are in]
    dir: Option<PathBuf>,
}

impl Target {
    pub(super) fn scope(self, cx: &Context) -> Result<Option<Scope>> {
        let Some(dir) = self.dir else { return Ok(cx.scope()) };
        Ok(Some(Scope { dir: cx.host_path(dir)?, ..cx.scope().unwrap_or_default() }))
    }
}

#[derive(clap::Args)]
pub(super) struct Binary {
    /// The Firecracker to run [default: firecracker, on PATH]
    #[arg(long, value_name = "PATH", env = "SBX_FIRECRACKER")]
    firecracker_bin: Option<PathBuf>,
}

impl Binary {
    /// Empty if none was named and none is on our `PATH`, which leaves it to the server's.
    pub(super) fn find(self, cx: &Context) -> Result<Vec<u8>> {
        match self.firecracker_bin {
            Some(name) => find_program(cx, &name),
            None => Ok(on_path(Path::new("firecracker")).map(bytes).unwrap_or_default()),
        }
    }
}

/// The gVisor to run. Empty as for [`Binary::find`].
pub(super) fn runsc(cx: &Context) -> Result<Vec<u8>> {
    match std::env::var_os("SBX_RUNSC").filter(|name| !name.is_empty()) {
        Some(name) => find_program(cx, name.as_ref()),
        None => Ok(on_path(Path::new("runsc")).map(bytes).unwrap_or_default()),
    }
}

/// A bare name is looked up here, since the server may have another `PATH`.
pub(super) fn find_program(cx: &Context, name: &Path) -> Result<Vec<u8>> {
    let found = (name.components().count() == 1).then(|| on_path(name));
    cx.host_path(found.flatten().as_deref().unwrap_or(name))
}

fn on_path(name: &Path) -> Option<PathBuf> {
    let dirs = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&dirs).map(|dir| dir.join(name));
    candidates.find(|path| path.is_absolute() && path.is_file())
}

/// "Started the VM in DIR (repo R, branch B) at ID".
pub(super) fn announce(out: &mut impl Write, verb: &str, vm: &Option<Vm>) -> io::Result<()> {
    let Some(workspace) = vm.as_ref().and_then(|vm| vm.workspace.as_ref()) else {
        return Ok(());
    };
    let what = if workspace.kind == "vm" { "VM" } else { "sandbox" };
    write!(out, "{verb} the {what} in {} (repo {}, ", Text(&workspace.dir), Text(&workspace.repo))?;
    match workspace.branch.as_str() {
        "" => write!(out, "no branch)")?,
        branch => write!(out, "branch {})", Text(branch))?,
    }
    match workspace.head.as_str() {
        "" => writeln!(out),
        head => writeln!(out, " at {}", short(head)),
    }
}

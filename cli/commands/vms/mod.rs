//! Commands for Firecracker VMs that sbx runs.

mod doctor;
mod list;
mod resume;
mod serve_memory;
mod start;
mod stop;
mod suspend;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sbx_proto::{Scope, Vm};

use crate::context::{Context, bytes};
use crate::failure::Result;
use crate::text::{Text, short};

#[derive(clap::Subcommand)]
pub enum Command {
    Vm(Args),
    Doctor(doctor::Args),
}

/// Run Firecracker VMs
///
/// In a VM's workspace, commit, fork, checkout, rollback and undo act on the live VM.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx vm start --config vm.json --to agent
  sbx -C agent commit -m 'step 1'
  sbx vm suspend agent")]
pub struct Args {
    #[command(subcommand)]
    command: Option<VmCommand>,
}

#[derive(clap::Subcommand)]
enum VmCommand {
    Start(Box<start::Args>),
    Suspend(suspend::Args),
    Resume(resume::Args),
    Stop(stop::Args),
    #[command(alias = "ls")]
    List(list::Args),
    ServeMemory(serve_memory::Args),
}

pub fn run(cx: &Context, command: Command) -> Result {
    let command = match command {
        Command::Vm(args) => args.command.unwrap_or(VmCommand::List(list::Args {})),
        Command::Doctor(args) => return doctor::run(cx, args),
    };
    match command {
        VmCommand::Start(args) => start::run(cx, *args),
        VmCommand::Suspend(args) => suspend::run(cx, args),
        VmCommand::Resume(args) => resume::run(cx, args),
        VmCommand::Stop(args) => stop::run(cx, args),
        VmCommand::List(args) => list::run(cx, args),
        VmCommand::ServeMemory(args) => serve_memory::run(cx, args),
    }
}

#[derive(clap::Args)]
struct Target {
    /// The VM's workspace [default: the one that you are in]
    dir: Option<PathBuf>,
}

impl Target {
    fn scope(self, cx: &Context) -> Result<Option<Scope>> {
        let Some(dir) = self.dir else { return Ok(cx.scope()) };
        Ok(Some(Scope { dir: cx.host_path(dir)?, ..cx.scope().unwrap_or_default() }))
    }
}

#[derive(clap::Args)]
struct Binary {
    /// The Firecracker to run [default: firecracker, on PATH]
    #[arg(long, value_name = "PATH", env = "SBX_FIRECRACKER")]
    firecracker_bin: Option<PathBuf>,
}

impl Binary {
    /// Empty if none was named and none is on our `PATH`, which leaves it to the server's.
    fn find(self, cx: &Context) -> Result<Vec<u8>> {
        match self.firecracker_bin {
            Some(name) => find_program(cx, &name),
            None => Ok(on_path(Path::new("firecracker")).map(bytes).unwrap_or_default()),
        }
    }
}

/// A bare name is looked up here, since the server may have another `PATH`.
fn find_program(cx: &Context, name: &Path) -> Result<Vec<u8>> {
    let found = (name.components().count() == 1).then(|| on_path(name));
    cx.host_path(found.flatten().as_deref().unwrap_or(name))
}

fn on_path(name: &Path) -> Option<PathBuf> {
    let dirs = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&dirs).map(|dir| dir.join(name));
    candidates.find(|path| path.is_absolute() && path.is_file())
}

/// "Started the VM in DIR (repo R, branch B) at ID".
fn announce(out: &mut impl Write, verb: &str, vm: &Option<Vm>) -> io::Result<()> {
    let Some(workspace) = vm.as_ref().and_then(|vm| vm.workspace.as_ref()) else {
        return Ok(());
    };
    write!(out, "{verb} the VM in {} (repo {}, ", Text(&workspace.dir), Text(&workspace.repo))?;
    match workspace.branch.as_str() {
        "" => write!(out, "no branch)")?,
        branch => write!(out, "branch {})", Text(branch))?,
    }
    match workspace.head.as_str() {
        "" => writeln!(out),
        head => writeln!(out, " at {}", short(head)),
    }
}

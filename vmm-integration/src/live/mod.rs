//! VMs that sbx runs. Each has a workspace, and a [`Run`] for as long as it has a process.

mod boot_config;
mod console;
mod disks;
mod launch;
mod record;
mod run;
mod salvage;
mod settings;
mod start;
mod supervisor;
mod workflows;
mod working_copy;

pub use record::{Vm, VmProcess, VmState, is_vm};
pub(crate) use run::Run;
pub use settings::{MemoryBackend, Settings};
pub use start::{Boot, Restore};

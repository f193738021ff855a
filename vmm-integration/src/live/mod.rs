//! VMs that sbx runs. Each has a workspace, and a [`Run`] for as long as it has a process.

mod adoption;
mod api_proxy;
mod boot_config;
mod console;
mod disks;
mod driver;
mod guest;
mod launch;
mod lifecycle;
mod record;
mod run;
mod run_dir;
mod runtime;
mod salvage;
mod settings;
mod start;
mod supervisor;
mod working_copy;

pub use driver::VmDriver;
pub use record::{Vm, VmProcess, VmState};
pub(crate) use run::Run;
pub use settings::{MemoryBackend, Settings};
pub use start::{Boot, Restore};

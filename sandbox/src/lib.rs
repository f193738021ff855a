//! Sandboxes made from images: what all kinds share, and the kinds that need no KVM.

mod cgroup;
mod container;
mod cpu;
mod error;
mod extract;
mod files;
mod folder;
mod gvisor;
mod idle;
mod paths;
mod run;
mod runtime;
mod spec;

pub use container::Containers;
pub use cpu::Cpu;
pub use error::{SandboxError, from_agent};
pub use extract::extract;
pub use files::apply;
pub use folder::{agent_program, create_folder, folder, network_of, wake_command};
pub use gvisor::{FEATURE, Gvisor};
pub use idle::Uses;
pub use paths::locate;
pub use run::{Run, check_run, run};
pub use runtime::{Boot, Check, Runtime, Runtimes};
pub use spec::{Settings, Spec};

/// What `/etc/hosts` calls the sandbox itself.
pub const HOSTNAME: &str = "sandbox";

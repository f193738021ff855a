//! Firecracker VMs on top of the store: the ones that sbx runs, and the ones that it only captures
//! or feeds with memory. [`Vms`] is the way in.

mod capture;
mod doctor;
mod error;
mod external;
mod files;
mod firecracker;
mod host;
mod images;
pub mod lazy;
mod live;
mod machine;
mod uffd;
mod vms;
mod working_set;

pub use doctor::Check;
pub use firecracker::root::Jailer;
pub use live::{Boot, MemoryBackend, Restore, Settings, Vm, VmDriver, VmProcess, VmState};
pub use vms::Vms;

/// The unit of dirty tracking, of holes in a Diff and of the store's images.
const PAGE_SIZE: u64 = 4096;

//! The names at the top of a VM commit's tree.

pub const MEMORY: &str = "memory";
pub const VMSTATE: &str = "vmstate";
pub const DISKS: &str = "disks";
pub const FILES: &str = "files";

//! What a VM made from an image boots: a distribution's kernel, an initramfs that holds the agent
//! and the kernel's drivers, and an ext4 disk. None of it needs root or another program.

mod compression;
mod disk;
mod error;
mod initramfs;
mod kernel;
mod modules;

pub use disk::{DEFAULT_DISK_BYTES, write_disk};
pub use kernel::{BootFiles, Kernel};

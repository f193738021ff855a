//! Firecracker's API and process, snapshot capture and the userfaultfd page server.

mod capture;
pub mod doctor;
mod error;
mod files;
mod firecracker;
mod host;
mod machine;
mod uffd;
mod working_set;

pub use error::{Error, Result};
pub use firecracker::api::SnapshotKind;
pub use firecracker::root::Jailer;

/// The unit of dirty tracking, of holes in a Diff and of the store's images.
const PAGE_SIZE: u64 = 4096;

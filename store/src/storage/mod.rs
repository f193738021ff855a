//! Packs and the operation log, which are the truth, and the index that is derived from them.

mod calls;
pub mod delta;
mod disk;
mod doubts;
mod fetch;
mod filler;
pub mod frame;
#[cfg(any(test, feature = "fuzz"))]
#[path = "../../../fuzz/mod.rs"]
pub mod fuzz;
pub mod index;
pub mod layout;
pub mod log;
pub(crate) mod log_salvage;
mod object_store;
mod operation;
pub mod packs;
mod records;
mod rocks;
mod sealed;
pub(crate) mod segment;
mod tail;
mod writer;

pub use disk::{Disk, HostDisk};
pub use doubts::{Doubt, Doubts};
pub use fetch::{Fetch, Standing, Unconfirmed};
pub use filler::Filler;
pub use object_store::{Local, ObjectStore, Objects};
pub use operation::{Intent, Logged, Operation, OperationHash, RecordChange};
pub use records::{Lookup, Records, Table, Transaction, key};
pub use writer::{Added, Shelf, Writer};

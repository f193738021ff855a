//! Packs and the operation log, which are the truth, and the index that is derived from them.

mod calls;
pub(crate) mod delta;
mod disk;
pub(crate) mod frame;
#[cfg(any(test, feature = "fuzz"))]
#[path = "../../../fuzz/mod.rs"]
pub mod fuzz;
pub(crate) mod index;
pub(crate) mod layout;
pub(crate) mod log;
pub(crate) mod log_salvage;
mod object_store;
mod operation;
pub(crate) mod packs;
mod records;
mod sealed;
pub(crate) mod segment;
mod tail;
mod writer;

pub use disk::{Disk, HostDisk};
pub use object_store::{Fetch, Local, ObjectStore, Objects};
pub(crate) use operation::RecordChange;
pub use operation::{Intent, Logged, Operation, OperationHash};
pub(crate) use records::key;
pub use records::{Lookup, Records, Table, Transaction};
pub use writer::{Added, Shelf, Writer};

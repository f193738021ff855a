//! What users ask for, each written once as a method of [`Store`](crate::Store).

pub(crate) mod capture;
pub(crate) mod commit;
mod compare;
mod config;
mod directory;
mod fork;
mod labels;
mod listing;
mod log;
mod operations;
mod overlay;
mod snapshot;
pub(crate) mod switch;
pub(crate) mod undo;
mod workspaces;

pub use capture::{Capture, Captured, Goal, RestoreOptions, WorkingCopy};
pub use commit::{CommitOptions, Committed, RequestId};
pub use compare::{Described, Detail, DiffOptions};
pub use directory::{DirectorySource, HostCopy};
pub use fork::{Forked, NewWorkspace};
pub use log::{LogPage, LogQuery};
pub use operations::RefUpdate;
pub use overlay::{Below, OverlaySource};
pub use snapshot::{ImageInput, SnapshotSource, VmParts};
pub use switch::{CheckoutOptions, RollbackOptions, Switch, Switched, Unsaved};
pub use undo::Undone;
pub use workspaces::{RemoveOptions, Removed};

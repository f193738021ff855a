//! What users ask for, each written once above the drivers.

pub mod capture;
pub(crate) mod commit;
mod compare;
mod config;
mod directory;
mod fork;
mod labels;
mod listing;
mod log;
mod overlay;
mod snapshot;
pub(crate) mod switch;
pub mod undo;
mod workspaces;

pub use capture::{Capture, Captured, Goal, RestoreOptions, WorkingCopy};
pub(crate) use commit::commit_locked;
pub use commit::{
    CommitOptions, Committed, RequestId, commit_aside, commit_to_branch, commit_workspace,
};
pub use compare::{Described, Detail, DiffOptions, diff_commits, diff_workspace, status};
pub use config::{config, set_config};
pub use directory::{DirectorySource, HostCopy, check_base};
pub(crate) use directory::{host_copy, with_copy};
pub use fork::{
    Forked, NewWorkspace, add_workspaces, check_new_workspaces, checkout_to, fork, fork_point,
    warn_of_links_back,
};
pub use labels::{annotate, create_ref, delete_ref, remove_repo};
pub(crate) use listing::entry_at;
pub use log::{LogPage, LogQuery, log};
pub use overlay::{Below, OverlaySource};
pub use snapshot::{ImageInput, SnapshotSource, VmParts};
pub use switch::{
    CheckoutOptions, RollbackOptions, Switch, Switched, Unsaved, checkout, clear_interrupted,
    rollback,
};
pub(crate) use switch::{switch, was_interrupted};
pub use undo::{Undone, undo};
pub use workspaces::{
    RemoveOptions, Removed, attach, default_repo_name, former_workspace, init, remove_workspace,
    workspace_at,
};

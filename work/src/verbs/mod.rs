//! What users ask for, each written once above the drivers.

mod commit;
mod compare;
mod config;
mod excerpt;
mod fork;
mod labels;
mod listing;
mod log;
pub(crate) mod switch;
mod timeline;
pub mod undo;
mod workspaces;

pub use crate::processes::ending_users;
pub use commit::{
    CommitOptions, Committed, RequestId, commit_aside, commit_locked, commit_to_branch,
    commit_workspace,
};
pub use compare::{Described, Detail, DiffOptions, Status, diff_commits, diff_workspace, status};
pub use config::{config, set_config};
pub use excerpt::Excerpt;
pub(crate) use fork::FORKED_WORK;
pub use fork::{ForkOptions, Forked, checkout_to, fork};
pub use labels::{annotate, create_ref, delete_ref, remove_repo};
pub(crate) use listing::entry_at;
pub use log::{LogPage, LogQuery, log};
pub(crate) use switch::switch;
pub use switch::{CheckoutOptions, RollbackOptions, Switch, Switched, Unsaved, checkout, rollback};
pub use timeline::{Moment, Step, Timeline, TimelineQuery, growth, has_failed};
pub use undo::{Undone, undo};
pub use workspaces::{
    RemoveOptions, Removed, attach, default_repo_name, former_workspace, init, remove_workspace,
    workspace_at,
};

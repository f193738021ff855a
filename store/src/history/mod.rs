//! The store as a whole, and its repos, refs, commits, workspaces and settings.

mod commits;
mod context;
mod feature;
mod locks;
mod names;
mod refs;
mod revision;
mod settings;
mod store;
mod thinning;
mod workspace;

pub(crate) use commits::{COMMITS, NOTES, SAVED, split_member_key};
pub use commits::{Held, Member, Role};
pub use context::{Context, Scope};
pub(crate) use feature::Feature;
pub(crate) use names::check_text;
pub use names::{check_ref_name, check_repo_name};
pub(crate) use refs::{REFS, REPOS, ensure_repo, ref_key, split_ref_key};
pub use refs::{RefKind, Repo};
pub use revision::{Resolved, parse_time};
pub(crate) use settings::{SETTINGS, Setting};
pub use settings::{parse_duration, parse_size};
pub use store::Store;
pub use thinning::Thinned;
pub(crate) use thinning::{Cause, Remains, Thinning};
pub(crate) use workspace::{HEADS, TIES};
pub use workspace::{Head, Overlay, Tie, Workspace, WorkspaceError};

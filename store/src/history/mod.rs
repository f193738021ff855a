//! The store as a whole, and its repos, refs, commits, workspaces and settings.

mod commits;
mod context;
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
pub use names::{check_ref_name, check_repo_name, check_text};
pub(crate) use refs::{REFS, REPOS, ensure_repo, ref_key, split_ref_key};
pub use refs::{RefKind, Repo};
pub use revision::{Resolved, parse_time};
pub(crate) use settings::{SETTINGS, Setting};
pub use settings::{parse_duration, parse_size};
pub use store::Store;
pub use thinning::{Cause, Remains, Thinned, Thinning};
pub(crate) use workspace::{HEADS, TIES};
pub use workspace::{Head, Overlay, Tie, Workspace, WorkspaceError};

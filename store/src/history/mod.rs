//! The store as a whole, and its repos, refs, commits, workspaces and settings.

mod attachments;
mod commits;
mod context;
mod feature;
mod identity;
mod kind;
mod locks;
mod moves;
mod names;
mod operations;
mod refs;
mod requests;
mod revision;
mod settings;
mod store;
mod thinning;
mod workspace;

pub use attachments::{Attachments, MAX_TRANSCRIPT_BYTES, MESSAGE_KEY, Transcript};
pub use commits::{COMMITS, Held, Member, NOTES, Role, SAVED, split_member_key};
pub use context::{Context, Scope};
pub use feature::Feature;
pub use identity::Identity;
pub use kind::Kind;
pub use locks::Guard;
pub use moves::{JUMPS, Move, jump_key};
pub use names::{check_ref_name, check_repo_name, check_text};
pub use operations::RefUpdate;
pub use refs::{REFS, REPOS, RefKind, Repo, ensure_repo, ref_key, split_ref_key};
pub use requests::{Answered, REQUESTS};
pub use revision::{Resolved, parse_time};
pub use settings::{SETTINGS, Setting, parse_duration, parse_size, parse_switch};
pub use store::{Store, Validity};
pub(crate) use thinning::Remains;
pub use thinning::{Cause, Thinned, Thinning};
pub use workspace::{HEADS, Head, Overlay, TIES, Tie, Workspace, WorkspaceError};

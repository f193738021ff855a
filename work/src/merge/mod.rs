//! Three-way merges, and the commands built on them: merge, revert and restore.
//!
//! `plan` computes a merged tree and changes nothing. `workflow` takes it to a branch or a
//! workspace, where `pending` looks after it while conflicts are open.

mod bases;
mod choices;
mod conflict;
mod copy_out;
mod databases;
mod edit;
mod error;
mod git;
mod graft;
mod guest;
mod ignored;
mod links;
mod machine;
mod moved_dirs;
mod pending;
mod plan;
mod rebuilt;
mod renames;
mod restore;
mod text;
mod tree;
mod workflow;

pub use choices::{Choices, Resolution, Side};
pub use conflict::{Conflict, ConflictKind, Version};
pub use copy_out::restore_to;
use error::MergeError;
pub use pending::{SETTLING, Unfinished, abort_merge, continue_merge, unfinished_merge};
pub use restore::{Restored, restore};
pub use workflow::{MergeOptions, Merged, Outcome, merge, revert};

/// Something as the base, ours and theirs have it.
type Three<T> = [T; 3];

/// The value that keeps both sides' changes, unless they differ.
fn agreed<T: PartialEq>([base, ours, theirs]: Three<T>) -> Option<T> {
    if theirs == base || theirs == ours { Some(ours) } else { (ours == base).then_some(theirs) }
}

fn try_each<T, U>(
    [base, ours, theirs]: Three<T>,
    mut each: impl FnMut(T) -> sbx_store::Result<U>,
) -> sbx_store::Result<Three<U>> {
    Ok([each(base)?, each(ours)?, each(theirs)?])
}

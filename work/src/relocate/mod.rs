//! Making a commit's files work in a directory other than the one that they were made in.
//!
//! A history has one home: the path that its virtualenvs, symlinks and git worktrees name. Commits
//! always name the home. A workspace elsewhere gets its own path as files are restored, and gives it
//! up again as they are captured, so nothing above its working copy ever sees that path.

mod cargo;
mod copy;
mod home;
mod memo;
mod rewrite;
mod role;
#[cfg(test)]
mod tests;
mod worktree;

pub(crate) use copy::{Relocated, as_stored, settle};
pub use home::{HOME_KEY, Home};
pub(crate) use home::{record_home, rehome};
pub(crate) use memo::forget;
pub use memo::originals;

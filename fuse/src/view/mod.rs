//! Read-only filesystems of commits.
//!
//! What a commit holds never changes, so the kernel may cache names, attributes, listings and data
//! for good. It is also told not to send `open`, which leaves a warm mount with no requests at all.

mod filesystem;
mod lowers;
mod nodes;
mod repo;
mod stored;

use std::path::Path;
use std::sync::Arc;

use sbx_store::history::Held;
use sbx_store::{Result, Store};

use self::filesystem::ViewFs;
pub(crate) use self::lowers::{Lower, Lowers};
use self::nodes::Node;
use self::repo::RepoDir;
use crate::kernel::{Access, Session};
use crate::reader::Reader;

fn mount(store: &Store, root: Node, dir: &Path, allow_other: bool) -> Result<Session> {
    let access = Access { writable: false, allow_other, check_permissions: true };
    Session::mount(ViewFs::new(Reader::of(store), root, access), dir, access)
}

pub(crate) fn mount_commit(
    store: &Store,
    commit: Held,
    dir: &Path,
    allow_other: bool,
) -> Result<Session> {
    mount(store, Node::of_commit(commit.id.0, commit), dir, allow_other)
}

/// `born` tells the repo from a later one of the same name.
pub(crate) fn mount_repo(
    store: &Arc<Store>,
    (repo, born): (&str, u64),
    dir: &Path,
    allow_other: bool,
) -> Result<Session> {
    mount(store, RepoDir::root(store, repo, born), dir, allow_other)
}

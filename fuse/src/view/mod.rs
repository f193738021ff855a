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

use sbx_holder::daemon::Outside;
use sbx_holder::protocol::Shown;
use sbx_store::Result;

use self::filesystem::ViewFs;
pub(crate) use self::lowers::Lowers;
use self::nodes::Node;
pub(crate) use self::nodes::{bare_directory, stored_attributes, system_time};
use self::repo::RepoDir;
pub(crate) use self::stored::Listings;
use crate::kernel::{Access, Session};
use crate::reader::Reader;

pub(crate) fn mount(
    outside: &Outside,
    reader: &Reader,
    shows: Shown,
    dir: &Path,
    allow_other: bool,
) -> Result<Session> {
    let root = match shows {
        Shown::Commit(id) => Node::of_commit(id.0, outside.leases.take(id)?),
        Shown::Repo(repo) => RepoDir::root(outside.clone(), repo),
    };
    let access = Access { allow_other, check_permissions: true, ..Access::default() };
    Session::mount(ViewFs::new(reader.clone(), root, access), dir, access)
}

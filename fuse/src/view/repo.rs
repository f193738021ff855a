//! The directories that lead to a repo's commits. The server says what is in them.

use std::sync::Arc;

use sbx_holder::daemon::Outside;
use sbx_holder::protocol::{Repo, RepoEntry, RepoFolder};
use sbx_store::Result;
use sbx_store::objects::{CommitId, Kind};

use super::nodes::{Item, Key, Listed, Node, child_key};

pub(super) struct RepoDir {
    of: Arc<(Outside, Repo)>,
    folder: RepoFolder,
}

/// A ref is another directory each time it moves, so programs inside the old one keep their tree.
fn key_of(parent: Key, name: &str, commit: Option<CommitId>) -> Key {
    let key = child_key(parent, name.as_bytes());
    commit.map_or(key, |id| child_key(key, id.as_bytes()))
}

impl RepoDir {
    pub fn root(outside: Outside, repo: Repo) -> Node {
        let key = Kind::Dir.id_of(repo.name.as_bytes());
        let of = Arc::new((outside, repo));
        Node { key, item: Item::Repo(Self { of, folder: RepoFolder::Root }) }
    }

    /// `key` is this directory's own.
    pub fn find(&self, key: Key, name: &[u8]) -> Result<Option<Node>> {
        let ((outside, repo), Ok(name)) = (&*self.of, str::from_utf8(name)) else {
            return Ok(None);
        };
        let node = |entry| match entry {
            RepoEntry::Commit(id) => {
                Ok(Node::of_commit(key_of(key, name, Some(id)), outside.leases.take(id)?))
            }
            RepoEntry::Folder(folder) => {
                let item = Item::Repo(Self { of: Arc::clone(&self.of), folder });
                Ok(Node { key: key_of(key, name, None), item })
            }
        };
        outside.server.find(repo, &self.folder, name)?.map(node).transpose()
    }

    pub fn list(&self, key: Key) -> Result<Vec<Listed>> {
        let (outside, repo) = &*self.of;
        let listed =
            |(name, id): (String, _)| Listed { key: key_of(key, &name, id), name: name.into() };
        Ok(outside.server.list(repo, &self.folder)?.into_iter().map(listed).collect())
    }
}

//! A whole repo as `branches/`, `tags/` and `commits/`.
//!
//! A slash in a ref's name makes a directory. Where `a` and `a/b` are both refs, the second is
//! shown as `a:b`, since no ref has a colon.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use sbx_store::history::{Context, RefKind};
use sbx_store::objects::{CommitId, Kind};
use sbx_store::{Error, ErrorKind, Result, Store, Task};

use super::nodes::{Item, Key, Listed, Node, child_key};

const FOLDERS: [&str; 3] = ["branches", "commits", "tags"];

struct MountedRepo {
    store: Weak<Store>,
    name: String,
    born: u64,
}

pub(super) struct RepoDir {
    repo: Arc<MountedRepo>,
    folder: Folder,
}

enum Folder {
    Root,
    /// Those whose names start with this, which is empty or ends in a slash.
    Refs(RefKind, String),
    Commits,
}

/// A ref is another directory each time it moves, so programs inside the old one keep their tree.
fn ref_key(parent: Key, name: &str, id: CommitId) -> Key {
    child_key(child_key(parent, name.as_bytes()), id.as_bytes())
}

impl RepoDir {
    pub fn root(store: &Arc<Store>, name: &str, born: u64) -> Node {
        let repo = Arc::new(MountedRepo { store: Arc::downgrade(store), name: name.into(), born });
        let item = Item::Repo(Self { repo, folder: Folder::Root });
        Node { key: Kind::Dir.id_of(name.as_bytes()), item }
    }

    /// `None` once the repo is gone.
    fn store(&self) -> Result<Option<Arc<Store>>> {
        let store = self.repo.store.upgrade().ok_or(Error::Cancelled)?;
        let repo = if_found(store.repo(&Task::new("mount"), &self.repo.name))?;
        Ok(repo.filter(|repo| repo.born == self.repo.born).map(|_| store))
    }

    /// `key` is this directory's own.
    pub fn find(&self, key: Key, name: &[u8]) -> Result<Option<Node>> {
        let (Ok(name), Some(store)) = (str::from_utf8(name), self.store()?) else {
            return Ok(None);
        };
        let (repo, child) = (&self.repo.name, child_key(key, name.as_bytes()));
        let folder = match (&self.folder, name) {
            (Folder::Root, "branches") => Folder::Refs(RefKind::Branch, String::new()),
            (Folder::Root, "tags") => Folder::Refs(RefKind::Tag, String::new()),
            (Folder::Root, "commits") => Folder::Commits,
            (Folder::Root, _) => return Ok(None),
            (Folder::Commits, _) => {
                let id = self.resolve(&store, name)?;
                return id.map_or(Ok(None), |id| commit(&store, ref_key(key, name, id), id));
            }
            (Folder::Refs(kind, prefix), _) => {
                let full = format!("{prefix}{}", name.replace(':', "/"));
                if let Some(id) = store.read_ref(repo, *kind, &full)? {
                    return commit(&store, ref_key(key, name, id), id);
                }
                let prefix = full + "/";
                if store.refs(repo, *kind, &prefix, &prefix, 1)?.is_empty() {
                    return Ok(None);
                }
                Folder::Refs(*kind, prefix)
            }
        };
        let item = Item::Repo(Self { repo: Arc::clone(&self.repo), folder });
        Ok(Some(Node { key: child, item }))
    }

    /// The repo's commit with this id, or this unique start of one.
    fn resolve(&self, store: &Store, digits: &str) -> Result<Option<CommitId>> {
        let name = self.repo.name.clone();
        let task = Task::new("mount").seeing_only(move |repo| repo == name);
        let found = match digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            true => if_found(store.resolve(&task, &Context::default(), digits))?,
            false => None,
        };
        Ok(found.map(|found| found.id))
    }

    pub fn list(&self, key: Key) -> Result<Vec<Listed>> {
        let Some(store) = self.store()? else {
            return Ok(Vec::new());
        };
        let refs =
            |kind, prefix: &str| store.refs(&self.repo.name, kind, prefix, prefix, usize::MAX);
        let names: BTreeMap<String, Option<CommitId>> = match &self.folder {
            Folder::Root => FOLDERS.map(|name| (name.to_owned(), None)).into(),
            Folder::Refs(kind, prefix) => {
                let mut names = BTreeMap::new();
                // In order, so `a` is there before `a/b` comes.
                for (name, id) in refs(*kind, prefix)? {
                    let name = &name[prefix.len()..];
                    match name.split_once('/') {
                        Some((first, _)) if !matches!(names.get(first), Some(Some(_))) => {
                            names.insert(first.to_owned(), None)
                        }
                        _ => names.insert(name.replace('/', ":"), Some(id)),
                    };
                }
                names
            }
            Folder::Commits => {
                let tips = refs(RefKind::Branch, "")?.into_iter().chain(refs(RefKind::Tag, "")?);
                let history = history(&store, tips.map(|(_, id)| id).collect())?;
                history.into_iter().map(|id| (id.to_string(), Some(id))).collect()
            }
        };
        let listed = |(name, id): (String, Option<CommitId>)| {
            let key = id.map_or(child_key(key, name.as_bytes()), |id| ref_key(key, &name, id));
            Listed { name: name.into(), key }
        };
        Ok(names.into_iter().map(listed).collect())
    }
}

fn commit(store: &Store, key: Key, id: CommitId) -> Result<Option<Node>> {
    if store.is_thinned(id)? {
        return Ok(None);
    }
    store.hold(id).map(|commit| Some(Node::of_commit(key, commit)))
}

/// `tips` and their ancestors, but for those whose contents were dropped.
fn history(store: &Store, mut tips: Vec<CommitId>) -> Result<Vec<CommitId>> {
    let (mut seen, mut whole) = (BTreeSet::new(), Vec::new());
    while let Some(id) = tips.pop() {
        if seen.insert(id) {
            tips.extend(store.read_commit(id)?.parents);
            whole.extend((!store.is_thinned(id)?).then_some(id));
        }
    }
    Ok(whole)
}

fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => Ok(None),
        result => result.map(Some),
    }
}

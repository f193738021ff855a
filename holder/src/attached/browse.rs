//! A whole repo as `branches/`, `tags/` and `commits/`.
//!
//! A slash in a ref's name makes a directory. Where `a` and `a/b` are both refs, the second is
//! shown as `a:b`, since no ref has a colon.

use std::collections::{BTreeMap, BTreeSet};

use sbx_store::history::{Context, RefKind};
use sbx_store::objects::CommitId;
use sbx_store::{ErrorKind, Result, Store, Task};

use crate::protocol::{Repo, RepoEntry, RepoFolder};

const FOLDERS: [&str; 3] = ["branches", "commits", "tags"];

fn exists(store: &Store, repo: &Repo) -> Result<bool> {
    let found = if_found(store.repo(&Task::new("mount"), &repo.name))?;
    Ok(found.is_some_and(|found| found.born == repo.born))
}

fn ref_kind(are_tags: bool) -> RefKind {
    if are_tags { RefKind::Tag } else { RefKind::Branch }
}

pub(super) fn find(
    store: &Store,
    repo: &Repo,
    folder: RepoFolder,
    name: &str,
) -> Result<Option<RepoEntry>> {
    if !exists(store, repo)? {
        return Ok(None);
    }
    let commit = |id| Ok((!store.is_thinned(id)?).then_some(RepoEntry::Commit(id)));
    let folder = match (folder, name) {
        (RepoFolder::Root, "branches" | "tags") => {
            RepoFolder::Refs { are_tags: name == "tags", prefix: String::new() }
        }
        (RepoFolder::Root, "commits") => RepoFolder::Commits,
        (RepoFolder::Root, _) => return Ok(None),
        (RepoFolder::Commits, _) => return resolve(store, repo, name)?.map_or(Ok(None), commit),
        (RepoFolder::Refs { are_tags, prefix }, _) => {
            let (kind, full) = (ref_kind(are_tags), prefix + &name.replace(':', "/"));
            if let Some(id) = store.read_ref(&repo.name, kind, &full)? {
                return commit(id);
            }
            let prefix = full + "/";
            if store.refs(&repo.name, kind, &prefix, &prefix, 1)?.is_empty() {
                return Ok(None);
            }
            RepoFolder::Refs { are_tags, prefix }
        }
    };
    Ok(Some(RepoEntry::Folder(folder)))
}

/// The repo's commit with this id, or this unique start of one.
fn resolve(store: &Store, repo: &Repo, digits: &str) -> Result<Option<CommitId>> {
    let name = repo.name.clone();
    let task = Task::new("mount").seeing_only(move |repo| repo == name);
    let found = match digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => if_found(store.resolve(&task, &Context::default(), digits))?,
        false => None,
    };
    Ok(found.map(|found| found.id))
}

pub(super) fn list(
    store: &Store,
    repo: &Repo,
    folder: RepoFolder,
) -> Result<Vec<(String, Option<CommitId>)>> {
    if !exists(store, repo)? {
        return Ok(Vec::new());
    }
    let refs = |kind, prefix: &str| store.refs(&repo.name, kind, prefix, prefix, usize::MAX);
    Ok(match folder {
        RepoFolder::Root => FOLDERS.map(|name| (name.to_owned(), None)).into(),
        RepoFolder::Refs { are_tags, prefix } => {
            let mut names = BTreeMap::new();
            // In order, so `a` is there before `a/b` comes.
            for (name, id) in refs(ref_kind(are_tags), &prefix)? {
                let name = &name[prefix.len()..];
                match name.split_once('/') {
                    Some((first, _)) if !matches!(names.get(first), Some(Some(_))) => {
                        names.insert(first.to_owned(), None)
                    }
                    _ => names.insert(name.replace('/', ":"), Some(id)),
                };
            }
            names.into_iter().collect()
        }
        RepoFolder::Commits => {
            let tips = refs(RefKind::Branch, "")?.into_iter().chain(refs(RefKind::Tag, "")?);
            let history = history(store, tips.map(|(_, id)| id).collect())?;
            history.into_iter().map(|id| (id.to_string(), Some(id))).collect()
        }
    })
}

/// `tips` and their ancestors, but for those whose contents were dropped.
fn history(store: &Store, mut tips: Vec<CommitId>) -> Result<BTreeSet<CommitId>> {
    let (mut seen, mut whole) = (BTreeSet::new(), BTreeSet::new());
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

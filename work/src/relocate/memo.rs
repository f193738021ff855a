//! What a workspace remembers of its relocation. Its commits come out right without it, though
//! more slowly, and a lock file that was left out then shows as deleted.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use bstr::BString;
use sbx_store::content::path;
use sbx_store::history::Workspace;
use sbx_store::objects::{Body, Entry, Meta};
use sbx_store::{Result, Store};
use serde::{Deserialize, Serialize};

use super::Home;

/// Of forks of forks, only the nearest are remembered.
const MAX_SOURCES: usize = 16;

/// Says that at one path, one body on disk stands for one in commits.
pub(super) type Pair = (u64, u64);

pub(super) fn pair(at: &[u8], on_disk: Option<&Body>, stored: &Body) -> Pair {
    let mut bytes = Vec::new();
    for body in on_disk.into_iter().chain([stored]) {
        Entry { name: at.into(), meta: Meta::default(), body: body.clone() }.encode(&mut bytes);
    }
    let hash = blake3::hash(&bytes);
    let words = hash.as_bytes().as_chunks().0;
    (u64::from_le_bytes(words[0]), u64::from_le_bytes(words[1]))
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Memo {
    /// For commits that record none.
    pub home: Option<BString>,
    /// The workspace that it was forked from, the one that that was forked from, and so on.
    pub sources: Vec<BString>,
    pub pairs: HashSet<Pair>,
}

fn file(store: &Store, workspace: &Workspace) -> PathBuf {
    store.path().join(format!("cache/{:016x}.relocated", workspace.tie.id))
}

impl Memo {
    pub fn load(store: &Store, workspace: &Workspace) -> Self {
        let bytes = fs::read(file(store, workspace)).ok();
        bytes.and_then(|bytes| rmp_serde::from_slice(&bytes).ok()).unwrap_or_default()
    }

    pub fn of_fork(store: &Store, source: &Workspace) -> Self {
        let Self { home, mut sources, .. } = Self::load(store, source);
        sources.insert(0, source.path_key().into());
        sources.truncate(MAX_SOURCES);
        Self { home: home.or(Some(source.path_key().into())), sources, pairs: HashSet::new() }
    }

    pub fn save(&self, store: &Store, workspace: &Workspace) {
        let (file, bytes) = (file(store, workspace), rmp_serde::to_vec(self).unwrap_or_default());
        let draft = file.with_extension("relocating");
        if fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, file)).is_err() {
            let _ = fs::remove_file(draft);
        }
    }
}

pub(crate) fn forget(store: &Store, workspace: &Workspace) {
    let _ = fs::remove_file(file(store, workspace));
}

/// The other workspaces of its repo that files in `workspace` may still name: its home, and those
/// that it was forked from. A commit can claim any home, so no other directory counts.
pub fn originals(store: &Store, workspace: &Workspace) -> Result<Vec<PathBuf>> {
    let head = workspace.head.commit.map(|id| store.read_commit(id)).transpose()?;
    let home = head.and_then(|head| Home::of(&head)).map(|home| home.dir);
    let mut found = Vec::new();
    for dir in Memo::load(store, workspace).sources.iter().chain(&home) {
        let dir = path::as_host(dir).to_owned();
        if dir != workspace.dir
            && !found.contains(&dir)
            && Workspace::at(store.records(), &dir)?
                .is_some_and(|other| other.tie.repo == workspace.tie.repo && !other.is_missing())
        {
            found.push(dir);
        }
    }
    Ok(found)
}

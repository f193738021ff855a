//! The mark of a workspace whose files are part-way between two commits. It outlives a power cut.
//!
//! It is a symlink, which needs no sync of its own, to the id of what the files were before.

use std::fs::{self, File};
use std::path::PathBuf;

use sbx_store::history::{TIES, Tie, Workspace, WorkspaceError};
use sbx_store::objects::CommitId;
use sbx_store::storage::Transaction;
use sbx_store::{IoContext, Result, Store, Task};

/// Changes records in the operation that ends a restore.
pub(crate) type Update<'a> = &'a (dyn Fn(&mut Transaction) -> Result<()> + Sync);

fn path(store: &Store, workspace: &Workspace) -> PathBuf {
    store.path().join(format!("cache/{:016x}.interrupted", workspace.tie.id))
}

pub(super) fn mark<'a>(
    store: &Store,
    all: impl IntoIterator<Item = &'a Workspace>,
    before: Option<CommitId>,
) -> Result<()> {
    let before = before.map_or("-".into(), |id| id.to_string());
    for path in all.into_iter().map(|workspace| path(store, workspace)) {
        std::os::unix::fs::symlink(&before, &path).context("create", path)?;
    }
    let dir = store.path().join("cache");
    File::open(&dir).and_then(|dir| dir.sync_all()).context("sync", dir)
}

pub fn clear(store: &Store, workspace: &Workspace) {
    let _ = fs::remove_file(path(store, workspace));
}

pub(crate) fn is_marked(store: &Store, workspace: &Workspace) -> bool {
    path(store, workspace).symlink_metadata().is_ok()
}

/// What the files of a marked workspace were before they began to change, if the store has that.
pub(crate) fn files_before(store: &Store, workspace: &Workspace) -> Option<CommitId> {
    let id = fs::read_link(path(store, workspace)).ok()?.to_str()?.parse().ok()?;
    store.hold(id).ok().map(|held| held.id)
}

pub(crate) fn refuse_marked(store: &Store, workspace: &Workspace) -> Result<()> {
    match is_marked(store, workspace) {
        true => Err(WorkspaceError::Interrupted(workspace.dir.clone()).into()),
        false => Ok(()),
    }
}

/// Runs `restore` and then `log` under the mark. `log` is given the change that records an
/// incomplete restore.
pub(crate) fn restore_marked(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    before: Option<CommitId>,
    restore: impl FnOnce() -> Result<bool>,
    log: impl FnOnce(Update) -> Result<()>,
) -> Result<()> {
    task.check()?;
    if !is_marked(store, workspace) {
        mark(store, [workspace], before)?;
    }
    let complete = restore()?;
    if !complete {
        task.warn("some owners, devices or xattrs could not be restored by this user; commits from here keep the stored ones");
    }
    let lossy = Tie { lossy: true, ..workspace.tie.clone() };
    log(&|transaction| match complete {
        true => Ok(()),
        false => transaction.set(&TIES, workspace.path_key(), &lossy),
    })?;
    clear(store, workspace);
    Ok(())
}

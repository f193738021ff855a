//! The driver of plain directories, and of overlays that someone else has mounted.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use sbx_store::content::{diff, dir};
use sbx_store::history::{Context, Identity, Kind, Tie, Workspace, WorkspaceError};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::key;
use sbx_store::{Error, IoContext, Result, Store, Task, parallel};

use super::host_copy::is_mounted;
use super::{
    Batch, Driver, Drivers, HostCopy, Purpose, Removal, Request, RestoreOptions, Work, WorkingCopy,
    interruption,
};
use crate::capture::{Capture, Goal, Ingest};
use crate::host::{self, ApplyOptions, Rewrite, StatCache};
use crate::relocate;

pub struct HostDriver;

impl Drivers for HostDriver {
    fn of(&self, kind: Kind) -> Option<&dyn Driver> {
        matches!(kind, Kind::Directory | Kind::Overlay).then_some(self)
    }
}

fn is_unmounted(workspace: &Workspace) -> bool {
    workspace.tie.overlay.as_ref().is_some_and(|overlay| !is_mounted(&workspace.dir, overlay))
}

impl Driver for HostDriver {
    fn open(&self, request: &Request, workspace: &Workspace, _: Purpose, work: Work) -> Result<()> {
        if is_unmounted(workspace) {
            return Err(WorkspaceError::NotMounted(workspace.dir.clone()).into());
        }
        work(&mut HostCopy::open(request.store, workspace)?)
    }

    fn create(&self, request: &Request, batch: &Batch) -> Result<Vec<Workspace>> {
        let Request { store, task, .. } = *request;
        let (mut workspaces, mut guards) = (Vec::new(), Vec::new());
        // Or two requests could both find a directory empty, and both fill it.
        for dir in BTreeSet::from_iter(batch.places().map(|(dir, _)| dir)) {
            guards.push(store.locks.take(task, key(&[b"new", dir.as_os_str().as_bytes()]))?);
        }
        self.check_new(request, batch.repo, batch.new)?;
        for (dir, head) in batch.places() {
            fs::create_dir_all(dir).context("create", dir)?;
            let tie = Tie::new(batch.repo, Some(Identity::of(dir)?));
            let workspace = Workspace { dir: dir.into(), tie, head };
            guards.push(store.locks.take(task, workspace.lock_name())?);
            workspaces.push(workspace);
        }
        interruption::mark(store, &workspaces, None)?;
        batch.log(store, task, &workspaces).inspect_err(|_| {
            workspaces.iter().for_each(|workspace| interruption::clear(store, workspace))
        })?;
        let fill = |workspace: &Workspace| {
            let (objects, options) = (store.objects().as_ref(), RestoreOptions::default());
            let intent = Context::of_workspace(workspace.clone())
                .intent("checkout", "without some owners or devices");
            interruption::restore_marked(
                store,
                task,
                workspace,
                None,
                || {
                    HostCopy::open(store, workspace)?.restore(
                        task,
                        objects,
                        None,
                        batch.commit,
                        options,
                    )
                },
                |lossy| store.records().transact(task, intent, lossy),
            )
        };
        parallel::run(|| workspaces.iter().try_for_each(fill))?;
        Ok(workspaces)
    }

    fn has_contents(&self, workspace: &Workspace) -> bool {
        !workspace.is_missing() && !is_unmounted(workspace)
    }

    fn owns_files(&self) -> bool {
        false
    }

    fn remove(&self, request: &Request, removal: Removal) -> Result<()> {
        let Removal { workspace, delete, stored, forget } = removal;
        if delete && self.has_contents(workspace) {
            if workspace.kind() == Kind::Overlay {
                return Err(workspace.wrong_kind());
            }
            delete_files(request.store, request.task, workspace, stored)?;
        }
        HostCopy::open(request.store, workspace).iter().for_each(HostCopy::forget_cache);
        forget()
    }
}

/// Removes the directory, stopping at anything that `stored`, if given, does not hold.
fn delete_files(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    stored: Option<CommitId>,
) -> Result<()> {
    parallel::run(|| {
        let ingest = Ingest::new(store, task, true)?;
        let goal = Goal {
            exact: true,
            discarding: stored.is_none(),
            allow_changing: stored.is_none(),
            ..Goal::default()
        };
        let goal = ingest.goal(stored, goal)?;
        let mut files = HostCopy::open(store, workspace)?;
        let present = files.capture(&ingest.writer, &goal)?.tree;
        files.forget_cache();
        let empty = Tree {
            meta: present.meta.clone(),
            root: dir::write(&ingest.writer, &[], None)?,
            links: Default::default(),
        };
        let changes = &diff::trees(&ingest.writer, Some(&present), &empty, &[])?;
        let way = Rewrite { task, dir: &workspace.dir, changes, can_probe: true, is_removal: true }
            .find_way()?;
        let storable = relocate::as_stored(store, workspace, &ingest.writer, &goal, &present)?;
        if let Some(stored) = &goal.parent
            && let Some(change) =
                diff::trees(&ingest.writer, Some(&stored.tree), &storable, &[])?.pop()
        {
            return Err(Error::ChangedMeanwhile(change.path));
        }
        let options = ApplyOptions { discard: stored.is_none(), way, ..ApplyOptions::default() };
        host::apply(
            &ingest.writer,
            task,
            &workspace.dir,
            Some(&present),
            &empty,
            &mut StatCache::default(),
            options,
        )
    })?;
    if let Err(error) = std::fs::remove_dir(&workspace.dir) {
        task.warn(format!("{} is kept: {error}", workspace.dir.display()));
    }
    Ok(())
}

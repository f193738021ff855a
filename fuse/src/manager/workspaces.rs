//! The driver of lazy workspaces.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use sbx_store::content::{Dialect, path};
use sbx_store::history::{Held, Kind, Workspace};
use sbx_store::storage::Transaction;
use sbx_store::{Error, Result, Store};
use sbx_work::driver::{
    Batch, Driver, HostCopy, NewWorkspace, Purpose, Removal, Request, Work, check_new_workspaces,
};
use sbx_work::processes::check_unwritten;
use walkdir::WalkDir;

use super::Mounts;
use crate::kernel;
use crate::lazy::{Folder, Mounted};

impl Driver for Mounts {
    fn open(
        &self,
        request: &Request,
        workspace: &Workspace,
        purpose: Purpose,
        work: Work,
    ) -> Result<()> {
        let run = |mounted: Option<&Mounted>| match mounted.and_then(Mounted::vm_copy) {
            Some(mut vm) => work(&mut vm),
            None => {
                let writable = mounted.filter(|_| purpose != Purpose::Remove);
                let flush = || writable.map_or(Ok(()), Mounted::flush_mappings);
                work(&mut HostCopy::open(request.store, workspace)?.flushing_with(&flush))
            }
        };
        if purpose != Purpose::Remove {
            return run(Some(&*self.mounted(workspace)?));
        }
        let mounted = match workspace.tie.overlay {
            // An overlay is saved from its upper, whether or not it can be mounted.
            Some(_) => self.workspaces.lock().get(&workspace.dir).cloned(),
            None => Some(self.mounted(workspace)?),
        };
        let stopped = mounted.as_deref().map_or(Ok(()), Mounted::stop_writes);
        let saved =
            stopped.and_then(|()| check_upper(workspace)).and_then(|()| run(mounted.as_deref()));
        drop(mounted);
        saved.inspect_err(|_| drop(self.mounted(workspace).and_then(|it| it.allow_writes())))
    }

    fn check_new(&self, request: &Request, repo: &str, new: &[NewWorkspace]) -> Result<()> {
        request.require_server()?;
        kernel::fuse_available()?;
        check_new_workspaces(request.store, request.task, repo, new)
    }

    fn create(&self, request: &Request, batch: &Batch) -> Result<Vec<Workspace>> {
        self.create_as(request, batch, batch.commit, Kind::Lazy, &|_, _| Ok(()))
    }

    fn has_contents(&self, _: &Workspace) -> bool {
        true
    }

    fn remove(&self, request: &Request, removal: Removal) -> Result<()> {
        let Removal { workspace, delete, forget, .. } = removal;
        let _claim = self.claims.take(vec![workspace.dir.clone()]);
        forget().inspect_err(|_| {
            drop(self.mounted_claimed(workspace).and_then(|it| it.allow_writes()))
        })?;
        HostCopy::open(request.store, workspace).iter().for_each(HostCopy::forget_cache);
        let mounted = self.workspaces.lock().remove(&workspace.dir);
        drop(mounted);
        if let Err(error) = Folder::of(request.store, workspace.tie.id).remove() {
            request
                .task
                .warn(format!("some of its files are left for the next server to remove: {error}"));
        }
        if delete {
            let _ = std::fs::remove_dir(&workspace.dir);
        }
        Ok(())
    }
}

/// A program may still write through a mount that was detached, as when the holder ended.
fn check_upper(workspace: &Workspace) -> Result<()> {
    let overlay = workspace.tie.overlay.as_ref().filter(|it| it.dialect == Dialect::Kernel);
    let Some(upper) = overlay.map(|it| path::as_host(&it.upper)) else { return Ok(()) };
    let files = WalkDir::new(upper).into_iter().flatten().filter(|it| it.file_type().is_file());
    check_unwritten(files.map(|file| {
        let name = file.path().strip_prefix(upper).unwrap_or(file.path());
        (file.path().into(), name.as_os_str().as_encoded_bytes().into())
    }))
}

impl Mounts {
    /// Makes workspaces of `kind` that show `base`, and lets `also` add to the operation that records each.
    ///
    /// All are mounted before any is recorded, so a failure leaves neither branches nor mounts.
    pub fn create_as(
        &self,
        request: &Request,
        batch: &Batch,
        base: &Held,
        kind: Kind,
        also: &dyn Fn(&mut Transaction, &Workspace) -> Result<()>,
    ) -> Result<Vec<Workspace>> {
        let Request { store, task, .. } = *request;
        let mut workspaces = Vec::new();
        for (dir, head) in batch.places() {
            workspaces.push(Workspace {
                dir: dir.into(),
                tie: self.host.tie(batch.repo, base, kind)?,
                head,
            });
        }
        let _claim = self.claims.take(workspaces.iter().map(|new| new.dir.clone()).collect());
        check_new_workspaces(store, task, batch.repo, batch.new)?;
        workspaces.iter().try_for_each(|workspace| self.check_no_view(&workspace.dir))?;
        let mount = |workspace: &Workspace| {
            task.check()?;
            self.host.prepare(task, workspace, batch.allow_other)?;
            Ok((workspace.dir.clone(), Arc::new(self.host.mount(workspace)?)))
        };
        let mounted = workspaces.iter().map(mount).collect::<Result<Vec<_>>>();
        let log = || {
            store.records().transact(task, batch.intent(), |transaction| {
                batch.add_branches(store, transaction)?;
                workspaces.iter().try_for_each(|workspace| {
                    store.put_workspace(transaction, workspace)?;
                    also(transaction, workspace)
                })
            })
        };
        match mounted.and_then(|mounted| log().map(|()| mounted)) {
            Ok(mounted) => self.workspaces.lock().extend(mounted),
            Err(error) => {
                for workspace in &workspaces {
                    let _ = Folder::of(store, workspace.tie.id).remove();
                }
                return Err(error);
            }
        }
        Ok(workspaces)
    }

    /// Mounts it unless it is.
    pub fn ensure_mounted(&self, workspace: &Workspace) -> Result<()> {
        self.mounted(workspace).map(drop)
    }

    pub(super) fn mounted(&self, workspace: &Workspace) -> Result<Arc<Mounted>> {
        let _claim = self.claims.take(vec![workspace.dir.clone()]);
        self.check_current(workspace)?;
        self.mounted_claimed(workspace)
    }

    /// Fails if it was removed while the caller waited for its claim.
    fn check_current(&self, workspace: &Workspace) -> Result<()> {
        match Workspace::at(self.store().records(), &workspace.dir)? {
            Some(current) if current.tie.id == workspace.tie.id => Ok(()),
            _ => Err(Error::not_found("workspace", workspace.dir.as_os_str().as_encoded_bytes())),
        }
    }

    fn mounted_claimed(&self, workspace: &Workspace) -> Result<Arc<Mounted>> {
        let known = self.workspaces.lock().get(&workspace.dir).cloned();
        if let Some(known) = known.filter(|known| known.is_alive()) {
            return Ok(known);
        }
        let lost = self.workspaces.lock().remove(&workspace.dir);
        drop(lost);
        let mounted = Arc::new(self.host.mount(workspace)?);
        self.workspaces.lock().insert(workspace.dir.clone(), Arc::clone(&mounted));
        Ok(mounted)
    }

    /// Cleans up after a server that was killed while it made or removed a workspace.
    pub(super) fn remove_orphans(&self, workspaces: &[Workspace]) -> Result<()> {
        let store: &Store = self.store();
        let ids: HashSet<_> = workspaces.iter().map(|workspace| workspace.tie.id).collect();
        for id in Folder::ids(store).filter(|id| !ids.contains(id)) {
            let folder = Folder::of(store, id);
            let is_taken = |dir: &Path| {
                workspaces.iter().any(|it| it.dir == dir) || !matches!(self.view_at(dir), Ok(None))
            };
            let cleared = folder.disown_if(is_taken).and_then(|()| folder.clear_stale(store));
            if let Err(error) = cleared.and_then(|()| folder.remove()) {
                tracing::warn!("what is left of a lazy workspace cannot be removed: {error}");
            }
        }
        Ok(())
    }
}

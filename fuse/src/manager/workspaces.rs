//! Making and removing lazy workspaces.

use std::collections::HashSet;
use std::sync::Arc;

use sbx_store::history::{Context, Head, Held, Workspace};
use sbx_store::{Error, Result, Store, Task};
use sbx_work::verbs;
use sbx_work::verbs::{NewWorkspace, RemoveOptions, Removed, WorkingCopy};

use super::Mounts;
use crate::kernel;
use crate::lazy::{Folder, Mounted, VmCopy, is_lazy};

impl Mounts {
    /// Makes a lazy workspace at `revision`, in the empty or absent directory `new.dir`. It
    /// follows `new.branch` if that is new, and else the revision if that is a branch.
    pub fn checkout(
        &self,
        task: &Task,
        context: &Context,
        revision: &str,
        mut new: NewWorkspace,
        allow_other: bool,
    ) -> Result<Vec<Workspace>> {
        let resolved = self.store().resolve(task, context, revision)?;
        let repo = context.repo.as_ref().unwrap_or(&resolved.repo);
        new.branch = new.branch.or(resolved.branch);
        self.add(task, "checkout", repo, &self.store().hold(resolved.id)?, &[new], allow_other)
    }

    /// Makes `forks` lazily. An empty `revision` in a workspace includes its unsaved work.
    pub fn fork(
        &self,
        task: &Task,
        context: &Context,
        revision: &str,
        forks: &[NewWorkspace],
        allow_other: bool,
    ) -> Result<(Held, Vec<Workspace>)> {
        let store = self.store();
        let repo = match &context.repo {
            Some(repo) => repo.clone(),
            None => store.resolve(task, context, revision)?.repo,
        };
        kernel::fuse_available()?;
        verbs::check_new_workspaces(&store, task, &repo, forks)?;
        let mut copy = self.enter(context)?;
        let copy = copy.as_mut().map(|copy| copy as &mut dyn WorkingCopy);
        let commit = verbs::fork_point(&store, task, context, revision, copy)?;
        let workspaces = self.add(task, "fork", &repo, &commit, forks, allow_other)?;
        verbs::warn_of_links_back(&store, task, context, &commit)?;
        Ok((commit, workspaces))
    }

    /// All are mounted before any is recorded, so a failure leaves neither branches nor mounts.
    fn add(
        &self,
        task: &Task,
        command: &str,
        repo: &str,
        commit: &Held,
        new: &[NewWorkspace],
        allow_other: bool,
    ) -> Result<Vec<Workspace>> {
        let store = self.store();
        let mut workspaces = Vec::new();
        for (dir, branch) in new.iter().filter_map(|new| Some((new.dir.clone()?, &new.branch))) {
            let head = Head { branch: branch.clone(), commit: Some(commit.id), merging: None };
            workspaces.push(Workspace { dir, tie: self.host.tie(repo, commit)?, head });
        }
        let _claim = self.claims.take(workspaces.iter().map(|new| new.dir.clone()).collect());
        verbs::check_new_workspaces(&store, task, repo, new)?;
        workspaces.iter().try_for_each(|workspace| self.check_no_view(&workspace.dir))?;
        let mount = |workspace: &Workspace| {
            task.check()?;
            self.host.prepare(workspace, allow_other)?;
            Ok((workspace.dir.clone(), Arc::new(self.host.mount(workspace)?)))
        };
        let added = workspaces.iter().map(mount).collect::<Result<Vec<_>>>().and_then(|mounted| {
            verbs::add_workspaces(&store, task, command, repo, commit, new, &workspaces)
                .map(|()| mounted)
        });
        match added {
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

    /// Makes sure that the context's workspace is mounted, if it is lazy. Returns what stands in
    /// for a VM's files; an overlay needs nothing of the kind.
    pub fn enter(&self, context: &Context) -> Result<Option<VmCopy>> {
        match context.workspace.as_ref().filter(|workspace| is_lazy(workspace)) {
            Some(workspace) => Ok(self.mounted(workspace)?.vm_copy()),
            None => Ok(None),
        }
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

    /// Saves a lazy workspace's unsaved work, ignored files included, and removes every trace of it.
    pub fn remove(
        &self,
        task: &Task,
        workspace: Workspace,
        options: RemoveOptions,
    ) -> Result<Removed> {
        let (store, dir) = (self.store(), workspace.dir.clone());
        let _claim = self.claims.take(vec![dir.clone()]);
        self.check_current(&workspace)?;
        // An overlay is saved from its upper, whether or not it can be mounted.
        let mounted = match workspace.tie.overlay.is_none() && !options.discard {
            true => Some(self.mounted_claimed(&workspace)?),
            false => self.workspaces.lock().get(&dir).cloned(),
        };
        mounted.iter().for_each(|mounted| mounted.unmount_if_idle());
        let mut copy = mounted.and_then(|mounted| mounted.vm_copy());
        let copy = copy.as_mut().map(|copy| copy as &mut dyn WorkingCopy);
        let everything = RemoveOptions { delete: true, ..options };
        let removed = verbs::remove_workspace(&store, task, workspace.clone(), everything, copy);
        let removed = removed.inspect_err(|_| drop(self.mounted_claimed(&workspace)))?;

        let mounted = self.workspaces.lock().remove(&dir);
        drop(mounted);
        if let Err(error) = Folder::of(store, workspace.tie.id).remove() {
            task.warn(format!("some of its files are left for the next server to remove: {error}"));
        }
        if options.delete {
            let _ = std::fs::remove_dir(&dir);
        }
        Ok(removed)
    }

    /// Cleans up after a server that was killed while it made or removed a workspace.
    pub(super) fn remove_orphans(&self, workspaces: &[Workspace]) -> Result<()> {
        let store: &Store = self.store();
        let ids: HashSet<_> = workspaces.iter().map(|workspace| workspace.tie.id).collect();
        for id in Folder::ids(store).filter(|id| !ids.contains(id)) {
            let folder = Folder::of(store, id);
            if let Err(error) = folder.clear_stale(store).and_then(|()| folder.remove()) {
                tracing::warn!("what is left of a lazy workspace cannot be removed: {error}");
            }
        }
        Ok(())
    }
}

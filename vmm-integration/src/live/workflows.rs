//! The commands of a VM's workspace. The store's workflows move the refs.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use sbx_store::history::{Context, Role, Workspace, WorkspaceError};
use sbx_store::objects::CommitId;
use sbx_store::{Result, Task};
use sbx_work::verbs;
use sbx_work::verbs::{CommitOptions, RemoveOptions, Removed, WorkingCopy};

use super::console;
use super::record::{VMS, Vm, VmState};
use super::working_copy::LiveVm;
use crate::vms::{VmCommitted, Vms};

impl Vms {
    pub fn commit(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        options: &CommitOptions,
    ) -> Result<VmCommitted> {
        self.with_vm(task, workspace, |vm| {
            // Not refused here: a repeated request gets its first answer even if the VM has ended.
            vm.must_run = true;
            let committed =
                verbs::commit_workspace(&self.store, task, &vm.context(), options, Some(vm))?;
            Ok(VmCommitted { committed, pause: vm.pause })
        })
    }

    /// Lends the VM to one of the store's workflows, such as a checkout, a rollback or an undo.
    /// If that fails, a VM that ran runs again as it was. `force` restores what does not fit.
    pub fn with_copy<T, E: From<sbx_store::Error>>(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        force: bool,
        work: impl FnOnce(&mut dyn WorkingCopy) -> Result<T, E>,
    ) -> Result<T, E> {
        self.with_vm(task, workspace, |vm| {
            vm.force = force;
            work(vm)
        })
    }

    /// Commits the VM and ends its process.
    pub fn suspend(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        message: &str,
    ) -> Result<Vm> {
        self.with_vm(task, workspace, |vm| {
            if vm.run.is_some() || vm.record.state != VmState::Suspended {
                vm.require_running()?;
                vm.ending = Some(VmState::Suspended);
                vm.checkpoint(
                    if message.is_empty() { "suspended" } else { message },
                    "vm suspend",
                )?;
                vm.end_process();
            }
            self.describe(workspace)
        })
    }

    /// Starts the VM from `HEAD`, unless it is running.
    pub fn resume(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        firecracker: Option<PathBuf>,
        force: bool,
    ) -> Result<Vm> {
        self.with_vm(task, workspace, |vm| {
            if vm.run.is_none() {
                let head =
                    self.store.hold(vm.workspace.head.commit.ok_or(WorkspaceError::NoCommit)?)?;
                if let Some(saved) = vm.record.saved {
                    task.warn(format!(
                        "this resumes from {}; what came after it is in the safety commit {saved}",
                        head.id.short()
                    ));
                }
                let before = vm.record.clone();
                vm.force = force;
                vm.record.settings.firecracker =
                    firecracker.unwrap_or(before.settings.firecracker.clone());
                vm.start(&head).inspect_err(|_| vm.record = before)?;
                self.write_record(task.actor(), workspace, &vm.record)?;
            }
            self.describe(workspace)
        })
    }

    /// Ends the VM's process, after a safety commit unless `discard`. Returns that commit too.
    pub fn stop(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        discard: bool,
    ) -> Result<(Vm, Option<CommitId>)> {
        self.with_vm(task, workspace, |vm| {
            let mut saved = None;
            if vm.run.is_some() && discard {
                vm.end(VmState::Stopped, None)?;
            } else if vm.run.is_some() {
                vm.ending = Some(VmState::Stopped);
                let (context, head) = (vm.context(), vm.workspace.head.commit);
                saved = Some(verbs::commit_aside(
                    &self.store,
                    task,
                    &context,
                    head,
                    Role::Saved,
                    "the VM as it was stopped",
                    vm,
                )?);
                vm.end_process();
            }
            Ok((self.describe(workspace)?, saved))
        })
    }

    /// Saves and stops the VM, then forgets its workspace.
    pub fn remove(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        options: RemoveOptions,
    ) -> Result<Removed> {
        let removed = self.with_vm(task, workspace, |vm| -> Result<_> {
            vm.ending = Some(VmState::Stopped);
            let options = RemoveOptions { discard: options.discard || vm.run.is_none(), ..options };
            let removed = verbs::remove_workspace(
                &self.store,
                task,
                vm.workspace.clone(),
                options,
                Some(vm),
            )?;
            vm.end_process();
            Ok(removed)
        })?;
        if options.delete
            && !workspace.is_missing()
            && !(console::remove_all(&workspace.dir) && fs::remove_dir(&workspace.dir).is_ok())
        {
            task.warn(format!(
                "{:?} is kept, since it has files that are not the VM's",
                workspace.dir
            ));
        }
        let intent = Context::of_workspace(workspace.clone()).intent("vm", "removed");
        self.store.records().transact(&Task::new(task.actor()), intent, |log| {
            log.remove(&VMS, &workspace.key());
            Ok(())
        })?;
        Ok(removed)
    }
}

impl LiveVm<'_> {
    /// A commit that must not be refused: if the branch cannot take it, `HEAD` leaves the branch.
    pub(super) fn checkpoint(&mut self, message: &str, command: &'static str) -> Result<()> {
        let (store, task, context) = (&self.vms.store, self.task, self.context());
        let detach = self.workspace.head.branch.is_none();
        let options = CommitOptions {
            message: message.into(),
            command: Some(command),
            detach,
            ..CommitOptions::default()
        };
        match verbs::commit_workspace(&store, task, &context, &options, Some(self)) {
            Err(sbx_store::Error::BranchMoved { branch, .. }) => {
                task.warn(format!("branch {branch:?} has moved on, so the workspace leaves it; name its commit with `sbx branch NAME`"));
                verbs::commit_workspace(&store, task, &context, &CommitOptions { detach: true, ..options }, Some(self))
            }
            outcome => outcome,
        }
        .map(drop)
    }
}

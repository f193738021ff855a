//! The commands that only a VM has.

use std::path::PathBuf;
use std::sync::Arc;

use sbx_store::history::{Role, Workspace, WorkspaceError};
use sbx_store::objects::CommitId;
use sbx_store::{Result, Task};
use sbx_work::verbs;
use sbx_work::verbs::CommitOptions;

use super::record::{Vm, VmState};
use super::working_copy::LiveVm;
use crate::vms::Vms;

impl Vms {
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
            } else if vm.record.state == VmState::Suspended && vm.record.settings.sandbox.is_some()
            {
                // Nothing is to wake it any more.
                vm.end(VmState::Stopped, None)?;
            }
            Ok((self.describe(workspace)?, saved))
        })
    }
}

impl LiveVm<'_> {
    /// A commit that must not be refused: if the branch cannot take it, `HEAD` leaves the branch.
    pub(super) fn checkpoint(&mut self, message: &str, command: &'static str) -> Result<()> {
        let (store, task, context) = (&self.vms.store, self.task, self.context());
        let workspace = self.workspace.clone();
        let detach = workspace.head.branch.is_none();
        let options = CommitOptions {
            message: message.into(),
            command: Some(command),
            detach,
            ..CommitOptions::default()
        };
        match verbs::commit_locked(store, task, &context, Some(&workspace), &options, self) {
            Err(sbx_store::Error::BranchMoved { branch, .. }) => {
                task.warn(format!("branch {branch:?} has moved on, so the workspace leaves it; name its commit with `sbx branch NAME`"));
                verbs::commit_locked(store, task, &context, Some(&workspace), &CommitOptions { detach: true, ..options }, self)
            }
            outcome => outcome,
        }
        .map(drop)
    }
}

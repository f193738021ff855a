//! The driver of Firecracker VMs.

use std::fs;
use std::sync::Arc;

use sbx_sandbox::Runtime;
use sbx_store::history::{Context, Workspace, WorkspaceError};
use sbx_store::{Result, Task};
use sbx_work::driver::{Activity, Batch, Driver, NewWorkspace, Purpose, Removal, Request, Work};

use super::console;
use super::record::{VMS, VmState};
use crate::files;
use crate::vms::Vms;

pub struct VmDriver(pub Arc<Vms>);

impl Driver for VmDriver {
    fn open(
        &self,
        request: &Request,
        workspace: &Workspace,
        purpose: Purpose,
        work: Work,
    ) -> Result<()> {
        match purpose {
            Purpose::Diff => return Err(workspace.wrong_kind()),
            Purpose::Edit if self.settings(workspace)?.is_none() => {
                return Err(workspace.wrong_kind());
            }
            Purpose::Switch | Purpose::Edit => request.require_server()?,
            _ => {}
        }
        self.0.with_locked_vm(request.task, workspace, |vm| {
            vm.force = request.force;
            // Not refused here: a repeated request gets its first answer even if the VM has ended.
            vm.must_run = purpose == Purpose::Commit;
            match purpose {
                Purpose::Edit => vm.with_programs_held(work),
                Purpose::Remove => {
                    vm.ending = Some(VmState::Stopped);
                    work(vm).map(|()| vm.end_process())
                }
                _ => work(vm),
            }
        })
    }

    fn check_new(&self, request: &Request, repo: &str, new: &[NewWorkspace]) -> Result<()> {
        request.require_server()?;
        self.0.check_new(request.task, repo, new)
    }

    fn create(&self, request: &Request, batch: &Batch) -> Result<Vec<Workspace>> {
        let settings =
            self.0.record(batch.source.ok_or(WorkspaceError::NotInOne)?)?.settings.for_fork();
        self.0.restore_all(request.task, batch, &settings, request.force)
    }

    fn has_contents(&self, workspace: &Workspace) -> bool {
        self.0.processes.lock().contains_key(&workspace.tie.id)
    }

    fn remove(&self, request: &Request, removal: Removal) -> Result<()> {
        let (Request { store, task, .. }, workspace) = (*request, removal.workspace);
        self.0
            .with_locked_vm(task, workspace, |vm| (removal.forget)().map(|()| vm.end_process()))?;
        files::discard(&sbx_sandbox::folder(store, workspace.tie.id));
        let dir = &workspace.dir;
        if removal.delete
            && !workspace.is_missing()
            && !(console::remove_all(dir) && fs::remove_dir(dir).is_ok())
        {
            task.warn(format!("{dir:?} is kept, since it has files that are not the VM's"));
        }
        let intent = Context::of_workspace(workspace.clone()).intent("vm", "removed");
        store.records().transact(&Task::new(task.actor()), intent, |log| {
            log.remove(&VMS, &workspace.key());
            Ok(())
        })
    }

    fn activity(&self, workspace: &Workspace) -> Result<Option<Activity>> {
        let state = self.0.describe(workspace)?.state;
        Ok(Some(Activity { is_running: state == VmState::Running, state: state.to_string() }))
    }
}

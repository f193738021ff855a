//! A VM as the verbs see a workspace: something to capture, and to make hold a commit.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sbx_store::history::{Context, Held, Workspace};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::{Objects, Transaction, Writer};
use sbx_store::{Result, Task};
use sbx_work::capture::{Capture, Captured, Goal, VmParts};
use sbx_work::driver::{RestoreOptions, Work, WorkingCopy, interruption};

use super::console;
use super::guest::ANSWER_TIMEOUT;
use super::launch::{Launcher, jail_id};
use super::record::{Record, VMS, VmState};
use super::run::{Pending, Run};
use crate::capture::{Then, storing};
use crate::error::Error;
use crate::firecracker::program::Program;
use crate::images::VmCommit;
use crate::vms::Vms;

/// One VM, locked for one piece of work.
pub(super) struct LiveVm<'a> {
    pub vms: &'a Arc<Vms>,
    pub task: &'a Task,
    pub workspace: Workspace,
    pub record: Record,
    pub run: &'a mut Option<Run>,
    /// Restore a snapshot that does not fit.
    pub force: bool,
    /// Refuse a capture with no process, rather than answer with `HEAD`.
    pub must_run: bool,
    /// The process ends with this work, so a capture leaves it paused. The state is logged with
    /// the capture's commit.
    pub ending: Option<VmState>,

    cell: &'a Arc<Mutex<Option<Run>>>,
    pending: Option<Pending>,
    /// The commit that this work's capture became.
    saved: Option<Held>,
    setback: Option<Setback>,
}

/// What must be taken back if the work fails.
enum Setback {
    Paused,
    /// The process was ended for another.
    Replaced,
    /// A VM that was in this state got a process.
    Started(VmState),
}

impl Vms {
    /// Locks `workspace`, and runs `work` on its VM.
    pub(super) fn with_vm<T>(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        work: impl FnOnce(&mut LiveVm) -> Result<T>,
    ) -> Result<T> {
        let (_guard, workspace) =
            self.store.lock_workspace(task, &Context::of_workspace(workspace.clone()))?;
        self.with_locked_vm(task, &workspace, work)
    }

    /// If `work` fails, a VM that ran runs again as it was.
    pub(super) fn with_locked_vm<T>(
        self: &Arc<Self>,
        task: &Task,
        workspace: &Workspace,
        work: impl FnOnce(&mut LiveVm) -> Result<T>,
    ) -> Result<T> {
        let cell = self.runs.get(workspace.tie.id);
        let mut run = loop {
            task.check()?;
            if let Some(run) = cell.try_lock_for(Duration::from_millis(100)) {
                break run;
            }
        };
        let workspace = self.reread(workspace)?;
        self.notice_exit(&workspace, &mut run);
        // Unlike files, a VM is never part-way between two commits.
        interruption::clear(&self.store, &workspace);
        let mut vm = LiveVm {
            vms: self,
            task,
            record: self.record(&workspace)?,
            workspace,
            run: &mut run,
            force: false,
            must_run: false,
            ending: None,

            cell: &cell,
            pending: None,
            saved: None,
            setback: None,
        };
        work(&mut vm).inspect_err(|_| vm.take_back())
    }
}

impl LiveVm<'_> {
    pub fn context(&self) -> Context {
        Context::of_workspace(self.workspace.clone())
    }

    pub fn require_running(&self) -> Result<()> {
        match (&self.run, self.record.state) {
            (Some(_), _) => Ok(()),
            (None, VmState::Running) => Err(Error::NotRunning(VmState::Crashed).into()),
            (None, state) => Err(Error::NotRunning(state).into()),
        }
    }

    /// The agent of a sandbox that is running, once it knows of its restore.
    pub fn agent(&mut self) -> Result<Option<sbx_guest::Agent>> {
        let Some(run) = self.run.as_mut() else { return Ok(None) };
        run.wake(6 * ANSWER_TIMEOUT)?;
        self.vms.set_awake(&self.workspace, true);
        Ok(run.guest.as_ref().map(|guest| guest.agent.clone()))
    }

    /// For work that reads the guest's files from a capture and then changes them, so that nothing
    /// is written in between.
    pub fn with_programs_held(&mut self, work: Work) -> Result<()> {
        self.require_running()?;
        self.agent()?;
        let outcome =
            self.run.iter_mut().try_for_each(Run::hold_programs).and_then(|()| work(self));
        // Programs are not let loose on half of a change: their process is about to be replaced.
        if (outcome.is_ok() || self.setback.is_none())
            && let Err(error) = self.run.iter_mut().try_for_each(Run::release_programs)
        {
            self.task.warn(format!("the guest's programs are stopped until a rollback: {error}"));
        }
        outcome
    }

    /// Refuses what this VM's Firecracker cannot restore here.
    pub fn examine(&self, commit: &Held) -> Result<(VmCommit, Program)> {
        self.vms.examine(self.task, commit, &self.record.settings, self.force)
    }

    /// Gives the workspace a process that runs `commit`, in place of any that it has.
    pub fn start(&mut self, commit: &Held) -> Result<()> {
        let (vm, program) = self.examine(commit)?;
        let before = match self.run.take() {
            Some(old) => {
                self.vms.set_awake(&self.workspace, false);
                self.hold_ports(&[]);
                self.vms.retire(old);
                Setback::Replaced
            }
            None => Setback::Started(self.record.state),
        };
        if !matches!(self.setback, Some(Setback::Replaced)) {
            self.setback = Some(before);
        }
        let settings = self.record.own_settings();
        let (vms, workspace) = (self.vms, &self.workspace);
        let run =
            Launcher { vms, task: self.task, workspace, settings: &settings, program: &program }
                .restore(&vm)?;
        vms.supervise(workspace, &settings, self.cell, self.run.insert(run))?;
        if (self.record.state, self.record.saved) != (VmState::Running, None) {
            self.log(VmState::Running, None)?;
        }
        Ok(())
    }

    /// Logs `state`, then ends the process and waits until its memory is free.
    pub fn end(&mut self, state: VmState, saved: Option<CommitId>) -> Result<()> {
        self.log(state, saved)?;
        self.end_process();
        Ok(())
    }

    pub fn end_process(&mut self) {
        self.setback = None;
        self.pending = None;
        if self.ending == Some(VmState::Suspended) {
            self.hold_ports(
                &sbx_sandbox::wake_command(&self.vms.store, &self.workspace.dir)
                    .unwrap_or_default(),
            );
        } else {
            self.close_network();
        }
        if let Some(mut run) = self.run.take() {
            run.save_working_set();
            run.dir.mark_spent();
            let cgroups = run.process.cgroups(&jail_id(&self.workspace));
            drop(run);
            cgroups.iter().for_each(|dir| drop(std::fs::remove_dir(dir)));
        }
        self.vms.processes.lock().remove(&self.workspace.tie.id);
        if !self.workspace.is_missing() {
            console::remove_devices(&self.workspace.dir);
        }
    }

    /// Keeps a sandbox's published ports for its next process. A connection runs `wake`, if given.
    fn hold_ports(&self, wake: &[std::ffi::OsString]) {
        if let Err(error) = sbx_sandbox::network_of(&self.vms.store, &self.workspace).hold(wake) {
            self.task.warn(format!("the sandbox's ports are closed until it runs again: {error}"));
        }
    }

    pub fn close_network(&self) {
        if let Err(error) = sbx_sandbox::network_of(&self.vms.store, &self.workspace).close() {
            tracing::warn!(%error, "cannot close a sandbox's network");
        }
    }

    fn log(&mut self, state: VmState, saved: Option<CommitId>) -> Result<()> {
        (self.record.state, self.record.saved) = (state, saved);
        self.vms.write_record(self.task.actor(), &self.workspace, &self.record)
    }

    fn take_back(&mut self) {
        interruption::clear(&self.vms.store, &self.workspace);
        self.pending = None;
        let outcome = match (self.setback.take(), self.run.as_mut()) {
            (Some(Setback::Paused), Some(run)) => run.let_run(),
            (Some(Setback::Replaced), _) => self.start_again(),
            (Some(Setback::Started(state)), _) => self.end(state, self.record.saved),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            tracing::error!(%error, dir = ?self.workspace.dir, "cannot put a VM back as it was");
        }
    }

    /// Goes on from the safety commit, or from `HEAD` if the work made none.
    fn start_again(&mut self) -> Result<()> {
        let head = self.workspace.head.commit.and_then(|id| self.vms.store.hold(id).ok());
        let saved = self.saved.take();
        // The failure may have been a cancellation, which must not stop this too.
        let task = Task::new(self.task.actor());
        let mut vm = LiveVm {
            task: &task,
            workspace: self.workspace.clone(),
            record: self.record.clone(),
            run: self.run,
            force: true,
            pending: None,
            saved: None,
            setback: None,
            ..*self
        };
        match saved.as_ref().or(head.as_ref()).map(|commit| vm.start(commit)) {
            Some(Ok(())) => Ok(()),
            failed => vm
                .end(VmState::Stopped, saved.map(|commit| commit.id))
                .and(failed.unwrap_or(Ok(()))),
        }
    }
}

impl Capture for LiveVm<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        if self.must_run {
            self.require_running()?;
        }
        if let Some(target) = &goal.target {
            self.examine(target)?;
        }
        let Some(run) = self.run.as_mut().filter(|_| !writer.is_dry()) else {
            // A snapshot that is not kept would cost the next commit a Full.
            return match &goal.parent {
                Some(head) => {
                    Ok(Captured { machine: head.machine.clone(), ..head.tree.clone().into() })
                }
                None => storing::captured(writer, goal, &VmParts::default(), None),
            };
        };
        let mut then = Then::Resume;
        if goal.target.is_some() || self.ending.is_some() {
            (then, self.setback) = (Then::StayPaused, Some(Setback::Paused));
            writer.distrust();
        }
        let (captured, pending) = run.capture(&self.vms.store, writer, goal, then)?;
        if run.progress.is_holding && !pending.is_settled {
            let why = "the guest's files cannot be changed, since it has not written them out";
            return Err(Error::Unsupported(why.into()).into());
        }
        let pause = self.pending.insert(pending).pause;
        Ok(Captured { pause, ..captured })
    }

    fn record(&mut self, transaction: &mut Transaction, _: &str, commit: CommitId) -> Result<()> {
        let Some(state) = self.ending else {
            return Ok(());
        };
        let saved = (state != VmState::Suspended).then_some(commit);
        transaction.set(
            &VMS,
            &self.workspace.key(),
            &Record { state, saved, ..self.record.clone() },
        )
    }

    fn stored(&mut self, commit: CommitId) {
        if let (Some(pending), Some(run)) = (self.pending.take(), self.run.as_mut())
            && let Ok(commit) = self.vms.store.hold(commit)
        {
            run.stored(pending, commit.clone());
            self.saved = Some(commit);
        }
    }
}

impl WorkingCopy for LiveVm<'_> {
    fn restore(
        &mut self,
        _: &Task,
        _: &dyn Objects,
        _: Option<&Tree>,
        to: &Held,
        _: RestoreOptions,
    ) -> Result<bool> {
        self.pending = None;
        self.start(to).map(|()| true)
    }

    fn edit_guest(&mut self, objects: &dyn Objects, from: &Tree, to: &Tree) -> Result<()> {
        let agent = self.agent()?.ok_or_else(|| self.workspace.wrong_kind())?;
        // If the work fails from here on, the processes that may have seen a change go back too.
        self.setback = Some(Setback::Replaced);
        sbx_sandbox::apply(&agent, objects, self.task, Some(from), to)
    }
}

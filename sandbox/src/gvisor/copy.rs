//! A gVisor sandbox as a working copy: the files of its workspace, and its memory.

use std::collections::HashSet;
use std::sync::Arc;

use sbx_holder::Holder;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::{dir, path};
use sbx_store::history::{Context, Held, Role, Workspace};
use sbx_store::objects::{CommitId, FILES, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Result, Task, parallel, unless_lost};
use sbx_work::capture::{Capture, Captured, Goal};
use sbx_work::driver::{Purpose, RestoreOptions, Times, WorkingCopy, interruption};
use sbx_work::verbs;

use super::checkpoint::Checkpoint;
use super::error::GvisorError;
use super::layout::{self, files_of};
use super::runsc::Runsc;
use super::{Gvisor, Record, State};
use crate::{SandboxError, Spec, folder, network_of};

pub(super) struct SandboxCopy<'a> {
    gvisor: &'a Gvisor,
    task: &'a Task,
    workspace: &'a Workspace,
    record: Record,
    files: &'a mut dyn WorkingCopy,
    purpose: Purpose,
    force: bool,
    /// The checkpoint for which it still stands still.
    last: Option<Arc<Checkpoint>>,
    /// The files of the last capture, and of its target.
    present: Option<Tree>,
    target: Option<Held>,
    /// The first commit that was made of it.
    pub saved: Option<CommitId>,
    /// Its processes are no longer those that it was lent with.
    is_disturbed: bool,
}

/// `commit` as if its files were all of it.
fn as_files(writer: &Writer, commit: &Held) -> Result<Held> {
    files_of(writer, commit).map(|files| commit.showing(files))
}

impl<'a> SandboxCopy<'a> {
    pub fn new(
        (gvisor, task): (&'a Gvisor, &'a Task),
        workspace: &'a Workspace,
        files: &'a mut dyn WorkingCopy,
        purpose: Purpose,
        force: bool,
    ) -> Result<Self> {
        let (record, (last, present, target, saved)) =
            (gvisor.record(workspace)?, Default::default());
        Ok(Self {
            gvisor,
            task,
            workspace,
            record,
            files,
            purpose,
            force,
            last,
            present,
            target,
            saved,
            is_disturbed: false,
        })
    }

    /// Ends its processes. A connection to one of its ports then waits, and runs `wake` if given.
    pub fn end(&mut self, wake: &[std::ffi::OsString]) -> Result<()> {
        network_of(&self.gvisor.store, self.workspace).hold(wake)?;
        self.gvisor.end(self.workspace.tie.id);
        self.last.take().inspect(|checkpoint| checkpoint.abandon());
        Ok(())
    }

    /// Stores it off its branch.
    pub fn set_aside(&mut self, message: &str) -> Result<CommitId> {
        let (store, task, head) = (&self.gvisor.store, self.task, self.workspace.head.commit);
        let context = Context::of_workspace(self.workspace.clone());
        verbs::commit_aside(store, task, &context, head, Role::Saved, message, self)
    }

    /// Where one that does not run goes on from.
    fn resting_point(&self) -> Option<Held> {
        let ids = [self.record.saved, self.workspace.head.commit];
        ids.into_iter().flatten().find_map(|id| self.gvisor.store.hold(id).ok())
    }

    /// Starts one that does not run. Processes go on only with the files that they were saved with.
    pub fn wake(&mut self) -> Result<()> {
        let (store, task) = (&self.gvisor.store, self.task);
        let point = self.resting_point().ok_or(GvisorError::OtherLayout)?;
        let writer = &Writer::new(store.objects(), task);
        let (runsc, theirs) = (Runsc::find(&self.record.settings)?, files_of(writer, &point)?);
        let has_memory = layout::examine(writer, &point, &runsc, self.force)?.is_some();
        if !has_memory
            || self.look(&Writer::dry(store.objects(), task), &point)?.root == theirs.root
        {
            return self.start(&point);
        }
        let changed = store.hold(self.set_aside("the files of a sandbox that was not running")?)?;
        let Record { state, saved, .. } = self.record;
        let edited = files_of(writer, &changed)?;
        writer.flush()?;
        parallel::run(|| self.files.secure(task, &edited, Some(&theirs)))?;
        let woken = self.replace_with(task, &point).and_then(|()| {
            if saved == Some(point.id) {
                // The host made these changes, and the processes see them come.
                return self.edit(writer, &theirs, &edited);
            }
            let why = if state == State::Running { "had crashed" } else { "was ended unsaved" };
            let (point, changed) = (point.id.short(), changed.id.short());
            task.warn(format!(
                "it {why}, and goes on from {point}; its later files are saved as {changed}"
            ));
            Ok(())
        });
        woken.inspect_err(|_| {
            // The failure may have been a cancellation, which must not stop this too.
            let own = &Task::new(task.actor());
            let back = self.lay_files(own, &changed);
            if back.and_then(|()| self.gvisor.log(own, self.workspace, state, saved)).is_err() {
                task.warn(format!("its latest files are saved as {}", changed.id.short()));
            }
        })
    }

    /// Fails if the host has changed the files of one that does not run.
    pub fn check_unchanged(&mut self) -> Result<()> {
        let point = self.resting_point().ok_or(GvisorError::OtherLayout)?;
        let dry = &Writer::dry(self.gvisor.store.objects(), self.task);
        let (stored, present) = (files_of(dry, &point)?, self.look(dry, &point)?);
        let change = diff::trees(dry, Some(&stored), &present, &[])?.pop();
        change.map_or(Ok(()), |change| Err(sbx_store::Error::ChangedMeanwhile(change.path)))
    }

    /// Fails if its programs, which ran on after the last capture, have written where `changes` go.
    fn check_untouched(&mut self, changes: &[Change]) -> Result<()> {
        let (store, saved) = (&self.gvisor.store, self.saved.ok_or(GvisorError::OtherLayout)?);
        let (dry, saved) = (&Writer::dry(store.objects(), self.task), store.hold(saved)?);
        let is_replaced =
            |change: &&Change| change.new.as_ref().is_none_or(|new| new.dir().is_none());
        let replaced =
            HashSet::<&[u8]>::from_iter(changes.iter().filter(is_replaced).map(|it| &it.path[..]));
        let (before, present) = (files_of(dry, &saved)?, self.look(dry, &saved)?);
        let mut written = diff::trees(dry, Some(&before), &present, &[])?.into_iter();
        let clash = written.find(|it| path::ancestors(&it.path).any(|at| replaced.contains(at)));
        clash.map_or(Ok(()), |clash| Err(sbx_store::Error::ChangedMeanwhile(clash.path)))
    }

    /// Puts it back as it was, after work that has failed.
    pub fn take_back(&mut self) {
        self.last = None;
        let store = &self.gvisor.store;
        let saved = self.saved.and_then(|id| store.hold(id).ok()).or_else(|| self.resting_point());
        let Some(saved) = saved.filter(|_| self.is_disturbed) else { return };
        // The failure may have been a cancellation, which must not stop this too.
        self.force = true;
        match self.replace_with(&Task::new(self.task.actor()), &saved) {
            Ok(()) => interruption::clear(store, self.workspace),
            Err(error) => {
                self.task.warn(format!("the sandbox could not be started again: {error}"))
            }
        }
    }

    /// Its files, of which the store gets none.
    fn look(&mut self, dry: &Writer, like: &Held) -> Result<Tree> {
        let parent = Some(as_files(dry, like)?);
        let goal = Goal { parent, exact: true, allow_changing: true, ..Goal::default() };
        parallel::run(|| self.files.capture(dry, &goal)).map(|captured| captured.tree)
    }

    /// Gives up all that it has for `commit`.
    fn replace_with(&mut self, task: &Task, commit: &Held) -> Result<()> {
        self.lay_files(task, commit)?;
        self.gvisor.start(task, std::slice::from_ref(self.workspace), commit, self.force)
    }

    /// Ends its processes, and gives it the files of `commit`.
    fn lay_files(&mut self, task: &Task, commit: &Held) -> Result<()> {
        self.end(&[])?;
        let dry = &Writer::dry(self.gvisor.store.objects(), task);
        let (present, to) = (self.look(dry, commit)?, as_files(dry, commit)?);
        let options = RestoreOptions { times: Times::Stored, discard: true };
        parallel::run(|| self.files.restore(task, dry, Some(&present), &to, options)).map(drop)
    }

    fn start(&self, commit: &Held) -> Result<()> {
        self.gvisor.start(self.task, std::slice::from_ref(self.workspace), commit, self.force)
    }

    fn edit(&self, objects: &dyn Objects, from: &Tree, to: &Tree) -> Result<()> {
        let agent = super::run::agent(network_of(&self.gvisor.store, self.workspace));
        crate::apply(&agent, objects, self.task, Some(from), to)
    }

    fn not_running(&self) -> sbx_store::Error {
        let (dir, state) = (self.workspace.dir.clone(), self.record.state.at_rest().into());
        SandboxError::NotRunning { dir, state }.into()
    }

    /// What one that does not run has: its resting point, or else files alone.
    fn at_rest(&self, writer: &Writer, spec: &Spec, files: &Tree) -> Result<Captured> {
        match self.resting_point() {
            Some(point) if files_of(writer, &point).is_ok_and(|theirs| theirs == *files) => {
                Ok(Captured { machine: point.machine.clone(), ..point.tree.clone().into() })
            }
            _ => layout::captured(writer, spec, files, None),
        }
    }
}

impl Capture for SandboxCopy<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let (store, id) = (&self.gvisor.store, self.workspace.tie.id);
        self.target = goal.target.as_ref().map(|target| as_files(writer, target)).transpose()?;
        if let Some(target) = goal.target.as_ref().filter(|_| self.purpose == Purpose::Switch) {
            layout::examine(writer, target, &Runsc::find(&self.record.settings)?, self.force)?;
            if goal.discarding {
                self.is_disturbed = true;
                self.end(&[])?;
            }
        }
        let run = self.gvisor.running(id);
        if run.is_none() && self.purpose == Purpose::Edit {
            return Err(self.not_running());
        }
        let is_last = matches!(self.purpose, Purpose::Switch | Purpose::Remove);
        let prepare =
            |runsc| Checkpoint::prepare(&Holder::of(store), runsc, &folder(store, id), is_last);
        let runsc = run.as_ref().map(|run| &run.runsc);
        let checkpoint = runsc.filter(|_| !writer.is_dry()).map(prepare).transpose()?.map(Arc::new);

        let parent = goal.parent.as_ref();
        let both = parent.map(|it| Ok((as_files(writer, it)?, layout::memory_of(writer, it)?)));
        let (files_before, memory_before) =
            unless_lost(both.transpose(), !goal.reusable)?.flatten().unzip();
        // A process may have any file open, so none is ignored.
        let inner = Goal {
            parent: files_before,
            target: self.target.clone(),
            undone: None,
            exact: true,
            owners: Default::default(),
            standstill: checkpoint.clone().map(|checkpoint| checkpoint as _),
            ..goal.clone()
        };
        let Captured { tree: files, unsettled, .. } = self.files.capture(writer, &inner)?;
        let spec = &parent.and_then(|it| Spec::of(it)).unwrap_or_else(|| self.record.spec.clone());
        let captured = match (runsc, &checkpoint) {
            (Some(runsc), Some(checkpoint)) => {
                let like = memory_before.flatten().filter(|_| goal.reusable);
                if is_last {
                    writer.distrust();
                }
                let memory = layout::store_memory(writer, &checkpoint.image(), like)?;
                let captured = layout::captured(writer, spec, &files, Some((memory, runsc)))?;
                Captured { pause: checkpoint.paused_for(), ..captured }
            }
            // Only its files are compared.
            (Some(_), None) => layout::tree_of(writer, &files, memory_before.flatten())?.into(),
            (None, _) => self.at_rest(writer, spec, &files)?,
        };
        (self.present, self.last) = (Some(files), checkpoint.filter(|_| is_last));
        let unsettled = unsettled.iter().map(|file| path::join(FILES.as_bytes(), file)).collect();
        Ok(Captured { unsettled, ..captured })
    }

    fn stored(&mut self, commit: CommitId) {
        self.saved.get_or_insert(commit);
        self.files.stored(commit);
    }
}

impl WorkingCopy for SandboxCopy<'_> {
    fn secure(&mut self, task: &Task, stored: &Tree, to: Option<&Tree>) -> Result<()> {
        let objects = self.gvisor.store.objects().as_ref();
        let files = |tree: &Tree| {
            let root =
                unless_lost(dir::find(objects, tree.root, FILES.as_bytes()), true)?.flatten();
            let root = root.and_then(|entry| entry.dir());
            Ok::<_, sbx_store::Error>(root.map(|root| Tree {
                root,
                meta: Default::default(),
                links: Default::default(),
            }))
        };
        let to = to.map(files).transpose()?.flatten();
        files(stored)?.map_or(Ok(()), |stored| self.files.secure(task, &stored, to.as_ref()))
    }

    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        _: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        let files = self.target.take().filter(|target| target.id == to.id);
        let (files, present) =
            files.zip(self.present.take()).ok_or_else(|| self.workspace.wrong_kind())?;
        self.is_disturbed = true;
        self.end(&[])?;
        let options = RestoreOptions { times: Times::Stored, ..options };
        let is_complete = self.files.restore(task, objects, Some(&present), &files, options)?;
        self.start(to).map(|()| is_complete)
    }

    fn edit_guest(&mut self, objects: &dyn Objects, from: &Tree, to: &Tree) -> Result<()> {
        self.check_untouched(&diff::trees(objects, Some(from), to, &[])?)?;
        self.is_disturbed = true;
        self.edit(objects, from, to)
    }
}

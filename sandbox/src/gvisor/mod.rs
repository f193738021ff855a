//! The `gvisor` kind: a kernel in user space over a lazy workspace. Its commits hold its processes.

mod checkpoint;
mod copy;
mod error;
mod layout;
mod run;
mod runsc;

use std::collections::HashMap;
use std::sync::Arc;
use std::{fs, thread};

use parking_lot::Mutex;
use sbx_fuse::Mounts;
use sbx_guest::Agent;
use sbx_holder::Holder;
use sbx_store::history::{
    Context, Feature, HEADS, Head, Held, Kind, RefKind, Role, Workspace, WorkspaceError,
};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::{Lookup, Table, Transaction, Writer};
use sbx_store::{Error, Result, Store, Task, parallel};
use sbx_work::capture::{Capture, Captured, Description, Goal, Ingest};
use sbx_work::driver::{Activity, Batch, Driver, NewWorkspace, Purpose, Removal, Request, Work};
use sbx_work::verbs::{self, CommitOptions, RemoveOptions};
use serde::{Deserialize, Serialize};

use self::copy::SandboxCopy;
use self::run::{Run, Starting};
use self::runsc::Runsc;
use crate::{Boot, Check, Cpu, Runtime, SandboxError, Settings, Spec, cgroup};
use crate::{create_folder, folder, network_of, wake_command};

/// By workspace id.
const SANDBOXES: Table<Record> = Table::new("gvisor");
/// Of the names by which the holder knows them.
const PREFIX: &str = "gvisor/";
/// For what the server does of its own accord.
const ACTOR: &str = "sbx";
const STARTS_AT_ONCE: usize = 8;

/// A stopped sandbox's memory lies in a commit that no ref leads to.
pub const FEATURE: Feature = Feature {
    anchors: |store| {
        let all = store.records().list(&SANDBOXES, b"")?;
        Ok(all.into_iter().filter_map(|(_, record)| record.saved).collect())
    },
    ..Feature::IDLE
};

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    /// As it was made. Its limits stay, whatever commit it goes to.
    spec: Spec,
    settings: Settings,
    state: State,
    /// What it was when its processes were ended.
    saved: Option<CommitId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Running,
    Suspended,
    Stopped,
}

impl State {
    /// Its name, given that nothing runs.
    fn at_rest(self) -> &'static str {
        match self {
            Self::Running => "crashed",
            Self::Suspended => "suspended",
            Self::Stopped => "stopped",
        }
    }
}

pub struct Gvisor {
    store: Arc<Store>,
    mounts: Arc<Mounts>,
    runs: Mutex<HashMap<u64, Arc<Run>>>,
}

impl Gvisor {
    pub fn new(store: Arc<Store>, mounts: Arc<Mounts>) -> Self {
        Self { store, mounts, runs: Mutex::default() }
    }

    /// Takes over those that an earlier server left running.
    pub fn adopt(&self) -> Result<()> {
        let holder = Holder::of(&self.store);
        for process in holder.adopt(PREFIX)? {
            let Ok(id) = process.name()[PREFIX.len()..].parse() else { continue };
            let folder = folder(&self.store, id);
            if let Some(run) = Run::adopt(process, &folder) {
                checkpoint::recover(&holder, &run.runsc, &folder);
                self.runs.lock().insert(id, Arc::new(run));
            }
        }
        Ok(())
    }

    /// Suspends every one, and moves no branch.
    pub fn shut_down(&self) {
        let task = &Task::new(ACTOR);
        let (request, all) = (Request::new(&self.store, task), self.store.workspaces(task, None));
        for workspace in all.iter().flatten().filter(|it| self.running(it.tie.id).is_some()) {
            let save =
                |_: &Context, copy: &mut SandboxCopy| copy.set_aside("suspended as sbx stopped");
            if let Err(error) = self.put_to_rest(&request, workspace, State::Suspended, save) {
                tracing::error!(dir = ?workspace.dir, "a sandbox ends unsaved: {error}");
                self.end(workspace.tie.id);
            }
        }
    }

    fn record(&self, workspace: &Workspace) -> Result<Record> {
        let record = self.store.records().get(&SANDBOXES, &workspace.key())?;
        record.ok_or_else(|| SandboxError::NotOne(workspace.dir.clone()).into())
    }

    fn log(
        &self,
        task: &Task,
        workspace: &Workspace,
        state: State,
        saved: Option<CommitId>,
    ) -> Result<()> {
        let record = self.record(workspace)?;
        if (record.state, record.saved) == (state, saved) {
            return Ok(());
        }
        let what = if state == State::Running { "resumed" } else { state.at_rest() };
        let intent = Context::of_workspace(workspace.clone()).intent("sandbox", what);
        self.store.records().transact(&Task::new(task.actor()), intent, |transaction| {
            transaction.set(&SANDBOXES, &workspace.key(), &Record { state, saved, ..record })
        })
    }

    fn running(&self, id: u64) -> Option<Arc<Run>> {
        self.runs.lock().get(&id).filter(|run| !run.has_ended()).cloned()
    }

    /// The caller holds the workspace's lock, here and in the next two.
    fn end(&self, id: u64) {
        let run = self.runs.lock().remove(&id);
        run.inspect(|run| run.kill());
        cgroup::release(&folder(&self.store, id));
    }

    /// Runs `commit` in each of `workspaces`, which have its files and the same settings.
    fn start(
        &self,
        task: &Task,
        workspaces: &[Workspace],
        commit: &Held,
        force: bool,
    ) -> Result<()> {
        let (store, Some(first)) = (&self.store, workspaces.first()) else { return Ok(()) };
        let (record, objects) = (self.record(first)?, store.objects().as_ref());
        let runsc = Runsc::find(&record.settings)?;
        let memory = layout::examine(objects, commit, &runsc, force)?;
        if memory.is_none() && !commit.parents.is_empty() {
            task.warn(format!(
                "{} has no memory for its files, so no process goes on",
                commit.id.short()
            ));
        }
        let image = create_folder(store, first.tie.id)?.join(checkpoint::IMAGE);
        let launch = |workspace: &Workspace| {
            self.end(workspace.tie.id);
            self.mounts.ensure_mounted(workspace)?;
            Starting::launch(store, workspace, &record, &runsc, memory.map(|_| image.as_path()))
        };
        let finish = |starting: Starting, workspace: &Workspace| {
            let run = Arc::new(starting.finish()?);
            self.log(task, workspace, State::Running, None)?;
            self.runs.lock().insert(workspace.tie.id, run);
            Ok::<_, Error>(())
        };
        let mut unwritten = memory;
        let started = workspaces.chunks(STARTS_AT_ONCE).try_for_each(|some| {
            task.check()?;
            let launched = some.iter().map(launch).collect::<Result<Vec<_>>>()?;
            unwritten
                .take()
                .map_or(Ok(()), |memory| layout::write_memory(objects, task, memory, &image))?;
            thread::scope(|scope| {
                let each = launched.into_iter().zip(some);
                let threads = Vec::from_iter(
                    each.map(|(it, workspace)| scope.spawn(move || finish(it, workspace))),
                );
                threads.into_iter().try_for_each(|it| {
                    it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
            })
        });
        let _ = fs::remove_dir_all(image);
        started
    }

    fn lend<T>(
        &self,
        request: &Request,
        workspace: &Workspace,
        purpose: Purpose,
        work: impl FnOnce(&mut SandboxCopy) -> Result<T>,
    ) -> Result<T> {
        let mut result = None;
        let work: Work = Box::new(|files| {
            let mut copy =
                SandboxCopy::new((self, request.task), workspace, files, purpose, request.force)?;
            result = Some(work(&mut copy).inspect_err(|_| copy.take_back())?);
            Ok(())
        });
        // The mount can be closed to writers only once the sandbox is not among them.
        let is_closed = purpose == Purpose::Remove && self.running(workspace.tie.id).is_none();
        let purpose = if is_closed { Purpose::Remove } else { Purpose::Commit };
        self.mounts.open(request, workspace, purpose, work)?;
        result.ok_or_else(|| workspace.wrong_kind())
    }

    /// Ends its processes, once `save` has stored them. Returns that commit, if any ran.
    fn put_to_rest(
        &self,
        request: &Request,
        workspace: &Workspace,
        state: State,
        save: impl FnOnce(&Context, &mut SandboxCopy) -> Result<CommitId>,
    ) -> Result<Option<CommitId>> {
        request.locked(workspace, |context, workspace| {
            if self.running(workspace.tie.id).is_none() {
                return Ok(None);
            }
            self.lend(request, workspace, Purpose::Remove, |copy| {
                let saved = Some(save(context, copy)?);
                self.log(request.task, workspace, state, saved)?;
                let wake =
                    (state == State::Suspended).then(|| wake_command(&self.store, &workspace.dir));
                copy.end(&wake.transpose()?.unwrap_or_default()).map(|()| saved)
            })
        })
    }

    /// Makes the batch's workspaces, and then does `more` with them locked. A failure leaves none.
    fn create_all(
        &self,
        request: &Request,
        batch: &Batch,
        (spec, settings): (Spec, Settings),
        more: impl FnOnce(&[Workspace]) -> Result<()>,
    ) -> Result<Vec<Workspace>> {
        let Request { store, task, force, .. } = *request;
        let writer = &Writer::new(store.objects(), task);
        let files = layout::files_of(writer, batch.commit)?;
        layout::examine(writer, batch.commit, &Runsc::find(&settings)?, force)?;
        writer.flush()?;
        let base = self.lay_down(task, batch.repo, files.into())?;
        // Until it has started, so that a command wakes one that a killed server left halfway.
        let record = Record { spec, settings, state: State::Suspended, saved: None };
        let also =
            |log: &mut Transaction, new: &Workspace| log.set(&SANDBOXES, &new.key(), &record);
        let made = self.mounts.create_as(request, batch, &base, Kind::Gvisor, &also)?;
        let locks = made.iter().map(|new| store.locks.take(task, new.lock_name()));
        let started = locks.collect::<Result<Vec<_>>>().and_then(|_guards| {
            self.start(task, &made, batch.commit, force).and_then(|()| more(&made))
        });
        if started.is_err() {
            let options = RemoveOptions { discard: true, with_branch: true, ..Default::default() };
            let request = &Request { task: &Task::new(task.actor()), ..*request };
            for workspace in &made {
                verbs::remove_workspace(request, workspace.clone(), options)?;
            }
        }
        started.map(|()| made)
    }

    /// A commit that is in no history, for a workspace to stand on.
    fn lay_down(&self, task: &Task, repo: &str, mut files: Captured) -> Result<Held> {
        let (store, context) = (&self.store, Context::of_branch(repo, "main"));
        let message = "a sandbox's files as it was made";
        store.hold(verbs::commit_aside(
            store,
            task,
            &context,
            None,
            Role::Base,
            message,
            &mut files,
        )?)
    }

    /// Makes a checkpoint of one that has just booted the start of its history.
    fn commit_boot(&self, request: &Request, workspace: &Workspace, boot: &Boot) -> Result<()> {
        let Request { store, task, .. } = *request;
        self.lend(request, workspace, Purpose::Commit, |copy| {
            parallel::run(|| {
                let ingest = Ingest::new(store, task, false)?;
                let captured = copy.capture(
                    &ingest.writer,
                    &ingest.goal(workspace.head.commit, Goal::default())?,
                )?;
                let first = ingest.write_commit(
                    &captured,
                    Vec::from_iter(boot.parent),
                    Description::of(boot.message),
                )?;
                let intent = Context::of_workspace(workspace.clone()).intent("run", "booted");
                store.records().transact(task, intent, |log| {
                    first.enrol(log, boot.repo, Role::Normal)?;
                    let mut branch = workspace.head.branch.iter();
                    branch.try_for_each(|name| {
                        store.set_ref(log, boot.repo, RefKind::Branch, name, first.id)
                    })?;
                    log.set(
                        &HEADS,
                        &workspace.key(),
                        &Head { commit: Some(first.id), ..workspace.head.clone() },
                    )
                })
            })
        })
    }
}

impl Driver for Gvisor {
    fn open(
        &self,
        request: &Request,
        workspace: &Workspace,
        purpose: Purpose,
        work: Work,
    ) -> Result<()> {
        request.require_server()?;
        if purpose != Purpose::Remove || self.running(workspace.tie.id).is_none() {
            return self.lend(request, workspace, purpose, |copy| work(copy));
        }
        self.lend(request, workspace, purpose, |copy| {
            work(copy)?;
            // Should the removal fail, it can go on from there.
            self.log(request.task, workspace, State::Stopped, copy.saved)?;
            copy.end(&[])
        })?;
        self.lend(request, workspace, purpose, |copy| copy.check_unchanged())
    }

    fn check_new(&self, request: &Request, repo: &str, new: &[NewWorkspace]) -> Result<()> {
        self.mounts.check_new(request, repo, new)
    }

    fn create(&self, request: &Request, batch: &Batch) -> Result<Vec<Workspace>> {
        let Record { spec, mut settings, .. } =
            self.record(batch.source.ok_or(WorkspaceError::NotInOne)?)?;
        settings.network = settings.network.for_fork();
        self.create_all(request, batch, (spec, settings), |_| Ok(()))
    }

    fn has_contents(&self, _: &Workspace) -> bool {
        true
    }

    fn remove(&self, request: &Request, removal: Removal) -> Result<()> {
        let (store, workspace) = (&self.store, removal.workspace);
        request.require_server()?;
        self.end(workspace.tie.id);
        network_of(store, workspace).close()?;
        self.mounts.remove(request, removal)?;
        let _ = fs::remove_dir_all(folder(store, workspace.tie.id));
        let intent = Context::of_workspace(workspace.clone()).intent("sandbox", "removed");
        store.records().transact(&Task::new(request.task.actor()), intent, |transaction| {
            transaction.remove(&SANDBOXES, &workspace.key());
            Ok(())
        })
    }

    fn activity(&self, workspace: &Workspace) -> Result<Option<Activity>> {
        let is_running = self.running(workspace.tie.id).is_some();
        let state = if is_running { "running" } else { self.record(workspace)?.state.at_rest() };
        Ok(Some(Activity { is_running, state: state.into() }))
    }
}

impl Runtime for Gvisor {
    fn checks(&self, settings: &Settings) -> Vec<Check> {
        let (detail, fix) = match Runsc::find(settings) {
            Err(SandboxError::Lacking { detail, fix, .. }) => (detail, Some(fix)),
            Err(error) => (error.to_string(), None),
            Ok(_) if !rustix::process::geteuid().is_root() => (
                "runsc restores only for root".into(),
                Some("run sbx as root for this kind".into()),
            ),
            Ok(Runsc { path, version }) => (format!("{} ({version})", path.display()), None),
        };
        vec![Check { name: "runsc", detail, fix }]
    }

    fn boot(&self, request: &Request, boot: &Boot) -> Result<Workspace> {
        let Request { store, task, .. } = *request;
        let Boot { repo, new, files, spec, settings, .. } = *boot;
        if let Some(bytes) = spec.disk_bytes {
            let reason = "a gVisor sandbox has no disk of its own";
            return Err(Error::invalid("disk size", bytes.to_string(), reason));
        }
        let writer = &Writer::new(store.objects(), task);
        let unbooted = layout::captured(writer, spec, files, None)?;
        writer.flush()?;
        let (commit, new) = (&self.lay_down(task, repo, unbooted)?, std::slice::from_ref(new));
        let batch = Batch { command: "run", repo, commit, new, source: None, allow_other: false };
        let first =
            |made: &[Workspace]| made.iter().try_for_each(|it| self.commit_boot(request, it, boot));
        let made = self.create_all(request, &batch, (spec.clone(), settings.clone()), first)?;
        verbs::workspace_at(store, task, &made.first().ok_or(WorkspaceError::NotInOne)?.dir)
    }

    fn boot_key(&self, settings: &Settings) -> Result<String> {
        let (version, agent) = (Runsc::find(settings)?.version, blake3::hash(sbx_guest::PROGRAM));
        Ok(format!("{version} {agent} {}", Cpu::of_host()))
    }

    fn restore(
        &self,
        request: &Request,
        batch: &Batch,
        settings: &Settings,
    ) -> Result<Vec<Workspace>> {
        let spec = Spec::of(batch.commit).unwrap_or_else(|| Spec::bare(Kind::Gvisor));
        self.create_all(request, batch, (spec, settings.clone()), |_| Ok(()))
    }

    fn files(&self, _: &Store, writer: &Writer, commit: &Held) -> Result<Tree> {
        layout::files_of(writer, commit)
    }

    fn settings(&self, workspace: &Workspace) -> Result<Option<Settings>> {
        Ok(Some(self.record(workspace)?.settings))
    }

    fn agent(&self, workspace: &Workspace) -> Result<Option<Agent>> {
        let Some(run) = self.running(workspace.tie.id) else { return Ok(None) };
        let network = network_of(&self.store, workspace);
        run.mend_link(&network, || self.record(workspace))?;
        Ok(Some(run::agent(network)))
    }

    fn suspend(&self, request: &Request, workspace: &Workspace, message: &str) -> Result<()> {
        let commit = |context: &Context, copy: &mut SandboxCopy| {
            let workspace = context.workspace()?;
            let options = CommitOptions {
                message: message.into(),
                command: Some("sandbox suspend"),
                detach: workspace.head.branch.is_none(),
                ..CommitOptions::default()
            };
            Ok(verbs::commit_locked(
                &self.store,
                request.task,
                context,
                Some(workspace),
                &options,
                copy,
            )?
            .id)
        };
        let saved = self.put_to_rest(request, workspace, State::Suspended, commit)?;
        match self.record(workspace)?.state {
            state if saved.is_none() && state != State::Suspended => {
                Err(SandboxError::NotRunning {
                    dir: workspace.dir.clone(),
                    state: state.at_rest().into(),
                }
                .into())
            }
            _ => Ok(()),
        }
    }

    fn resume(&self, request: &Request, workspace: &Workspace) -> Result<()> {
        request.require_server()?;
        request.locked(workspace, |_, workspace| match self.running(workspace.tie.id) {
            Some(_) => Ok(()),
            None => self.lend(request, workspace, Purpose::Commit, |copy| copy.wake()),
        })
    }

    fn stop(
        &self,
        request: &Request,
        workspace: &Workspace,
        discard: bool,
    ) -> Result<Option<CommitId>> {
        request.require_server()?;
        let save = |_: &Context, copy: &mut SandboxCopy| {
            copy.set_aside("unsaved work before the sandbox was stopped")
        };
        let saved = if discard {
            None
        } else {
            self.put_to_rest(request, workspace, State::Stopped, save)?
        };
        request.locked(workspace, |_, workspace| {
            let point = self.record(workspace)?.saved.filter(|_| !discard);
            self.end(workspace.tie.id);
            self.log(request.task, workspace, State::Stopped, point)?;
            Ok(network_of(&self.store, workspace).close().map(|()| saved)?)
        })
    }
}

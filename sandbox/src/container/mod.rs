//! The `container` kind: namespaces over a lazy workspace. Its commits hold files alone.

mod bubblewrap;
mod copy;

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_fuse::Mounts;
use sbx_guest::Agent;
use sbx_holder::Holder;
use sbx_net::Link;
use sbx_store::history::{Context, Held, Kind, Role, Workspace, WorkspaceError};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::{Lookup, Table, Transaction, Writer};
use sbx_store::{Result, Store, Task};
use sbx_work::capture::{Captured, Description, Ingest, Written};
use sbx_work::driver::{Activity, Batch, Driver, NewWorkspace, Purpose, Removal, Request, Work};
use sbx_work::processes::PausedFamily;
use sbx_work::verbs::{self, CommitOptions, RemoveOptions};
use serde::{Deserialize, Serialize};

use self::bubblewrap::Run;
use self::copy::ContainerCopy;
use crate::folder::{agent_program, create_folder, folder, network_of};
use crate::{Boot, Check, Runtime, SandboxError, Settings, Spec, cgroup, wake_command};

/// By workspace id.
const CONTAINERS: Table<Record> = Table::new("container");
/// Of the names by which the holder knows them.
const PREFIX: &str = "container/";

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    /// As it was made. Its limits stay, whatever commit it goes to.
    spec: Spec,
    settings: Settings,
    /// One that is not stopped starts whenever it is needed, since it has no memory to lose.
    is_stopped: bool,
}

pub struct Containers {
    store: Arc<Store>,
    mounts: Arc<Mounts>,
    runs: Mutex<HashMap<u64, Run>>,
}

impl Containers {
    pub fn new(store: Arc<Store>, mounts: Arc<Mounts>) -> Self {
        Self { store, mounts, runs: Mutex::default() }
    }

    /// Takes over those that an earlier server left running.
    pub fn adopt(&self) -> Result<()> {
        for process in Holder::of(&self.store).adopt(PREFIX)? {
            let Ok(id) = process.name()[PREFIX.len()..].parse() else { continue };
            let run = Run::adopt(process, &folder(&self.store, id));
            self.runs.lock().extend(run.map(|run| (id, run)));
        }
        Ok(())
    }

    pub fn shut_down(&self) {
        let ids: Vec<_> = self.runs.lock().keys().copied().collect();
        ids.into_iter().for_each(|id| self.end(id));
    }

    /// For `doctor`: more than [`Runtime::checks`], and slower.
    pub fn examine(&self) -> [Check; 3] {
        [bubblewrap::is_installed(), bubblewrap::can_unshare(), cgroup::check()]
    }

    fn record(&self, workspace: &Workspace) -> Result<Record> {
        let record = self.store.records().get(&CONTAINERS, &workspace.key())?;
        record.ok_or_else(|| SandboxError::NotOne(workspace.dir.clone()).into())
    }

    fn set_stopped(&self, task: &Task, workspace: &Workspace, is_stopped: bool) -> Result<()> {
        let record = self.record(workspace)?;
        if record.is_stopped == is_stopped {
            return Ok(());
        }
        let what = if is_stopped { "stopped" } else { "resumed" };
        let intent = Context::of_workspace(workspace.clone()).intent("sandbox", what);
        self.store.records().transact(task, intent, |transaction| {
            transaction.set(&CONTAINERS, &workspace.key(), &Record { is_stopped, ..record })
        })
    }

    /// How many processes it has besides its agent; `None` unless it is running.
    fn processes(&self, workspace: &Workspace) -> Option<usize> {
        let runs = self.runs.lock();
        runs.get(&workspace.tie.id).filter(|run| !run.has_ended()).map(Run::count_processes)
    }

    fn is_running(&self, workspace: &Workspace) -> bool {
        self.runs.lock().get(&workspace.tie.id).is_some_and(|run| !run.has_ended())
    }

    /// The caller holds the workspace's lock, here and in the next two.
    fn start(&self, workspace: &Workspace) -> Result<()> {
        if self.is_running(workspace) {
            return Ok(());
        }
        let (store, id) = (&self.store, workspace.tie.id);
        let Record { spec, settings, .. } = self.record(workspace)?;
        self.end(id);
        self.mounts.ensure_mounted(workspace)?;
        let (name, folder) = (format!("{PREFIX}{id}"), create_folder(store, id)?);
        let program = agent_program(store)?;
        let run = Run::start(&Holder::of(store), &name, &workspace.dir, &folder, &program, &spec)?;
        if !settings.network.is_off() {
            let pid = run.pid.as_raw_pid() as u32;
            network_of(store, workspace).connect(&settings.network, pid, Link::Interface)?;
        }
        self.runs.lock().insert(id, run);
        Ok(())
    }

    fn end(&self, id: u64) {
        let run = self.runs.lock().remove(&id);
        drop(run);
        cgroup::release(&folder(&self.store, id));
    }

    /// Ends it so that it keeps its ports.
    fn park(&self, workspace: &Workspace) -> Result<()> {
        network_of(&self.store, workspace).hold(&wake_command(&self.store, &workspace.dir)?)?;
        self.end(workspace.tie.id);
        Ok(())
    }

    /// `None` if nothing but its agent runs.
    fn pause(&self, workspace: &Workspace) -> Result<Option<PausedFamily>> {
        let agent = self.runs.lock().get(&workspace.tie.id).map(|run| run.pid);
        agent.filter(|_| self.is_busy(workspace)).map(PausedFamily::of).transpose()
    }

    fn warn_of_end(task: &Task, processes: usize) {
        if processes > 0 {
            task.warn(format!(
                "a container keeps files alone, so its processes were ended ({processes})"
            ));
        }
    }

    /// `first` is the batch's commit, if it was written for them.
    fn create_all(
        &self,
        request: &Request,
        batch: &Batch,
        record: &Record,
        first: Option<Written>,
    ) -> Result<Vec<Workspace>> {
        let also = |transaction: &mut Transaction, workspace: &Workspace| {
            first
                .iter()
                .try_for_each(|first| first.enrol(transaction, batch.repo, Role::Normal))?;
            transaction.set(&CONTAINERS, &workspace.key(), record)
        };
        let made = self.mounts.create_as(request, batch, batch.commit, Kind::Container, &also)?;
        let started = made.iter().try_for_each(|workspace| self.resume(request, workspace));
        if started.is_err() {
            let options = RemoveOptions { discard: true, with_branch: true, ..Default::default() };
            let request = &Request { task: &Task::new(request.task.actor()), ..*request };
            for workspace in &made {
                verbs::remove_workspace(request, workspace.clone(), options)?;
            }
        }
        started.map(|()| made)
    }
}

impl Driver for Containers {
    fn open(
        &self,
        request: &Request,
        workspace: &Workspace,
        purpose: Purpose,
        work: Work,
    ) -> Result<()> {
        let was_running = self.is_running(workspace);
        if purpose == Purpose::Remove {
            self.park(workspace)?;
        }
        let work: Work = Box::new(|files| {
            work(&mut ContainerCopy { containers: self, workspace, purpose, files, paused: None })
        });
        let done = self.mounts.open(request, workspace, purpose, work);
        let is_due = was_running && (purpose != Purpose::Remove || done.is_err());
        done.and(if is_due { self.start(workspace) } else { Ok(()) })
    }

    fn check_new(&self, request: &Request, repo: &str, new: &[NewWorkspace]) -> Result<()> {
        self.mounts.check_new(request, repo, new)
    }

    fn create(&self, request: &Request, batch: &Batch) -> Result<Vec<Workspace>> {
        let mut record = self.record(batch.source.ok_or(WorkspaceError::NotInOne)?)?;
        SandboxError::check_kind(batch.commit, Kind::Container)?;
        (record.settings.network, record.is_stopped) = (record.settings.network.for_fork(), false);
        self.create_all(request, batch, &record, None)
    }

    fn has_contents(&self, _: &Workspace) -> bool {
        true
    }

    fn remove(&self, request: &Request, removal: Removal) -> Result<()> {
        let (store, workspace) = (&self.store, removal.workspace);
        self.end(workspace.tie.id);
        network_of(store, workspace).close()?;
        self.mounts.remove(request, removal)?;
        let _ = fs::remove_dir_all(folder(store, workspace.tie.id));
        let intent = Context::of_workspace(workspace.clone()).intent("sandbox", "removed");
        store.records().transact(&Task::new(request.task.actor()), intent, |transaction| {
            transaction.remove(&CONTAINERS, &workspace.key());
            Ok(())
        })
    }

    fn activity(&self, workspace: &Workspace) -> Result<Option<Activity>> {
        let is_running = self.is_running(workspace);
        let state = match is_running {
            true => "running",
            false if self.record(workspace)?.is_stopped => "stopped",
            false => "suspended",
        };
        Ok(Some(Activity { is_running, state: state.into() }))
    }
}

impl Runtime for Containers {
    fn checks(&self, _: &Settings) -> Vec<Check> {
        vec![bubblewrap::is_installed()]
    }

    fn boot(&self, request: &Request, boot: &Boot) -> Result<Workspace> {
        let Boot { repo, new, files, spec, settings, message, parent } = *boot;
        if let Some(bytes) = spec.disk_bytes {
            let reason = "a container has no disk of its own";
            return Err(sbx_store::Error::invalid("disk size", bytes.to_string(), reason));
        }
        let captured = Captured { machine: Some(spec.in_machine(None)), ..files.clone().into() };
        let ingest = Ingest::new(&self.store, request.task, false)?;
        let first =
            ingest.write_commit(&captured, Vec::from_iter(parent), Description::of(message))?;
        let (commit, new) = (&self.store.hold(first.id)?, std::slice::from_ref(new));
        let batch = Batch { command: "run", repo, commit, new, source: None, allow_other: false };
        let record = Record { spec: spec.clone(), settings: settings.clone(), is_stopped: false };
        let made = self.create_all(request, &batch, &record, Some(first))?;
        made.into_iter().next().ok_or_else(|| WorkspaceError::NotInOne.into())
    }

    fn boot_key(&self, _: &Settings) -> Result<String> {
        Ok(String::new())
    }

    fn restore(
        &self,
        request: &Request,
        batch: &Batch,
        settings: &Settings,
    ) -> Result<Vec<Workspace>> {
        let spec = Spec::of(batch.commit).unwrap_or_else(|| Spec::bare(Kind::Container));
        let record = Record { spec, settings: settings.clone(), is_stopped: false };
        self.create_all(request, batch, &record, None)
    }

    fn files(&self, _: &Store, _: &Writer, commit: &Held) -> Result<Tree> {
        Ok(commit.tree.clone())
    }

    fn settings(&self, workspace: &Workspace) -> Result<Option<Settings>> {
        Ok(Some(self.record(workspace)?.settings))
    }

    fn agent(&self, workspace: &Workspace) -> Result<Option<Agent>> {
        let folder = folder(&self.store, workspace.tie.id);
        Ok(self.is_running(workspace).then(|| bubblewrap::agent(&folder)))
    }

    fn is_busy(&self, workspace: &Workspace) -> bool {
        self.processes(workspace) > Some(0)
    }

    fn suspend(&self, request: &Request, workspace: &Workspace, message: &str) -> Result<()> {
        request.locked(workspace, |context, workspace| {
            let options = CommitOptions {
                message: message.into(),
                command: Some("sandbox suspend"),
                detach: workspace.head.branch.is_none(),
                ..CommitOptions::default()
            };
            let Request { store, task, .. } = *request;
            let commit: Work = Box::new(|copy| {
                verbs::commit_locked(store, task, context, Some(workspace), &options, copy)
                    .map(drop)
            });
            let paused = self.pause(workspace)?;
            self.open(request, workspace, Purpose::Commit, commit)?;
            Self::warn_of_end(task, paused.map_or(0, |paused| paused.kill().len()));
            self.park(workspace)
        })
    }

    fn resume(&self, request: &Request, workspace: &Workspace) -> Result<()> {
        request.locked(workspace, |_, workspace| {
            self.set_stopped(request.task, workspace, false)?;
            self.start(workspace)
        })
    }

    /// Its files stay as they are, so there is nothing to save.
    fn stop(&self, request: &Request, workspace: &Workspace, _: bool) -> Result<Option<CommitId>> {
        request.locked(workspace, |_, workspace| {
            self.set_stopped(request.task, workspace, true)?;
            self.end(workspace.tie.id);
            Ok(network_of(&self.store, workspace).close().map(|()| None)?)
        })
    }
}

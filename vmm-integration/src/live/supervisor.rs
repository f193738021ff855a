//! A thread for each process, which notices its end and does its periodic work.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use sbx_store::history::Workspace;
use sbx_store::{Result, Task};
use sbx_work::verbs;

use super::run::Run;
use super::settings::Settings;
use super::working_copy::LiveVm;
use super::{api_proxy, console};
use crate::error::Context;
use crate::files;
use crate::vms::Vms;

/// The actor of what sbx does unasked.
pub(super) const ACTOR: &str = "sbx";

/// Also how long after a restore the working set is read.
const TICK: Duration = Duration::from_secs(2);

struct Supervisor {
    vms: Arc<Vms>,
    workspace: Workspace,
    cell: Arc<Mutex<Option<Run>>>,
    pid: Pid,
    ended: OwnedFd,
    api: UnixListener,
    commit_every: Option<Duration>,
}

impl Vms {
    /// `run` is what the locked `cell` holds.
    pub(super) fn supervise(
        self: &Arc<Self>,
        workspace: &Workspace,
        settings: &Settings,
        cell: &Arc<Mutex<Option<Run>>>,
        run: &Run,
    ) -> Result<()> {
        self.processes.lock().insert(workspace.tie.id, (workspace.dir.clone(), run.describe()));
        let (pid, socket) = (run.process.pid(), run.dir.api_socket());
        files::discard(&socket);
        let supervisor = Supervisor {
            vms: self.clone(),
            workspace: workspace.clone(),
            cell: cell.clone(),
            pid,
            ended: run.process.pidfd()?,
            api: files::listen(&socket).at("listen on", &socket)?,
            commit_every: settings.commit_every,
        };
        self.spawn(move || supervisor.watch())
    }

    /// Ends a process whose state is stored or given up. Tearing it down takes longer than
    /// starting the next one, so that is waited for only if they cannot exist together.
    pub(super) fn retire(&self, mut run: Run) {
        run.dir.mark_spent();
        run.save_working_set();
        run.process.held.kill();
        if !run.manifest.holds_devices {
            // Without a thread, the closure drops it here.
            let _ = self.spawn(move || drop(run));
        }
    }

    pub(crate) fn suspend_all(self: &Arc<Self>) {
        let mut running: Vec<_> =
            self.processes.lock().values().map(|(dir, _)| dir.clone()).collect();
        let _ = on_all_cores(&mut running, |dir| {
            let task = Task::new(ACTOR);
            let workspace = verbs::workspace_at(&self.store, &task, dir);
            if let Err(error) = workspace
                .and_then(|workspace| self.suspend(&task, &workspace, "suspended at shutdown"))
            {
                tracing::error!(%error, ?dir, "cannot suspend a VM, so it counts as crashed");
            }
            Ok(())
        });
        // Those that are left keep their disks, for the next start to save.
        let left: Vec<_> = self.processes.lock().drain().map(|(id, _)| id).collect();
        left.into_iter().for_each(|id| drop(self.runs.get(id).lock().take()));
    }
}

impl Supervisor {
    fn watch(self) {
        let after = |wait: Duration| Instant::now().checked_add(wait);
        let (mut tick, mut commit) = (Instant::now() + TICK, self.commit_every.and_then(after));
        let mut ticks = 0u64;
        while !self.ends_before(commit.map_or(tick, |commit| commit.min(tick))) {
            if tick <= Instant::now() {
                ticks += 1;
                self.tidy(ticks);
                tick = Instant::now() + TICK;
            }
            if commit.is_some_and(|due| due <= Instant::now()) {
                self.commit();
                // Counted from the end, so that a slow commit never runs into the next.
                commit = self.commit_every.and_then(after);
            }
        }
        self.vms.notice_exit(&self.workspace, &mut self.cell.lock());
    }

    /// Waits for the process to end, the deadline, or a client of the API.
    fn ends_before(&self, deadline: Instant) -> bool {
        let wait = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))
            .unwrap_or_default();
        let mut watched =
            [PollFd::new(&self.ended, PollFlags::IN), PollFd::new(&self.api, PollFlags::IN)];
        let _ = poll(&mut watched, Some(&wait));
        let [has_ended, has_client] = watched.map(|fd| !fd.revents().is_empty());
        if has_client && let Ok((client, _)) = self.api.accept() {
            let (vms, workspace, pid) =
                (Arc::downgrade(&self.vms), self.workspace.clone(), self.pid);
            // Without a thread, the client is hung up on.
            let _ = std::thread::Builder::new()
                .spawn(move || api_proxy::serve(&vms, &workspace, pid, &client));
        }
        has_ended
    }

    fn tidy(&self, ticks: u64) {
        if let Some(run) = self.cell.lock().as_mut().filter(|run| run.process.pid() == self.pid) {
            run.save_working_set();
            // Ever more seldom, since other work waits meanwhile, and the agent may be dead.
            if ticks.is_power_of_two() && !run.progress.is_awake && run.wake(TICK).is_ok() {
                self.vms.set_awake(&self.workspace, true);
            }
        }
        if let Err(error) = console::rotate_long_log(&self.workspace.dir) {
            tracing::warn!(%error, "cannot rotate a console log");
        }
    }

    fn commit(&self) {
        let task = Task::new(ACTOR);
        let checkpoint = |vm: &mut LiveVm| match vm.run {
            Some(run) if run.process.pid() == self.pid => vm.checkpoint("checkpoint", "commit"),
            _ => Ok(()),
        };
        let dir = &self.workspace.dir;
        if let Err(error) = self.vms.with_vm(&task, &self.workspace, checkpoint) {
            tracing::warn!(%error, ?dir, "a timed commit failed");
        }
        for warning in task.take_warnings() {
            tracing::warn!(?dir, "{warning}");
        }
    }
}

/// Runs `work` on each item, several at a time since much of it is waiting, until one fails.
pub(super) fn on_all_cores<T: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> Result<()> + Sync,
) -> Result<()> {
    let threads = items.len().min(2 * std::thread::available_parallelism().map_or(1, usize::from));
    let (queue, failure) = (Mutex::new(items.iter_mut()), Mutex::new(None));
    let drain = || {
        while let Some(item) = { queue.lock().next() }.filter(|_| failure.lock().is_none()) {
            if let Err(error) = work(item) {
                failure.lock().get_or_insert(error);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // Fewer threads only take longer.
            let _ = std::thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    failure.into_inner().map_or(Ok(()), Err)
}

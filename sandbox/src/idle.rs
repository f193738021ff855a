//! Waking sandboxes when they are used, and suspending those that are not.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sbx_guest::Agent;
use sbx_store::Result;
use sbx_store::history::Workspace;
use sbx_work::driver::Request;

use crate::{Runtimes, SandboxError, network_of};

type LastUse = Arc<Mutex<Instant>>;

/// When each workspace's agent was last in use, by id. Each use under way has a copy.
#[derive(Default)]
pub struct Uses(Mutex<HashMap<u64, LastUse>>);

struct Use(LastUse);

impl Drop for Use {
    fn drop(&mut self) {
        *self.0.lock() = Instant::now();
    }
}

impl Uses {
    pub fn note(&self, workspace: &Workspace) {
        drop(Use(self.last(workspace)));
    }

    fn last(&self, workspace: &Workspace) -> LastUse {
        let now = || Arc::new(Mutex::new(Instant::now()));
        Arc::clone(self.0.lock().entry(workspace.tie.id).or_insert_with(now))
    }

    /// The agent of a running sandbox, which is not idle while that is kept. With `wake`, a
    /// suspended one is resumed for it.
    pub fn agent(
        &self,
        request: &Request,
        runtimes: &dyn Runtimes,
        workspace: &Workspace,
        wake: bool,
    ) -> Result<Agent> {
        let dir = workspace.dir.clone();
        let runtime = runtimes.runtime(workspace.kind());
        let runtime = runtime.ok_or_else(|| SandboxError::NotOne(dir.clone()))?;
        runtime.settings(workspace)?.ok_or_else(|| SandboxError::NoAgent(dir.clone()))?;
        request.require_server()?;
        let state = || Ok::<_, sbx_store::Error>(runtime.activity(workspace)?.map(|it| it.state));
        // This waits out a rollback or a suspension that is under way.
        let take = |name| wake.then(|| request.store.locks.take(request.task, name)).transpose();
        let _awake = take(lock_name(workspace))?;
        drop(take(workspace.lock_name())?);
        let in_use = Use(self.last(workspace));
        if wake && state()?.as_deref() == Some("suspended") {
            runtime.resume(request, workspace)?;
        }
        let Some(agent) = runtime.agent(workspace)? else {
            let state = state()?.unwrap_or_default();
            return Err(SandboxError::NotRunning { dir, state }.into());
        };
        let task = request.task.clone();
        Ok(agent.cancelled_by(move || task.check().is_err()).holding(in_use))
    }

    /// Suspends `workspace` if it has been unused for `limit`. Returns whether it runs on.
    pub fn suspend_if_idle(
        &self,
        request: &Request,
        runtimes: &dyn Runtimes,
        workspace: &Workspace,
        limit: Duration,
    ) -> Result<bool> {
        let runtime = runtimes.require(workspace.kind())?;
        let _awake = request.store.locks.take(request.task, lock_name(workspace))?;
        if !runtime.activity(workspace)?.is_some_and(|it| it.is_running) {
            self.0.lock().remove(&workspace.tie.id);
            return Ok(false);
        } else if runtime.is_busy(workspace) {
            self.note(workspace);
        }
        let last = self.last(workspace);
        if Arc::strong_count(&last) > 2
            || last.lock().elapsed() < limit
            || network_of(request.store, workspace).status()?.is_some_and(|it| it.idle < limit)
        {
            return Ok(true);
        }
        // If this fails, the next try is a whole period away.
        self.note(workspace);
        runtime.suspend(request, workspace, "suspended while idle").map(|()| false)
    }
}

fn lock_name(workspace: &Workspace) -> Vec<u8> {
    [b"idle ", &workspace.key()[..]].concat()
}

//! Ending the sandboxes that a dead client left behind.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sbx_sandbox::Runtimes;
use sbx_store::history::{Kind, Workspace};
use sbx_store::{ErrorKind, Result};
use sbx_work::driver::Request;
use sbx_work::verbs::{self, RemoveOptions};

/// When a call last named each sandbox that can expire, by workspace id. A new server starts every
/// clock afresh, since no client could be heard while it was away.
#[derive(Default)]
pub(crate) struct Expiry(Mutex<HashMap<u64, Instant>>);

impl Expiry {
    pub fn put_off(&self, workspace: &Workspace) {
        self.0.lock().entry(workspace.tie.id).and_modify(|heard| *heard = Instant::now());
    }

    /// Forgets the sandboxes that `is_there` denies.
    pub(super) fn retain(&self, is_there: impl Fn(u64) -> bool) {
        self.0.lock().retain(|id, _| is_there(*id));
    }

    /// Commits and removes `workspace` if nobody has named it for `limit`. Returns whether it stays.
    pub(super) fn end_if_due(
        &self,
        request: &Request,
        runtimes: &dyn Runtimes,
        workspace: &Workspace,
        limit: Duration,
    ) -> Result<bool> {
        // Its clock does not run while it is starting.
        if !self.0.lock().contains_key(&workspace.tie.id)
            && request.store.locks.is_taken(&workspace.lock_name())
        {
            return Ok(true);
        }
        if self.0.lock().entry(workspace.tie.id).or_insert_with(Instant::now).elapsed() < limit {
            return Ok(true);
        }
        // If this fails, the next try is a whole period away.
        self.put_off(workspace);
        let runtime = runtimes.require(workspace.kind())?;
        if runtime.activity(workspace)?.is_some_and(|it| it.is_running)
            && let Err(error) = runtime.suspend(request, workspace, "expired")
        {
            tracing::warn!(dir = ?workspace.dir, "an expired sandbox is saved off its branch: {error}");
        }
        let options = RemoveOptions { delete: true, ..RemoveOptions::default() };
        let remove = || verbs::remove_workspace(request, workspace.clone(), options).map(|_| false);
        match remove() {
            // Even a safety commit was refused, so gVisor cannot save these processes. The files stay.
            Err(error)
                if workspace.kind() == Kind::Gvisor
                    && error.kind() == ErrorKind::Refused
                    && runtime.activity(workspace)?.is_some_and(|it| it.is_running) =>
            {
                runtime.stop(request, workspace, true).and_then(|_| remove())
            }
            removed => removed,
        }
    }
}

//! What a server does unasked: pushing, keeping leases alive, and keeping the store within its size.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sbx_store::{Store, Task};
use sbx_sync::remote;
use sbx_sync::remote::{AutoPusher, Credentials};

use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(100);
const LEASE_CHECK: Duration = Duration::from_secs(3600);
const SIZE_CHECK: Duration = Duration::from_secs(2);
/// A store full of unpushed data must not keep the server busy looking for something to drop.
const REST_PER_TRIM: u32 = 10;
const REST_AFTER_FUTILE_TRIM: Duration = Duration::from_secs(30);

/// Stops when it is dropped.
pub(super) struct Background {
    task: Task,
    threads: Vec<JoinHandle<()>>,
}

impl Background {
    pub fn start(store: Arc<Store>) -> Result<Self> {
        let task = Task::new("sbx");
        let mut pusher = AutoPusher::new(Arc::clone(&store));
        let mut background = Self { task, threads: Vec::new() };
        // Apart, so that a remote which keeps a lease or an eviction waiting holds up no push.
        background.repeat(move |task| pusher.step(task, TICK))?;
        let (mut next_lease, mut next_trim) = (Instant::now(), Instant::now() + SIZE_CHECK);
        background.repeat(move |task| {
            thread::sleep(TICK);
            let now = Instant::now();
            if now >= next_lease {
                next_lease = now + LEASE_CHECK;
                remote::renew_leases(&store, task)?;
            }
            if now >= next_trim {
                next_trim = now + REST_AFTER_FUTILE_TRIM;
                if remote::trim_cache(&store, task, &Credentials::default())?
                    .is_none_or(|evicted| evicted.freed_bytes > 0)
                {
                    next_trim = Instant::now() + SIZE_CHECK.max(now.elapsed() * REST_PER_TRIM);
                }
            }
            Ok(())
        })?;
        Ok(background)
    }

    fn repeat(
        &mut self,
        mut step: impl FnMut(&Task) -> sbx_store::Result<()> + Send + 'static,
    ) -> Result<()> {
        let task = self.task.clone();
        let thread = thread::Builder::new().name("remotes".into()).spawn(move || {
            while task.check().is_ok() {
                if let (Err(error), Ok(())) = (step(&task), task.check()) {
                    tracing::warn!(%error, "work on remotes failed");
                    thread::sleep(10 * TICK);
                }
                task.take_warnings().iter().for_each(|warning| tracing::warn!(warning));
            }
        });
        let failed = |error| Error::failed(format!("cannot start a thread: {error}"));
        self.threads.push(thread.map_err(failed)?);
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.task.cancel();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

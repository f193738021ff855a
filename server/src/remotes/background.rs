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
    thread: Option<JoinHandle<()>>,
}

impl Background {
    pub fn start(store: Arc<Store>) -> Result<Self> {
        let task = Task::new("sbx");
        let own = task.clone();
        let thread = thread::Builder::new().name("remotes".into()).spawn(move || run(&store, &own));
        let thread =
            thread.map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?;
        Ok(Self { task, thread: Some(thread) })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.task.cancel();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(store: &Store, task: &Task) {
    let mut pusher = AutoPusher::default();
    let (mut next_lease, mut next_trim) = (Instant::now(), Instant::now() + SIZE_CHECK);
    while task.check().is_ok() {
        let mut step = || {
            pusher.step(store, task, TICK)?;
            let now = Instant::now();
            if now >= next_lease {
                next_lease = now + LEASE_CHECK;
                remote::renew_leases(store, task)?;
            }
            if now >= next_trim {
                next_trim = now + REST_AFTER_FUTILE_TRIM;
                if remote::trim_cache(store, task, &Credentials::default())?
                    .is_none_or(|evicted| evicted.freed_bytes > 0)
                {
                    next_trim = Instant::now() + SIZE_CHECK.max(now.elapsed() * REST_PER_TRIM);
                }
            }
            Ok::<_, sbx_store::Error>(())
        };
        if let (Err(error), Ok(())) = (step(), task.check()) {
            tracing::warn!(%error, "work on remotes failed");
            thread::sleep(10 * TICK);
        }
        task.take_warnings().iter().for_each(|warning| tracing::warn!(warning));
    }
}

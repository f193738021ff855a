//! Threads for work that mostly waits on the network, so that it takes none from the cores' pool.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use sbx_store::Result;

/// Requests in flight for one transfer.
pub(super) const REQUESTS: usize = 16;

/// Runs `work` on every item, `width` at a time, and starts no more after a failure.
/// The results are in the items' order.
pub(super) fn fan_out<T: Sync, R: Send>(
    items: &[T],
    width: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut done = Vec::new();
        loop {
            let at = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(at) else { return done };
            done.push((at, work(item).inspect_err(|_| next.store(items.len(), Relaxed))));
        }
    };
    let mut done = thread::scope(|scope| {
        // With no thread to be had, the caller's own does it all.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, worker).ok();
        let others: Vec<_> = (1..width.min(items.len())).filter_map(spawn).collect();
        let mut done = worker();
        for other in others {
            done.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_by_key(|(at, _)| *at);
    done.into_iter().map(|(_, result)| result).collect()
}

//! Threads for one request.

use std::sync::LazyLock;
use std::{io, thread};

use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::process::setpriority_process;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::{IoContext, Result};

/// Address space only; enough to recurse to the deepest directory allowed.
const STACK_BYTES: usize = 512 << 20;
const MAX_THREADS: usize = 32;
/// Each takes about 10 MiB to compress.
const MAX_SPARE_THREADS: usize = 8;

pub fn threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    (*CORES).min(MAX_THREADS)
}

/// Runs `work` where it can use every core and recurse through any tree.
///
/// Each request gets a pool of its own, so the kernel shares the cores fairly and a small commit
/// never queues behind a large one.
pub fn run<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if rayon::current_thread_index().is_some() {
        return work();
    }
    let home = sched_getcpu();
    let builder = rayon::ThreadPoolBuilder::new()
        .num_threads(threads())
        .stack_size(STACK_BYTES)
        .start_handler(move |worker| move_to_own_core(home, worker));
    builder.build().map_err(io::Error::other).context("start", "worker threads")?.install(work)
}

/// Runs `work` on every item at the lowest priority, with results in order. It must take no lock
/// that others need, since it may stand still for long.
pub(crate) fn in_spare_time<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    // On Linux, each thread has a niceness of its own.
    let builder = rayon::ThreadPoolBuilder::new()
        .num_threads(threads().min(MAX_SPARE_THREADS))
        .start_handler(|_| _ = setpriority_process(Some(gettid()), 19));
    let pool = builder.build().map_err(io::Error::other).context("start", "worker threads")?;
    pool.install(|| items.into_par_iter().with_max_len(1).map(work).collect())
}

/// Runs `work` on every item, `width` at a time, and starts no more after a failure. The results are
/// in the items' order. It is for work that mostly waits, and takes no thread from the cores' pool.
pub fn fan_out<T, R: Send, E: Send>(
    items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator + Send>,
    width: usize,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let items = items.into_iter().enumerate();
    let (others, queue) = (1..width.min(items.len()), Mutex::new(Some(items)));
    let done = Mutex::new(Vec::new());
    let next = || queue.lock().as_mut()?.next();
    let worker = || {
        while let Some((at, item)) = next() {
            let result = work(item).inspect_err(|_| *queue.lock() = None);
            done.lock().push((at, result));
        }
    };
    thread::scope(|scope| {
        // With no thread to be had, the caller's own does it all.
        others.for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, worker)));
        worker();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|(at, _)| *at);
    done.into_iter().map(|(_, result)| result).collect()
}

/// A kernel may start every new thread on its maker's core, and take longer to spread them than a
/// small commit lasts. The thread is free again afterwards, as are any that it starts.
fn move_to_own_core(home: usize, worker: usize) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    // The first worker to run goes furthest, and the last stays at home.
    let cores = (1..=CpuSet::MAX_CPU).map(|step| (home + step) % CpuSet::MAX_CPU);
    let Some(core) = cores.filter(|core| allowed.is_set(*core)).nth(worker) else { return };
    let mut own = CpuSet::new();
    own.set(core);
    if sched_setaffinity(None, &own).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}

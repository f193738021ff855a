//! Threads for one request.

use std::io;
use std::sync::LazyLock;

use crate::{IoContext, Result};

/// Address space only; enough to recurse to the deepest directory allowed.
const STACK_BYTES: usize = 512 << 20;
const MAX_THREADS: usize = 32;

pub(crate) fn threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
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
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads()).stack_size(STACK_BYTES);
    builder.build().map_err(io::Error::other).context("start", "worker threads")?.install(work)
}

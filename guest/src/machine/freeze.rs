//! Holding the root filesystem still, so that a snapshot's disk is whole without its memory.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use super::sys;

/// A host that was killed, or has given up waiting, sends no thaw.
const LONGEST_FREEZE: Duration = Duration::from_secs(10);

/// Counts requests, so that each knows when a later one has replaced it.
static REQUESTS: AtomicU64 = AtomicU64::new(0);

pub(super) fn freeze() -> io::Result<()> {
    let number = REQUESTS.fetch_add(1, SeqCst) + 1;
    let is_latest = move || REQUESTS.load(SeqCst) == number;
    let root = File::open("/")?;
    // Most of the writing is done here, while programs can still write.
    rustix::fs::syncfs(&root)?;
    sys::set_frozen(&root, true)?;
    let timer = is_latest().then(|| {
        thread::Builder::new().spawn(move || {
            thread::sleep(LONGEST_FREEZE);
            is_latest().then(thaw)
        })
    });
    if matches!(timer, Some(Ok(_))) { Ok(()) } else { sys::set_frozen(&root, false) }
}

pub(super) fn thaw() -> io::Result<()> {
    REQUESTS.fetch_add(1, SeqCst);
    sys::set_frozen(&File::open("/")?, false)
}

//! Putting off Ctrl-C and SIGTERM while someone else's VM is paused, so that they end sbx only
//! after it has resumed the VM.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: libc::c_int) {
    RECEIVED.store(signal, SeqCst);
}

/// The signals that were taken over. A server has handlers of its own, which stay.
pub(super) struct Deferred(Vec<libc::c_int>);

pub(super) fn defer() -> Deferred {
    let take_over = |signal: &libc::c_int| {
        let mut present = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: the first call only fills `present`, for which zeros are valid anyway. The
        // handler only stores to an atomic.
        unsafe {
            libc::sigaction(*signal, ptr::null(), present.as_mut_ptr()) == 0
                && present.assume_init().sa_sigaction == libc::SIG_DFL
                && libc::signal(*signal, note as *const () as libc::sighandler_t) != libc::SIG_ERR
        }
    };
    Deferred([libc::SIGINT, libc::SIGTERM].into_iter().filter(take_over).collect())
}

impl Drop for Deferred {
    fn drop(&mut self) {
        for signal in &self.0 {
            // SAFETY: this puts back the default action.
            unsafe { libc::signal(*signal, libc::SIG_DFL) };
        }
        if let Ok(signal) = nix::sys::signal::Signal::try_from(RECEIVED.swap(0, SeqCst)) {
            let _ = nix::sys::signal::raise(signal);
        }
    }
}

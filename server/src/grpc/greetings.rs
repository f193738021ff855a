//! Commands that have greeted the server and not yet made their call.
//!
//! A command cannot tell whether a call that was cut off took effect, so it cannot repeat one. A
//! server that is leaving therefore waits for these, and tells each to try again.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tonic::codegen::http::HeaderMap;

/// Sent with a command's greeting.
pub(crate) const GREETS: (&str, &str) = (HEADER, "greets");
/// Sent with the call that follows it.
pub(crate) const CALLS: (&str, &str) = (HEADER, "calls");
const HEADER: &str = "sbx-command";

/// A command that dies in between stays counted, so no wait for these may be endless.
#[derive(Default)]
pub(super) struct Greetings(AtomicUsize);

impl Greetings {
    pub fn note(&self, headers: &HeaderMap, is_admitted: bool) {
        let has = |(name, value)| headers.get(name).is_some_and(|found| found == value);
        if has(GREETS) && is_admitted {
            self.0.fetch_add(1, SeqCst);
        } else if has(CALLS) {
            let _ = self.0.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1));
        }
    }

    pub fn are_open(&self) -> bool {
        self.0.load(SeqCst) > 0
    }
}

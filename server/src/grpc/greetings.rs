//! Commands that have greeted the server and not yet made their call.
//!
//! A command cannot tell whether a call that was cut off took effect, so it cannot repeat one. A
//! server that is leaving therefore waits for these, and tells each to try again.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::net::unix::SocketAddr;
use tonic::codegen::http::Request;
use tonic::transport::server::UdsConnectInfo;

/// Sent with a command's greeting.
pub(crate) const GREETS: (&str, &str) = (HEADER, "greets");
/// Sent with the call that follows it.
pub(crate) const CALLS: (&str, &str) = (HEADER, "calls");
const HEADER: &str = "sbx-command";

/// Each is its connection's address, which goes with the connection when a command dies in between.
#[derive(Default)]
pub(super) struct Greetings(Mutex<Vec<Weak<SocketAddr>>>);

impl Greetings {
    pub fn note<B>(&self, request: &Request<B>, is_admitted: bool) {
        let connection = request.extensions().get::<UdsConnectInfo>();
        let peer = connection.and_then(|it| it.peer_addr.as_ref()).map(Arc::downgrade);
        if let (Some(peer), Some(step)) = (peer, request.headers().get(HEADER)) {
            let mut open = self.0.lock();
            open.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&peer));
            open.extend((step == GREETS.1 && is_admitted).then_some(peer));
        }
    }

    pub fn are_open(&self) -> bool {
        self.0.lock().iter().any(|peer| peer.strong_count() > 0)
    }
}

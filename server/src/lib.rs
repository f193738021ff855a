//! The sbx service, its gRPC front and access control.
//!
//! ```text
//! CLI, MCP ── Client ──┬─────────── in process ───────────┐
//!                      └─ Unix socket ─┐                   ├─ Service ── handlers ── store
//! orchestrators ─────── Unix, TCP ─────┴─ grpc (the front) ┘
//! ```

#[macro_use]
mod rpc;

mod audit;
mod call;
mod client;
mod drivers;
mod error;
mod grant;
mod grpc;
mod handlers;
mod maintenance;
mod merges;
mod mounts;
mod paging;
mod remotes;
mod sandboxes;
mod service;
mod socket;
mod steps;
mod ui;
mod vms;

pub use client::Client;
pub use error::{Error, ErrorKind, Result};
pub use grpc::*;
pub use rpc::{Rpc, StreamOut, Unary};
pub use sbx_work::verbs::Excerpt;
pub use ui::Ui;

/// What a hook does before, and without, a call.
pub mod hooks {
    pub use sbx_work::agents::{Homes, MAX_EVENT_BYTES, note_hook_failure, shrink_event};
}
pub use sandboxes::{Calls, Ended, Step, is_sandbox};
pub use sbx_guest::agent::pack;
pub use sbx_guest::printable;
pub use sbx_sandbox::extract;

/// A client and a server work together only if this is the same in both.
const VERSION: &str = env!("CARGO_PKG_VERSION");

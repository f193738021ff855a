//! The process that keeps mounts and sandboxes while the server is away.
//!
//! ```text
//!         ── holder/requests.sock: keep this, mount that, release it ─►
//! server                                                                 holder ── packs
//!         ◄─ holder/queries.sock: where is this object, pin that commit ─
//! ```
//!
//! All that the holder keeps has a name. The server has a [`Handle`] for each, and dropping the
//! last one releases it. A new server inherits the names, and releases those that nobody claims.
//! [`Holder`] is the server's side, and [`daemon`] is the holder's.

mod attached;
pub mod daemon;
mod error;
pub mod launch;
pub mod protocol;
pub mod socket;
mod wire;

use std::path::{Path, PathBuf};

pub use attached::{FEATURE, Handle, Holder, Process};
pub use wire::Reply;

/// The store's folder for the two sockets. The holder has it locked.
fn folder(store_dir: &Path) -> PathBuf {
    store_dir.join("holder")
}

/// Where the store's holder listens.
pub fn requests_socket(store_dir: &Path) -> PathBuf {
    folder(store_dir).join("requests.sock")
}

fn queries_socket(store_dir: &Path) -> PathBuf {
    folder(store_dir).join("queries.sock")
}

//! What the end-to-end tests share: a scratch store, ways to run `sbx`, and ways to look at files.
//!
//! A test binary takes it in with `#[path = "../common/mod.rs"] mod common;`.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod call;
mod data;
mod env;
mod image;
mod kill;
mod mount;
mod server;
mod snapshot;
mod user;
mod workspace;

use std::time::{Duration, Instant};

pub use call::{Call, Outcome, Running};
pub use data::{GIB, MIB, PAGE, assert_same_bytes, disk_usage, noise, read_at, seeds, write_at};
pub use env::{TestEnv, tool};
pub use kill::{Writes, kill_at};
pub use mount::{Mount, mounts_under, umount};
pub use server::Server;
pub use snapshot::{Entry, Kind, Snapshot};
pub use user::is_root;
pub use workspace::{Dir, Workspace};

/// The exit codes that scripts rely on.
pub mod exit {
    pub const FAILED: i32 = 1;
    pub const USAGE: i32 = 2;
    pub const REFUSED: i32 = 3;
    pub const NOT_FOUND: i32 = 4;
    pub const DAMAGED: i32 = 5;
}

/// How long anything may take before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `done` holds, and panics naming `what` if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: &str, part: &str) {
    assert!(!text.contains(part), "did not expect {part:?} in:\n{text}");
}

//! Views, lazy workspaces and copy-on-write disks, on real mounts.

#[path = "../common/mod.rs"]
mod common;

mod fixtures;
mod root;

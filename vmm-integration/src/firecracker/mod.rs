//! Firecracker as a program: its versions, its configuration, its API and its process.

pub(crate) mod api;
pub(crate) mod config;
pub(crate) mod http;
pub(crate) mod process;
pub(crate) mod program;
pub(crate) mod root;
mod spawn;
pub(crate) mod version;

//! The gRPC API, as an orchestrator sees it: a real `sbx serve`, on real sockets.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod bad_clients;
mod commits;
mod lifecycle;
mod lists;
mod maintenance;
mod mounts;
mod other_clients;
mod repeats;
mod streaming;
mod support;

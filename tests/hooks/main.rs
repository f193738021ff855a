//! Coding agents' hooks. Every test has a scratch home, and a network with only loopback.

#[path = "../common/mod.rs"]
mod common;

mod root;

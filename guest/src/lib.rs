//! The agent inside a sandbox, its protocol, and the host's client for it.

#[macro_use]
pub mod wire;

pub mod agent;
mod client;
pub mod machine;
pub mod protocol;

pub use client::{Agent, Error, Input, Output, Process, printable};

/// The agent, as an executable that needs no other file.
#[cfg(not(feature = "agent"))]
pub static PROGRAM: &[u8] = include_bytes!(env!("AGENT"));

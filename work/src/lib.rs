//! Workspaces, and what users do with them. It prints nothing.
//!
//! The layers, each using only those before it: [`host`], [`ext4`], [`audit`], [`capture`], [`driver`],
//! [`verbs`], [`merge`], [`agents`].

pub mod agents;
pub mod audit;
pub mod builds;
pub mod capture;
pub mod driver;
pub mod ext4;
pub mod generated;
pub mod host;
pub mod merge;
pub mod processes;
pub mod relocate;
pub mod verbs;

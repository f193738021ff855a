//! The content-addressed store behind sbx. It prints nothing.
//!
//! The layers, each using only those before it: [`objects`], [`storage`], [`content`], [`host`],
//! [`history`], [`ext4`], [`audit`], [`workflows`]. The remaining modules are features built on all
//! of them, which opening a store plugs in.

pub mod archive;
pub mod audit;
pub mod content;
mod error;
pub mod ext4;
pub mod history;
pub mod host;
pub mod maintenance;
pub mod merge;
pub mod objects;
mod open;
pub mod parallel;
pub mod remote;
pub mod storage;
mod task;
pub mod workflows;
mod writeback;

pub use error::{Error, ErrorKind, Fault, IoContext, Result};
pub use history::Store;
pub use task::{Progress, Task};

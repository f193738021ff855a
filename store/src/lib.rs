//! The content-addressed store behind sbx. It prints nothing.
//!
//! The layers, each using only those before it: [`objects`], [`storage`], [`content`], [`history`],
//! [`maintenance`].

pub mod content;
mod error;
pub mod history;
pub mod maintenance;
pub mod objects;
mod open;
pub mod parallel;
mod sizes;
pub mod storage;
mod task;
pub mod writeback;

pub use error::{
    Error, ErrorKind, Fault, IoContext, Result, patiently, unless_damaged, unless_lost,
};
pub use history::Store;
pub use sizes::format_size;
pub use task::{Progress, Task};

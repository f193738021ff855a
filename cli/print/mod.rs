//! How replies that several commands share are shown.

pub mod changes;
pub mod graph;
pub mod transfer;

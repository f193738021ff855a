//! The kinds of workspace.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Picks a workspace's driver. Its name is what records and the API hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Directory,
    /// An overlay that someone else has mounted.
    Overlay,
    Lazy,
    Vm,
    Container,
    Gvisor,
}

impl Kind {
    /// Whether its commits hold running processes. While those run, something is always unsaved.
    pub fn keeps_memory(self) -> bool {
        matches!(self, Self::Vm | Self::Gvisor)
    }

    /// The kind of its forks.
    pub fn of_fork(self, lazy: bool) -> Self {
        match self {
            Self::Directory | Self::Overlay | Self::Lazy if lazy => Self::Lazy,
            Self::Directory | Self::Overlay | Self::Lazy => Self::Directory,
            sandbox => sandbox,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

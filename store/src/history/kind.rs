//! The kinds of workspace.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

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
    /// The kinds that are made from images, the best isolated first.
    pub const SANDBOXES: [Self; 3] = [Self::Vm, Self::Gvisor, Self::Container];

    pub fn of_sandbox(name: &str) -> Result<Self> {
        let is_named = |kind: &Self| kind.to_string().eq_ignore_ascii_case(name.trim());
        let found = Self::SANDBOXES.into_iter().find(is_named);
        found.ok_or_else(|| Error::invalid("kind", name, "the kinds are vm, gvisor and container"))
    }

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

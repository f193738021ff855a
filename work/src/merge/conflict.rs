//! What a merge could not settle by itself.

use bstr::BString;
use sbx_store::objects::Entry;
use serde::{Deserialize, Serialize};

use super::Three;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    /// Both changed the same lines, or the same symlink or device.
    Content,
    /// Both changed something that is not merged by lines.
    Binary,
    AddAdd,
    ModifyDelete,
    FileDirectory,
    /// One renamed a file, and the other deleted it or gave it another name; or one renamed a
    /// directory, and the other added to it.
    Rename,
    /// Both changed the mode, the owner or the same xattr.
    Metadata,
    /// Both changed a VM's memory, device state or disks.
    Machine,
}

impl ConflictKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Content => "content",
            Self::Binary => "binary",
            Self::AddAdd => "add/add",
            Self::ModifyDelete => "modify/delete",
            Self::FileDirectory => "file/directory",
            Self::Rename => "rename",
            Self::Metadata => "metadata",
            Self::Machine => "machine",
        }
    }
}

/// One side of a conflict, under the path that it has there.
#[derive(Clone, Debug)]
pub struct Version {
    pub path: BString,
    pub entry: Entry,
}

#[derive(Clone, Debug)]
pub struct Conflict {
    pub path: BString,
    pub kind: ConflictKind,
    /// The base, ours and theirs; `None` where the path is absent.
    pub versions: Three<Option<Version>>,
    /// The text with conflict markers, for as many files as fit into a small budget.
    pub marked: Vec<u8>,
    /// Where a file was put because a directory has its name, or its own was renamed.
    pub displaced: Option<BString>,
    /// Set if the file got markers: how many of its own lines look like them.
    pub(super) lookalikes: Option<usize>,
}

impl Conflict {
    pub(super) fn new(path: &[u8], kind: ConflictKind, versions: Three<Option<Version>>) -> Self {
        let path = path.into();
        Self { path, kind, versions, marked: Vec::new(), displaced: None, lookalikes: None }
    }

    /// Every path that it concerns, its own first.
    pub(super) fn paths(&self) -> Vec<BString> {
        let mut paths = vec![self.path.clone()];
        let others = self.versions.iter().flatten().map(|version| &version.path);
        for path in others.chain(&self.displaced) {
            if !paths.contains(path) {
                paths.push(path.clone());
            }
        }
        paths
    }
}

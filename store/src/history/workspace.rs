//! The tie between a directory and a repo. It is kept in the store, never in the directory.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::{Identity, Kind, Store, ensure_repo};
use crate::content::{Dialect, path};
use crate::objects::{CommitId, Timestamp};
use crate::storage::{Lookup, Table, Transaction, key};
use crate::{ErrorKind, Fault, Result, Task};

/// By canonical path.
pub const TIES: Table<Tie> = Table::new("workspace");
/// By workspace id.
pub const HEADS: Table<Head> = Table::new("head");
/// The path of every workspace that there has been, by id.
const DIRS: Table<BString> = Table::new("workspace-dir");

/// The store's folder for the workspaces of callers who have no directory on this host.
const PLACED: &str = "placed";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tie {
    pub id: u64,
    pub repo: String,
    /// Of the directory, or of an overlay's upper. `None` when its manager answers for it.
    pub identity: Option<Identity>,
    pub overlay: Option<Overlay>,
    /// Its kind, if sbx keeps it going. With no overlay, its files are not content.
    pub manager: Option<Kind>,
    /// Some owners, devices or xattrs could not be restored here.
    pub lossy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overlay {
    pub upper: BString,
    /// What the upper is mounted on.
    pub base: CommitId,
    pub dialect: Dialect,
    /// The directories that `base` was read from, if it was.
    pub lowers: Vec<Identity>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub branch: Option<String>,
    /// `None` before the first commit.
    pub commit: Option<CommitId>,
    /// For a merge that is not finished: a draft commit with both parents and the marked-up tree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merging: Option<CommitId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workspace {
    pub dir: PathBuf,
    pub tie: Tie,
    pub head: Head,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkspaceError {
    #[error("no repo is named, and this directory is not in a workspace")]
    NoRepo,
    #[error("this directory is not in a workspace")]
    NotInOne,
    #[error("this needs a workspace, and {} is one of another repo or branch", .0.display())]
    Another(PathBuf),
    #[error("{} is not the directory that was made a workspace there", .0.display())]
    Replaced(PathBuf),
    #[error("{} is already a workspace of repo {repo:?}", dir.display())]
    AlreadyOne { dir: PathBuf, repo: String },
    #[error("repo {0:?} already exists")]
    NameTaken(String),
    #[error("the overlay that was mounted at {} is not there", .0.display())]
    NotMounted(PathBuf),
    #[error("this cannot be done in {}, whose kind is {kind}", dir.display())]
    WrongKind { dir: PathBuf, kind: Kind },
    #[error("{} is not an empty directory", .0.display())]
    NotEmpty(PathBuf),
    #[error("the workspace follows no branch")]
    NoBranch,
    #[error("the workspace has no commit yet")]
    NoCommit,
    #[error("the workspace has unsaved changes, such as {first:?} ({count} in all)")]
    Unsaved { count: usize, first: BString },
    #[error("a checkout or rollback of {} was interrupted", .0.display())]
    Interrupted(PathBuf),
    #[error("a merge is in progress")]
    Merging,
    #[error("branch {branch:?} is in use by the workspace {}", dir.display())]
    BranchInUse { branch: String, dir: PathBuf },
    #[error("repo {repo:?} is in use by the workspace {}", dir.display())]
    RepoInUse { repo: String, dir: PathBuf },
}

impl Fault for WorkspaceError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoRepo | Self::NotInOne | Self::Another(_) => ErrorKind::Invalid,
            Self::NoCommit => ErrorKind::NotFound,
            _ => ErrorKind::Refused,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoRepo => "pass --repo NAME, or run `sbx init`",
            Self::NotInOne => {
                "run `sbx init`, or pass -C DIR; in a workspace that was moved, run \
                 `sbx workspace attach --repo NAME`"
            }
            Self::Another(_) => "leave out --repo and --branch, or pass -C DIR",
            Self::Replaced(_) => {
                "adopt it with `sbx workspace attach`, or forget it with `sbx workspace rm`"
            }
            Self::AlreadyOne { .. } => "forget it first with `sbx workspace rm`",
            Self::NameTaken(_) => "pass --repo NAME, to join that repo or to name another",
            Self::NotMounted(_) => {
                "mount it again, or forget the workspace with `sbx workspace rm`"
            }
            Self::WrongKind { kind: Kind::Vm, .. } => {
                "commit the VM and work on commits, as in `sbx diff HEAD~1 HEAD`; to merge, run \
                 `sbx merge` outside its workspace with --repo and --branch"
            }
            Self::WrongKind { .. } => "see `sbx workspace list`",
            Self::NotEmpty(_) => "name an empty or absent directory",
            Self::NoBranch => "start one with `sbx commit -b NEW`",
            Self::NoCommit => "make one with `sbx commit`",
            Self::Unsaved { .. } => {
                "keep them with `sbx commit`, or pass --save to store them as a safety commit"
            }
            Self::Interrupted(_) => {
                "run it again, or return to HEAD with `sbx rollback`; both save what is there"
            }
            Self::Merging => {
                "finish it with `sbx merge --continue`, or give up with `sbx merge --abort`"
            }
            Self::RepoInUse { .. } => {
                "remove it with `sbx workspace rm`; --force unties those that are not mounted or VMs"
            }
            Self::BranchInUse { .. } => {
                "switch it with `sbx checkout`, or remove it with `sbx workspace rm`"
            }
        };
        Some(hint.to_owned())
    }
}

impl Workspace {
    pub fn kind(&self) -> Kind {
        let own = if self.tie.overlay.is_some() { Kind::Overlay } else { Kind::Directory };
        self.tie.manager.unwrap_or(own)
    }

    /// The refusal of something that its kind cannot do.
    pub fn wrong_kind(&self) -> crate::Error {
        WorkspaceError::WrongKind { dir: self.dir.clone(), kind: self.kind() }.into()
    }

    /// Whether its directory is gone, or another has taken its place.
    pub fn is_missing(&self) -> bool {
        let dir = self
            .tie
            .overlay
            .as_ref()
            .map_or(self.dir.as_path(), |overlay| path::as_host(&overlay.upper));
        self.tie.identity.is_some_and(|identity| Identity::of(dir).ok() != Some(identity))
    }

    /// Its key in tables that go by workspace.
    pub fn key(&self) -> [u8; 8] {
        self.tie.id.to_be_bytes()
    }

    pub fn lock_name(&self) -> Vec<u8> {
        key(&[b"workspace", &self.key()])
    }

    pub fn path_key(&self) -> &[u8] {
        self.dir.as_os_str().as_bytes()
    }

    fn read(records: &impl Lookup, dir: &[u8], tie: Tie) -> Result<Self> {
        let head = records.get(&HEADS, &tie.id.to_be_bytes())?.unwrap_or_default();
        Ok(Self { dir: path::as_host(dir).into(), tie, head })
    }

    /// The one recorded for exactly this canonical path.
    pub fn at(records: &impl Lookup, dir: &Path) -> Result<Option<Self>> {
        let dir = dir.as_os_str().as_bytes();
        records.get(&TIES, dir)?.map(|tie| Self::read(records, dir, tie)).transpose()
    }
}

impl Store {
    /// Those of `repo`, or of every repo that `task` sees, by path.
    pub fn workspaces(&self, task: &Task, repo: Option<&str>) -> Result<Vec<Workspace>> {
        let ties = self.records().list(&TIES, b"")?.into_iter();
        let ties = ties
            .filter(|(_, tie)| task.sees(&tie.repo) && repo.is_none_or(|repo| repo == tie.repo));
        ties.map(|(dir, tie)| Workspace::read(self.records(), &dir, tie)).collect()
    }

    /// Where a workspace goes that is made for this branch with no directory given.
    pub fn placed_dir(&self, repo: &str, branch: &str) -> PathBuf {
        let name = blake3::hash(&key(&[repo.as_bytes(), branch.as_bytes()]));
        self.path().join(PLACED).join(&name.to_hex()[..32])
    }

    pub fn is_placed(&self, dir: &Path) -> bool {
        dir.file_name().is_some() && dir.parent() == Some(&self.path().join(PLACED))
    }

    /// Where the workspace with this id is or was.
    pub fn workspace_dir(&self, id: u64) -> Result<Option<PathBuf>> {
        Ok(self.records().get(&DIRS, &id.to_be_bytes())?.map(|dir| path::as_host(&dir).into()))
    }

    /// Records `workspace`, in place of any other at its path.
    pub fn put_workspace(
        &self,
        transaction: &mut Transaction,
        workspace: &Workspace,
    ) -> Result<()> {
        if let Some(other) = Workspace::at(transaction, &workspace.dir)? {
            Self::drop_workspace(transaction, &other);
        }
        let repo = &workspace.tie.repo;
        ensure_repo(transaction, repo)?;
        let base = workspace.tie.overlay.as_ref().map(|overlay| overlay.base);
        for id in workspace.head.commit.into_iter().chain(base) {
            self.adopt(transaction, repo, id)?;
        }
        transaction.set(&TIES, workspace.path_key(), &workspace.tie)?;
        transaction.set(&DIRS, &workspace.key(), &workspace.path_key().into())?;
        transaction.set(&HEADS, &workspace.key(), &workspace.head)
    }

    pub fn drop_workspace(transaction: &mut Transaction, workspace: &Workspace) {
        transaction.remove(&TIES, workspace.path_key());
        transaction.remove(&HEADS, &workspace.key());
    }
}

impl Tie {
    /// For a plain directory, under a new id.
    pub fn new(repo: &str, identity: Option<Identity>) -> Self {
        Self {
            id: RandomState::new().hash_one(Timestamp::now()),
            repo: repo.to_owned(),
            identity,
            ..Self::default()
        }
    }
}

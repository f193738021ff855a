//! What a kind of sandbox does beyond its [`Driver`].

use sbx_guest::Agent;
use sbx_store::history::{Held, Kind, Workspace};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Result, Store};
use sbx_work::driver::{Batch, Driver, NewWorkspace, Request};

use crate::{SandboxError, Settings, Spec};

/// A sandbox to be made from files alone.
pub struct Boot<'a> {
    pub repo: &'a str,
    /// It has a directory and a new branch.
    pub new: &'a NewWorkspace,
    /// Its root. The caller keeps it in the store.
    pub files: &'a Tree,
    /// Every commit of the sandbox must hold it: see [`Spec::in_machine`].
    pub spec: &'a Spec,
    pub settings: &'a Settings,
    /// For the first commit.
    pub message: &'a str,
    pub parent: Option<CommitId>,
}

/// One thing that a kind needs of the host.
pub struct Check {
    pub name: &'static str,
    pub detail: String,
    /// How to get it, if it is lacking.
    pub fix: Option<String>,
}

/// These methods take the workspace's lock themselves. Those that start a sandbox return once
/// commands can run in it. Its state is [`Driver::activity`].
pub trait Runtime: Driver {
    /// For `doctor`. `run` refuses with the first that has a fix.
    fn checks(&self, settings: &Settings) -> Vec<Check>;

    /// Makes a running workspace, with a first commit.
    fn boot(&self, request: &Request, boot: &Boot) -> Result<Workspace>;

    /// All that decides what a boot gives, besides the files and the limits, such as the kernel.
    /// A boot with the same of each restores the earlier one's first commit instead.
    fn boot_key(&self, settings: &Settings) -> Result<String>;

    /// Makes running workspaces from a commit of this kind.
    fn restore(
        &self,
        request: &Request,
        batch: &Batch,
        settings: &Settings,
    ) -> Result<Vec<Workspace>>;

    /// The root of a commit of this kind, as an ordinary tree, for another kind to boot.
    fn files(&self, store: &Store, writer: &Writer, commit: &Held) -> Result<Tree>;

    /// `None` for a VM that `run` did not make, which has no agent.
    fn settings(&self, workspace: &Workspace) -> Result<Option<Settings>>;

    /// `None` unless it is running.
    fn agent(&self, workspace: &Workspace) -> Result<Option<Agent>>;

    /// Whether suspending it would lose something, so that it does not count as idle.
    fn is_busy(&self, _workspace: &Workspace) -> bool {
        false
    }

    /// Commits it and ends its processes.
    fn suspend(&self, request: &Request, workspace: &Workspace, message: &str) -> Result<()>;

    /// Starts it again. One that is running stays as it is.
    fn resume(&self, request: &Request, workspace: &Workspace) -> Result<()>;

    /// Ends its processes, and returns the safety commit, if it made one. The branch stays.
    fn stop(
        &self,
        request: &Request,
        workspace: &Workspace,
        discard: bool,
    ) -> Result<Option<CommitId>>;
}

pub trait Runtimes: Sync {
    /// `None` for a kind that is no sandbox.
    fn runtime(&self, kind: Kind) -> Option<&dyn Runtime>;

    fn require(&self, kind: Kind) -> Result<&dyn Runtime> {
        self.runtime(kind).ok_or_else(|| SandboxError::NoSuchKind(kind).into())
    }
}

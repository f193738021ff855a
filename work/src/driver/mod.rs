//! One driver for each kind of workspace. The verbs know no more of a kind than this.

mod batch;
mod host;
mod host_copy;
pub mod interruption;

use sbx_store::history::{Context, Held, Kind, Workspace};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::Objects;
use sbx_store::{ErrorKind, Fault, Result, Store, Task};

pub use self::batch::{Batch, NewWorkspace, check_new_workspaces};
pub use self::host::HostDriver;
pub use self::host_copy::HostCopy;
pub use crate::builds::Times;
use crate::capture::Capture;
use crate::relocate::Relocated;

/// What a verb wants with a working copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To learn whether anything is unsaved.
    Status,
    /// To compare its files.
    Diff,
    Commit,
    /// To store it as the start of forks.
    Fork,
    /// To make it hold another commit.
    Switch,
    /// To change some of its files, and keep the rest.
    Edit,
    /// To store it for the last time: nothing may change in it afterwards.
    Remove,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RestoreOptions {
    pub times: Times,
    /// What is there was not saved, on purpose.
    pub discard: bool,
}

/// What a workspace holds: a directory, an overlay, or something live.
pub trait WorkingCopy: Capture {
    /// Refuses, with nothing changed, if running programs or mounts would make the restore that
    /// follows go wrong.
    fn make_way(&mut self, _: &Task, _: &dyn Objects, _from: &Tree, _to: &Tree) -> Result<()> {
        Ok(())
    }

    /// Makes sure that the store can read back what becoming `to` would destroy, or with `None`
    /// what removal would. `stored` is what the last capture gave, and is durable. Memory and disks
    /// cannot be read again by then, so their capture [distrusts](sbx_store::storage::Writer::distrust) the store instead.
    fn secure(&mut self, _: &Task, _stored: &Tree, _to: Option<&Tree>) -> Result<()> {
        Ok(())
    }

    /// Makes it hold `to`. `from` is what the capture just before gave, or `None` when it is empty;
    /// `objects` has both. Returns whether every owner, device and xattr could be restored.
    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool>;

    /// Has a running machine change its own files as `to` differs from `from`, and go on.
    fn edit_guest(&mut self, _: &dyn Objects, _from: &Tree, _to: &Tree) -> Result<()> {
        Err(sbx_store::Error::invalid("workspace", "", "it has no guest"))
    }
}

pub type Work<'a> = Box<dyn FnOnce(&mut dyn WorkingCopy) -> Result<()> + 'a>;

/// The end of a workspace whose work is saved, or given up.
pub struct Removal<'a> {
    pub workspace: &'a Workspace,
    /// The caller wants its directory gone too.
    pub delete: bool,
    /// The commit that holds all that is there; `None` if that is discarded.
    pub stored: Option<CommitId>,
    /// Drops its record. The driver calls it once, where a kill does the least harm.
    pub forget: &'a dyn Fn() -> Result<()>,
}

/// The caller of a method that is given a workspace holds that workspace's lock.
pub trait Driver: Sync {
    /// Lends the working copy to `work`. If that fails, whatever ran runs on as it was.
    fn open(
        &self,
        request: &Request,
        workspace: &Workspace,
        purpose: Purpose,
        work: Work,
    ) -> Result<()>;

    /// Refuses new workspaces that could not be made, before anything is stored for them.
    fn check_new(&self, request: &Request, repo: &str, new: &[NewWorkspace]) -> Result<()> {
        check_new_workspaces(request.store, request.task, repo, new)
    }

    /// Makes and logs the batch's workspaces.
    fn create(&self, request: &Request, batch: &Batch) -> Result<Vec<Workspace>>;

    /// Whether it may hold anything that no commit does.
    fn has_contents(&self, workspace: &Workspace) -> bool;

    /// Whether its files go with it even if the caller does not ask for that.
    fn owns_files(&self) -> bool {
        true
    }

    fn remove(&self, request: &Request, removal: Removal) -> Result<()>;

    /// `None` for a kind in which nothing runs.
    fn activity(&self, _workspace: &Workspace) -> Result<Option<Activity>> {
        Ok(None)
    }
}

pub struct Activity {
    pub is_running: bool,
    /// As users see it, such as `suspended`.
    pub state: String,
}

pub trait Drivers: Sync {
    fn of(&self, kind: Kind) -> Option<&dyn Driver>;
}

/// One caller's use of the verbs.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub store: &'a Store,
    pub task: &'a Task,
    pub drivers: &'a dyn Drivers,
    /// Whether this process goes on after the request, as a server does.
    pub is_served: bool,
    /// Restore a snapshot that does not fit this host.
    pub force: bool,
}

/// The client starts a server on this, and asks again.
#[derive(Debug, thiserror::Error)]
#[error("this needs a server")]
pub struct NeedsServer;

impl Fault for NeedsServer {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }

    fn hint(&self) -> Option<String> {
        Some("run `sbx serve`".into())
    }
}

impl<'a> Request<'a> {
    /// For directories and overlays alone.
    pub fn new(store: &'a Store, task: &'a Task) -> Self {
        Self { store, task, drivers: &HostDriver, is_served: false, force: false }
    }

    pub fn driver(&self, kind: Kind) -> Result<&'a dyn Driver> {
        self.drivers.of(kind).ok_or_else(|| NeedsServer.into())
    }

    /// For work that must outlive the command. Ask before changing anything.
    pub fn require_server(&self) -> Result<()> {
        if self.is_served { Ok(()) } else { Err(NeedsServer.into()) }
    }

    /// Takes the lock of `workspace`, and gives `work` that workspace as it is by then.
    pub fn locked<T>(
        &self,
        workspace: &Workspace,
        work: impl FnOnce(&Context, &Workspace) -> Result<T>,
    ) -> Result<T> {
        let context = Context::of_workspace(workspace.clone());
        let (_guard, workspace) = self.store.lock_workspace(self.task, &context)?;
        work(&Context::of_workspace(workspace.clone()), &workspace)
    }

    /// Runs `work` on the working copy of `workspace`, whose lock the caller holds.
    pub(crate) fn with_copy<T>(
        &self,
        workspace: &Workspace,
        purpose: Purpose,
        work: impl FnOnce(&mut dyn WorkingCopy) -> Result<T>,
    ) -> Result<T> {
        let mut result = None;
        let work: Work = Box::new(|copy| {
            let value = Relocated::lend(self.store, workspace, purpose, copy, work)?;
            result = Some(value);
            Ok(())
        });
        self.driver(workspace.kind())?.open(self, workspace, purpose, work)?;
        result.ok_or_else(|| workspace.wrong_kind())
    }
}

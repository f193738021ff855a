//! Read-only views that users have asked for.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sbx_holder::Handle;
use sbx_holder::protocol::{FileAction, Name, Repo, Shown};
use sbx_store::content::path;
use sbx_store::history::{Held, Workspace, WorkspaceError};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Lookup, Table};
use sbx_store::{ErrorKind, Result, Task};
use sbx_work::driver::{NewWorkspace, check_new_workspaces};
use serde::{Deserialize, Serialize};

use super::{ACTOR, Mounts};
use crate::error::MountError;
use crate::handles::name_at;
use crate::kernel;

const KIND: &str = "view";
/// By canonical path.
const VIEWS: Table<View> = Table::new("mount");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    #[serde(skip)]
    pub dir: PathBuf,
    pub repo: String,
    /// `None` for the whole repo.
    pub commit: Option<CommitId>,
    pub allow_other: bool,
    /// Tells the repo from a later one of the same name.
    born: u64,
    made_dir: bool,
}

fn key(dir: &Path) -> &[u8] {
    dir.as_os_str().as_bytes()
}

impl Mounts {
    /// Shows `commit`, or else the whole repo, at the canonical path `dir`, which is empty or absent.
    pub fn mount(
        &self,
        task: &Task,
        repo: &str,
        commit: Option<&Held>,
        dir: &Path,
        allow_other: bool,
    ) -> Result<View> {
        let store = self.store();
        self.forget_lost_views();
        let _claim = self.claims.take(vec![dir.into()]);
        let view = View {
            dir: dir.into(),
            repo: repo.into(),
            commit: commit.map(|commit| commit.id),
            allow_other,
            born: store.repo(task, repo)?.born,
            made_dir: !dir.exists(),
        };
        let is_same = |old: &View| View { made_dir: view.made_dir, ..old.clone() } == view;
        if let Some(old) = self.view_at(dir)?.filter(is_same) {
            return Ok(old);
        }
        self.check_no_view(dir)?;
        let new = NewWorkspace { dir: Some(dir.into()), branch: None, is_new_branch: false };
        check_new_workspaces(store, task, repo, &[new])?;
        if Workspace::at(store.records(), dir)?.is_some_and(|old| !old.is_missing()) {
            return Err(WorkspaceError::NotEmpty(dir.into()).into());
        }
        // Recorded first, so that no kill leaves a mount that nobody knows of.
        let intent = Intent::new("mount", Some(repo), dir.to_string_lossy());
        store.records().transact(task, intent, |records| records.set(&VIEWS, key(dir), &view))?;
        let started = self.start_view(&view);
        started.inspect_err(|_| drop(self.forget_view(&Task::new(task.actor()), &view)))?;
        Ok(view)
    }

    /// Programs that are still in it may go on.
    pub fn unmount(&self, task: &Task, dir: &Path) -> Result<View> {
        let _claim = self.claims.take(vec![dir.into()]);
        let view = self.view_at(dir)?.filter(|view| task.sees(&view.repo));
        let view = view.ok_or_else(|| MountError::NotMounted(dir.into()))?;
        let handle = self.views.lock().remove(dir);
        drop(handle);
        kernel::clear_stale(dir)?;
        self.forget_view(task, &view).map(|()| view)
    }

    /// Those of the repos that `task` sees, by path.
    pub fn views(&self, task: &Task) -> Result<Vec<View>> {
        let all = self.store().records().list(&VIEWS, b"")?.into_iter();
        let visible = all.filter(|(_, view)| task.sees(&view.repo));
        Ok(visible.map(|(dir, view)| View { dir: path::as_host(&dir).into(), ..view }).collect())
    }

    pub(super) fn has_views(&self) -> Result<bool> {
        Ok(!self.store().records().page(&VIEWS, b"", b"", 1)?.is_empty())
    }

    pub(super) fn view_at(&self, dir: &Path) -> Result<Option<View>> {
        let view = self.store().records().get(&VIEWS, key(dir))?;
        Ok(view.map(|view| View { dir: dir.into(), ..view }))
    }

    pub(super) fn check_no_view(&self, dir: &Path) -> Result<()> {
        self.view_at(dir)?.map_or(Ok(()), |_| Err(MountError::AlreadyMounted(dir.into()).into()))
    }

    fn start_view(&self, view: &View) -> Result<()> {
        let View { dir, repo, born, allow_other, .. } = view;
        kernel::fuse_available()?;
        kernel::prepare_mount_point(dir)?;
        let repo = Repo { name: repo.clone(), born: *born };
        let (shows, allow_other) =
            (view.commit.map_or(Shown::Repo(repo), Shown::Commit), *allow_other);
        let handle = self.host.holder.claim(name_at(KIND, dir))?;
        handle.call::<()>(FileAction::View { dir: dir.into(), shows, allow_other })?;
        self.views.lock().insert(dir.clone(), handle);
        Ok(())
    }

    /// A view holds no work, so one whose directory or repo is gone is just forgotten.
    pub(super) fn resume_view(&self, view: &View) -> Result<()> {
        let (task, _claim) = (Task::new(ACTOR), self.claims.take(vec![view.dir.clone()]));
        let known = self.views.lock().remove(&view.dir).filter(Handle::is_alive);
        if let Some(handle) = known.or_else(|| self.host.holder.inherit(&name_at(KIND, &view.dir)))
        {
            self.views.lock().insert(view.dir.clone(), handle);
            return Ok(());
        }
        if self.view_at(&view.dir)?.as_ref() != Some(view) {
            return Ok(());
        }
        kernel::clear_stale(&view.dir)?;
        let has_repo = match self.store().repo(&task, &view.repo) {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            repo => repo?.born == view.born,
        };
        let is_free = view.dir.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if !has_repo || !is_free {
            return self.forget_view(&task, view);
        }
        self.start_view(view).inspect_err(|_| drop(self.forget_view(&task, view)))
    }

    fn forget_view(&self, task: &Task, view: &View) -> Result<()> {
        let intent = Intent::new("unmount", Some(&view.repo), view.dir.to_string_lossy());
        self.store().records().transact(task, intent, |records| {
            records.remove(&VIEWS, key(&view.dir));
            Ok(())
        })?;
        if view.made_dir {
            let _ = std::fs::remove_dir(&view.dir);
        }
        Ok(())
    }

    /// Those that were unmounted with `umount` or `fusermount3`.
    fn lost_views(&self) -> Vec<PathBuf> {
        let any = self.views.lock().values().find(|handle| handle.is_alive()).map(Handle::passing);
        let lost: Vec<Name> =
            any.and_then(|any| any.call(FileAction::LostViews).ok()).unwrap_or_default();
        let dir = |name: &Name| Some(path::as_host(name.strip_prefix(KIND.as_bytes())?).into());
        lost.iter().filter_map(dir).collect()
    }

    pub fn forget_lost_views(&self) {
        for dir in self.lost_views() {
            let _claim = self.claims.take(vec![dir.clone()]);
            let is_still_lost = self.lost_views().contains(&dir);
            let handle = is_still_lost.then(|| self.views.lock().remove(&dir)).flatten();
            if handle.is_none() {
                continue;
            }
            drop(handle);
            // Whoever unmounted it may have other plans for the directory.
            let forget =
                |view| self.forget_view(&Task::new(ACTOR), &View { made_dir: false, ..view });
            if let Err(error) = self.view_at(&dir).and_then(|view| view.map_or(Ok(()), forget)) {
                tracing::warn!(?dir, "cannot forget a view that was unmounted: {error}");
            }
        }
    }
}

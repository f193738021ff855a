//! Tying a directory to a repo, and untying it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sbx_store::content::Dialect;
use sbx_store::history::{
    Context, Head, Identity, Overlay, REFS, REPOS, RefKind, Role, Tie, Workspace, WorkspaceError,
    check_ref_name, check_repo_name, ref_key,
};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Lookup, Writer, key};
use sbx_store::{Error, IoContext, Result, Store, Task};

use super::commit::commit_aside;
use super::switch::save_unsaved;
use super::undo::LAST;
use crate::capture::overlay::merge_lowers;
use crate::capture::{Capture, Captured, DirectorySource, Goal};
use crate::driver::{Purpose, Removal, Request, interruption};
use crate::host::{self, Mounted};

#[derive(Clone, Copy, Debug, Default)]
pub struct RemoveOptions {
    /// Also remove the directory.
    pub delete: bool,
    pub with_branch: bool,
    /// Make no safety commit.
    pub discard: bool,
}

pub struct Removed {
    pub workspace: Workspace,
    pub saved: Option<CommitId>,
}

struct Lowers<'a> {
    store: &'a Store,
    dirs: &'a [PathBuf],
    dialect: Dialect,
    layers: Vec<DirectorySource<'a>>,
}

impl Capture for Lowers<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        merge_lowers(self.store, writer, goal, self.dirs, self.dialect, &mut self.layers)
            .map(Captured::from)
    }

    fn stored(&mut self, _: CommitId) {
        self.layers.iter_mut().for_each(DirectorySource::save_cache);
    }
}

/// The repo that [`init`](Store::init) uses when none is named.
pub fn default_repo_name(dir: &Path) -> Result<String> {
    let dir = Store::canonical(dir)?;
    Ok(dir.file_name().map_or("root".into(), |name| name.to_string_lossy().into_owned()))
}

/// Makes `dir` a workspace, at the branch's tip if it has one. No file is touched.
pub fn init(
    store: &Store,
    task: &Task,
    dir: &Path,
    repo: Option<&str>,
    branch: Option<&str>,
) -> Result<Workspace> {
    let dir = Store::canonical(dir)?;
    if let Some(old) = Workspace::at(store.records(), &dir)? {
        let is_same = task.sees(&old.tie.repo) && repo.is_none_or(|repo| repo == old.tie.repo);
        match old.is_missing() {
            false if is_same => return Ok(old),
            false if task.sees(&old.tie.repo) => {
                return Err(WorkspaceError::AlreadyOne { dir, repo: old.tie.repo }.into());
            }
            false => return Err(WorkspaceError::NotEmpty(dir).into()),
            true if is_same && dir.exists() => return Err(WorkspaceError::Replaced(dir).into()),
            true => {}
        }
    }
    let name = repo.map_or_else(|| default_repo_name(&dir), |repo| Ok(repo.to_owned()))?;
    let branch = branch.unwrap_or("main");
    check_repo_name(&name).and(check_ref_name(branch))?;
    if !task.sees(&name) {
        return Err(Error::not_found("repo", name));
    }
    if repo.is_none() && store.records().get(&REPOS, name.as_bytes())?.is_some() {
        return Err(WorkspaceError::NameTaken(name).into());
    }
    std::fs::create_dir_all(&dir).context("create", &dir)?;
    let head = Head {
        branch: Some(branch.into()),
        commit: store.read_ref(&name, RefKind::Branch, branch)?,
        merging: None,
    };
    tie(store, task, "init", &name, dir, head, None)
}

/// The workspace that `dir` was before it was moved or replaced.
pub fn former_workspace(store: &Store, task: &Task, dir: &Path) -> Result<Option<Workspace>> {
    let (dir, identity) = (Store::canonical(dir)?, Identity::of(dir)?);
    let mut all = store.workspaces(task, None)?;
    all.retain(|old| old.dir == dir || (old.tie.identity == Some(identity) && old.is_missing()));
    Ok(all.into_iter().max_by_key(|old| old.tie.identity == Some(identity)))
}

/// Ties an existing `dir` to a repo. What is not given comes from its former workspace.
pub fn attach(
    store: &Store,
    task: &Task,
    dir: &Path,
    repo: Option<&str>,
    branch: Option<&str>,
    revision: &str,
) -> Result<Workspace> {
    let former = former_workspace(store, task, dir)?;
    let dir = Store::canonical(dir)?;
    if let Some(old) = Workspace::at(store.records(), &dir)? {
        if old.tie.manager.is_some() {
            return Err(old.wrong_kind());
        } else if !task.sees(&old.tie.repo) && !old.is_missing() {
            return Err(WorkspaceError::NotEmpty(dir).into());
        }
    }
    let repo =
        repo.or(former.as_ref().map(|old| old.tie.repo.as_str())).ok_or(WorkspaceError::NoRepo)?;
    store.repo(task, repo)?;
    let head = match former.as_ref().filter(|old| old.tie.repo == repo) {
        Some(old) if branch.is_none() && revision.is_empty() => old.head.clone(),
        _ => {
            let resolved = store.resolve(
                task,
                &Context::of_branch(repo, branch.unwrap_or("main")),
                revision,
            )?;
            Head {
                branch: branch.map(str::to_owned).or(resolved.branch),
                commit: Some(resolved.id),
                merging: None,
            }
        }
    };
    tie(store, task, "attach", repo, dir, head, former.as_ref())
}

fn tie(
    store: &Store,
    task: &Task,
    command: &str,
    repo: &str,
    dir: PathBuf,
    head: Head,
    former: Option<&Workspace>,
) -> Result<Workspace> {
    host::beneath::open_reachable(task, &dir)?;
    if store.path().starts_with(&dir) || dir.starts_with(store.path()) {
        return Err(Error::StoreInside { store: store.path().into(), dir });
    }
    let mut tie = Tie::new(repo, Some(Identity::of(&dir)?));
    tie.lossy = former.is_some_and(|old| old.tie.lossy);
    match host::overlay_at(&dir) {
        Some(Mounted::Overlay { upper, lowers, dialect }) => {
            let mut source = Lowers { store, dirs: &lowers, dialect, layers: Vec::new() };
            let base = commit_aside(
                store,
                task,
                &Context::of_branch(repo, "main"),
                None,
                Role::Base,
                "the overlay's lower layers",
                &mut source,
            )?;
            let lowers = lowers.iter().map(|lower| Identity::of(lower)).collect::<Result<_>>()?;
            tie.identity = Some(Identity::of(&upper)?);
            tie.overlay =
                Some(Overlay { upper: upper.as_os_str().as_bytes().into(), base, dialect, lowers });
        }
        Some(Mounted::OpaqueOverlay(reason)) => {
            task.warn(format!("this overlay is read whole at each commit, since {reason}"))
        }
        None => {}
    }
    let workspace = Workspace { dir, tie, head };
    let intent =
        Context::of_workspace(workspace.clone()).intent(command, workspace.dir.to_string_lossy());
    store.records().transact(task, intent, |transaction| {
        former.iter().for_each(|old| Store::drop_workspace(transaction, old));
        store.put_workspace(transaction, &workspace)
    })?;
    Ok(workspace)
}

/// The workspace recorded at exactly `dir`, whether or not its files are still there.
pub fn workspace_at(store: &Store, task: &Task, dir: &Path) -> Result<Workspace> {
    let found = Workspace::at(store.records(), &Store::canonical(dir)?)?;
    found
        .filter(|found| task.sees(&found.tie.repo))
        .ok_or_else(|| Error::not_found("workspace", dir.as_os_str().as_bytes()))
}

/// Saves unsaved work, then forgets the workspace.
pub fn remove_workspace(
    request: &Request,
    workspace: Workspace,
    options: RemoveOptions,
) -> Result<Removed> {
    let Request { store, task, .. } = *request;
    let context = Context::of_workspace(workspace);
    let (_guard, workspace) = store.lock_workspace(task, &context)?;
    let (repo, driver) = (&workspace.tie.repo, request.driver(workspace.kind())?);
    let branch = workspace.head.branch.as_ref().filter(|_| options.with_branch);
    branch
        .iter()
        .try_for_each(|branch| check_unfollowed(store, task, repo, branch, Some(&workspace)))?;
    let mut saved = None;
    if driver.has_contents(&workspace) && !options.discard {
        let is_doomed = options.delete || driver.owns_files();
        let intent = context.intent("save", "unsaved work before the workspace was removed");
        saved = request.with_copy(&workspace, Purpose::Remove, |copy| {
            save_unsaved(store, task, &workspace, copy, intent, Role::Saved, is_doomed)
        })?;
    }
    let forget = &|| {
        let intent = Intent::new("workspace rm", Some(repo), workspace.dir.to_string_lossy());
        store.records().transact(task, intent, |transaction| {
            Store::drop_workspace(transaction, &workspace);
            transaction.remove(&LAST, &key(&[repo.as_bytes(), &workspace.key()]));
            branch.iter().for_each(|branch| {
                transaction.remove(&REFS, &ref_key(repo, RefKind::Branch, branch))
            });
            Ok(())
        })
    };
    let stored = saved.or(workspace.head.commit).filter(|_| !options.discard);
    driver.remove(
        request,
        Removal { workspace: &workspace, delete: options.delete, stored, forget },
    )?;
    interruption::clear(store, &workspace);
    crate::relocate::forget(store, &workspace);
    Ok(Removed { workspace, saved })
}

/// Fails if a workspace other than `but` follows `branch`.
pub(super) fn check_unfollowed(
    store: &Store,
    task: &Task,
    repo: &str,
    branch: &str,
    but: Option<&Workspace>,
) -> Result<()> {
    let follows = |other: &Workspace| {
        other.head.branch.as_deref() == Some(branch) && Some(other) != but && !other.is_missing()
    };
    match store.workspaces(task, Some(repo))?.into_iter().find(follows) {
        Some(other) => {
            Err(WorkspaceError::BranchInUse { branch: branch.to_owned(), dir: other.dir }.into())
        }
        None => Ok(()),
    }
}

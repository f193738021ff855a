//! New workspaces from a commit: `checkout --to` and `fork`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sbx_store::history::{Context, Held, Kind, Role, Workspace, WorkspaceError};
use sbx_store::{Error, Result, Store};

use super::switch::{rollback, save_unsaved};
use super::{RollbackOptions, status};
use crate::driver::{Batch, Driver, NewWorkspace, Purpose, Request, interruption};
use crate::relocate;

/// The message of the commit that forks of unsaved work start from.
pub(crate) const FORKED_WORK: &str = "unsaved work, as forked";

#[derive(Clone, Copy, Debug, Default)]
pub struct ForkOptions {
    /// Mount the files instead of copying them.
    pub lazy: bool,
    pub allow_other: bool,
}

pub struct Forked {
    pub commit: Held,
    pub forks: Vec<NewWorkspace>,
    pub workspaces: Vec<Workspace>,
}

/// Makes a workspace at `revision` in an empty or absent directory.
pub fn checkout_to(
    request: &Request,
    context: &Context,
    revision: &str,
    new_branch: Option<&str>,
    to: &Path,
    options: ForkOptions,
) -> Result<Workspace> {
    let Request { store, task, .. } = *request;
    let resolved = store.resolve(task, context, revision)?;
    let repo = context.repo.as_ref().unwrap_or(&resolved.repo);
    let branch = new_branch.map(str::to_owned).or(resolved.branch.clone());
    let new = &[NewWorkspace {
        dir: Some(Store::canonical(to)?),
        branch,
        is_new_branch: new_branch.is_some(),
    }];
    let resumed = resume(request, repo, new)?;
    let made = match resumed.filter(|all| all.iter().all(|it| it.head.commit == Some(resolved.id)))
    {
        Some(resumed) => resumed,
        None => {
            let driver = request.driver(Kind::Directory.of_fork(options.lazy))?;
            driver.check_new(request, repo, new)?;
            let (commit, allow_other) = (&store.hold(resolved.id)?, options.allow_other);
            let batch = Batch { command: "checkout", repo, commit, new, source: None, allow_other };
            create(request, driver, &batch, context.workspace.as_ref())?
        }
    };
    made.into_iter().next().ok_or_else(|| Error::not_found("workspace", to.as_os_str().as_bytes()))
}

/// An empty `revision` in a workspace includes its unsaved work.
pub fn fork(
    request: &Request,
    context: &Context,
    revision: &str,
    forks: Vec<NewWorkspace>,
    options: ForkOptions,
) -> Result<Forked> {
    let Request { store, task, .. } = *request;
    let repo = &match &context.repo {
        Some(repo) => repo.clone(),
        None => store.resolve(task, context, revision)?.repo,
    };
    if let Some(workspaces) = resume(request, repo, &forks)?
        && let Some(id) = workspaces.last().and_then(|last| last.head.commit)
    {
        return Ok(Forked { commit: store.hold(id)?, forks, workspaces });
    }
    let source = context.workspace.as_ref();
    let has_dirs = forks.iter().any(|fork| fork.dir.is_some());
    let kind = source.filter(|_| has_dirs).map_or(Kind::Directory, Workspace::kind);
    let driver = request.driver(kind.of_fork(options.lazy))?;
    driver.check_new(request, repo, &forks)?;
    let commit = fork_point(request, context, revision)?;
    let allow_other = options.allow_other;
    let batch = Batch { command: "fork", repo, commit: &commit, new: &forks, source, allow_other };
    let workspaces = create(request, driver, &batch, source)?;
    Ok(Forked { commit, forks, workspaces })
}

/// Makes the batch's workspaces, each with its own path in its files.
fn create(
    request: &Request,
    driver: &dyn Driver,
    batch: &Batch,
    source: Option<&Workspace>,
) -> Result<Vec<Workspace>> {
    let workspaces = driver.create(request, batch)?;
    workspaces.iter().try_for_each(|new| relocate::settle(request, new, batch.commit, source))?;
    Ok(workspaces)
}

/// The commit that forks start from. Unsaved work becomes one that the source does not move to.
fn fork_point(request: &Request, context: &Context, revision: &str) -> Result<Held> {
    let Request { store, task, .. } = *request;
    if context.workspace.is_none() || !revision.is_empty() {
        return store.hold(store.resolve(task, context, revision)?.id);
    }
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    let intent = context.intent("save", FORKED_WORK);
    let saved = request.with_copy(&workspace, Purpose::Fork, |copy| {
        interruption::refuse_marked(store, &workspace)?;
        save_unsaved(store, task, &workspace, copy, intent, Role::Normal, false)
    })?;
    store.hold(saved.or(workspace.head.commit).ok_or(WorkspaceError::NoCommit)?)
}

/// Finishes `new`, if an earlier run made exactly these and was interrupted.
fn resume(request: &Request, repo: &str, new: &[NewWorkspace]) -> Result<Option<Vec<Workspace>>> {
    let (store, mut found) = (request.store, Vec::new());
    for new in new {
        let workspace =
            new.dir.as_ref().map(|dir| Workspace::at(store.records(), dir)).transpose()?.flatten();
        match workspace.filter(|old| {
            old.tie.repo == repo && old.head.branch == new.branch && !old.is_missing()
        }) {
            Some(workspace) => found.push(workspace),
            None => return Ok(None),
        }
    }
    if !found.iter().any(|workspace| interruption::is_marked(store, workspace)) {
        return Ok(None);
    }
    // Those that were filled before the interruption may still name the source.
    for workspace in &found {
        let context = Context::of_workspace(workspace.clone());
        let is_wanted = interruption::is_marked(store, workspace)
            || status(request, &context)?.unsaved.is_empty();
        if is_wanted {
            rollback(request, &context, "", RollbackOptions::default())?;
        }
    }
    Ok(Some(found))
}

//! New workspaces from a commit: `checkout --to` and `fork`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use sbx_store::content::{dir, path, read};
use sbx_store::history::{Context, Held, Kind, Role, Workspace, WorkspaceError};
use sbx_store::objects::{Body, DirId};
use sbx_store::{Error, Result, Store, Task, parallel};

use super::RollbackOptions;
use super::switch::{rollback, save_unsaved};
use crate::driver::{Batch, NewWorkspace, Purpose, Request, interruption};

/// Launcher scripts are small, and reading every program would slow a fork down.
const MAX_SCRIPT_BYTES: u64 = 16 << 10;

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
            driver.create(
                request,
                &Batch { command: "checkout", repo, commit, new, source: None, allow_other },
            )?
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
    let workspaces = driver.create(request, &batch)?;
    if has_dirs {
        warn_of_links_back(store, task, context, &commit)?;
    }
    Ok(Forked { commit, forks, workspaces })
}

/// Warns once if forks of `commit` would use files of the context's workspace, as a virtualenv does.
fn warn_of_links_back(store: &Store, task: &Task, context: &Context, commit: &Held) -> Result<()> {
    if let Some(source) = context.workspace.as_ref()
        && let Some(found) =
            parallel::run(|| find_link_into(store, commit.tree.root, b"", source.path_key()))?
    {
        task.warn(format!("{found:?}, and perhaps others, points back into {}, so the forks use the original's files there", source.dir.display()));
    }
    Ok(())
}

/// The commit that forks start from. Unsaved work becomes one that the source does not move to.
fn fork_point(request: &Request, context: &Context, revision: &str) -> Result<Held> {
    let Request { store, task, .. } = *request;
    if context.workspace.is_none() || !revision.is_empty() {
        return store.hold(store.resolve(task, context, revision)?.id);
    }
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    let intent = context.intent("save", "unsaved work, as forked");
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
    let unfinished: Vec<_> = found
        .iter()
        .filter(|workspace| interruption::is_marked(store, workspace))
        .cloned()
        .collect();
    for workspace in &unfinished {
        rollback(
            request,
            &Context::of_workspace(workspace.clone()),
            "",
            RollbackOptions::default(),
        )?;
    }
    Ok((!unfinished.is_empty()).then_some(found))
}

/// A symlink, or a script whose first lines name an interpreter, under the host path `source`.
fn find_link_into(store: &Store, dir: DirId, at: &[u8], source: &[u8]) -> Result<Option<BString>> {
    let objects = store.objects().as_ref();
    for entry in dir::load(objects, dir)? {
        let points_back = match entry.body {
            Body::Dir(inner) => {
                match find_link_into(store, inner, &path::join(at, &entry.name), source)? {
                    None => false,
                    found => return Ok(found),
                }
            }
            Body::Symlink(ref target) => path::below(source, target).is_some(),
            Body::File(content)
                if entry.meta.mode & 0o111 != 0 && content.size() <= MAX_SCRIPT_BYTES =>
            {
                let text =
                    read::to_vec(objects, content, MAX_SCRIPT_BYTES as usize)?.unwrap_or_default();
                text.starts_with(b"#!")
                    && text.lines().take(2).any(|line| line.contains_str([source, b"/"].concat()))
            }
            _ => false,
        };
        if points_back {
            return Ok(Some(path::join(at, &entry.name)));
        }
    }
    Ok(None)
}

//! From a request's scope and revision to a repo, a workspace and a commit that the caller may use.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sbx_proto as proto;
use sbx_store::content::path::as_host;
use sbx_store::history::{Context, Held, Scope, Workspace};
use sbx_work::ext4::{self, View};
use sbx_work::verbs;

use crate::call::Call;
use crate::service::Service;
use crate::{Error, Result};

/// Protobuf cannot tell an empty string from none.
pub(crate) fn given(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

/// A repo field that may be empty.
pub(crate) fn optional_repo<'a>(call: &Call, repo: &'a str) -> Result<Option<&'a str>> {
    given(repo).map(|repo| call.check_repo(repo).map(|()| repo)).transpose()
}

/// A host path that stands for a workspace. One that the server placed goes with its repo.
pub(crate) fn workspace_dir(service: &Service, call: &Call, dir: &[u8]) -> Result<PathBuf> {
    if !service.store.is_placed(as_host(dir)) {
        return call.host_path(dir);
    }
    let dir = verbs::workspace_at(&service.store, &call.task, as_host(dir))?.dir;
    call.enter_placed(&dir);
    Ok(dir)
}

/// Where the server places the new workspace of a branch.
pub(crate) fn new_dir(service: &Service, call: &Call, repo: &str, branch: &str) -> PathBuf {
    let dir = service.store.placed_dir(repo, branch);
    call.enter_placed(&dir);
    dir
}

pub(crate) fn context(
    service: &Service,
    call: &Call,
    scope: &Option<proto::Scope>,
) -> Result<Context> {
    let Some(scope) = scope else {
        return Ok(service.store.context(&call.task, Scope::default())?);
    };
    let dir =
        (!scope.dir.is_empty()).then(|| workspace_dir(service, call, &scope.dir)).transpose()?;
    // Otherwise a mistyped directory would select the workspace around it.
    if let Some(dir) = dir.as_ref().filter(|dir| dir.try_exists().is_ok_and(|exists| !exists)) {
        return Err(Error::not_found(format!("no directory {}", dir.display())));
    }
    let scope = Scope {
        repo: optional_repo(call, &scope.repo)?,
        branch: given(&scope.branch),
        dir: dir.as_deref(),
        default_repo: optional_repo(call, &scope.default_repo)?,
    };
    let mut context = service.store.context(&call.task, scope)?;
    if let (None, Some(repo)) = (&context.workspace, &context.repo) {
        let dir = service.store.placed_dir(repo, &context.branch);
        let placed = Workspace::at(service.store.records(), &dir)?;
        if let Some(placed) = placed
            .filter(|it| it.tie.repo == *repo && it.head.branch.as_ref() == Some(&context.branch))
        {
            call.enter_placed(&dir);
            context = Context::of_workspace(placed);
        }
    }
    if let Some(workspace) = &context.workspace {
        // A token for one directory of a workspace must not reach the rest of it.
        if !call.may_work_in(&workspace.dir) {
            return Err(call.path_denied(workspace.dir.as_os_str().as_bytes()));
        }
        service.sandboxes.expiry.put_off(workspace);
    }
    Ok(context)
}

/// The commit that `rev` names, with its contents kept while it is read.
pub(crate) fn hold(service: &Service, call: &Call, context: &Context, rev: &str) -> Result<Held> {
    Ok(service.store.hold(service.store.resolve(&call.task, context, rev)?.id)?)
}

/// The path of a `REV:PATH`. As in git, only one that starts with `.` or `..` is from where the
/// caller stands.
pub(crate) fn path(
    view: &View,
    context: &Context,
    commit: &Held,
    typed: Vec<u8>,
) -> Result<Vec<u8>> {
    match typed.split(|&byte| byte == b'/').next() {
        Some(b"." | b"..") if !context.subdir.is_empty() => Ok(context.tree_path(&typed)?.into()),
        _ => Ok(sbx_sandbox::locate(view, commit, &typed, true)?.map_or(typed, Into::into)),
    }
}

/// Makes the absolute ones of `paths` name what a sandbox sees there, if `rev` is a sandbox's. A
/// link at the end is followed only with a slash after it.
pub(crate) fn look_inside(
    service: &Service,
    call: &Call,
    context: &Context,
    rev: &str,
    paths: &mut [Vec<u8>],
) -> Result<()> {
    if !paths.iter().any(|path| path.starts_with(b"/")) {
        return Ok(());
    }
    // A range names no one commit, and a wrong revision is reported where it is used.
    let Some(commit) = [rev, ""].iter().find_map(|rev| hold(service, call, context, rev).ok())
    else {
        return Ok(());
    };
    let view = &ext4::view(&service.store, &call.task);
    for path in paths {
        if let Some(found) = sbx_sandbox::locate(view, &commit, path, path.ends_with(b"/"))? {
            // So spelled, it cannot be taken for a host path into the workspace.
            *path = [b"/./", found.as_slice()].concat();
        }
    }
    Ok(())
}

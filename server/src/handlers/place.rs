//! From a request's scope and revision to a repo, a workspace and a commit that the caller may use.

use std::os::unix::ffi::OsStrExt;

use sbx_proto as proto;
use sbx_store::history::{Context, Held, Scope};
use sbx_work::ext4::{self, View};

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

pub(crate) fn context(
    service: &Service,
    call: &Call,
    scope: &Option<proto::Scope>,
) -> Result<Context> {
    let Some(scope) = scope else {
        return Ok(service.store.context(&call.task, Scope::default())?);
    };
    let dir = call.optional_host_path(&scope.dir)?;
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
    let context = service.store.context(&call.task, scope)?;
    // A token for one directory of a workspace must not reach the rest of it.
    if let Some(workspace) = context.workspace.as_ref().filter(|found| !call.may_name(&found.dir)) {
        return Err(call.path_denied(workspace.dir.as_os_str().as_bytes()));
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

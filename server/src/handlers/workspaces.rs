//! Making, examining and removing workspaces.

use std::os::unix::ffi::OsStrExt;

use sbx_proto::{
    self as proto, AttachWorkspaceReply, AttachWorkspaceRequest, ForkReply, ForkRequest, InitReply,
    InitRequest, ListWorkspacesReply, ListWorkspacesRequest, RemoveWorkspaceReply,
    RemoveWorkspaceRequest, StatusReply, StatusRequest,
};
use sbx_store::history::{Context, Kind, RefKind};
use sbx_work::driver::{NewWorkspace, Request};
use sbx_work::verbs;
use sbx_work::verbs::{ForkOptions, Status};

use super::convert;
use super::place::{self, given};
use crate::call::Call;
use crate::paging::Page;
use crate::service::Service;
use crate::{Error, Result, merges, remotes, sandboxes};

pub(super) fn init(service: &Service, call: &Call, request: InitRequest) -> Result<InitReply> {
    let (dir, repo) = (call.host_path(&request.dir)?, place::optional_repo(call, &request.repo)?);
    if repo.is_none() {
        call.check_repo(&verbs::default_repo_name(&dir)?)?;
    }
    let workspace = verbs::init(&service.store, &call.task, &dir, repo, given(&request.branch))?;
    Ok(InitReply { workspace: Some(convert::workspace(&workspace)), ..InitReply::default() })
}

pub(super) fn status(
    service: &Service,
    call: &Call,
    request: StatusRequest,
) -> Result<StatusReply> {
    let context = place::context(service, call, &request.scope)?;
    let Status { workspace, unsaved, activity } = verbs::status(&service.request(call), &context)?;
    let is_live =
        workspace.kind().keeps_memory() && activity.as_ref().is_some_and(|it| it.is_running);
    let tip = |branch| service.store.read_ref(&workspace.tie.repo, RefKind::Branch, branch);
    let (changes, truncated) = convert::changes(&unsaved, request.max_changes);
    let mut reply = StatusReply {
        workspace: Some(convert::workspace(&workspace)),
        branch_tip: convert::id(workspace.head.branch.as_deref().map(tip).transpose()?.flatten()),
        clean: unsaved.is_empty() && !is_live,
        vm_state: activity.map(|activity| activity.state).unwrap_or_default(),
        changes,
        truncated,
        generated_count: convert::generated_count(&unsaved),
        merging: convert::id(workspace.head.merging),
        hook_failure: sbx_work::agents::hook_failure(&service.store_dir, &workspace.dir)
            .unwrap_or_default(),
        ..StatusReply::default()
    };
    merges::amend_status(service, call, &mut reply)?;
    remotes::amend_status(service, call, &mut reply)?;
    Ok(reply)
}

/// The branches and directories that a request asks for.
fn planned_forks(
    service: &Service,
    call: &Call,
    context: &Context,
    request: &ForkRequest,
) -> Result<Vec<NewWorkspace>> {
    let to = call.optional_host_path(&request.to)?;
    let mut forks =
        NewWorkspace::numbered(request.count as usize, to.as_deref(), given(&request.prefix))?;
    // `to/1` may be a link already.
    for dir in forks.iter_mut().filter_map(|fork| fork.dir.as_mut()) {
        *dir = call.host_path(dir.as_os_str().as_bytes())?;
    }
    if request.place {
        let source = context.workspace()?;
        if to.is_some() || !Kind::SANDBOXES.contains(&source.kind()) {
            return Err(Error::invalid(
                "the server places only a sandbox's forks, and only with no directory given",
            )
            .with_hint("give --to DIR"));
        }
        for fork in &mut forks {
            fork.dir =
                fork.branch.as_ref().map(|it| place::new_dir(service, call, &source.tie.repo, it));
        }
    }
    Ok(forks)
}

pub(super) fn fork(service: &Service, call: &Call, request: ForkRequest) -> Result<ForkReply> {
    if request.lazy && request.to.is_empty() {
        return Err(
            Error::invalid("only forks with directories can be lazy").with_hint("give --to DIR")
        );
    }
    let context = place::context(service, call, &request.scope)?;
    let forks = planned_forks(service, call, &context, &request)?;
    let source = context.workspace.as_ref().filter(|_| request.place || !request.to.is_empty());
    sandboxes::check_growth(service, call, &context, &request.rev)?;
    let _room = sandboxes::reserve_forks(service, call, source, forks.len())?;
    let asked = Request { force: request.force, ..service.request(call) };
    let options = ForkOptions { lazy: request.lazy, allow_other: request.allow_other };
    let forked = verbs::fork(&asked, &context, &request.rev, forks, options)?;
    let id = convert::id(forked.commit.id);
    let mut forks: Vec<_> = forked.workspaces.iter().map(convert::workspace).collect();
    forks.extend(forked.forks.into_iter().filter(|fork| fork.dir.is_none()).map(|fork| {
        proto::Workspace {
            repo: context.repo.clone().unwrap_or_default(),
            branch: fork.branch.unwrap_or_default(),
            head: id.clone(),
            ..proto::Workspace::default()
        }
    }));
    Ok(ForkReply { id, forks, ..ForkReply::default() })
}

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListWorkspacesRequest,
) -> Result<ListWorkspacesReply> {
    let repo = place::optional_repo(call, &request.repo)?;
    repo.map(|repo| service.store.repo(&call.task, repo)).transpose()?;
    let all = service.store.workspaces(&call.task, repo)?;
    let keyed = all
        .iter()
        .map(|workspace| (workspace.dir.as_os_str().as_bytes(), convert::workspace(workspace)));
    let page = Page::new(request.page_size, &request.page_token)?.fill(keyed);
    Ok(ListWorkspacesReply { workspaces: page.items, next_page_token: page.next_token })
}

pub(super) fn attach(
    service: &Service,
    call: &Call,
    request: AttachWorkspaceRequest,
) -> Result<AttachWorkspaceReply> {
    let (dir, scope) = (call.host_path(&request.dir)?, request.scope.unwrap_or_default());
    let mut repo = place::optional_repo(call, &scope.repo)?;
    if repo.is_none() && verbs::former_workspace(&service.store, &call.task, &dir)?.is_none() {
        repo = place::optional_repo(call, &scope.default_repo)?;
    }
    let workspace =
        verbs::attach(&service.store, &call.task, &dir, repo, given(&scope.branch), &request.rev)?;
    Ok(AttachWorkspaceReply {
        workspace: Some(convert::workspace(&workspace)),
        ..AttachWorkspaceReply::default()
    })
}

pub(crate) fn remove(
    service: &Service,
    call: &Call,
    request: RemoveWorkspaceRequest,
) -> Result<RemoveWorkspaceReply> {
    let dir = place::workspace_dir(service, call, &request.dir)?;
    let workspace = verbs::workspace_at(&service.store, &call.task, &dir)?;
    let mut options = convert::remove_options(&request);
    options.delete |= service.store.is_placed(&dir);
    let remove = || verbs::remove_workspace(&service.request(call), workspace.clone(), options);
    Ok(convert::removed(&verbs::ending_users(&call.task, request.kill, remove)?))
}

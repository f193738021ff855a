//! `Mount`, `Unmount` and `ListMounts`.

use std::os::unix::ffi::OsStrExt;

use sbx_fuse::View;
use sbx_proto::{
    self as proto, ListMountsReply, ListMountsRequest, MountInfo, MountReply, MountRequest,
    RemoveWorkspaceRequest, UnmountReply, UnmountRequest,
};
use sbx_store::history::{Kind, Workspace};

use crate::Result;
use crate::call::Call;
use crate::handlers::place::{self, given};
use crate::handlers::{convert, workspaces};
use crate::paging::Page;
use crate::service::Service;

fn of_view(view: View) -> MountInfo {
    MountInfo {
        dir: view.dir.as_os_str().as_bytes().into(),
        kind: if view.commit.is_some() { "commit" } else { "repo" }.into(),
        repo: view.repo,
        id: convert::id(view.commit),
    }
}

fn of_workspace(workspace: proto::Workspace) -> MountInfo {
    MountInfo { dir: workspace.dir, kind: workspace.kind, repo: workspace.repo, id: workspace.head }
}

pub(super) fn mount(service: &Service, call: &Call, request: MountRequest) -> Result<MountReply> {
    let (store, dir) = (&service.store, call.host_path(&request.dir)?);
    let context = place::context(service, call, &request.scope)?;
    let (repo, commit) = match given(&request.rev) {
        Some(rev) => {
            let resolved = store.resolve(&call.task, &context, rev)?;
            (resolved.repo, Some(store.hold(resolved.id)?))
        }
        None => (context.repo()?.to_owned(), None),
    };
    service.require_server()?;
    let mounts = &service.mounts.mounts;
    let view = mounts.mount(&call.task, &repo, commit.as_ref(), &dir, request.allow_other)?;
    Ok(MountReply { mount: Some(of_view(view)), ..Default::default() })
}

pub(super) fn unmount(
    service: &Service,
    call: &Call,
    request: UnmountRequest,
) -> Result<UnmountReply> {
    let request = RemoveWorkspaceRequest { dir: request.dir, ..Default::default() };
    let found = Workspace::at(service.store.records(), &call.host_path(&request.dir)?)?;
    if found.is_some_and(|it| it.kind() == Kind::Lazy && call.task.sees(&it.tie.repo)) {
        let removed = workspaces::remove(service, call, request)?;
        let mount = removed.workspace.map(of_workspace);
        return Ok(UnmountReply { mount, saved: removed.saved, ..Default::default() });
    }
    let view = service.mounts.mounts.unmount(&call.task, &call.host_path(&request.dir)?)?;
    Ok(UnmountReply { mount: Some(of_view(view)), ..Default::default() })
}

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: ListMountsRequest,
) -> Result<ListMountsReply> {
    let (mounts, repo) = (&service.mounts.mounts, place::optional_repo(call, &request.repo)?);
    mounts.forget_lost_views();
    let mut all: Vec<_> = mounts.views(&call.task)?.into_iter().map(of_view).collect();
    all.retain(|view| repo.is_none_or(|repo| repo == view.repo));
    let workspaces = service.store.workspaces(&call.task, repo)?;
    let lazy = workspaces.iter().filter(|workspace| workspace.kind() == Kind::Lazy);
    all.extend(lazy.map(convert::workspace).map(of_workspace));
    all.sort_by(|a, b| a.dir.cmp(&b.dir));
    let keyed = all.iter().map(|mount| (mount.dir.as_slice(), mount.clone()));
    let page = Page::new(request.page_size, &request.page_token)?.fill(keyed);
    Ok(ListMountsReply { mounts: page.items, next_page_token: page.next_token })
}

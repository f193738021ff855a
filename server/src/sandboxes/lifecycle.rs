//! Listing, suspending, resuming and stopping sandboxes of every kind, and what the host lacks.

use sbx_proto as proto;
use sbx_sandbox::{Check, Runtimes, SandboxError, Settings, Spec, network_of};
use sbx_store::history::{Kind, Workspace};
use sbx_work::driver::Request;
use sbx_work::verbs;

use crate::call::Call;
use crate::grant::Need;
use crate::handlers::convert;
use crate::handlers::place::{self, given};
use crate::paging::Page;
use crate::service::Service;
use crate::{Result, vms};

fn find(service: &Service, call: &Call, scope: &Option<proto::Scope>) -> Result<Workspace> {
    let workspace = place::context(service, call, scope)?.workspace()?.clone();
    match Kind::SANDBOXES.contains(&workspace.kind()) {
        true => Ok(workspace),
        false => Err(sbx_store::Error::from(SandboxError::NotOne(workspace.dir)).into()),
    }
}

/// As it is now, which may be later than `workspace` was read.
pub(crate) fn describe(service: &Service, call: &Call, workspace: &Workspace) -> Result<proto::Vm> {
    let store = &service.store;
    let workspace = &verbs::workspace_at(store, &call.task, &workspace.dir)?;
    let mut sandbox = match workspace.kind() {
        Kind::Vm => vms::describe(call, service.vms.vms.describe(workspace)?),
        _ => proto::Vm {
            workspace: Some(convert::workspace(workspace)),
            state: service
                .require(workspace.kind())?
                .activity(workspace)?
                .map(|it| it.state)
                .unwrap_or_default(),
            ..Default::default()
        },
    };
    let head = workspace.head.commit.and_then(|id| store.read_commit(id).ok());
    sandbox.image = head.as_ref().and_then(Spec::of).map(|spec| spec.image).unwrap_or_default();
    let settings = service.runtime(workspace.kind()).map(|it| it.settings(workspace));
    if let Some(Settings { network, expire, .. }) = settings.transpose()?.flatten() {
        let status = network_of(store, workspace).status().map_err(sbx_store::Error::from)?;
        sandbox.expire_millis = expire.map_or(0, |time| time.as_millis() as u64);
        sandbox.network = network.access.to_string();
        sandbox.ports =
            status.iter().flat_map(|it| &it.published).map(ToString::to_string).collect();
    }
    Ok(sandbox)
}

pub(crate) fn list(
    service: &Service,
    call: &Call,
    request: proto::ListVmsRequest,
) -> Result<proto::ListVmsReply> {
    let repo = place::optional_repo(call, &request.repo)?;
    repo.map(|repo| service.store.repo(&call.task, repo)).transpose()?;
    let mut page = Page::new(request.page_size, &request.page_token)?;
    for workspace in service.store.workspaces(&call.task, repo)? {
        if !Kind::SANDBOXES.contains(&workspace.kind()) || workspace.path_key() < &page.start[..] {
            continue;
        }
        match describe(service, call, &workspace) {
            // It was removed meanwhile.
            Err(error) if error.kind() == crate::ErrorKind::NotFound => {}
            sandbox => {
                if !page.push(workspace.path_key(), sandbox?) {
                    break;
                }
            }
        }
    }
    Ok(proto::ListVmsReply { vms: page.items, next_page_token: page.next_token })
}

pub(crate) fn suspend(
    service: &Service,
    call: &Call,
    request: proto::SuspendVmRequest,
) -> Result<proto::SuspendVmReply> {
    let workspace = find(service, call, &request.scope)?;
    let message = given(&request.message).unwrap_or("suspended");
    service.require(workspace.kind())?.suspend(&service.request(call), &workspace, message)?;
    let sandbox = describe(service, call, &workspace)?;
    let id = sandbox.workspace.as_ref().map(|it| it.head.clone()).unwrap_or_default();
    Ok(proto::SuspendVmReply { id, vm: Some(sandbox), ..Default::default() })
}

pub(crate) fn resume(
    service: &Service,
    call: &Call,
    request: proto::ResumeVmRequest,
) -> Result<proto::ResumeVmReply> {
    if !request.firecracker.is_empty() {
        call.require(Need::Owner)?;
    }
    let firecracker = call.optional_host_path(&request.firecracker)?;
    let workspace = find(service, call, &request.scope)?;
    service.require_server()?;
    let asked = &Request { force: request.force, ..service.request(call) };
    match workspace.kind() {
        Kind::Vm => {
            drop(service.vms.vms.resume(&call.task, &workspace, firecracker, asked.force)?)
        }
        kind => service.require(kind)?.resume(asked, &workspace)?,
    }
    service.sandboxes.uses.note(&workspace);
    Ok(proto::ResumeVmReply {
        vm: Some(describe(service, call, &workspace)?),
        ..Default::default()
    })
}

pub(crate) fn stop(
    service: &Service,
    call: &Call,
    request: proto::StopVmRequest,
) -> Result<proto::StopVmReply> {
    let workspace = find(service, call, &request.scope)?;
    let runtime = service.require(workspace.kind())?;
    let saved = convert::id(runtime.stop(&service.request(call), &workspace, request.discard)?);
    Ok(proto::StopVmReply {
        vm: Some(describe(service, call, &workspace)?),
        saved,
        ..Default::default()
    })
}

pub(crate) fn doctor(
    service: &Service,
    call: &Call,
    request: proto::DoctorRequest,
) -> Result<proto::DoctorReply> {
    let mut checks = vms::doctor(service, call, request.clone())?.checks;
    let mut add = |Check { name, detail, fix }| {
        if checks.iter().all(|known| known.name != name) {
            let (name, ok) = (name.into(), fix.is_none());
            checks.push(proto::HostCheck { name, ok, detail, fix: fix.unwrap_or_default() });
        }
    };
    service.sandboxes.containers.examine().into_iter().for_each(&mut add);
    for (kind, program) in [(Kind::Vm, &request.firecracker), (Kind::Gvisor, &request.runsc)] {
        let settings =
            Settings { program: call.optional_host_path(program)?, ..Settings::default() };
        service.runtime(kind).into_iter().flat_map(|it| it.checks(&settings)).for_each(&mut add);
    }
    add(match sbx_net::check_host().map_err(sbx_store::Error::from) {
        Ok(()) => Check { name: "network", detail: "/dev/net/tun can be opened".into(), fix: None },
        Err(lack) => Check { name: "network", detail: lack.to_string(), fix: lack.hint() },
    });
    Ok(proto::DoctorReply { checks })
}

//! The handlers of the `Vms` service.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use sbx_proto as proto;
use sbx_store::history::Workspace;
use sbx_vmm::{Boot, Jailer, Restore, Settings, Vm};

use crate::call::Call;
use crate::grant::Need;
use crate::handlers::convert;
use crate::handlers::place::{self, given};
use crate::paging::Page;
use crate::service::Service;
use crate::{Error, Result};

pub(super) fn start(
    service: &Service,
    call: &Call,
    request: proto::StartVmRequest,
) -> Result<proto::StartVmReply> {
    let (vms, task) = (&service.vms.vms, &call.task);
    let to = call.host_path(&request.to)?;
    let settings = settings(call, request.settings.unwrap_or_default())?;
    let new_branch = given(&request.new_branch);
    let config = call.optional_host_path(&request.config)?;
    if config.is_some() && !request.rev.is_empty() {
        return Err(Error::invalid(
            "a VM starts from a configuration or from a commit, not from both",
        ));
    }
    service.require_server()?;
    let vm = match config {
        Some(config) => {
            let scope = request.scope.unwrap_or_default();
            let cwd = call.optional_host_path(&scope.dir)?;
            let boot = Boot {
                config: &config,
                cwd: &cwd.unwrap_or_else(|| config.with_file_name("")),
                to: &to,
                repo: given(&scope.repo).or(given(&scope.default_repo)),
                branch: new_branch.or(given(&scope.branch)).unwrap_or("main"),
                is_new_branch: new_branch.is_some(),
            };
            vms.boot(task, &boot, &settings)?
        }
        None => {
            let context = place::context(service, call, &request.scope)?;
            let restore =
                Restore { revision: &request.rev, new_branch, to: &to, force: request.force };
            vms.restore(task, &context, &restore, &settings)?
        }
    };
    Ok(proto::StartVmReply { vm: Some(describe(call, vm)), ..Default::default() })
}

pub(super) fn suspend(
    service: &Service,
    call: &Call,
    request: proto::SuspendVmRequest,
) -> Result<proto::SuspendVmReply> {
    let workspace = workspace(service, call, &request.scope)?;
    let vm = service.vms.vms.suspend(&call.task, &workspace, &request.message)?;
    let id = convert::id(vm.workspace.head.commit);
    Ok(proto::SuspendVmReply { id, vm: Some(describe(call, vm)), ..Default::default() })
}

pub(super) fn resume(
    service: &Service,
    call: &Call,
    request: proto::ResumeVmRequest,
) -> Result<proto::ResumeVmReply> {
    if !request.firecracker.is_empty() {
        call.require(Need::Owner)?;
    }
    let firecracker = call.optional_host_path(&request.firecracker)?;
    let workspace = workspace(service, call, &request.scope)?;
    service.require_server()?;
    let vm = service.vms.vms.resume(&call.task, &workspace, firecracker, request.force)?;
    Ok(proto::ResumeVmReply { vm: Some(describe(call, vm)), ..Default::default() })
}

pub(super) fn stop(
    service: &Service,
    call: &Call,
    request: proto::StopVmRequest,
) -> Result<proto::StopVmReply> {
    let workspace = workspace(service, call, &request.scope)?;
    let (vm, saved) = service.vms.vms.stop(&call.task, &workspace, request.discard)?;
    Ok(proto::StopVmReply {
        vm: Some(describe(call, vm)),
        saved: convert::id(saved),
        ..Default::default()
    })
}

pub(super) fn list(
    service: &Service,
    call: &Call,
    request: proto::ListVmsRequest,
) -> Result<proto::ListVmsReply> {
    let repo = place::optional_repo(call, &request.repo)?;
    repo.map(|repo| service.store.repo(&call.task, repo)).transpose()?;
    let vms = service.vms.vms.list(&call.task, repo)?.into_iter();
    let keyed =
        vms.map(|vm| (vm.workspace.dir.as_os_str().as_bytes().to_vec(), describe(call, vm)));
    let page = Page::new(request.page_size, &request.page_token)?.fill(keyed);
    Ok(proto::ListVmsReply { vms: page.items, next_page_token: page.next_token })
}

pub(super) fn serve_memory(
    service: &Service,
    call: &Call,
    request: proto::ServeMemoryRequest,
) -> Result<proto::ServeMemoryReply> {
    let socket = call.host_path(&request.socket)?;
    let commit =
        place::hold(service, call, &place::context(service, call, &request.scope)?, &request.rev)?;
    service.require_server()?;
    Ok(proto::ServeMemoryReply {
        memory_bytes: service.vms.vms.serve_memory(&commit, &socket)?,
        id: convert::id(commit.id),
        socket: socket.into_os_string().into_vec(),
    })
}

pub(super) fn stop_serving_memory(
    service: &Service,
    call: &Call,
    request: proto::StopServingMemoryRequest,
) -> Result<proto::StopServingMemoryReply> {
    let released = service.vms.vms.stop_serving_memory(&call.host_path(&request.socket)?)?;
    Ok(proto::StopServingMemoryReply { released_vms: released as u32 })
}

pub(super) fn doctor(
    service: &Service,
    call: &Call,
    request: proto::DoctorRequest,
) -> Result<proto::DoctorReply> {
    let checks = service.vms.vms.doctor(&firecracker(call, &request.firecracker)?)?;
    let checks = checks.into_iter().map(|check| proto::HostCheck {
        name: check.name.into(),
        ok: check.fix.is_none(),
        detail: check.detail,
        fix: check.fix.unwrap_or_default().into(),
    });
    Ok(proto::DoctorReply { checks: service.mounts.checks().into_iter().chain(checks).collect() })
}

fn workspace(service: &Service, call: &Call, scope: &Option<proto::Scope>) -> Result<Workspace> {
    Ok(place::context(service, call, scope)?.workspace()?.clone())
}

fn firecracker(call: &Call, named: &[u8]) -> Result<PathBuf> {
    let own = || std::env::var_os("SBX_FIRECRACKER").map(PathBuf::from);
    Ok(call.optional_host_path(named)?.or_else(own).unwrap_or("firecracker".into()))
}

fn settings(call: &Call, given_settings: proto::VmSettings) -> Result<Settings> {
    let proto::VmSettings { memory, netns, vsock, commit_every_millis, .. } = &given_settings;
    let template = |path: &str| {
        given(path).map(|path| call.host_path(path.as_bytes()).map(|_| path.to_owned())).transpose()
    };
    let jailer = |jailer: proto::VmJailer| -> Result<_> {
        let proto::VmJailer { program, uid, gid, args } = jailer;
        Ok(Jailer { program: call.host_path(&program)?, uid, gid, args })
    };
    Ok(Settings {
        firecracker: firecracker(call, &given_settings.firecracker)?,
        memory: given(memory).map(str::parse).transpose()?,
        netns: template(netns)?,
        vsock: template(vsock)?,
        commit_every: (*commit_every_millis > 0)
            .then(|| Duration::from_millis(*commit_every_millis)),
        firecracker_args: given_settings.firecracker_args,
        jailer: given_settings.jailer.map(jailer).transpose()?,
        copy_disks: given_settings.copy_disks,
        taps: given_settings.taps,
        sync_clock: given_settings.sync_clock,
    })
}

fn describe(call: &Call, vm: Vm) -> proto::Vm {
    let mut message = proto::Vm {
        workspace: Some(convert::workspace(&vm.workspace)),
        state: vm.state.to_string(),
        number: vm.number.unwrap_or_default(),
        saved: convert::id(vm.saved),
        ..Default::default()
    };
    if let Some(process) = vm.process {
        message.pid = process.pid;
        message.memory = process.memory.map_or("", |backend| backend.name()).into();
        if call.may_name(&process.api_socket) {
            message.api_socket = process.api_socket.into_os_string().into_vec();
        }
    }
    message
}

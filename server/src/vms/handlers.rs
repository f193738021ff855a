//! The handlers of the `Vms` service.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use sbx_proto as proto;
use sbx_vmm::{Boot, Jailer, Restore, Settings, Vm};

use crate::call::Call;
use crate::handlers::convert;
use crate::handlers::place::{self, given};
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

pub(crate) fn doctor(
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
        let proto::VmJailer { program, uid, gid, args, uid_per_vm } = jailer;
        Ok(Jailer { program: call.host_path(&program)?, uid, gid, args, uid_per_vm })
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
        ..Settings::default()
    })
}

pub(crate) fn describe(call: &Call, vm: Vm) -> proto::Vm {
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

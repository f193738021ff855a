//! `SetHook`, `Checkpoint` and `Rewind`.

use std::os::unix::ffi::{OsStrExt, OsStringExt};

use sbx_proto::{
    CheckpointReply, CheckpointRequest, RewindReply, RewindRequest, SetHookReply, SetHookRequest,
};
use sbx_work::agents::{self, Agent, Homes, Rewound};
use sbx_work::verbs::{self, CommitOptions};

use crate::Result;
use crate::call::Call;
use crate::handlers::convert;
use crate::handlers::place::{self, given};
use crate::service::Service;

pub(super) fn set_hook(
    service: &Service,
    call: &Call,
    request: SetHookRequest,
) -> Result<SetHookReply> {
    let (agent, homes): (Agent, _) = (request.agent.parse()?, Homes(request.environment));
    let (store, scope) = (&*service.store, request.scope.clone().unwrap_or_default());
    let dir = call.host_path(&scope.dir)?;
    let path = match request.user {
        true => agent.user_settings(&homes)?,
        false => dir.join(agent.project_settings()),
    };
    let mut reply = SetHookReply { path: path.as_os_str().as_bytes().into(), ..Default::default() };
    if request.command.is_empty() {
        return Ok(SetHookReply { changed: agents::uninstall(store, agent, &path)?, ..reply });
    }
    let installation = agents::Installation::plan(agent, &path, &request.command)?;
    let mut context = place::context(service, call, &request.scope)?;
    // For the user's settings, the directory may be any, and a home is no project.
    if context.workspace.is_none() && !(request.user && homes.lie_under(&dir)) {
        verbs::init(store, &call.task, &dir, given(&scope.repo), given(&scope.branch))?;
        context = place::context(service, call, &request.scope)?;
    }
    reply.changed = installation.apply(store)?;
    reply.notice = agent.notice().into();
    if let Some(workspace) = &context.workspace {
        homes.keep_out_of(&workspace.dir)?;
        if reply.changed && !request.user {
            let message = format!("Before {}", agent.name());
            let options = CommitOptions { message, ..CommitOptions::default() };
            if let Err(error) = verbs::commit_workspace(&service.request(call), &context, &options)
            {
                call.task.warn(format!("checkpoints will fail here for now: {error}"));
            }
        }
    }
    let context = place::context(service, call, &request.scope)?;
    Ok(SetHookReply { workspace: context.workspace.as_ref().map(convert::workspace), ..reply })
}

pub(super) fn checkpoint(
    service: &Service,
    call: &Call,
    request: CheckpointRequest,
) -> Result<CheckpointReply> {
    let (dir, homes) = (call.optional_host_path(&request.dir)?, Homes(request.environment));
    let Some(event) = agents::Event::parse(request.agent.parse()?, &request.event, dir)? else {
        return Ok(CheckpointReply::default());
    };
    let made = agents::checkpoint(&service.request(call), &event, &homes)?;
    Ok(CheckpointReply { id: convert::id(made) })
}

pub(super) fn rewind(
    service: &Service,
    call: &Call,
    request: RewindRequest,
) -> Result<RewindReply> {
    let context = place::context(service, call, &request.scope)?;
    let (fork, homes) = (call.optional_host_path(&request.fork)?, Homes(request.environment));
    let rewind =
        || agents::rewind(&service.request(call), &context, &request.rev, fork.as_deref(), &homes);
    let Rewound { workspace, saved, conversation } =
        verbs::ending_users(&call.task, request.kill, rewind)?;
    let reply = RewindReply {
        id: convert::id(workspace.head.commit),
        workspace: Some(convert::workspace(&workspace)),
        saved: convert::id(saved),
        ..RewindReply::default()
    };
    Ok(match conversation {
        Ok(new) => RewindReply {
            conversation: new.id,
            transcript: new.path.into_os_string().into_vec(),
            resume: new.resume,
            ..reply
        },
        Err(files_only) => RewindReply { files_only, ..reply },
    })
}

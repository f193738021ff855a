//! From an agent's event to a commit.
//!
//! Whatever may hold a secret goes into the commit's attachments, which a purge can remove. Its own
//! message and metadata only name the tool, the turn and the conversation.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use sbx_store::history::{
    Attachments, Context, Held, MAX_TRANSCRIPT_BYTES, MESSAGE_KEY, Scope, Transcript,
};
use sbx_store::objects::CommitId;
use sbx_store::storage::key;
use sbx_store::{Result, Store, Task};

use super::event::{Event, ToolCall, What};
use super::memory::Memory;
use super::{Agent, Homes, failures, transcript};
use crate::driver::{NeedsServer, Request};
use crate::verbs::{self, CommitOptions};

pub(super) const AGENT_KEY: &str = "agent";
pub(super) const CONVERSATION_KEY: &str = "conversation";
pub(super) const TURN_KEY: &str = "turn";
pub(super) const TOOL_KEY: &str = "tool";
pub(super) const CALL_KEY: &str = "call";
pub(super) const INPUT_KEY: &str = "input";
/// Where the agent's file and the workspace were.
pub(super) const TRANSCRIPT_KEY: &str = "sbx.transcript";
pub(super) const WORKSPACE_KEY: &str = "sbx.workspace";
pub(super) const SUBDIR_KEY: &str = "sbx.subdir";

/// Commits the workspace that the agent works in, if there is one and anything in it has changed.
pub fn checkpoint(request: &Request, event: &Event, homes: &Homes) -> Result<Option<CommitId>> {
    let Request { store, task, .. } = *request;
    for dir in &event.dirs {
        let Some((workspace, _)) = store.workspace_around(dir)? else { continue };
        let context = store.context(task, Scope { dir: Some(dir), ..Scope::default() })?;
        let made =
            homes.keep_out_of(&workspace.dir).and_then(|()| commit(request, &context, event));
        match &made {
            Ok(_) => failures::clear(store.path(), &workspace.dir),
            Err(error) if error.fault::<NeedsServer>().is_some() => {}
            Err(error) => {
                failures::note_hook_failure(store.path(), &workspace.dir, &error.to_string());
            }
        }
        return made;
    }
    Ok(None)
}

fn commit(request: &Request, context: &Context, event: &Event) -> Result<Option<CommitId>> {
    let Request { store, task, .. } = *request;
    let _guard = store.locks.take(task, key(&[b"conversation", event.conversation.as_bytes()]))?;
    let before = Memory::load(store, &event.conversation);
    let options = describe(request, context, event, &before)?;
    let mut memory = before.clone();
    match &event.what {
        What::Prompt { text, fingerprint } if *fingerprint != memory.fingerprint => {
            memory.turn = memory.turn.saturating_add(1);
            (memory.prompt, memory.fingerprint) = (text.clone(), fingerprint.clone());
        }
        What::End => memory.fingerprint.clear(),
        _ => {}
    }
    let made = verbs::commit_workspace(request, context, &options);
    let made = made.map(|committed| committed.created.then_some(committed.id));
    if let Ok(Some(id)) = made {
        memory.set_commit(id);
    }
    if memory != before {
        memory.save(store, &event.conversation)?;
    }
    made
}

fn describe(
    request: &Request,
    context: &Context,
    event: &Event,
    memory: &Memory,
) -> Result<CommitOptions> {
    let workspace = context.workspace()?;
    let earlier = memory.commit().and_then(|id| request.store.hold(id).ok());
    let transcript = event.transcript.as_deref().and_then(|path| open(request.task, path, earlier));
    let pair = |key: &str, value: &str| (key.to_owned(), value.to_owned());
    let mut metadata = BTreeMap::from([
        pair(AGENT_KEY, event.agent.name()),
        pair(CONVERSATION_KEY, &event.conversation),
    ]);
    let mut details = BTreeMap::from([
        pair(WORKSPACE_KEY, &workspace.dir.to_string_lossy()),
        pair(SUBDIR_KEY, &context.subdir.to_string()),
        pair(TRANSCRIPT_KEY, &event.transcript.clone().unwrap_or_default().to_string_lossy()),
    ]);
    let is_the_agents = !matches!(event.what, What::Prompt { .. });
    if is_the_agents && memory.turn > 0 {
        metadata.extend([pair(TURN_KEY, &memory.turn.to_string())]);
        details.extend([pair("prompt", &memory.prompt)]);
    }
    let (message, output) = match &event.what {
        What::Prompt { .. } if workspace.head.commit.is_none() => {
            (format!("Before {}", event.agent.name()), None)
        }
        What::Prompt { .. } => ("Edits by the user between turns".into(), None),
        What::End => ("Changes at the end of the turn".into(), None),
        What::Tool(call) => {
            let recorded = transcript.as_ref().filter(|_| event.agent == Agent::Codex);
            let exit_code = recorded.and_then(|it| transcript::codex_exit_code(it, &call.id));
            let exit_code = call.exit_code.or(exit_code);
            let has_failed = call.has_failed || exit_code.is_some_and(|code| code != 0);
            metadata.extend([pair(TOOL_KEY, &call.name), pair(CALL_KEY, &call.id)]);
            metadata.extend(exit_code.map(|code| pair("exit_code", &code.to_string())));
            metadata.extend(call.duration_ms.map(|ms| pair("duration_ms", &ms.to_string())));
            metadata.extend(has_failed.then(|| pair("failed", "true")));
            details.extend([pair(MESSAGE_KEY, &title(call, &workspace.dir))]);
            details.extend([pair(INPUT_KEY, &call.input)]);
            details.extend(call.command.iter().map(|command| pair("command", command)));
            (call.name.clone(), Some(call.output.clone()))
        }
    };
    metadata.retain(|_, value| !value.is_empty());
    details.retain(|_, value| !value.is_empty());
    Ok(CommitOptions {
        message,
        author: is_the_agents.then(|| event.agent.name().into()),
        metadata,
        attachments: Attachments { details, output, transcript },
        only_if_changed: true,
        ..CommitOptions::default()
    })
}

fn title(call: &ToolCall, workspace: &Path) -> String {
    let of_file = |file: &String| {
        let real = Store::canonical(Path::new(file)).ok().filter(|_| file.starts_with('/'));
        let inside = real.as_deref().and_then(|real| real.strip_prefix(workspace).ok());
        format!("{} {}", call.name, inside.unwrap_or(Path::new(file)).display())
    };
    call.command.clone().or(call.file.as_ref().map(of_file)).unwrap_or(call.name.clone())
}

/// Only a file of JSON lines is taken, and none through a link, so an event cannot name a login.
pub(super) fn open(task: &Task, path: &Path, earlier: Option<Held>) -> Option<Transcript> {
    path.extension().filter(|extension| *extension == "jsonl")?;
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let size = file.metadata().ok().filter(|stat| stat.is_file())?.len();
    if size > MAX_TRANSCRIPT_BYTES as u64 {
        task.warn(format!("{path:?} is past the limit of {} MiB", MAX_TRANSCRIPT_BYTES >> 20));
        return None;
    }
    Some(Transcript { file: Arc::new(file), path: path.into(), size, earlier })
}

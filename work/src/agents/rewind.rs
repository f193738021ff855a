//! Files and conversation as they were at a step.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};
use sbx_store::history::{Context, Held, Workspace};
use sbx_store::objects::{Commit, CommitId};
use sbx_store::{IoContext, Result, Store, Task};
use serde_json::Value;

use super::checkpoint::{
    self, AGENT_KEY, CALL_KEY, CONVERSATION_KEY, INPUT_KEY, SUBDIR_KEY, TOOL_KEY, TRANSCRIPT_KEY,
    TURN_KEY, WORKSPACE_KEY,
};
use super::event::parse_json;
use super::memory::Memory;
use super::transcript::{self, Call};
use super::{Agent, Homes, replace_file, shell_line};
use crate::driver::{NewWorkspace, Request};
use crate::verbs::{self, ForkOptions, LogQuery, RollbackOptions};

/// How far back from another kind of commit an agent's step is looked for.
const MAX_DISTANCE: usize = 1000;

pub struct Rewound {
    pub workspace: Workspace,
    pub saved: Option<CommitId>,
    /// Or why there is none.
    pub conversation: Result<Conversation, String>,
}

pub struct Conversation {
    pub id: String,
    pub path: PathBuf,
    /// A shell command.
    pub resume: String,
}

/// A conversation up to a step.
struct Cut {
    agent: Agent,
    /// With its details.
    step: Commit,
    records: Vec<Value>,
}

fn value<'a>(commit: &'a Commit, key: &str) -> &'a str {
    commit.metadata.get(key).map_or("", String::as_str)
}

pub fn rewind(
    request: &Request,
    context: &Context,
    revision: &str,
    fork: Option<&Path>,
    homes: &Homes,
) -> Result<Rewound> {
    let Request { store, task, .. } = *request;
    let resolved = store.resolve(task, context, revision)?;
    let cut = cut(store, task, &resolved.repo, resolved.id)?;
    let id = resolved.id.to_string();
    let (workspace, saved) = match fork {
        Some(dir) => {
            let name = dir.file_name().unwrap_or_default().to_string_lossy();
            let branch = Some(name.replace(char::is_whitespace, "-"));
            let new = NewWorkspace { dir: Some(dir.into()), branch, is_new_branch: true };
            (
                verbs::fork(request, context, &id, vec![new], ForkOptions::default())?
                    .workspaces
                    .pop(),
                None,
            )
        }
        None => {
            context.workspace()?;
            let revision = if revision.is_empty() { "" } else { &id };
            let switched = verbs::rollback(request, context, revision, RollbackOptions::default())?;
            (switched.workspace, switched.saved)
        }
    };
    let workspace = workspace.map_or_else(|| context.workspace().cloned(), Ok)?;
    // The files are back, so a failure from here on is reported beside that.
    let conversation =
        cut.and_then(|cut| cut.start(store, &workspace, homes).map_err(|error| error.to_string()));
    Ok(Rewound { workspace, saved, conversation })
}

fn nearest_step(store: &Store, mut id: CommitId) -> Result<Option<(CommitId, Agent)>> {
    for _ in 0..MAX_DISTANCE {
        let commit = store.read_commit(id)?;
        if let Ok(agent) = value(&commit, AGENT_KEY).parse() {
            return Ok(Some((id, agent)));
        }
        let Some(parent) = commit.parents.first() else { break };
        id = *parent;
    }
    Ok(None)
}

fn cut(store: &Store, task: &Task, repo: &str, id: CommitId) -> Result<Result<Cut, String>> {
    let (id, agent) = match nearest_step(store, id)? {
        None => return Ok(Err("no agent's step leads up to this commit".into())),
        Some((_, Agent::Cursor)) => return Ok(Err("Cursor's conversations cannot be cut".into())),
        Some(found) => found,
    };
    let held = store.contents(id)?.map(|_| store.hold(id)).transpose()?;
    let stored = held.as_ref().map_or(Ok(None), |held| store.transcript_of(held))?;
    let Some((held, stored)) = held.zip(stored) else {
        return Ok(Err("the step has no transcript: none was given, or it was dropped".into()));
    };
    let output = String::from_utf8_lossy(&store.output_of(&held)?.unwrap_or_default()).into_owned();
    let step = store.fetch_details(&held)?;
    let (tool, input) = (value(&step, TOOL_KEY), value(&step, INPUT_KEY));
    let call = Call { id: value(&step, CALL_KEY), tool, input, output: &output };
    let through = |later: Option<Vec<u8>>| {
        let later = later.filter(|later| later.starts_with(&stored))?;
        transcript::through(agent, &later, stored.len(), &call)
    };
    let mut found = None;
    if !tool.is_empty() {
        found = through(present_transcript(task, &step));
        if found.is_none() {
            found = through(newest_transcript(store, task, repo, &held)?);
        }
    }
    let records = match found {
        Some(records) => records,
        None => {
            let mut records = transcript::whole(&stored);
            if !tool.is_empty() {
                match transcript::result(agent, &records, &call, &uuid()?) {
                    Some(result) => records.push(result),
                    None => task.warn("the transcript lacks this call, and ends before it"),
                }
            }
            records
        }
    };
    if !transcript::has_answer(&records) {
        return Ok(Err("the conversation had not begun; start a new one".into()));
    }
    Ok(Ok(Cut { agent, step, records }))
}

fn present_transcript(task: &Task, step: &Commit) -> Option<Vec<u8>> {
    let present = checkpoint::open(task, Path::new(value(step, TRANSCRIPT_KEY)), None)?;
    let mut bytes = vec![0; present.size as usize];
    present.file.read_exact_at(&mut bytes, 0).ok().map(|()| bytes)
}

/// That of the last commit of the step's conversation.
fn newest_transcript(
    store: &Store,
    task: &Task,
    repo: &str,
    step: &Held,
) -> Result<Option<Vec<u8>>> {
    let query = LogQuery {
        abandoned: true,
        labels: [(CONVERSATION_KEY.into(), value(step, CONVERSATION_KEY).into())].into(),
        since: Some(step.time),
        ..LogQuery::default()
    };
    let newest = verbs::log(store, task, &Context::of_branch(repo, ""), &query)?.next_commit()?;
    let newest = newest.map_or(Ok(None), |(id, _)| store.contents(id))?;
    newest.map_or(Ok(None), |newest| store.transcript_of(&newest))
}

fn uuid() -> Result<String> {
    let mut bytes = [0u8; 16];
    getrandom(&mut bytes[..], GetRandomFlags::empty()).context("draw", "random bytes")?;
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-"))
}

impl Cut {
    /// Writes it where this user's agent finds it. No path is taken from the commit for that.
    fn start(
        mut self,
        store: &Store,
        workspace: &Workspace,
        homes: &Homes,
    ) -> Result<Conversation> {
        let (id, home, now) = (uuid()?, homes.of(self.agent)?, jiff::Timestamp::now());
        let subdir = sbx_store::content::path::normalize(value(&self.step, SUBDIR_KEY).as_bytes())?;
        // Claude Code reports where its shell stands, and files a conversation by where it began.
        let begun =
            self.records.iter().find_map(|record| record["cwd"].as_str().map(PathBuf::from));
        let begun = begun.and_then(|dir| {
            Some(dir.strip_prefix(value(&self.step, WORKSPACE_KEY)).ok()?.to_path_buf())
        });
        let dir = workspace.dir.join(begun.unwrap_or_else(|| subdir.to_string().into()));
        let dir = PathBuf::from_iter(dir.components()).to_string_lossy().into_owned();
        let (path, words) = match self.agent {
            Agent::Codex => {
                let name = now.strftime("sessions/%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S");
                (
                    home.join(format!("{name}-{id}.jsonl")),
                    ["codex", "resume", &id].map(String::from),
                )
            }
            Agent::Gemini => {
                let name = format!("session-{}-{}.jsonl", now.strftime("%Y-%m-%dT%H-%M"), &id[..8]);
                let projects =
                    parse_json(&fs::read(home.join("projects.json")).unwrap_or_default());
                match projects.unwrap_or_default()["projects"][&dir].as_str() {
                    Some(project) => (
                        home.join("tmp").join(project).join("chats").join(name),
                        ["gemini", "--resume", &id].map(String::from),
                    ),
                    // It has never run there, and chooses the name of the folder itself.
                    None => {
                        let path = home.join("rewinds").join(name);
                        let words =
                            ["gemini", "--session-file", &path.to_string_lossy()].map(String::from);
                        (path, words)
                    }
                }
            }
            Agent::Claude | Agent::Cursor => {
                let project = dir.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
                let path = home.join("projects").join(project).join(format!("{id}.jsonl"));
                (path, ["claude", "--resume", &id].map(String::from))
            }
        };
        let (new_dir, mut text) = (workspace.dir.to_string_lossy(), String::new());
        let dirs = (value(&self.step, WORKSPACE_KEY), &*new_dir);
        for record in &mut self.records {
            transcript::transplant(record, (value(&self.step, CONVERSATION_KEY), &id), dirs);
            text += &format!("{record}\n");
        }
        replace_file(&path, text.as_bytes(), true)?;
        Memory::at_turn(value(&self.step, TURN_KEY).parse().unwrap_or_default())
            .save(store, &id)?;
        let (enter, resume) =
            (shell_line(["cd", &dir]), shell_line(words.iter().map(String::as_str)));
        Ok(Conversation { id, path, resume: format!("{enter} && {resume}") })
    }
}

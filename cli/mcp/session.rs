//! The tools, as calls that cannot leave one repo.

mod forks;

use std::path::PathBuf;

use sbx_proto::{self as proto, Change, DiffDetail, Scope};
use sbx_server::{Client, Error};
use serde_json::{Value, json};

use super::arguments::{self, Ending, Side};
use super::bounded::{Ends, MAX_BYTES, MAX_ITEMS};
use crate::failure::{Failure, Result};

const MAX_COMMITS: u32 = 100;

pub struct Session {
    client: Client,
    /// It names the repo.
    scope: Scope,
    /// Without it, forks are branches only.
    forks: Option<PathBuf>,
}

fn text(bytes: &[u8]) -> Value {
    String::from_utf8_lossy(bytes).into()
}

/// `MERGE_OUTCOME_UP_TO_DATE` as `up_to_date`.
fn variant(name: &str) -> String {
    name.splitn(3, '_').last().unwrap_or(name).to_lowercase()
}

fn change(change: &Change) -> Value {
    json!({ "path": text(&change.path), "kind": variant(change.kind().as_str_name()) })
}

fn changes(all: &[Change]) -> Value {
    all.iter().filter(|change| !change.generated).take(MAX_ITEMS + 1).map(change).collect()
}

fn paths(typed: Vec<String>) -> Vec<Vec<u8>> {
    typed.into_iter().map(String::into_bytes).collect()
}

impl Session {
    pub fn new(client: Client, scope: Scope, forks: Option<PathBuf>) -> Self {
        Self { client, scope, forks }
    }

    /// Commit ids reach across a store's repos, so each revision is looked at first.
    fn revision(&self, scope: &Option<Scope>, rev: Option<String>) -> Result<String> {
        let Some(rev) = rev.filter(|rev| !rev.is_empty()) else {
            return Ok(String::new());
        };
        let resolved =
            self.client.call(proto::ResolveRequest { scope: scope.clone(), rev: rev.clone() })?;
        if resolved.repo != self.scope.repo {
            return Err(Error::not_found(format!("no revision {rev:?}")).into());
        }
        Ok(rev)
    }

    pub fn status(&self, arguments: arguments::Place) -> Result<Value> {
        let request = proto::StatusRequest {
            scope: self.scope(arguments.fork)?,
            max_changes: MAX_ITEMS as u32 + 1,
        };
        let reply = self.client.call(request)?;
        let workspace = reply.workspace.unwrap_or_default();
        let conflicts = reply
            .conflicts
            .iter()
            .map(|conflict| json!({ "path": text(&conflict.path), "kind": conflict.kind }));
        Ok(json!({
            "repo": workspace.repo,
            "dir": text(&workspace.dir),
            "branch": workspace.branch,
            "head": workspace.head,
            "clean": reply.clean,
            "changes": changes(&reply.changes),
            "generated": reply.generated_count,
            "merging": reply.merging,
            "conflicts": conflicts.collect::<Value>(),
            "warnings": reply.warnings,
        }))
    }

    pub fn commit(&self, arguments: arguments::Commit) -> Result<Value> {
        let reply = self.client.call(proto::CommitRequest {
            scope: self.scope(arguments.fork)?,
            message: arguments.message,
            metadata: arguments.metadata.into_text(),
            ..Default::default()
        })?;
        Ok(
            json!({ "id": reply.id, "branch": reply.branch, "created": reply.created, "warnings": reply.warnings }),
        )
    }

    pub fn exec(&self, arguments: arguments::Exec) -> Result<Value> {
        let arguments::Exec { fork, command, input, workdir, timeout, rollback_on_failure } =
            arguments;
        let program = proto::Program {
            command: ["/bin/sh", "-c", &command].map(Vec::from).into(),
            workdir: workdir.into(),
            timeout: timeout.unwrap_or("10m".into()),
            ..Default::default()
        };
        let request = proto::ExecRequest {
            scope: self.scope(fork)?,
            program: Some(program),
            input: input.into(),
            no_commit: false,
            step: Some(proto::Step { message: command, rollback_on_failure, ..Default::default() }),
        };
        let (mut streams, mut warnings) = (<[Ends; 2]>::default(), Vec::new());
        let mut last = proto::ExecReply::default();
        self.client.stream(request, |mut reply| {
            reply
                .output
                .iter()
                .for_each(|piece| streams[piece.is_stderr as usize].push(&piece.data));
            warnings.append(&mut reply.warnings);
            last = reply;
            Ok::<_, Error>(())
        })?;
        let (exit, [stdout, stderr]) =
            (last.exit.unwrap_or_default(), streams.map(Ends::into_text));
        Ok(json!({
            "exit_code": exit.code,
            "timed_out": exit.timed_out,
            "stdout": stdout,
            "stderr": stderr,
            "id": last.commit,
            "rolled_back_to": last.rolled_back_to,
            "warnings": warnings,
        }))
    }

    pub fn log(&self, arguments: arguments::Log) -> Result<Value> {
        let scope = self.scope(arguments.fork)?;
        let mut request = proto::LogRequest {
            rev: self.revision(&scope, arguments.rev)?,
            scope,
            r#where: arguments.r#where.into_text(),
            paths: paths(arguments.paths),
            page_size: arguments.limit.unwrap_or(20).clamp(1, MAX_COMMITS),
            page_token: arguments.page_token.unwrap_or_default(),
            ..Default::default()
        };
        // A shorter page, unlike a page cut short, ends where the next one starts.
        loop {
            let reply = self.client.call(request.clone())?;
            let commits = reply.commits.into_iter().map(|mut commit| {
                commit.metadata.extend(commit.annotations);
                json!({
                    "id": commit.id,
                    "parents": commit.parents,
                    "time": commit.time,
                    "author": commit.author,
                    "message": commit.message,
                    "metadata": commit.metadata,
                    "branches": commit.branches,
                })
            });
            let page = json!({ "commits": commits.collect::<Value>(), "next_page_token": reply.next_page_token });
            if request.page_size == 1 || page.to_string().len() <= MAX_BYTES {
                return Ok(page);
            }
            request.page_size /= 2;
        }
    }

    pub fn diff(&self, arguments: arguments::Diff) -> Result<Value> {
        let scope = self.scope(arguments.fork)?;
        let request = proto::DiffRequest {
            old: self.revision(&scope, arguments.old)?,
            new: self.revision(&scope, arguments.new)?,
            scope,
            paths: paths(arguments.paths),
            detail: if arguments.names_only { DiffDetail::Names } else { DiffDetail::Patch }.into(),
            skip_generated: true,
            ..Default::default()
        };
        let (mut listed, mut patch, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        let mut generated = 0;
        let streamed = self.client.stream(request, |mut reply| {
            generated += reply.changes.extract_if(.., |change| change.generated).count();
            warnings.extend(reply.warnings);
            listed.extend(reply.changes.iter().map(change));
            for piece in [&reply.patch_start]
                .into_iter()
                .chain(reply.changes.iter().map(|change| &change.patch))
            {
                patch.extend(piece.iter().take((MAX_BYTES + 1).saturating_sub(patch.len())));
            }
            // One more than fits is enough to show that something is left out.
            if listed.len() > MAX_ITEMS { Err(Failure::Exit(0)) } else { Ok(()) }
        });
        match streamed {
            Ok(()) | Err(Failure::Exit(_)) => Ok(
                json!({ "changes": listed, "generated": generated, "patch": text(&patch), "warnings": warnings }),
            ),
            Err(failure) => Err(failure),
        }
    }

    pub fn merge(&self, arguments: arguments::Merge) -> Result<Value> {
        let scope = self.scope(arguments.fork)?;
        let everything = |side| Vec::from_iter((arguments.prefer == Some(side)).then(String::new));
        let options = Some(proto::MergeOptions {
            message: arguments.message.unwrap_or_default(),
            ours: everything(Side::Ours),
            theirs: everything(Side::Theirs),
            kill: arguments.kill,
            ..Default::default()
        });
        let (rev, paths, dry_run) =
            (self.revision(&scope, arguments.rev)?, paths(arguments.paths), arguments.dry_run);
        let left_behind = self.has_unsaved_work(&rev).is_ok_and(|has| has).then(|| {
            format!("{rev} has unsaved work, which is not merged: commit there, and merge again")
        });
        let mut reply = match arguments.action {
            None => self.client.call(proto::MergeRequest {
                scope,
                rev,
                options,
                paths,
                dry_run,
                no_fast_forward: false,
            })?,
            Some(_) if !rev.is_empty() || !paths.is_empty() || dry_run => {
                return Err(Failure::usage(
                    "an action takes no rev, paths or dry_run",
                    "leave out one or the other",
                ));
            }
            Some(Ending::Continue) => {
                self.client.call(proto::ContinueMergeRequest { scope, options })?
            }
            Some(Ending::Abort) => {
                self.client.call(proto::AbortMergeRequest { scope, kill: arguments.kill })?
            }
        };
        reply.warnings.extend(left_behind);
        let conflicts = reply.conflicts.iter().map(|conflict| {
            let [ours, theirs] = [&conflict.ours, &conflict.theirs].map(|side| side.as_ref().map(|entry| text(&entry.path)));
            json!({ "path": text(&conflict.path), "kind": conflict.kind, "ours": ours, "theirs": theirs })
        });
        Ok(json!({
            "outcome": variant(reply.outcome().as_str_name()),
            "id": reply.id,
            "conflicts": conflicts.collect::<Value>(),
            "changes": changes(&reply.changes),
            "generated": reply.generated_count,
            "notes": reply.notes,
            "saved": reply.saved,
            "warnings": reply.warnings,
        }))
    }

    pub fn rollback(&self, arguments: arguments::Rollback) -> Result<Value> {
        let scope = self.scope(arguments.fork)?;
        let rev = self.revision(&scope, arguments.rev)?;
        let reply = self.client.call(proto::RollbackRequest {
            scope,
            rev,
            dry_run: arguments.dry_run,
            kill: arguments.kill,
            ..Default::default()
        })?;
        let mut result = json!({ "id": reply.id, "previous": reply.previous, "saved": reply.saved, "warnings": reply.warnings });
        if arguments.dry_run {
            result["changes"] = changes(&reply.changes);
        }
        Ok(result)
    }

    pub fn undo(&self, arguments: arguments::Undo) -> Result<Value> {
        let reply = self.client.call(proto::UndoRequest {
            scope: self.scope(arguments.fork)?,
            kill: arguments.kill,
            ..Default::default()
        })?;
        let undone = reply.undone.unwrap_or_default();
        Ok(json!({
            "undone": format!("{} {}", undone.kind, undone.description),
            "head": reply.head,
            "saved": reply.saved,
            "warnings": reply.warnings,
        }))
    }
}

//! The calls that the web view may make. Each is one of the service's, with its reply as JSON.

use sbx_proto::json::unescape;
use sbx_proto::*;
use serde::{Deserialize, Serialize};

use crate::{Client, Error, Result, Unary};

/// A page shows no more than these. The command line gives the rest.
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_PATCH_BYTES: usize = 256 << 10;
const MAX_DIFF_BYTES: usize = 2 << 20;
const MAX_CHANGES: usize = 500;

/// Each call takes those that it needs. Paths are escaped as in replies.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Params {
    repo: String,
    branch: String,
    dir: String,
    rev: String,
    old: String,
    path: String,
    name: String,
    to: String,
    grep: String,
    failed: bool,
    dry_run: bool,
    count: u32,
    page: String,
}

#[derive(Default, Serialize)]
struct Diff {
    changes: Vec<Change>,
    generated_count: u64,
    truncated: bool,
}

fn json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::failed)
}

fn unary(client: &Client, request: impl Unary) -> Result<Vec<u8>> {
    json(&client.call(request)?)
}

pub(super) fn call(client: &Client, name: &str, body: &[u8]) -> Result<Vec<u8>> {
    let params: Params = serde_json::from_slice(body).map_err(Error::invalid)?;
    let Params {
        repo,
        branch,
        rev,
        old,
        grep,
        failed,
        dry_run,
        count: page_size,
        page: page_token,
        ..
    } = params;
    let (dir, path) = (unescape(&params.dir), unescape(&params.path));
    let scope = Some(Scope { repo: repo.clone(), branch, dir: dir.clone(), ..Scope::default() });
    let tag = RefKind::Tag.into();
    match name {
        "repos" => unary(client, ListReposRequest { page_size, page_token }),
        "workspaces" => unary(client, ListWorkspacesRequest { repo, page_size, page_token }),
        "sandboxes" => unary(client, ListVmsRequest { repo, page_size, page_token }),
        "branches" => {
            unary(client, ListRefsRequest { scope, page_size, page_token, ..Default::default() })
        }
        "operations" => unary(client, ListOperationsRequest { scope, page_size, page_token }),
        "timeline" => unary(
            client,
            TimelineRequest { scope, grep, failed, page_size, page_token, ..Default::default() },
        ),
        "log" => unary(client, LogRequest { scope, rev, page_size, ..Default::default() }),
        "output" => unary(client, ReadOutputRequest { scope, rev }),
        "files" => unary(
            client,
            ListFilesRequest { scope, rev, path, page_size, page_token, ..Default::default() },
        ),
        "growth" => unary(client, GrowthRequest { scope }),
        "usage" => unary(client, DiskUsageRequest { repo }),
        "file" => {
            let length = Some(MAX_FILE_BYTES);
            let mut whole = ReadFileReply::default();
            client.stream(
                ReadFileRequest { scope, rev, path, length, ..Default::default() },
                |part| {
                    whole.size = part.size;
                    whole.data.extend(part.data);
                    Ok::<_, Error>(())
                },
            )?;
            json(&whole)
        }
        "diff" => {
            let (against_parent, detail) = (old.is_empty(), DiffDetail::Patch.into());
            let request = DiffRequest {
                scope,
                old,
                new: rev,
                against_parent,
                detail,
                skip_generated: true,
                ..Default::default()
            };
            json(&diff(client, request)?)
        }
        "tag" => unary(
            client,
            CreateRefRequest { scope, kind: tag, name: params.name, rev, force: false },
        ),
        "untag" => unary(client, DeleteRefRequest { scope, kind: tag, name: params.name }),
        "fork" => unary(
            client,
            ForkRequest { scope, rev, count: 1, to: unescape(&params.to), ..Default::default() },
        ),
        "unfork" => unary(
            client,
            RemoveWorkspaceRequest { dir, delete: true, with_branch: true, ..Default::default() },
        ),
        "rollback" => {
            let max_changes = MAX_CHANGES as u32;
            unary(
                client,
                RollbackRequest {
                    scope,
                    rev,
                    expect: old,
                    dry_run,
                    max_changes,
                    ..Default::default()
                },
            )
        }
        "undo" => unary(client, UndoRequest { scope, operation: params.name, kill: false }),
        _ => Err(Error::not_found(format!("no call {name:?}"))),
    }
}

fn diff(client: &Client, request: DiffRequest) -> Result<Diff> {
    let (mut diff, mut bytes) = (Diff::default(), 0);
    let streamed = client.stream(request, |part| {
        for mut change in part.changes {
            if change.generated {
                diff.generated_count += 1;
                continue;
            } else if diff.changes.len() == MAX_CHANGES {
                diff.truncated = true;
                return Err(Error::failed("there is enough to show"));
            }
            if change.patch.len() > MAX_PATCH_BYTES || bytes > MAX_DIFF_BYTES {
                change.patch = Vec::new();
            }
            bytes += change.patch.len();
            diff.changes.push(change);
        }
        Ok(())
    });
    if diff.truncated { Ok(diff) } else { streamed.map(|()| diff) }
}

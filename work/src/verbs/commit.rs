//! Making a commit, and moving a branch to it.

use std::collections::BTreeMap;
use std::time::Duration;

use sbx_store::history::{
    Answered, Attachments, Context, HEADS, Head, REQUESTS, RefKind, Role, Workspace,
    WorkspaceError, check_ref_name, check_repo_name, check_text, ref_key,
};
use sbx_store::objects::{CommitId, Timestamp};
use sbx_store::storage::{Added, Lookup, Transaction, key};
use sbx_store::{Error, ErrorKind, Fault, Result, Store, Task, parallel};

use super::undo::push_undo;
use crate::audit;
use crate::capture::{Capture, Description, Goal, Ingest};
use crate::driver::{Purpose, Request, interruption};
use crate::host::Owners;

const MAX_REQUEST_ID_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct RequestId {
    pub id: String,
    /// The same for the same request, and different for any other.
    pub fingerprint: String,
}

#[derive(Debug, thiserror::Error)]
#[error("request id {0:?} was already used for a different request")]
struct RequestReused(String);

impl Fault for RequestReused {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some("repeat the first request exactly, or use a new id".into())
    }
}

#[derive(Clone, Debug, Default)]
pub struct CommitOptions {
    pub message: String,
    /// The task's actor by default.
    pub author: Option<String>,
    pub metadata: BTreeMap<String, String>,
    /// The present by default.
    pub time: Option<Timestamp>,
    /// Make this branch from the present parent, and commit to it.
    pub new_branch: Option<String>,
    /// The parent of a new branch's first commit, outside a workspace.
    pub parent: Option<CommitId>,
    /// Where the branch must be; `Some(None)` for absent.
    pub expect: Option<Option<CommitId>>,
    pub request: Option<RequestId>,
    pub attachments: Attachments,
    pub allow_empty: bool,
    /// Metadata is no reason for a commit.
    pub only_if_changed: bool,
    pub allow_changing: bool,
    pub owners: Owners,
    /// A second parent. It ends the workspace's merge, if one is in progress.
    pub merged: Option<CommitId>,
    /// Move the workspace's `HEAD` alone, which then follows no branch.
    pub detach: bool,
    /// The command for the operation log; `commit` by default.
    pub command: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    pub id: CommitId,
    pub branch: Option<String>,
    /// False when nothing had changed, and `id` is the parent.
    pub created: bool,
    /// This is the answer that an earlier request with the same id got.
    pub replayed: bool,
    pub added: Added,
    /// For how long programs stood still for it.
    pub pause: Duration,
}

/// Where a commit goes.
struct Destination {
    branch: Option<String>,
    /// Where that branch is now.
    tip: Option<CommitId>,
    parent: Option<CommitId>,
}

struct Committing<'a> {
    store: &'a Store,
    task: &'a Task,
    context: &'a Context,
    repo: &'a str,
    workspace: Option<&'a Workspace>,
    options: &'a CommitOptions,
}

/// Commits the context's workspace.
pub fn commit_workspace(
    request: &Request,
    context: &Context,
    options: &CommitOptions,
) -> Result<Committed> {
    let Request { store, task, .. } = *request;
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    request.with_copy(&workspace, Purpose::Commit, |copy| {
        commit_locked(store, task, context, Some(&workspace), options, copy)
    })
}

/// Commits any source to the context's branch, and moves no workspace.
pub fn commit_to_branch(
    store: &Store,
    task: &Task,
    context: &Context,
    options: &CommitOptions,
    source: &mut dyn Capture,
) -> Result<Committed> {
    let context = Context::of_branch(context.repo()?, &context.branch);
    commit_locked(store, task, &context, None, options, source)
}

/// For a caller that holds `workspace`'s lock.
pub fn commit_locked(
    store: &Store,
    task: &Task,
    context: &Context,
    workspace: Option<&Workspace>,
    options: &CommitOptions,
    source: &mut dyn Capture,
) -> Result<Committed> {
    let committing = Committing { store, task, context, repo: context.repo()?, workspace, options };
    parallel::run(|| committing.run(source))
}

/// Stores `source` as a commit that lies off every branch, and moves nothing.
pub fn commit_aside(
    store: &Store,
    task: &Task,
    context: &Context,
    parent: Option<CommitId>,
    role: Role,
    message: &str,
    source: &mut dyn Capture,
) -> Result<CommitId> {
    let repo = context.repo()?;
    parallel::run(|| {
        let ingest = Ingest::new(store, task, false)?;
        let captured = source.capture(&ingest.writer, &ingest.goal(parent, Goal::default())?)?;
        ingest.set_aside(context.intent("save", message), repo, &captured, parent, role, source)
    })
}

impl Committing<'_> {
    fn run(&self, source: &mut dyn Capture) -> Result<Committed> {
        let Self { store, task, repo, options, .. } = *self;
        let description = Description {
            message: &options.message,
            author: options.author.as_deref(),
            metadata: &options.metadata,
            time: options.time,
        };
        description.check()?;
        check_repo_name(repo)?;
        let mut ingest = Ingest::new(store, task, false)?;
        // In this order, a twin that lands between the two is a replay and not a moved branch.
        let first = self.destination();
        if let Some(answer) = self.earlier_answer(store.records())? {
            return store.records().sync().map(|()| answer);
        }
        let first = first?;
        let goal = Goal {
            parent_is_named: matches!(options.expect, Some(Some(_)))
                || options.parent.is_some()
                || self.workspace.is_some(),
            allow_changing: options.allow_changing,
            owners: options.owners.clone(),
            ..Goal::default()
        };
        let goal = ingest.goal(first.parent, goal)?;
        let captured = source.capture(&ingest.writer, &goal)?;

        // Only this last step is serial. A commit is a whole tree, so with no expectation it can
        // follow whatever the branch has moved to meanwhile.
        let branch_key =
            ref_key(repo, RefKind::Branch, first.branch.as_deref().unwrap_or_default());
        let guard = store.locks.take(task, branch_key)?;
        if let Some(answer) = self.earlier_answer(store.records())? {
            return Ok(answer);
        }
        let to = self.destination()?;
        let wanted = options.allow_empty
            || options.merged.is_some()
            || !(options.metadata.is_empty() || options.only_if_changed);
        let parent = to.parent.filter(|_| !wanted).map(|id| store.hold(id)).transpose()?;
        let written = if parent.is_some_and(|parent| {
            parent.tree == captured.tree && parent.machine == captured.machine
        }) {
            // Anything new here is a layer's own directories, or data that heals the parent.
            ingest.writer.flush().map(|_| None)?
        } else {
            ingest.attachments = options.attachments.write(store, &ingest.writer)?;
            Some(ingest.write_commit(
                &captured,
                to.parent.into_iter().chain(options.merged).collect(),
                description,
            )?)
        };
        let committed = Committed {
            id: written.map(|written| written.id).or(to.parent).ok_or(WorkspaceError::NoCommit)?,
            branch: to.branch.clone(),
            created: written.is_some(),
            replayed: false,
            pause: captured.pause,
            added: written.map(|written| written.added).unwrap_or_default(),
        };
        let summary: String =
            options.message.lines().next().unwrap_or_default().chars().take(100).collect();
        let intent = self.context.intent(options.command.unwrap_or("commit"), summary);
        let room = store.check_quota(task, repo, [committed.id])?;
        let committed = store.records().transact(task, intent, |transaction| {
            if let Some(answer) = self.earlier_answer(transaction)? {
                return Ok(answer);
            }
            if let Some(written) = written {
                to.parent
                    .into_iter()
                    .chain(options.merged)
                    .try_for_each(|parent| store.adopt(transaction, repo, parent))?;
                written.enrol(transaction, repo, Role::Normal)?;
                store.admit(transaction, repo)?;
            }
            self.log(transaction, &to, &committed)?;
            source.record(transaction, repo, committed.id).map(|()| committed)
        })?;
        drop((room, guard));
        if !committed.replayed {
            source.stored(committed.id);
            audit::summarize_history(store, task, committed.id);
        }
        Ok(committed)
    }

    fn log(
        &self,
        transaction: &mut Transaction,
        to: &Destination,
        committed: &Committed,
    ) -> Result<()> {
        let Committed { id, created, .. } = *committed;
        if let Some(branch) = &to.branch {
            Store::expect_tip(transaction, self.repo, branch, to.tip)?;
            self.store.set_ref(transaction, self.repo, RefKind::Branch, branch, id)?;
        }
        if let Some(workspace) = self.workspace {
            transaction.set(
                &HEADS,
                &workspace.key(),
                &Head { branch: to.branch.clone(), commit: Some(id), merging: None },
            )?;
        }
        push_undo(transaction)?;
        let Some(request) = &self.options.request else { return Ok(()) };
        let answered = Answered {
            fingerprint: request.fingerprint.clone(),
            time: transaction.time,
            id,
            branch: to.branch.clone(),
            created,
        };
        transaction.set(&REQUESTS, &key(&[self.repo.as_bytes(), request.id.as_bytes()]), &answered)
    }

    fn earlier_answer(&self, records: &impl Lookup) -> Result<Option<Committed>> {
        let Some(request) = &self.options.request else { return Ok(None) };
        check_text("a request id", &request.id, MAX_REQUEST_ID_BYTES)?;
        let oldest = Timestamp::now().minus(self.store.undo_window(self.repo)?);
        let answered =
            records.get(&REQUESTS, &key(&[self.repo.as_bytes(), request.id.as_bytes()]))?;
        let Some(Answered { fingerprint, id, branch, created, .. }) =
            answered.filter(|answered| answered.time >= oldest)
        else {
            return Ok(None);
        };
        if fingerprint != request.fingerprint {
            return Err(RequestReused(request.id.clone()).into());
        }
        let added = Store::member(records, self.repo, id)?
            .filter(|_| created)
            .map(|member| member.added)
            .unwrap_or_default();
        Ok(Some(Committed { id, branch, created, replayed: true, added, pause: Duration::ZERO }))
    }

    fn destination(&self) -> Result<Destination> {
        let Self { store, repo, options, .. } = *self;
        let present = &self.context.branch;
        let present =
            self.workspace.and_then(|workspace| workspace.head.branch.as_ref()).unwrap_or(present);
        let tip = store.read_ref(repo, RefKind::Branch, present)?;
        let moved =
            |expected| Err(Error::BranchMoved { branch: present.clone(), expected, actual: tip });
        if let Some(expected) = options
            .expect
            .filter(|expected| *expected != tip && (tip.is_some() || *expected != options.parent))
        {
            return moved(expected);
        }
        let parent = match self.workspace {
            Some(workspace) if interruption::is_marked(store, workspace) => {
                return Err(WorkspaceError::Interrupted(workspace.dir.clone()).into());
            }
            Some(workspace) if workspace.head.merging.is_some() && options.merged.is_none() => {
                return Err(WorkspaceError::Merging.into());
            }
            Some(workspace) => workspace.head.commit,
            None => options.parent.or(tip),
        };
        if let Some(new) = &options.new_branch {
            check_ref_name(new)?;
            if store.read_ref(repo, RefKind::Branch, new)?.is_some() {
                return Err(Error::exists("branch", new));
            }
            return Ok(Destination { branch: Some(new.clone()), tip: None, parent });
        }
        check_ref_name(present)?;
        match self.workspace {
            Some(_) if options.detach => Ok(Destination { branch: None, tip: None, parent }),
            Some(workspace) if workspace.head.branch.is_none() => {
                Err(WorkspaceError::NoBranch.into())
            }
            _ if tip.is_some() && tip != parent => moved(parent),
            _ => Ok(Destination { branch: Some(present.clone()), tip, parent }),
        }
    }
}

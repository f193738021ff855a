//! A merge that has stopped at conflicts in a workspace.
//!
//! All of its state is one draft commit, which `Head::merging` names: the tree with markers, both
//! parents, the message, and a [`Pending`] in its metadata. So undo and gc need know nothing more.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::os::fd::AsFd;

use bstr::BString;
use sbx_store::content::{diff, dir, read};
use sbx_store::history::{Context, HEADS, Head, Held, Workspace, WorkspaceError};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Transaction, Writer};
use sbx_store::{Error, Result, Store, Task, parallel};
use serde::{Deserialize, Serialize};

use super::choices::Chooser;
use super::edit::{ReadBy, Rewrite, edit_workspace};
use super::graft::Grafter;
use super::plan::{Planner, Recipe};
use super::text::Markers;
use super::{Choices, Conflict, ConflictKind, MergeError, MergeOptions, Merged, Outcome, links};
use crate::capture::{Captured, Goal, Ingest};
use crate::driver::{Purpose, Request, WorkingCopy};
use crate::host::beneath;
use crate::verbs;
use crate::verbs::switch::Move;
use crate::verbs::{CommitOptions, Described, Switch};

/// Describes the operation that only prepares the commit of a continued merge.
pub const SETTLING: &str = "settling conflicts";

const METADATA_KEY: &str = "sbx.pending";
const MAX_CONFLICTS: usize = 10_000;
/// Both sides of the largest text that is merged, and its markers.
const MAX_MARKED_BYTES: usize = 3 * sbx_store::content::patch::MAX_TEXT_BYTES;

#[derive(Serialize, Deserialize)]
pub(super) struct Pending {
    is_revert: bool,
    /// Whether theirs becomes the second parent.
    is_whole: bool,
    recipe: Recipe,
    conflicts: Vec<Waiting>,
}

#[derive(Serialize, Deserialize)]
struct Waiting {
    path: BString,
    kind: ConflictKind,
    paths: Vec<BString>,
    lookalikes: Option<usize>,
}

/// A workspace's merge, for `status`.
pub struct Unfinished {
    /// The commit being merged or reverted.
    pub other: Option<CommitId>,
    /// Files that still hold markers, and the other conflicts until one of their paths changes.
    pub conflicts: Vec<(BString, ConflictKind)>,
}

impl Pending {
    pub fn new(
        is_revert: bool,
        is_whole: bool,
        recipe: Recipe,
        conflicts: &[Conflict],
    ) -> Result<Self> {
        if conflicts.len() > MAX_CONFLICTS {
            return Err(MergeError::TooManyConflicts {
                count: conflicts.len(),
                limit: MAX_CONFLICTS,
            }
            .into());
        }
        let waiting = |conflict: &Conflict| Waiting {
            path: conflict.path.clone(),
            kind: conflict.kind,
            paths: conflict.paths(),
            lookalikes: conflict.lookalikes,
        };
        Ok(Self { is_revert, is_whole, recipe, conflicts: conflicts.iter().map(waiting).collect() })
    }

    pub fn attach(&self, metadata: &mut BTreeMap<String, String>) -> Result<()> {
        let bytes = rmp_serde::to_vec(self).map_err(|error| Error::invalid("merge", "", error))?;
        metadata.insert(METADATA_KEY.into(), hex::encode(bytes));
        Ok(())
    }

    fn command(&self) -> &'static str {
        if self.is_revert { "revert" } else { "merge" }
    }
}

struct Draft {
    commit: Held,
    pending: Pending,
}

impl Draft {
    fn of(store: &Store, workspace: &Workspace) -> Result<Self> {
        let commit = store.hold(workspace.head.merging.ok_or(MergeError::NotMerging)?)?;
        let bytes = commit.metadata.get(METADATA_KEY).and_then(|text| hex::decode(text).ok());
        let pending = bytes.and_then(|bytes| rmp_serde::from_slice(&bytes).ok());
        let damaged =
            Error::DamagedObject { id: commit.id.0, reason: "it does not describe a merge" };
        Ok(Self { pending: pending.ok_or(damaged)?, commit })
    }

    /// The conflicts that nobody has seen to in `present`, whose files `read` gives.
    fn still_open(
        &self,
        writer: &Writer,
        present: &Captured,
        read: impl Fn(&[u8]) -> Result<Option<Vec<u8>>>,
    ) -> Result<Vec<&Waiting>> {
        let changes = diff::trees(writer, Some(&self.commit.tree), &present.tree, &[])?;
        let changed: HashSet<_> = changes.iter().map(|change| &change.path).collect();
        let markers = Markers::new(&self.pending.recipe.label);
        let mut open = Vec::new();
        for conflict in &self.pending.conflicts {
            let is_open = match conflict.lookalikes {
                Some(own) => {
                    read(&conflict.path)?.is_some_and(|text| markers.count_in(&text) > own)
                }
                None => !conflict.paths.iter().any(|path| changed.contains(path)),
            };
            open.extend(is_open.then_some(conflict));
        }
        Ok(open)
    }

    /// As the workspace holds it, without storing anything.
    fn look(
        &self,
        store: &Store,
        task: &Task,
        workspace: &Workspace,
        copy: &mut dyn WorkingCopy,
    ) -> Result<Vec<&Waiting>> {
        let ingest = Ingest::new(store, task, true)?;
        let goal =
            ingest.goal(Some(self.commit.id), Goal { allow_changing: true, ..Goal::default() })?;
        let present = parallel::run(|| copy.capture(&ingest.writer, &goal))?;
        let root = beneath::open_reachable(task, &workspace.dir)?;
        self.still_open(&ingest.writer, &present, |path| {
            let content =
                dir::lookup(&ingest.writer, &present.tree, path)?.and_then(|entry| entry.content());
            let mut text = Vec::new();
            let file = content.and_then(|_| beneath::open_path(root.as_fd(), path).ok());
            let read = file
                .and_then(|file| file.take(MAX_MARKED_BYTES as u64).read_to_end(&mut text).ok());
            Ok(read.map(|_| text))
        })
    }

    /// The workspace as the end of its merge: read against the draft, and free of markers.
    /// The `chosen` conflicts have just been settled, whether or not that changed their files.
    fn finish(
        &self,
        store: &Store,
        copy: &mut dyn WorkingCopy,
        writer: &Writer,
        goal: &Goal,
        chosen: &Choices,
    ) -> Result<Captured> {
        let commit = &self.commit;
        let goal = Goal {
            parent: Some(commit.clone()),
            reusable: store.is_reusable(commit)?,
            ..goal.clone()
        };
        let present = copy.capture(writer, &goal)?;
        // What is checked must be what is committed, and file data can be read only once flushed.
        writer.flush()?;
        let open = self.still_open(writer, &present, |path| {
            let content =
                dir::lookup(writer, &present.tree, path)?.and_then(|entry| entry.content());
            content.map_or(Ok(None), |content| read::to_vec(writer, content, MAX_MARKED_BYTES))
        })?;
        let (marked, untouched): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|open| open.lookalikes.is_some());
        if let Some(first) = marked.first() {
            return Err(
                MergeError::Markers { count: marked.len(), first: first.path.clone() }.into()
            );
        }
        for Waiting { path, kind, .. } in untouched {
            if !chosen.resolutions.contains_key(path) {
                writer.task().warn(format!(
                    "the {} conflict at {path:?} is committed as the merge left it",
                    kind.name()
                ));
            }
        }
        Ok(present)
    }
}

/// `None` when the context's workspace is not in a merge.
pub fn unfinished_merge(request: &Request, context: &Context) -> Result<Option<Unfinished>> {
    let Request { store, task, .. } = *request;
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    if workspace.head.merging.is_none() {
        return Ok(None);
    }
    let draft = Draft::of(store, &workspace)?;
    let open = request
        .with_copy(&workspace, Purpose::Diff, |copy| draft.look(store, task, &workspace, copy))?;
    let conflicts = open.into_iter().map(|open| (open.path.clone(), open.kind)).collect();
    Ok(Some(Unfinished { other: draft.commit.parents.get(1).copied(), conflicts }))
}

/// Commits the workspace as the end of its merge, after settling what `options` has a choice for.
pub fn continue_merge(
    request: &Request,
    context: &Context,
    options: &MergeOptions,
) -> Result<Merged> {
    let Request { store, task, .. } = *request;
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    let context = &Context::of_workspace(workspace.clone());
    let draft = &Draft::of(store, &workspace)?;
    let Draft { commit, pending } = draft;
    let ours = store.hold(workspace.head.commit.ok_or(WorkspaceError::NoCommit)?)?;
    let mut metadata = commit.metadata.clone();
    metadata.remove(METADATA_KEY);
    metadata.extend(options.metadata.clone());
    let commit_options = CommitOptions {
        message: if options.message.is_empty() { &commit.message } else { &options.message }
            .clone(),
        author: options.author.clone().or(Some(commit.author.clone())),
        metadata,
        expect: options.expect.map(Some),
        allow_empty: true,
        merged: pending.recipe.theirs.filter(|_| pending.is_whole),
        command: Some(pending.command()),
        ..CommitOptions::default()
    };
    let (committed, saved) = request.with_copy(&workspace, Purpose::Edit, |copy| {
        let (chosen, saved) = settle(store, task, &workspace, draft, ours.id, options, copy)?;
        let head = Head { merging: None, ..workspace.head.clone() };
        let mut source = ReadBy {
            copy,
            read: &|copy, writer, goal| draft.finish(store, copy, writer, goal, &chosen),
        };
        let workspace = Workspace { head, ..workspace.clone() };
        Ok((
            verbs::commit_locked(
                store,
                task,
                context,
                Some(&workspace),
                &commit_options,
                &mut source,
            )?,
            saved,
        ))
    })?;
    Ok(Merged {
        outcome: Outcome::Committed,
        id: Some(committed.id),
        branch: context.branch.clone(),
        ours: Some(ours.id),
        theirs: pending.recipe.theirs,
        bases: pending.recipe.bases.clone(),
        changes: Described::between(
            store.objects().as_ref(),
            Some(&ours.tree),
            &store.hold(committed.id)?.tree,
        )?,
        saved,
        ..Merged::default()
    })
}

/// Rewrites the files of open conflicts as `options` chooses: by the difference that the choices
/// make to the same merge. Returns them, and the safety commit.
fn settle(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    draft: &Draft,
    ours: CommitId,
    options: &MergeOptions,
    copy: &mut dyn WorkingCopy,
) -> Result<(Choices, Option<CommitId>)> {
    let (given, pending) = (&options.choices, &draft.pending);
    let mut chosen = Choices { resolutions: given.resolutions.clone(), ..Choices::default() };
    let known: HashSet<_> = pending.conflicts.iter().map(|conflict| &conflict.path).collect();
    if let Some(unused) = given.resolutions.keys().find(|path| !known.contains(path)) {
        return Err(MergeError::NotInConflict(unused.clone()).into());
    }
    if !given.preferences.is_empty() {
        let chooser = Chooser::new(given)?;
        for open in draft.look(store, task, workspace, copy)? {
            chosen
                .resolutions
                .extend(chooser.choose(&open.paths).map(|choice| (open.path.clone(), choice)));
        }
    }
    if chosen.resolutions.is_empty() {
        return Ok((chosen, None));
    }
    let intent = Context::of_workspace(workspace.clone()).intent(pending.command(), SETTLING);
    let edit = |writer: &Writer, present: &Captured| {
        let mut planner = Planner::new(store, writer);
        let before = planner.plan(ours, &pending.recipe, &Choices::default())?.merged.tree;
        let after = planner.plan(ours, &pending.recipe, &chosen)?.merged.tree;
        let mut grafter = Grafter::new(writer, &present.tree)?;
        grafter.replay(&before, &after)?;
        let tree = links::merge(writer, [&before, &present.tree, &after], grafter.finish()?)?;
        Ok(Captured { tree, ..present.clone() })
    };
    let rewrite = Rewrite { edit: &edit, source: &draft.commit, touch: options.touch, intent };
    let switched = edit_workspace(store, task, workspace, copy, rewrite)?;
    Ok((chosen, switched.and_then(|switched| switched.saved)))
}

/// Returns the workspace to `HEAD`. What it holds becomes a safety commit.
pub fn abort_merge(request: &Request, context: &Context) -> Result<Merged> {
    let Request { store, task, .. } = *request;
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    let ours = workspace.head.merging.and(workspace.head.commit).ok_or(MergeError::NotMerging)?;
    let head = Head { merging: None, ..workspace.head.clone() };
    let update = |transaction: &mut Transaction| transaction.set(&HEADS, &workspace.key(), &head);
    let intent = context.intent("merge", "--abort");
    let switched = request.with_copy(&workspace, Purpose::Edit, |copy| {
        let (target, how) = (store.hold(ours)?, Switch::default());
        verbs::switch(
            store,
            task,
            &workspace,
            copy,
            Move { target, how, intent, update: Some(&update) },
        )
    })?;
    Ok(Merged {
        outcome: Outcome::Aborted,
        id: Some(ours),
        branch: context.branch.clone(),
        ours: Some(ours),
        changes: switched.changes.into_iter().map(Described::from).collect(),
        saved: switched.saved,
        ..Merged::default()
    })
}

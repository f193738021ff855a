//! `merge` and `revert`, in a workspace or on a branch alone.

mod guest;

use std::collections::{BTreeMap, HashSet};

use bstr::BString;
use sbx_store::history::{
    Context, HEADS, Head, Held, RefKind, Role, Workspace, WorkspaceError, ref_key,
};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Transaction};
use sbx_store::{Error, Result, Store, Task, parallel};

use super::choices::Chooser;
use super::guest::has_guest;
use super::pending::Pending;
use super::plan::{Plan, Planner, Recipe};
use super::tree::Report;
use super::{Choices, Conflict, ConflictKind, MergeError, bases, rebuilt};
use crate::capture::{Description, Ingest, Written};
use crate::driver::{Purpose, Request, WorkingCopy};
use crate::verbs::switch::Move;
use crate::verbs::undo::push_undo;
use crate::verbs::{Described, Switch, Unsaved};
use crate::{builds, verbs};

#[derive(Clone, Debug, Default)]
pub struct MergeOptions {
    /// One is made up if it is empty.
    pub message: String,
    pub author: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub choices: Choices,
    /// From the root; none for everything. With any, the result has only one parent, so that a later
    /// merge still brings the rest.
    pub paths: Vec<BString>,
    pub dry_run: bool,
    /// Make a commit even where the branch could just move on. A message or metadata does too.
    pub no_fast_forward: bool,
    /// Set unsaved work aside as a safety commit rather than refuse.
    pub save: bool,
    /// Give rewritten files the present time.
    pub touch: bool,
    /// Where the branch must be.
    pub expect: Option<CommitId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// There was nothing to take.
    #[default]
    UpToDate,
    FastForward,
    Committed,
    /// Conflicts stopped it, and nothing was changed.
    Conflicted,
    /// The workspace now holds the conflicts.
    InProgress,
    Aborted,
}

#[derive(Clone, Debug, Default)]
pub struct Merged {
    pub outcome: Outcome,
    /// Where the branch is now; `None` with open conflicts, or for a commit that a dry run left unmade.
    pub id: Option<CommitId>,
    pub branch: String,
    pub ours: Option<CommitId>,
    pub theirs: Option<CommitId>,
    pub bases: Vec<CommitId>,
    pub conflicts: Vec<Conflict>,
    /// The conflicts that a choice settled.
    pub settled: Vec<Conflict>,
    /// What was done about git repositories and generated files.
    pub notes: Vec<String>,
    /// From ours to the result.
    pub changes: Vec<Described>,
    pub saved: Option<CommitId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Merge,
    /// Back to the parent with this number, from 1.
    Revert(usize),
}

/// One merge or revert, with its workspace and its branch locked.
struct Job<'a> {
    store: &'a Store,
    task: &'a Task,
    context: &'a Context,
    options: &'a MergeOptions,
    action: Action,
    /// The commit that the caller named, and how.
    other: CommitId,
    label: &'a str,
    /// Where the branch is.
    tip: Option<CommitId>,
}

/// The commit that a job ends at.
struct Target {
    commit: Held,
    written: Option<Written>,
    has_conflicts: bool,
}

/// Merges `revision` into the context's workspace, or with none into its branch.
pub fn merge(
    request: &Request,
    context: &Context,
    revision: &str,
    options: &MergeOptions,
) -> Result<Merged> {
    run_merge(request, context, revision, Action::Merge, options)
}

/// Commits the inverse of what `revision` changed since its parent number `parent`, from 1.
pub fn revert(
    request: &Request,
    context: &Context,
    revision: &str,
    parent: usize,
    options: &MergeOptions,
) -> Result<Merged> {
    run_merge(request, context, revision, Action::Revert(parent), options)
}

fn run_merge(
    request: &Request,
    context: &Context,
    revision: &str,
    action: Action,
    options: &MergeOptions,
) -> Result<Merged> {
    let Request { store, task, .. } = *request;
    let author = options.author.as_deref();
    Description { message: &options.message, author, metadata: &options.metadata, time: None }
        .check()?;
    Chooser::new(&options.choices)?;
    let locked =
        context.workspace.as_ref().map(|_| store.lock_workspace(task, context)).transpose()?;
    let workspace = locked.as_ref().map(|(_, workspace)| workspace);
    let context = &workspace.cloned().map_or_else(|| context.clone(), Context::of_workspace);
    let (repo, branch) = (context.repo()?, &context.branch);
    let _guard = store.locks.take(task, ref_key(repo, RefKind::Branch, branch))?;
    let other = store.resolve(task, context, revision)?.id;
    let ours = store.resolve(task, context, "")?.id;
    let tip = store.read_ref(repo, RefKind::Branch, branch)?;
    let moved =
        |expected| Err(Error::BranchMoved { branch: branch.clone(), expected, actual: tip });
    // A workspace that is behind may catch up by merging its own branch.
    let catches_up = action == Action::Merge && options.paths.is_empty() && tip == Some(other);
    match workspace.map(|workspace| &workspace.head) {
        _ if options.expect.is_some() && options.expect != tip => return moved(options.expect),
        Some(head) if head.merging.is_some() => return Err(WorkspaceError::Merging.into()),
        _ if options.dry_run => {}
        Some(head) if head.branch.is_none() => return Err(WorkspaceError::NoBranch.into()),
        _ if tip.is_some_and(|tip| tip != ours) && !catches_up => return moved(Some(ours)),
        _ => {}
    }
    let label: String = revision.trim().chars().filter(|c| !c.is_control()).collect();
    let label = if label.is_empty() { other.short() } else { label };
    let job = Job { store, task, context, options, action, other, label: &label, tip };
    let in_guest = workspace.map_or(Ok(false), |workspace| has_guest(store, workspace))?;
    match workspace.filter(|_| !options.dry_run) {
        None if in_guest => parallel::run(|| job.run_in_guest(ours, None)),
        Some(workspace) if in_guest => request.with_copy(workspace, Purpose::Edit, |copy| {
            parallel::run(|| job.run_in_guest(ours, Some((workspace, copy))))
        }),
        None => parallel::run(|| job.run(ours, None)),
        Some(workspace) => request.with_copy(workspace, Purpose::Edit, |copy| {
            parallel::run(|| job.run_in(workspace, ours, copy))
        }),
    }
}

impl Job<'_> {
    fn run_in(
        &self,
        workspace: &Workspace,
        head: CommitId,
        copy: &mut dyn WorkingCopy,
    ) -> Result<Merged> {
        let outcome = self.run(head, Some((workspace, copy)));
        let is_unsaved =
            |error: &Error| matches!(error.fault(), Some(WorkspaceError::Unsaved { .. }));
        if !outcome.as_ref().is_err_and(is_unsaved) {
            return outcome;
        }
        let run_from = |start: CommitId, copy: &mut dyn WorkingCopy| {
            let head = Head { commit: Some(start), ..workspace.head.clone() };
            self.run(start, Some((&Workspace { head, ..workspace.clone() }, copy)))
        };
        // A fork takes unsaved work along as a commit after HEAD. While the workspace still holds
        // just that, nothing is at risk in merging the fork back.
        if self.is_whole_merge()
            && let Some(forked) = bases::step_towards(self.store, head, self.other)?
            && forked != self.other
        {
            let second = run_from(forked, copy);
            if !second.as_ref().is_err_and(is_unsaved) {
                return second;
            }
        }
        if self.tip == Some(head)
            && let Some(saved) = rebuilt::save(self.store, self.task, workspace, copy)?
        {
            return run_from(saved, copy);
        }
        outcome
    }

    fn is_whole_merge(&self) -> bool {
        self.action == Action::Merge && self.options.paths.iter().all(|path| path.is_empty())
    }

    fn command(&self) -> &'static str {
        if self.action == Action::Merge { "merge" } else { "revert" }
    }

    fn recipe(&self, ours: CommitId) -> Result<Recipe> {
        let mut paths = self.options.paths.clone();
        if paths.iter().any(|path| path.is_empty()) {
            paths.clear();
        }
        let Action::Revert(number) = self.action else {
            let bases = bases::find(self.store, self.task, &[ours], self.other)?;
            if bases.is_empty() {
                self.task.warn("the two have no common history, so every file counts as new");
            }
            return Ok(Recipe { bases, theirs: Some(self.other), label: self.label.into(), paths });
        };
        let parents = self.store.read_commit(self.other)?.parents;
        let theirs = number.checked_sub(1).and_then(|at| parents.get(at)).copied();
        if theirs.is_none() && number != 1 {
            let reason = format!("{} has {} parent(s)", self.other.short(), parents.len());
            return Err(Error::invalid("parent", number.to_string(), reason));
        }
        let label = format!("parent of {}", self.other.short());
        Ok(Recipe { bases: vec![self.other], theirs, label, paths })
    }

    fn message(&self) -> Result<String> {
        let Self { label, other, .. } = self;
        Ok(match self.action {
            _ if !self.options.message.is_empty() => self.options.message.clone(),
            Action::Merge if self.is_whole_merge() => format!("Merge {label}"),
            Action::Merge => format!("Merge part of {label}\n\nTaken from commit {other}."),
            Action::Revert(_) => {
                let message = self.store.read_commit(*other)?.message;
                let subject: String =
                    message.lines().next().unwrap_or_default().chars().take(200).collect();
                format!("Revert \"{subject}\"\n\nThis reverts commit {other}.")
            }
        })
    }

    fn unchanged(&self, ours: CommitId, recipe: &Recipe) -> Merged {
        Merged {
            id: Some(ours),
            branch: self.context.branch.clone(),
            ours: Some(ours),
            theirs: recipe.theirs,
            bases: recipe.bases.clone(),
            ..Merged::default()
        }
    }

    fn take_report(&self, merged: &mut Merged, report: Report) -> Result<()> {
        let settled: HashSet<_> = report.settled.iter().map(|conflict| &conflict.path).collect();
        let mut chosen = self.options.choices.resolutions.keys();
        if let Some(unused) = chosen.find(|path| !settled.contains(path)) {
            return Err(MergeError::NotInConflict(unused.clone()).into());
        }
        (merged.conflicts, merged.settled, merged.notes) =
            (report.open, report.settled, report.notes);
        Ok(())
    }

    fn run(
        &self,
        ours: CommitId,
        place: Option<(&Workspace, &mut dyn WorkingCopy)>,
    ) -> Result<Merged> {
        let Self { store, task, options, .. } = *self;
        let ingest = Ingest::new(store, task, options.dry_run)?;
        let (ours, recipe) = (store.hold(ours)?, self.recipe(ours)?);
        let mut merged = self.unchanged(ours.id, &recipe);
        if self.action == Action::Merge && recipe.bases == [self.other] {
            return Ok(merged);
        }
        let wants_commit =
            options.no_fast_forward || !options.message.is_empty() || !options.metadata.is_empty();
        let mut planner = Planner::new(store, &ingest.writer);
        let target = if self.is_whole_merge() && recipe.bases == [ours.id] && !wants_commit {
            let commit = store.hold(self.other)?;
            merged.changes = Described::between(&ingest.writer, Some(&ours.tree), &commit.tree)?;
            (merged.outcome, merged.id) = (Outcome::FastForward, Some(commit.id));
            if options.dry_run {
                return Ok(merged);
            }
            Target { commit, written: None, has_conflicts: false }
        } else {
            let Plan { merged: mut result, report } =
                planner.plan(ours.id, &recipe, &options.choices)?;
            merged.changes = Described::between(&ingest.writer, Some(&ours.tree), &result.tree)?;
            self.take_report(&mut merged, report)?;
            let has_conflicts = !merged.conflicts.is_empty();
            let needs_pick =
                merged.conflicts.iter().any(|conflict| conflict.kind == ConflictKind::Machine);
            let is_same = merged.changes.is_empty() && result.machine == ours.machine;
            (merged.outcome, merged.id) = match has_conflicts {
                true if place.is_none() || needs_pick => (Outcome::Conflicted, None),
                true => (Outcome::InProgress, None),
                false if is_same && !self.is_whole_merge() => return Ok(merged),
                false => (Outcome::Committed, None),
            };
            if options.dry_run || merged.outcome == Outcome::Conflicted {
                return Ok(merged);
            }
            result.tree = builds::retime(&ingest.writer, &ours.tree, &result.tree)?;
            let mut metadata = options.metadata.clone();
            if has_conflicts {
                let pending = Pending::new(
                    self.action != Action::Merge,
                    self.is_whole_merge(),
                    recipe,
                    &merged.conflicts,
                )?;
                pending.attach(&mut metadata)?;
            }
            let second = (has_conflicts || self.is_whole_merge()).then_some(self.other);
            let description = Description {
                message: &self.message()?,
                author: options.author.as_deref(),
                metadata: &metadata,
                time: None,
            };
            let written = ingest.write_commit(
                &result,
                [ours.id].into_iter().chain(second).collect(),
                description,
            )?;
            let commit = store.hold(written.id)?;
            planner.check(&commit)?;
            merged.id = (!has_conflicts).then_some(commit.id);
            Target { commit, written: Some(written), has_conflicts }
        };
        merged.saved = self.land(ours.id, &target, place, None)?;
        Ok(merged)
    }

    /// Moves the files, if any, and then the refs, in one operation. Returns the safety commit.
    /// `files_before` is for files that have moved already.
    fn land(
        &self,
        ours: CommitId,
        target: &Target,
        place: Option<(&Workspace, &mut dyn WorkingCopy)>,
        files_before: Option<CommitId>,
    ) -> Result<Option<CommitId>> {
        let Self { store, task, context, options, .. } = *self;
        let (repo, branch, id) = (context.repo()?, &context.branch, target.commit.id);
        let update = |transaction: &mut Transaction| {
            if let Some(written) = target.written {
                target
                    .commit
                    .parents
                    .iter()
                    .try_for_each(|parent| store.adopt(transaction, repo, *parent))?;
                written.enrol(transaction, repo, Role::Normal)?;
                store.admit(transaction, repo)?;
            }
            Store::expect_tip(transaction, repo, branch, self.tip)?;
            let mut head =
                Head { branch: Some(branch.clone()), commit: Some(ours), merging: Some(id) };
            if !target.has_conflicts {
                store.set_ref(transaction, repo, RefKind::Branch, branch, id)?;
                (head.commit, head.merging) = (Some(id), None);
            } else if context.workspace.as_ref().is_some_and(|it| it.head.commit != Some(ours)) {
                // Ours is a commit of unsaved work, and the merge will end on top of it.
                store.set_ref(transaction, repo, RefKind::Branch, branch, ours)?;
            }
            context
                .workspace
                .iter()
                .try_for_each(|workspace| transaction.set(&HEADS, &workspace.key(), &head))
        };
        let _room = store.check_quota(task, repo, [id])?;
        let intent = Intent { files_before, ..context.intent(self.command(), self.label) };
        let Some((workspace, copy)) = place else {
            let update = |transaction: &mut Transaction| {
                update(transaction).and_then(|()| push_undo(transaction))
            };
            return store.records().transact(task, intent, update).map(|()| None);
        };
        let unsaved = if options.save { Unsaved::Save } else { Unsaved::Refuse };
        let how = Switch { unsaved, touch: options.touch, is_edit: true, ..Switch::default() };
        let to = Move { target: target.commit.clone(), how, intent, update: Some(&update) };
        Ok(verbs::switch(store, task, workspace, copy, to)?.saved)
    }
}

//! Checkout and rollback: saving what a workspace holds, then making it hold something else.

use sbx_store::content::diff::{self, Change};
use sbx_store::history::{
    Context, HEADS, Head, Held, RefKind, Role, Workspace, WorkspaceError, check_ref_name,
};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Transaction};
use sbx_store::{Error, Result, Store, Task, parallel};

use super::undo::{push_undo, push_undo_always};
use crate::agents::keeping_hooks;
use crate::capture::{Goal, Ingest};
use crate::driver::interruption::{Update, restore_marked};
use crate::driver::{Purpose, Request, RestoreOptions, Times, WorkingCopy, interruption};
use crate::host;

/// What to do about unsaved work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unsaved {
    Refuse,
    #[default]
    Save,
    Discard,
}

/// How to rewrite a workspace's files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switch {
    pub unsaved: Unsaved,
    /// Disregard `.sbxignore`.
    pub exact: bool,
    /// Give rewritten files the present time.
    pub touch: bool,
    /// The target mixes commits, or comes from another line of work: it is not a way back.
    pub is_edit: bool,
    /// The commit that the operation being undone wrote. Its files go even if they are ignored.
    pub undone: Option<CommitId>,
    /// Only report what would change.
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default)]
pub struct CheckoutOptions {
    pub new_branch: Option<String>,
    /// Store unsaved work rather than refuse.
    pub save: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RollbackOptions {
    pub how: Switch,
    /// Where the branch must be.
    pub expect: Option<CommitId>,
}

#[derive(Clone, Debug)]
pub struct Switched {
    pub id: CommitId,
    /// Where the workspace or the branch was.
    pub previous: Option<CommitId>,
    /// As it is afterwards; `None` when only a branch moved.
    pub workspace: Option<Workspace>,
    pub saved: Option<CommitId>,
    /// From what was there to what is there now.
    pub changes: Vec<Change>,
}

/// Where a switch goes, and what is logged once it is there.
pub(crate) struct Move<'a> {
    pub target: Held,
    pub how: Switch,
    pub intent: Intent,
    pub update: Option<Update<'a>>,
}

/// Switches the context's workspace to `revision`, and follows it if it is a branch.
pub fn checkout(
    request: &Request,
    context: &Context,
    revision: &str,
    options: &CheckoutOptions,
) -> Result<Switched> {
    let Request { store, task, .. } = *request;
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    let context = Context::of_workspace(workspace.clone());
    let (repo, resolved) = (&workspace.tie.repo, store.resolve(task, &context, revision)?);
    let save = options.save || workspace.kind().keeps_memory();
    if workspace.head.merging.is_some() && !save {
        return Err(WorkspaceError::Merging.into());
    }
    let head = Head {
        branch: options.new_branch.clone().or(resolved.branch),
        commit: Some(resolved.id),
        merging: None,
    };
    if let Some(new) = &options.new_branch {
        check_ref_name(new)?;
        store
            .read_ref(repo, RefKind::Branch, new)?
            .map_or(Ok(()), |_| Err(Error::exists("branch", new)))?;
    }
    let _room = store.check_quota(task, repo, options.new_branch.as_ref().map(|_| resolved.id))?;
    let update = |transaction: &mut Transaction| {
        options.new_branch.iter().try_for_each(|new| {
            store.add_ref(transaction, repo, RefKind::Branch, new, resolved.id)
        })?;
        store.adopt(transaction, repo, resolved.id)?;
        transaction.set(&HEADS, &workspace.key(), &head)
    };
    let intent = context
        .intent("checkout", format!("to {}", head.branch.clone().unwrap_or(resolved.id.short())));
    let how =
        Switch { unsaved: if save { Unsaved::Save } else { Unsaved::Refuse }, ..Switch::default() };
    let to = Move { target: store.hold(resolved.id)?, how, intent, update: Some(&update) };
    request.with_copy(&workspace, Purpose::Switch, |copy| switch(store, task, &workspace, copy, to))
}

/// Puts the workspace and its branch at `revision`; with an empty one, the files at `HEAD`.
/// With no workspace, moves only the context's branch.
pub fn rollback(
    request: &Request,
    context: &Context,
    revision: &str,
    options: RollbackOptions,
) -> Result<Switched> {
    let Request { store, task, .. } = *request;
    if context.workspace.is_none() && !revision.is_empty() {
        return move_branch(store, task, context, revision, options);
    }
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    let context = Context::of_workspace(workspace.clone());
    let (repo, id) = (&workspace.tie.repo, store.resolve(task, &context, revision)?.id);
    if options.expect.is_some() {
        Store::expect_tip(store.records(), repo, &context.branch, options.expect)?;
    }
    let head = Head { branch: workspace.head.branch.clone(), commit: Some(id), merging: None };
    let moved_branch = head.branch.as_ref().filter(|_| !revision.is_empty());
    let _room = store.check_quota(task, repo, moved_branch.map(|_| id))?;
    let update = |transaction: &mut Transaction| {
        if let Some(branch) = moved_branch {
            options
                .expect
                .iter()
                .try_for_each(|tip| Store::expect_tip(transaction, repo, branch, Some(*tip)))?;
            store.set_ref(transaction, repo, RefKind::Branch, branch, id)?;
        }
        store.adopt(transaction, repo, id)?;
        transaction.set(&HEADS, &workspace.key(), &head)
    };
    let update: Option<Update> =
        (moved_branch.is_some() || head != workspace.head).then_some(&update);
    let intent = context.intent("rollback", format!("to {}", id.short()));
    let to = Move { target: store.hold(id)?, how: options.how, intent, update };
    if options.how.dry_run && workspace.kind().keeps_memory() {
        task.warn(
            "this compares HEAD; whatever its processes have done since would be replaced too",
        );
    }
    let purpose = if options.how.dry_run { Purpose::Status } else { Purpose::Switch };
    request.with_copy(&workspace, purpose, |copy| switch(store, task, &workspace, copy, to))
}

fn move_branch(
    store: &Store,
    task: &Task,
    context: &Context,
    revision: &str,
    options: RollbackOptions,
) -> Result<Switched> {
    let (repo, branch) = (context.repo()?, &context.branch);
    let previous = store.resolve(task, context, "")?.id;
    let target = store.hold(store.resolve(task, context, revision)?.id)?;
    let expected = options.expect.or(Some(previous));
    let mut changes = Vec::new();
    if options.how.dry_run {
        changes = diff::trees(
            store.objects().as_ref(),
            Some(&store.hold(previous)?.tree),
            &target.tree,
            &[],
        )?;
    } else {
        let _room = store.check_quota(task, repo, [target.id])?;
        store.records().transact(
            task,
            context.intent("rollback", format!("{branch} to {}", target.id.short())),
            |transaction| {
                Store::expect_tip(transaction, repo, branch, expected)?;
                store.set_ref(transaction, repo, RefKind::Branch, branch, target.id)?;
                push_undo(transaction)
            },
        )?;
    }
    Ok(Switched { id: target.id, previous: Some(previous), workspace: None, saved: None, changes })
}

/// Makes the locked `workspace` hold `target`'s tree, and then logs `update`.
///
/// Unsaved work is durable before a file is touched, and refs move only after the last one, so
/// the same command can be run again after an interruption.
pub(crate) fn switch(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
    Move { target, how, mut intent, update }: Move,
) -> Result<Switched> {
    parallel::run(|| {
        let (head, discard) = (workspace.head.commit, how.unsaved == Unsaved::Discard);
        let ingest = Ingest::new(store, task, discard || how.dry_run)?;
        let aborted = workspace.head.merging.filter(|_| head == Some(target.id));
        let goal = Goal {
            target: Some(target.clone()),
            undone: how.undone.or(aborted).and_then(|id| store.hold(id).ok()),
            exact: how.exact,
            discarding: discard && !how.dry_run,
            allow_changing: ingest.writer.is_dry(),
            ..Goal::default()
        };
        let goal = ingest.goal(head, goal)?;
        let present = copy.capture(&ingest.writer, &goal)?;
        let compare = |to: &Held| diff::trees(&ingest.writer, Some(&present.tree), &to.tree, &[]);
        let (id, changes) = (target.id, compare(&target)?);
        let (here, leaving) =
            ((&ingest.writer as _, &present.tree), if how.is_edit { &[] } else { &changes[..] });
        let (mut changes, target) =
            match keeping_hooks(store, task, &workspace.dir, here, leaving, &target)? {
                Some(kept) => (compare(&kept)?, kept),
                None => (changes, target),
            };
        if goal.spares_ignored() && !workspace.kind().keeps_memory() {
            let spared = host::newly_ignored(&ingest.writer, &target.tree, &changes)?;
            changes.retain(|change| !spared.contains(&change.path));
        }
        let mut switched = Switched {
            id,
            previous: head,
            workspace: Some(workspace.clone()),
            saved: None,
            changes,
        };
        if how.dry_run {
            return Ok(switched);
        }
        let unsaved = match &goal.parent {
            Some(parent) if parent.id == target.id => switched.changes.clone(),
            _ => goal.unsaved(&ingest.writer, &present.tree)?,
        };
        if let Some(first) = unsaved.first().filter(|_| {
            how.unsaved == Unsaved::Refuse && !interruption::is_marked(store, workspace)
        }) {
            return Err(WorkspaceError::Unsaved {
                count: unsaved.len(),
                first: first.path.clone(),
            }
            .into());
        }
        copy.make_way(task, &ingest.writer, &present.tree, &target.tree)?;
        if !discard && (head.is_none() || !unsaved.is_empty()) {
            let saving = Intent {
                command: "save".into(),
                description: format!(
                    "unsaved work before {} {}",
                    intent.command, intent.description
                ),
                ..intent.clone()
            };
            switched.saved = Some(ingest.set_aside(
                saving,
                &workspace.tie.repo,
                &present,
                head,
                Role::Saved,
                copy,
            )?);
        }
        let earlier = interruption::files_before(store, workspace);
        if let Some((earlier, saved)) = earlier.zip(switched.saved) {
            let (earlier, saved) = (earlier.short(), saved.short());
            task.warn(format!("`undo` returns to {earlier}, from before the interruption; any later work is in {saved}"));
        }
        let before = earlier.or(switched.saved).or(head);
        (intent.files_before, intent.files_after) = (before, Some(target.id));
        // With nothing to save, the writer has at most data that heals the head.
        if !discard {
            ingest.writer.flush()?;
        }
        let stored =
            goal.parent.as_ref().filter(|_| discard).map_or(&present.tree, |head| &head.tree);
        copy.secure(task, stored, Some(&target.tree))?;

        let times = match how {
            Switch { touch: true, .. } => Times::Now,
            Switch { is_edit: true, .. } => Times::Edited,
            _ => Times::Whole,
        };
        let options = RestoreOptions { times, discard };
        restore_marked(
            store,
            task,
            workspace,
            before,
            || copy.restore(task, &ingest.writer, Some(&present.tree), &target, options),
            |lossy| {
                store.records().transact(&task.to_finish(), intent, |transaction| {
                    update.map_or(Ok(()), |update| update(transaction))?;
                    if transaction.intent.command != "undo"
                        && (transaction.has_changes()? || switched.saved.is_some())
                    {
                        push_undo_always(transaction)?;
                    }
                    lossy(transaction)
                })
            },
        )?;
        switched.workspace = Workspace::at(store.records(), &workspace.dir)?;
        Ok(switched)
    })
}

/// Stores the locked `workspace` as a commit off its branch, unless nothing is unsaved. Files
/// that are about to be deleted are saved even if ignored, and read back.
pub(crate) fn save_unsaved(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
    intent: Intent,
    role: Role,
    is_doomed: bool,
) -> Result<Option<CommitId>> {
    parallel::run(|| {
        let ingest = Ingest::new(store, task, false)?;
        let goal =
            ingest.goal(workspace.head.commit, Goal { exact: is_doomed, ..Goal::default() })?;
        let present = copy.capture(&ingest.writer, &goal)?;
        let saved = match &goal.parent {
            Some(parent) if goal.unsaved(&ingest.writer, &present.tree)?.is_empty() => {
                ingest.writer.flush()?;
                if parent.tree == present.tree {
                    copy.stored(parent.id);
                }
                None
            }
            _ => {
                let (repo, head) = (&workspace.tie.repo, workspace.head.commit);
                Some(ingest.set_aside(intent, repo, &present, head, role, copy)?)
            }
        };
        if is_doomed {
            copy.secure(task, &present.tree, None)?;
        }
        Ok(saved)
    })
}

//! Rewriting part of a workspace, undoably and without moving `HEAD`.

use sbx_store::content::diff;
use sbx_store::history::{Held, Role, Workspace};
use sbx_store::objects::{CommitId, Tree};
use sbx_store::storage::{Intent, Objects, Transaction, Writer};
use sbx_store::{Result, Store, Task, parallel};

use crate::capture::{Capture, Captured, Description, Goal, Ingest};
use crate::driver::{RestoreOptions, WorkingCopy, interruption};
use crate::verbs;
use crate::verbs::switch::Move;
use crate::verbs::{Switch, Switched};

/// From what is there to what should be.
pub(super) type Edit<'a> = &'a (dyn Fn(&Writer, &Captured) -> Result<Captured> + Sync);

pub(super) struct Rewrite<'a> {
    pub edit: Edit<'a>,
    /// Ignored files that this commit has too are read, since they may be overwritten.
    pub source: &'a Held,
    pub touch: bool,
    pub intent: Intent,
}

type Read<'a> = &'a (dyn Fn(&mut dyn WorkingCopy, &Writer, &Goal) -> Result<Captured> + Sync);

/// A working copy that is captured by `read`, and is otherwise itself.
pub(super) struct ReadBy<'a> {
    pub copy: &'a mut dyn WorkingCopy,
    pub read: Read<'a>,
}

impl Capture for ReadBy<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        (self.read)(self.copy, writer, goal)
    }

    fn record(
        &mut self,
        transaction: &mut Transaction,
        repo: &str,
        commit: CommitId,
    ) -> Result<()> {
        self.copy.record(transaction, repo, commit)
    }

    fn stored(&mut self, commit: CommitId) {
        self.copy.stored(commit);
    }
}

impl WorkingCopy for ReadBy<'_> {
    fn make_way(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: &Tree,
        to: &Tree,
    ) -> Result<()> {
        self.copy.make_way(task, objects, from, to)
    }

    fn secure(&mut self, task: &Task, stored: &Tree, to: Option<&Tree>) -> Result<()> {
        self.copy.secure(task, stored, to)
    }

    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        self.copy.restore(task, objects, from, to, options)
    }
}

/// The caller has locked `workspace`. `None` if the edit changes nothing.
pub(super) fn edit_workspace(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
    Rewrite { edit, source, touch, intent }: Rewrite,
) -> Result<Option<Switched>> {
    interruption::refuse_marked(store, workspace)?;
    parallel::run(|| {
        let (repo, head) = (&workspace.tie.repo, workspace.head.commit);
        let ingest = Ingest::new(store, task, false)?;
        let goal = ingest.goal(head, Goal { target: Some(source.clone()), ..Goal::default() })?;
        let present = copy.capture(&ingest.writer, &goal)?;
        let edited = edit(&ingest.writer, &present)?;
        if diff::trees(&ingest.writer, Some(&present.tree), &edited.tree, &[])?.is_empty() {
            return Ok(None);
        }
        let description = Description::of(&intent.description);
        let written = ingest.write_commit(&edited, Vec::from_iter(head), description)?;
        let update = |transaction: &mut Transaction| {
            written.enrol(transaction, repo, Role::Normal)?;
            store.admit(transaction, repo)
        };
        let _room = store.check_quota(task, repo, [written.id])?;
        // It has just been read, and need not be read again.
        let copy = &mut ReadBy { copy, read: &|_, _, _| Ok(present.clone()) };
        let how = Switch { touch, is_edit: true, ..Switch::default() };
        let to = Move { target: store.hold(written.id)?, how, intent, update: Some(&update) };
        verbs::switch(store, task, workspace, copy, to).map(Some)
    })
}

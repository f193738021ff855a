//! A build or a test run since the last commit is no reason to refuse a merge.

use sbx_store::history::{Context, Role, Workspace};
use sbx_store::objects::CommitId;
use sbx_store::{Result, Store, Task};

use crate::capture::{Goal, Ingest};
use crate::driver::WorkingCopy;
use crate::generated::{Generated, is_generated};

/// Stores the locked `workspace` as a commit after `HEAD`, if only generated paths are unsaved.
pub(super) fn save(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
) -> Result<Option<CommitId>> {
    let (ingest, head) = (Ingest::new(store, task, false)?, workspace.head.commit);
    let goal = ingest.goal(head, Goal::default())?;
    let present = copy.capture(&ingest.writer, &goal)?;
    let old = goal.parent.as_ref().map(|parent| Generated::new(&ingest.writer, &parent.tree));
    let new = Generated::new(&ingest.writer, &present.tree).reading(task, &workspace.dir);
    let unsaved = goal.unsaved(&ingest.writer, &present.tree)?;
    for change in &unsaved {
        if !is_generated(old.as_ref(), &new, change)? {
            return Ok(None);
        }
    }
    if unsaved.is_empty() {
        return Ok(None);
    }
    let intent = Context::of_workspace(workspace.clone()).intent("save", "generated files");
    ingest.set_aside(intent, &workspace.tie.repo, &present, head, Role::Normal, copy).map(Some)
}

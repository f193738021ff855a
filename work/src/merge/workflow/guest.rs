//! `merge` and `revert` in a VM or a gVisor sandbox: its files are merged, and its processes go on.

use sbx_store::Result;
use sbx_store::history::Workspace;
use sbx_store::objects::CommitId;

use super::{Action, Job, Merged, Outcome, Target};
use crate::capture::{Description, Goal, Ingest};
use crate::driver::WorkingCopy;
use crate::ext4::Excerpt;
use crate::merge::guest::{apply, save};
use crate::merge::plan::{Plan, Planner};
use crate::verbs::Described;

impl Job<'_> {
    /// Ours is what the guest has now, saved or not. Conflicts stop it with nothing changed.
    /// Without a `place` it is a dry run from `head`.
    pub(super) fn run_in_guest(
        &self,
        head: CommitId,
        mut place: Option<(&Workspace, &mut dyn WorkingCopy)>,
    ) -> Result<Merged> {
        let Self { store, task, options, .. } = *self;
        let recipe = self.recipe(head)?;
        let mut merged = self.unchanged(head, &recipe);
        if self.action == Action::Merge && recipe.bases == [self.other] {
            return Ok(merged);
        }
        let first = || sbx_store::Error::invalid("commit", self.label, "it is the sandbox's first");
        let others = recipe.bases.iter().copied().chain([recipe.theirs.ok_or_else(first)?]);
        let others = others.map(|id| store.hold(id)).collect::<Result<Vec<_>>>()?;
        let intent = self.context.intent(self.command(), self.label);
        let ours = match &mut place {
            Some((workspace, copy)) => save(store, task, workspace, *copy, &intent)?,
            None => store.hold(head)?,
        };

        // Even a dry run stores the files, since they are read back to be merged.
        let ingest = Ingest::new(store, task, false)?;
        let trees: Vec<_> = others.iter().map(|commit| &commit.tree).collect();
        let mut excerpt = Excerpt::of(&ingest.writer, &ours.tree, &trees, &[])?;
        recipe.paths.iter().for_each(|path| excerpt.add(path));
        let mut planner = Planner::new(store, &ingest.writer);
        planner.excerpt = Some(&excerpt);
        let Plan { merged: result, report } = planner.plan(ours.id, &recipe, &options.choices)?;
        let before = excerpt.take_from(&ours.tree)?;
        merged.changes = Described::between(&ingest.writer, Some(&before), &result.tree)?;
        self.take_report(&mut merged, report)?;
        if !merged.conflicts.is_empty() {
            return Ok(Merged { outcome: Outcome::Conflicted, id: None, ..merged });
        } else if merged.changes.is_empty() && !self.is_whole_merge() {
            return Ok(merged);
        }
        (merged.outcome, merged.id) = (Outcome::Committed, None);
        let Some((_, copy)) = place else { return Ok(merged) };

        let message = self.message()?;
        apply(copy, &ingest.writer, &excerpt, &before, &result.tree)?;
        let after = copy.capture(&ingest.writer, &ingest.goal(Some(head), Goal::default())?)?;
        let (author, metadata) = (options.author.as_deref(), &options.metadata);
        let parents = [head].into_iter().chain(self.is_whole_merge().then_some(self.other));
        let description = Description { message: &message, author, metadata, time: None };
        let written = ingest.write_commit(&after, parents.collect(), description)?;
        let commit = store.hold(written.id)?;
        let target = Target { commit, written: Some(written), has_conflicts: false };
        self.land(head, &target, None, Some(ours.id))?;
        copy.stored(written.id);
        Ok(Merged { id: Some(written.id), saved: Some(ours.id), ..merged })
    }
}

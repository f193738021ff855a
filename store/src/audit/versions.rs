//! Following one path through a history in which some commits have lost their contents.

use super::{Summaries, Summary};
use crate::content::{dir, path};
use crate::ext4::Descent;
use crate::history::Held;
use crate::objects::CommitId;
use crate::{Result, Store, Task};

const GAP_WARNING: &str =
    "some commits were thinned: what they changed is put down to the next one that is whole";

/// The nearest commit, among one and its first parents, that still says what was at a path.
pub(super) struct Witness {
    pub commit: Option<Held>,
    /// Thinned commits were passed over.
    pub after_gap: bool,
}

impl Store {
    /// `None` if what the commit had at `path` was dropped.
    fn hold_for(&self, id: CommitId, path: &[u8]) -> Result<Option<Held>> {
        let Some(thinning) = self.thinning(id)? else { return self.hold(id).map(Some) };
        if thinning.remains.is_none() {
            return Ok(None);
        }
        // Retention drops whole parts of a VM, such as its memory.
        let (commit, part) = (self.hold(id)?, path::names(path).next().unwrap_or_default());
        Ok(dir::lookup(self.objects().as_ref(), &commit.tree, part)?.map(|_| commit))
    }

    pub(super) fn witness(
        &self,
        task: &Task,
        mut id: Option<CommitId>,
        path: &[u8],
    ) -> Result<Witness> {
        let (mut summaries, mut after_gap) = (Summaries::new(self, task, true), false);
        while let Some(candidate) = id {
            task.check()?;
            if let commit @ Some(_) = self.hold_for(candidate, path)? {
                return Ok(Witness { commit, after_gap });
            }
            (id, after_gap) = (summaries.take(candidate)?.parents.first().copied(), true);
        }
        Ok(Witness { commit: None, after_gap })
    }

    /// Whether the summary alone shows that the first parent had the same at `path`.
    pub(super) fn surely_kept(&self, summary: &Summary, path: &[u8]) -> Result<bool> {
        match summary.parents.first() {
            Some(parent) if !summary.may_touch(path) => Ok(!self.is_thinned(*parent)?),
            _ => Ok(false),
        }
    }

    /// Whether the commit changed anything at or under `path`.
    pub(crate) fn changed_path(
        &self,
        task: &Task,
        id: CommitId,
        summary: &Summary,
        path: &[u8],
    ) -> Result<bool> {
        if self.surely_kept(summary, path)? {
            return Ok(false);
        }
        let Some(new) = self.hold_for(id, path)? else {
            task.warn(GAP_WARNING);
            return Ok(false);
        };
        let old = self.witness(task, summary.parents.first().copied(), path)?;
        if old.after_gap {
            task.warn(GAP_WARNING);
        }
        let trees = (old.commit.as_ref().map(|old| &old.tree), &new.tree);
        let changes = self.view(task).changes(trees, &[path.into()], false, Descent::WhenAsked)?;
        Ok(!changes.is_empty())
    }
}

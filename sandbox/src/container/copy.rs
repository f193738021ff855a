//! A container's files as a working copy.

use sbx_store::content::{TreeEditor, diff, links};
use sbx_store::history::{Held, Kind, Workspace};
use sbx_store::objects::{CommitId, Meta, Tree};
use sbx_store::storage::{Objects, Transaction, Writer};
use sbx_store::{Result, Task};
use sbx_work::capture::{Capture, Captured, Goal};
use sbx_work::driver::{Purpose, RestoreOptions, WorkingCopy};
use sbx_work::host::Owners;
use sbx_work::processes::PausedFamily;

use super::Containers;
use crate::SandboxError;

pub(super) struct ContainerCopy<'a> {
    pub containers: &'a Containers,
    pub workspace: &'a Workspace,
    pub purpose: Purpose,
    pub files: &'a mut dyn WorkingCopy,
    /// Its processes, from the capture before a switch until that is sure to go ahead.
    pub paused: Option<PausedFamily>,
}

/// A container of a user other than root knows that user as root.
fn owners() -> Result<Owners> {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if uid.is_root() {
        return Ok(Owners::default());
    }
    let as_root = |id: u32| format!("0:{id}:1").parse();
    Ok(Owners { uids: as_root(uid.as_raw())?, gids: as_root(gid.as_raw())? })
}

/// Such a container can keep no other owner on disk, so paths keep the ones that `old` gives them.
fn keep_owners(writer: &Writer, old: &Tree, new: Tree) -> Result<Tree> {
    let changes = diff::trees(writer, Some(old), &new, &[])?.into_iter();
    let owner = |meta: &Meta| (meta.uid, meta.gid);
    let mut reowned = changes
        .filter_map(|change| Some((change.path, owner(&change.old?.meta), change.new?)))
        .filter(|(_, old, new)| *old != owner(&new.meta))
        .peekable();
    if reowned.peek().is_none() {
        return Ok(new);
    }
    let (mut editor, groups) = (TreeEditor::new(writer, Some(&new))?, links::load(writer, &new)?);
    for (path, (uid, gid), entry) in reowned {
        let (is_dir, meta) = (entry.dir().is_some(), Meta { uid, gid, ..entry.meta });
        if is_dir {
            editor.set_dir(&path, meta)?;
            continue;
        }
        for name in groups.iter().find(|group| group.contains(&path)).unwrap_or(&vec![path.clone()])
        {
            editor.set(name, meta.clone(), entry.body.clone())?;
        }
    }
    editor.finish()
}

impl Capture for ContainerCopy<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        goal.target.iter().try_for_each(|it| SandboxError::check_kind(it, Kind::Container))?;
        if self.purpose == Purpose::Switch && self.paused.is_none() {
            self.paused = self.containers.pause(self.workspace)?;
        }
        let mut captured =
            self.files.capture(writer, &Goal { owners: owners()?, ..goal.clone() })?;
        let is_root = rustix::process::geteuid().is_root();
        if let Some(parent) = goal.parent.as_ref().filter(|_| !is_root && goal.reusable) {
            captured.tree = keep_owners(writer, &parent.tree, captured.tree)?;
        }
        Ok(Captured { machine: goal.parent.as_ref().and_then(|it| it.machine.clone()), ..captured })
    }

    fn record(&mut self, transaction: &mut Transaction, repo: &str, id: CommitId) -> Result<()> {
        self.files.record(transaction, repo, id)
    }

    fn stored(&mut self, commit: CommitId) {
        self.files.stored(commit);
    }
}

impl WorkingCopy for ContainerCopy<'_> {
    fn make_way(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: &Tree,
        to: &Tree,
    ) -> Result<()> {
        // No commit holds its processes, and none may write into the files of another.
        if let Some(paused) = self.paused.take().filter(|_| from != to) {
            Containers::warn_of_end(task, paused.kill().len());
            self.containers.park(self.workspace)?;
        }
        self.files.make_way(task, objects, from, to)
    }

    fn secure(&mut self, task: &Task, stored: &Tree, to: Option<&Tree>) -> Result<()> {
        self.files.secure(task, stored, to)
    }

    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        self.files.restore(task, objects, from, to, options)
    }
}

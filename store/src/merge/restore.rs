//! Taking paths from another commit: into a workspace, onto a branch, or out into a new directory.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::BString;

use super::graft::{self, Grafter};
use super::machine::Machine;
use super::plan::contents;
use super::workflow::rehearse;
use super::{MergeError, links};
use crate::content::diff::{self, Change};
use crate::content::{dir, links as link_table, path};
use crate::history::{Context, Held, Role, Workspace, WorkspaceError};
use crate::host::{self, ApplyOptions, StatCache};
use crate::objects::{CommitId, Entry, Meta, Timestamp, Tree};
use crate::storage::{Intent, Objects, Transaction, Writer};
use crate::workflows::capture::{Description, Ingest};
use crate::workflows::{
    Capture, Captured, CommitOptions, Goal, RestoreOptions, Switch, WorkingCopy,
};
use crate::{Error, IoContext, Result, Store, Task, maintenance, parallel};

#[derive(Clone, Debug, Default)]
pub struct Restored {
    /// The commit that was made, when there is no workspace.
    pub id: Option<CommitId>,
    pub changes: Vec<Change>,
    pub saved: Option<CommitId>,
}

type Edit<'a> = &'a (dyn Fn(&Writer, &Captured) -> Result<Captured> + Sync);

/// A working copy that has just been read, and need not be read again.
struct JustRead<'a> {
    copy: &'a mut dyn WorkingCopy,
    present: Captured,
}

impl Capture for JustRead<'_> {
    fn capture(&mut self, _: &Writer, _: &Goal) -> Result<Captured> {
        Ok(self.present.clone())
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

impl WorkingCopy for JustRead<'_> {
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

/// A branch's tip, edited.
struct EditedTip<'a> {
    edit: Edit<'a>,
    changes: Vec<Change>,
}

impl Capture for EditedTip<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let tip = goal.parent.as_ref().filter(|_| goal.reusable).ok_or(MergeError::LacksData)?;
        let edited = (self.edit)(writer, &contents(tip))?;
        self.changes = diff::trees(writer, Some(&tip.tree), &edited.tree, &[])?;
        Ok(if self.changes.is_empty() { contents(tip) } else { edited })
    }
}

impl Store {
    /// Makes `paths` what they are in `source`. A workspace keeps its other unsaved work, and nothing
    /// is committed; without one, the context's branch gets a commit.
    pub fn restore(
        &self,
        task: &Task,
        context: &Context,
        source: &Held,
        paths: &[BString],
        touch: bool,
        copy: Option<&mut dyn WorkingCopy>,
    ) -> Result<Restored> {
        let edit =
            |writer: &Writer, present: &Captured| self.with_paths(writer, present, source, paths);
        let description = format!("{} path(s) from {}", paths.len(), source.id.short());
        if context.workspace.is_some() {
            let (_guard, workspace) = self.lock_workspace(task, context)?;
            let intent = context.intent("restore", description);
            return self.with_copy(&workspace, copy, |copy| {
                self.edit_workspace(task, &workspace, copy, source, touch, intent, &edit)
            });
        }
        let options = CommitOptions {
            message: format!("Restore {description}"),
            expect: Some(Some(self.resolve(task, context, "")?.id)),
            command: Some("restore"),
            ..CommitOptions::default()
        };
        let mut tip = EditedTip { edit: &edit, changes: Vec::new() };
        let id = self.commit_to_branch(task, context, &options, &mut tip)?.id;
        Ok(Restored { id: Some(id), changes: tip.changes, saved: None })
    }

    /// Copies `paths` of `source` into the empty or absent `dir`, each under its last name.
    pub fn restore_to(
        &self,
        task: &Task,
        source: &Held,
        paths: &[BString],
        dir: &Path,
    ) -> Result<Restored> {
        let writer = Writer::new(self.objects(), task);
        let paths = paths.iter().map(|path| path::normalize(path)).collect::<Result<Vec<_>>>()?;
        let mut entries = Vec::new();
        for path in &paths {
            let entry = self.entry_to_restore(&writer, source, path)?;
            match entry.dir().filter(|_| path.is_empty()) {
                Some(root) => entries.extend(dir::load(&writer, root)?),
                None => entries.push(Entry { name: path::split(path).1.into(), ..entry }),
            }
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries.dedup();
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(Error::invalid("name", &pair[0].name, "two of the paths end in it"));
        }
        let moved = |link: &BString| {
            let taken = paths.iter().find(|path| path::below(path, link).is_some())?;
            path::below(path::split(taken).0, link).map(BString::from)
        };
        let groups = link_table::load(&writer, &source.tree)?;
        let groups = groups.iter().map(|group| group.iter().filter_map(moved).collect()).collect();
        let (root, links) =
            (dir::write(&writer, &entries, None)?, link_table::write(&writer, groups)?);
        writer.flush()?;

        std::fs::create_dir_all(dir).context("create", dir)?;
        if dir.read_dir().context("list", dir)?.next().is_some() {
            return Err(WorkspaceError::NotEmpty(dir.into()).into());
        }
        let own = dir.metadata().context("read", dir)?;
        let meta = Meta {
            mode: own.mode() & 0o7777,
            uid: own.uid(),
            gid: own.gid(),
            mtime: Timestamp::now(),
            xattrs: Vec::new(),
        };
        let tree = Tree { meta, root, links };
        task.begin("writing", 0);
        if !host::apply(
            &writer,
            task,
            dir,
            None,
            &tree,
            &mut StatCache::default(),
            ApplyOptions::default(),
        )? {
            task.warn("some owners, devices or xattrs could not be restored by this user");
        }
        Ok(Restored { changes: diff::trees(&writer, None, &tree, &[])?, ..Restored::default() })
    }

    fn entry_to_restore(&self, _writer: &Writer, source: &Held, path: &[u8]) -> Result<Entry> {
        self.entry_at(source, path)
    }

    fn with_paths(
        &self,
        writer: &Writer,
        present: &Captured,
        source: &Held,
        paths: &[BString],
    ) -> Result<Captured> {
        if !self.is_reusable(source)? {
            return Err(MergeError::LacksData.into());
        }
        let mut grafter = Grafter::new(writer, &present.tree)?;
        for path in paths {
            let entry = self.entry_to_restore(writer, source, path)?;
            if let Some(file) = graft::obstacle(writer, &present.tree, path)? {
                return Err(MergeError::InTheWay(file.into()).into());
            }
            grafter.put(path, Some(&entry), &[&source.tree])?;
        }
        let tree = links::take(writer, &present.tree, &source.tree, paths, grafter.finish()?)?;
        let [before, taken, after] =
            super::try_each([&present.tree, &source.tree, &tree], |tree| {
                Machine::of(writer, tree)
            })?;
        let machine = match before.exists() {
            _ if after == before => present.machine.clone(),
            _ if after == taken => source.machine.clone(),
            true => return Err(MergeError::MixedMachine.into()),
            false => None,
        };
        Ok(Captured { machine, ..tree.into() })
    }

    /// Rewrites the locked `workspace` as `edit` says, undoably and without moving `HEAD`.
    /// Ignored files that `source` has too are read, since they may be overwritten.
    #[expect(clippy::too_many_arguments, reason = "each is a different thing, used once")]
    pub(super) fn edit_workspace(
        &self,
        task: &Task,
        workspace: &Workspace,
        copy: &mut dyn WorkingCopy,
        source: &Held,
        touch: bool,
        intent: Intent,
        edit: Edit,
    ) -> Result<Restored> {
        if self.was_interrupted(workspace) {
            return Err(WorkspaceError::Interrupted(workspace.dir.clone()).into());
        }
        parallel::run(|| {
            let (repo, head) = (&workspace.tie.repo, workspace.head.commit);
            let ingest = Ingest::new(self, task, false)?;
            let goal =
                ingest.goal(head, Goal { target: Some(source.clone()), ..Goal::default() })?;
            let present = copy.capture(&ingest.writer, &goal)?;
            let edited = edit(&ingest.writer, &present)?;
            if diff::trees(&ingest.writer, Some(&present.tree), &edited.tree, &[])?.is_empty() {
                return Ok(Restored::default());
            }
            let written = ingest.write_commit(
                &edited,
                head.into_iter().collect(),
                Description::of(&intent.description),
            )?;
            let update = |transaction: &mut Transaction| {
                written.enrol(transaction, repo, Role::Normal)?;
                maintenance::charge(self, transaction, repo, written.added)
            };
            rehearse(self, task, &update)?;
            let (copy, how) =
                (&mut JustRead { copy, present }, Switch { touch, ..Switch::default() });
            let switched = self.switch(
                task,
                workspace,
                copy,
                self.hold(written.id)?,
                how,
                intent,
                Some(&update),
            )?;
            Ok(Restored { id: None, changes: switched.changes, saved: switched.saved })
        })
    }
}

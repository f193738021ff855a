//! Taking paths from another commit: into a workspace, onto a branch, or out into a new directory.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bstr::BString;
use bytes::Bytes;

use super::graft::{self, Grafter};
use super::machine::Machine;
use super::plan::contents;
use super::workflow::rehearse;
use super::{MergeError, links};
use crate::content::diff::{self, Change};
use crate::content::walk::{Link, walk};
use crate::content::{dir, links as link_table, path};
use crate::ext4::View;
use crate::history::{Context, Held, Role, Workspace, WorkspaceError};
use crate::host::{self, ApplyOptions, StatCache};
use crate::objects::{Body, CommitId, Content, Entry, Kind, Meta, ObjectId, Timestamp, Tree};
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

/// A few objects made for the occasion, over those of a commit and its disks.
struct Layered<'a> {
    top: &'a Writer<'a>,
    rest: &'a View<'a>,
}

impl Objects for Layered<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        self.rest.get(id, kind).or_else(|error| self.top.get(id, kind).map_err(|_| error))
    }
}

/// The entry for a `path` inside a disk, from the tree that it was extracted as.
fn guest_entry(
    view: &View,
    objects: &dyn Objects,
    source: &Held,
    path: &[u8],
    extracted: &Tree,
) -> Result<Entry> {
    let name = path::split(path).1;
    let found = view.lookup(&source.tree, path)?;
    // The disk itself stands for its root directory.
    if found.is_some_and(|entry| matches!(entry.body, Body::Dir(_) | Body::File(Content::Image(_))))
    {
        return Ok(Entry { name: name.into(), ..extracted.root_entry() });
    }
    dir::find(objects, extracted.root, name)?.ok_or_else(|| Error::not_found("path", path))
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
        let (writer, view) = (Writer::dry(self.objects(), task), self.view(task));
        let links = link_table::load(&writer, &source.tree)?;
        let (mut entries, mut groups) = (Vec::new(), vec![Vec::new(); links.len()]);
        for typed in paths {
            let path = path::normalize(typed)?;
            let (parent, name) = path::split(&path);
            if view.is_inside_disk(&source.tree, typed)? {
                let extracted = view.extract(&source.tree, typed)?;
                entries.push(guest_entry(&view, &view, source, &path, &extracted)?);
                let inner = link_table::load(&view, &extracted)?.into_iter();
                groups.extend(
                    inner.map(|group| group.iter().map(|link| path::join(name, link)).collect()),
                );
                continue;
            } else if path.is_empty() {
                entries.extend(dir::load(&writer, source.tree.root)?);
            } else {
                entries.push(self.entry_at(source, &path)?);
            }
            for (group, moved) in links.iter().zip(&mut groups) {
                let taken = group.iter().filter(|link| path::below(&path, link).is_some());
                moved.extend(taken.filter_map(|link| path::below(parent, link)).map(BString::from));
            }
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries.dedup();
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(Error::invalid("name", &pair[0].name, "two of the paths end in it"));
        }
        let (root, links) =
            (dir::write(&writer, &entries, None)?, link_table::write(&writer, groups)?);
        let objects = &Layered { top: &writer, rest: &view };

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
            objects,
            task,
            dir,
            None,
            &tree,
            &mut StatCache::default(),
            ApplyOptions::default(),
        )? {
            task.warn("some owners, devices or xattrs could not be restored by this user");
        }
        Ok(Restored { changes: diff::trees(objects, None, &tree, &[])?, ..Restored::default() })
    }

    fn with_paths(
        &self,
        writer: &Writer,
        present: &Captured,
        source: &Held,
        paths: &[BString],
    ) -> Result<Captured> {
        let is_whole = self.is_reusable(source)?;
        let mut grafter = Grafter::new(writer, &present.tree)?;
        let view = self.view(writer.task());
        for path in paths {
            if let Some(file) = graft::obstacle(writer, &present.tree, path)? {
                return Err(MergeError::InTheWay(file.into()).into());
            }
            let entry = match view.is_inside_disk(&source.tree, path)? {
                true => guest_entry(
                    &view,
                    writer,
                    source,
                    path,
                    &view.copy(writer, &source.tree, path)?,
                )?,
                false => self.entry_at(source, path)?,
            };
            if !is_whole {
                writer.flush()?;
                let objects = self.objects().as_ref();
                let is_there = |link: Link| {
                    objects
                        .contains(link.object().0)?
                        .then_some(true)
                        .ok_or(MergeError::LacksData.into())
                };
                walk(objects, Link::of_body(&entry.body), &is_there)?;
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

//! Taking paths from another commit, into a workspace or onto a branch.

use bstr::BString;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::walk::{Link, walk};
use sbx_store::content::{dir, path};
use sbx_store::history::{Context, Held};
use sbx_store::objects::{Body, CommitId, Content, Entry, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Error, Result, Store};

use super::databases::with_journals;
use super::edit::{Edit, Rewrite, edit_workspace};
use super::graft::{self, Grafter};
use super::machine::Machine;
use super::plan::contents;
use super::{MergeError, guest, links};
use crate::capture::{Capture, Captured, Goal};
use crate::driver::{Purpose, Request};
use crate::ext4::View;
use crate::verbs::CommitOptions;
use crate::{builds, ext4, verbs};

#[derive(Clone, Debug, Default)]
pub struct Restored {
    /// The commit that was made, when there is no workspace.
    pub id: Option<CommitId>,
    pub changes: Vec<Change>,
    pub saved: Option<CommitId>,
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

/// The entry for a `path` inside a disk, from the tree that it was extracted as.
pub(super) fn guest_entry(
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

/// Makes `paths` what they are in `source`. A workspace keeps its other unsaved work, and nothing
/// is committed; without one, the context's branch gets a commit.
pub fn restore(
    request: &Request,
    context: &Context,
    source: &Held,
    paths: &[BString],
    touch: bool,
) -> Result<Restored> {
    let Request { store, task, .. } = *request;
    let edit =
        |writer: &Writer, present: &Captured| with_paths(store, writer, present, source, paths);
    let description = match paths.len() {
        1 => format!("1 path from {}", source.id.short()),
        count => format!("{count} paths from {}", source.id.short()),
    };
    if context.workspace.is_some() {
        let (_guard, workspace) = store.lock_workspace(task, context)?;
        let intent = context.intent("restore", description);
        if guest::has_guest(store, &workspace)? {
            return request.with_copy(&workspace, Purpose::Edit, |copy| {
                guest::restore((store, task), &workspace, copy, source, paths, intent)
            });
        }
        let rewrite = Rewrite { edit: &edit, source, touch, intent };
        let switched = request.with_copy(&workspace, Purpose::Edit, |copy| {
            edit_workspace(store, task, &workspace, copy, rewrite)
        })?;
        let restored =
            switched.map(|it| Restored { id: None, changes: it.changes, saved: it.saved });
        return Ok(restored.unwrap_or_default());
    }
    let options = CommitOptions {
        message: format!("Restore {description}"),
        expect: Some(Some(store.resolve(task, context, "")?.id)),
        command: Some("restore"),
        ..CommitOptions::default()
    };
    let mut tip = EditedTip { edit: &edit, changes: Vec::new() };
    let id = verbs::commit_to_branch(store, task, context, &options, &mut tip)?.id;
    Ok(Restored { id: Some(id), changes: tip.changes, saved: None })
}

fn with_paths(
    store: &Store,
    writer: &Writer,
    present: &Captured,
    source: &Held,
    paths: &[BString],
) -> Result<Captured> {
    let is_whole = store.is_reusable(source)?;
    let mut grafter = Grafter::new(writer, &present.tree)?;
    let view = ext4::view(store, writer.task());
    let (named, paths) = (paths.len(), &with_journals(writer, paths, &source.tree, &present.tree)?);
    for (at, path) in paths.iter().enumerate() {
        if at >= named && dir::lookup(writer, &source.tree, path)?.is_none() {
            grafter.put(path, None, &[])?;
            continue;
        }
        if let Some(file) = graft::obstacle(writer, &present.tree, path)? {
            return Err(MergeError::InTheWay(file.into()).into());
        }
        let entry = match view.is_inside_disk(&source.tree, path)? {
            true => {
                guest_entry(&view, writer, source, path, &view.copy(writer, &source.tree, path)?)?
            }
            false => verbs::entry_at(store, source, path)?,
        };
        if !is_whole {
            writer.flush()?;
            let objects = store.objects().as_ref();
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
        super::try_each([&present.tree, &source.tree, &tree], |tree| Machine::of(writer, tree))?;
    let machine = match before.exists() {
        _ if after == before => present.machine.clone(),
        _ if after == taken => source.machine.clone(),
        true => return Err(MergeError::MixedMachine.into()),
        false => None,
    };
    let tree = builds::retime(writer, &present.tree, &tree)?;
    Ok(Captured { machine, home: present.home.clone(), ..tree.into() })
}

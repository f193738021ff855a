//! Changing the files of a VM or a gVisor sandbox from inside, so that its processes are kept.

use bstr::BString;
use sbx_store::history::{Context, Held, Kind, Role, Workspace};
use sbx_store::objects::Tree;
use sbx_store::storage::{Intent, Writer};
use sbx_store::{Error, Result, Store, Task};

use super::databases::with_journals;
use super::graft::{self, Grafter};
use super::{MergeError, Restored, links};
use crate::driver::WorkingCopy;
use crate::ext4::Excerpt;
use crate::verbs;
use crate::verbs::undo::push_undo_always;

/// Whether a workspace's processes go on while an agent among them changes its files.
pub(super) fn has_guest(store: &Store, workspace: &Workspace) -> Result<bool> {
    let Some(head) = workspace.head.commit.filter(|_| workspace.kind() == Kind::Vm) else {
        return Ok(workspace.kind() == Kind::Gvisor);
    };
    let machine = store.read_commit(head)?.machine.unwrap_or_default();
    Ok(serde_json::from_str(&machine).is_ok_and(|it: serde_json::Value| it["sandbox"].is_object()))
}

/// The VM as it is now, as the safety commit that an undo goes back to.
pub(super) fn save(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
    intent: &Intent,
) -> Result<Held> {
    let (context, head) = (Context::of_workspace(workspace.clone()), workspace.head.commit);
    let message = format!("unsaved work before {} {}", intent.command, intent.description);
    store.hold(verbs::commit_aside(store, task, &context, head, Role::Saved, &message, copy)?)
}

/// Has the guest do what turns one tree of `excerpt` into another.
pub(super) fn apply(
    copy: &mut dyn WorkingCopy,
    writer: &Writer,
    excerpt: &Excerpt,
    from: &Tree,
    to: &Tree,
) -> Result<()> {
    copy.edit_guest(writer, &excerpt.inside(from)?, &excerpt.inside(to)?)
}

/// Makes the guest's `paths` what they are in `source`.
pub(super) fn restore(
    (store, task): (&Store, &Task),
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
    source: &Held,
    paths: &[BString],
    intent: Intent,
) -> Result<Restored> {
    let (saved, writer) =
        (save(store, task, workspace, copy, &intent)?, &Writer::new(store.objects(), task));
    let excerpt = Excerpt::of(writer, &saved.tree, &[&source.tree], paths)?;
    let (before, taken) = (excerpt.take_from(&saved.tree)?, excerpt.take_from(&source.tree)?);
    let mut grafter = Grafter::new(writer, &before)?;
    for path in paths {
        if let Some(file) = graft::obstacle(writer, &before, path)? {
            return Err(MergeError::InTheWay(file.into()).into());
        } else if !excerpt.exists(&source.tree, path)? {
            return Err(Error::not_found("path", path));
        }
    }
    let paths = &with_journals(writer, paths, &taken, &before)?;
    paths.iter().try_for_each(|path| grafter.copy(path, &taken))?;
    let after = links::take(writer, &before, &taken, paths, grafter.finish()?)?;
    let changes = sbx_store::content::diff::trees(writer, Some(&before), &after, &[])?;
    if changes.is_empty() {
        return Ok(Restored::default());
    }
    apply(copy, writer, &excerpt, &before, &after)?;
    let intent = Intent { files_before: Some(saved.id), ..intent };
    store.records().transact(&task.to_finish(), intent, push_undo_always)?;
    Ok(Restored { id: None, changes, saved: Some(saved.id) })
}

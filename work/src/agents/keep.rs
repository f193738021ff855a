//! Going back to a commit from before a hook was installed leaves it installed.

use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use sbx_store::content::diff::Change;
use sbx_store::content::{TreeEditor, blob, dir, path, read};
use sbx_store::history::Held;
use sbx_store::objects::{Body, Commit, CommitId, Content, Entry, Kind, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Result, Store, Task};

use super::Agent;
use super::settings::{MAX_BYTES, Settings};
use crate::host::beneath;

/// `target` with the hooks that `changes` would take out of the workspace at `dir`, as a commit that
/// is in no repo and lasts while it is held. `None` if they take out none.
pub(crate) fn keeping_hooks(
    store: &Store,
    task: &Task,
    dir: &Path,
    (objects, present): (&dyn Objects, &Tree),
    changes: &[Change],
    target: &Held,
) -> Result<Option<Held>> {
    let mut kept = Vec::new();
    for change in changes {
        kept.extend(settings_with_hook(store, task, dir, change)?);
    }
    if kept.is_empty() {
        return Ok(None);
    }
    let writer = Writer::new(store.objects(), task);
    let mut editor = TreeEditor::new(&writer, Some(&target.tree))?;
    for (at, entry, text) in kept {
        let folder = path::split(at).0;
        if dir::lookup(objects, &target.tree, folder)?.is_none()
            && let Some(Entry { meta, .. }) = dir::lookup(objects, present, folder)?
        {
            editor.set_dir(folder, meta)?;
        }
        let content = Content::Blob(blob::write_bytes(&writer, text.as_bytes())?);
        editor.set(at, entry.meta.clone(), Body::File(content))?;
    }
    let commit = Commit { tree: editor.finish()?, ..Commit::clone(target) };
    let id = CommitId(writer.put(Kind::Commit, &commit.encode(), Some(target.id.0))?);
    writer.flush()?;
    store.hold(id).map(Some)
}

/// For a change that takes a hook out: its path, its present entry, and what to put there instead.
fn settings_with_hook<'a>(
    store: &Store,
    task: &Task,
    dir: &Path,
    change: &'a Change,
) -> Result<Option<(&'a [u8], &'a Entry, String)>> {
    let owns = |agent: &Agent| {
        let above = change.path.strip_suffix(agent.project_settings().as_bytes());
        above.is_some_and(|above| above.is_empty() || above.ends_with(b"/"))
    };
    let old = change.old.as_ref().filter(|old| old.content().is_some());
    let Some((agent, old)) = Agent::ALL.into_iter().find(owns).zip(old) else { return Ok(None) };
    // The capture may have stored nothing.
    let (root, mut present) = (beneath::open_reachable(task, dir)?, Vec::new());
    let _ = beneath::open_path(root.as_fd(), &change.path)
        .and_then(|file| file.take(MAX_BYTES as u64).read_to_end(&mut present));
    let Some(command) = Settings::parse(agent, &present).ok().and_then(|it| it.command()) else {
        return Ok(None);
    };
    let stored = match change.new.as_ref().map(Entry::content) {
        None => Some(Vec::new()),
        Some(None) => None,
        Some(Some(content)) => read::to_vec(store.objects().as_ref(), content, MAX_BYTES)?,
    };
    let settings = stored.and_then(|stored| Settings::parse(agent, &stored).ok());
    let changed = settings.filter(|it| it.command().is_none() && it.install(&command).is_ok());
    Ok(changed.map(|settings| (change.path.as_slice(), old, settings.text())))
}

//! `status`, `diff` and `show`.

use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use sbx_store::content::diff::{self, Change};
use sbx_store::content::patch::{self, MAX_TEXT_BYTES, Patch};
use sbx_store::content::{PAGE_BYTES, PathFilter, image, path, read};
use sbx_store::history::{Context, Held, Kind, Workspace};
use sbx_store::objects::{Body, Content, Entry, FILES, Image, Tree};
use sbx_store::storage::Objects;
use sbx_store::{IoContext, Result, Store, Task, parallel};

use crate::capture::{Goal, Ingest};
use crate::driver::{Activity, Purpose, Request, interruption};
use crate::ext4;
use crate::ext4::{Descent, View};
use crate::generated::{Generated, is_generated};
use crate::host::beneath;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    /// No content is read.
    #[default]
    Names,
    /// Also patches, and counts of lines and pages.
    Content,
}

#[derive(Clone, Debug, Default)]
pub struct DiffOptions {
    pub paths: PathFilter,
    pub detail: Detail,
    /// Also changes of mtime alone.
    pub mtimes: bool,
    /// Report each `.git` as one change.
    pub summarize_git: bool,
    /// Read no content of generated paths.
    pub skip_generated: bool,
}

/// A change, with as much detail as was asked for.
#[derive(Clone, Debug)]
pub struct Described {
    pub change: Change,
    pub patch: Patch,
    /// The content differs, and is not text or is too large to compare by lines.
    pub binary: bool,
    /// For an image: the pages that differ, and all of them.
    pub pages: Option<(u64, u64)>,
    /// For a `.git`: how many changes this one stands for.
    pub summarized: u64,
    /// See [`Generated`]. A path that was asked for by name is not.
    pub generated: bool,
}

type Emit<'a> = &'a mut (dyn FnMut(Described) -> Result<()> + Send);

impl From<Change> for Described {
    fn from(change: Change) -> Self {
        let patch = Patch::default();
        Self { change, patch, binary: false, pages: None, summarized: 0, generated: false }
    }
}

impl Described {
    /// The changes from `old` to `new`, with the generated ones marked.
    pub fn between(objects: &dyn Objects, old: Option<&Tree>, new: &Tree) -> Result<Vec<Self>> {
        let changes = diff::trees(objects, old, new, &[])?;
        let (old, new) =
            (old.map(|old| Generated::new(objects, old)), Generated::new(objects, new));
        let mark = |change: Change| {
            Ok(Self { generated: is_generated(old.as_ref(), &new, &change)?, ..change.into() })
        };
        changes.into_iter().map(mark).collect()
    }
}

pub struct Status {
    pub workspace: Workspace,
    pub unsaved: Vec<Described>,
    pub activity: Option<Activity>,
}

pub fn status(request: &Request, context: &Context) -> Result<Status> {
    let mut unsaved = Vec::new();
    let collect = &mut |described: Described| {
        unsaved.push(described);
        Ok(())
    };
    let workspace = compare_workspace(
        request,
        context,
        Purpose::Status,
        None,
        &DiffOptions::default(),
        collect,
    )?;
    if interruption::is_marked(request.store, &workspace) {
        request
            .task
            .warn("a checkout or rollback here was interrupted; run it again, or `sbx rollback`");
    }
    let activity = request.driver(workspace.kind())?.activity(&workspace)?;
    Ok(Status { workspace, unsaved, activity })
}

/// Compares `from`, by default `HEAD`, with the workspace as it is now. Nothing is stored.
pub fn diff_workspace(
    request: &Request,
    context: &Context,
    from: Option<&Held>,
    options: &DiffOptions,
    emit: Emit,
) -> Result<()> {
    compare_workspace(request, context, Purpose::Diff, from, options, emit).map(drop)
}

fn compare_workspace(
    request: &Request,
    context: &Context,
    purpose: Purpose,
    from: Option<&Held>,
    options: &DiffOptions,
    emit: Emit,
) -> Result<Workspace> {
    let Request { store, task, .. } = *request;
    let (guard, workspace) = store.lock_workspace(task, context)?;
    let ingest = Ingest::new(store, task, true)?;
    let goal =
        ingest.goal(workspace.head.commit, Goal { allow_changing: true, ..Goal::default() })?;
    let present = request.with_copy(&workspace, purpose, |copy| {
        parallel::run(|| copy.capture(&ingest.writer, &goal))
    })?;
    drop(guard);
    let from = from.or(goal.parent.as_ref()).map(|commit| &commit.tree);
    let shown = if workspace.kind() == Kind::Gvisor { FILES } else { "" };
    let is_relocated = present.home.is_some_and(|home| home.dir != workspace.path_key());
    let (view, live) = (&View::new(&ingest.writer, task), Some(&*workspace.dir));
    Describer { view, options, live, shown, is_relocated }.run(from, &present.tree, emit)?;
    Ok(workspace)
}

/// With no `from`, everything in `to` is new. The files in changed disks are compared too.
pub fn diff_commits(
    store: &Store,
    task: &Task,
    from: Option<&Held>,
    to: &Held,
    options: &DiffOptions,
    emit: Emit,
) -> Result<()> {
    Describer {
        view: &ext4::view(store, task),
        options,
        live: None,
        shown: "",
        is_relocated: false,
    }
    .run(from.map(|commit| &commit.tree), &to.tree, emit)
}

struct Describer<'a> {
    view: &'a View<'a>,
    options: &'a DiffOptions,
    /// Where the new side's files lie, when they are not all in the store.
    live: Option<&'a Path>,
    /// The directory of the tree that is seen there.
    shown: &'a str,
    /// Some of those name their own directory, and the view has them as a commit would.
    is_relocated: bool,
}

/// The path of the outermost `.git` that `path` is inside.
fn git_dir(path: &[u8]) -> Option<&[u8]> {
    let mut end = 0;
    path::names(path).find_map(|name| {
        end += name.len() + 1;
        (name == b".git" && end <= path.len()).then(|| &path[..end - 1])
    })
}

impl Describer<'_> {
    fn run(&self, old: Option<&Tree>, new: &Tree, emit: Emit) -> Result<()> {
        let descent = if self.live.is_some() { Descent::Never } else { Descent::Always };
        let DiffOptions { paths, mtimes, .. } = self.options;
        let changes =
            self.view.selected_changes((old, new), paths.roots(), paths, *mtimes, descent)?;
        let is_asked_for =
            |git: &[u8]| paths.roots().iter().any(|wanted| path::below(git, wanted).is_some());
        let mut described: Vec<Described> = Vec::new();
        for change in changes {
            let Some(git) = git_dir(&change.path)
                .filter(|git| self.options.summarize_git && !is_asked_for(git))
            else {
                described.push(change.into());
                continue;
            };
            let at = described
                .binary_search_by(|other| other.change.path.as_slice().cmp(git))
                .or_else(|at| {
                    let side = |tree: Option<&Tree>| {
                        tree.map_or(Ok(None), |tree| self.view.lookup(tree, git))
                    };
                    described.insert(
                        at,
                        Change {
                            path: git.into(),
                            old: side(old)?,
                            new: side(Some(new))?,
                            relinked: false,
                        }
                        .into(),
                    );
                    Ok::<_, sbx_store::Error>(at)
                })?;
            described[at].summarized += 1;
        }
        let (old, mut new) =
            (old.map(|old| Generated::new(self.view, old)), Generated::new(self.view, new));
        if let Some(dir) = self.live {
            new = new.reading(self.view.task, dir);
        }
        // Whoever names a generated path wants to see it.
        let mut named = Vec::new();
        for wanted in paths.roots().iter().filter(|root| !root.is_empty()) {
            if new.covers(wanted, false)? || new.covers(wanted, true)? {
                named.push(wanted);
            }
        }
        for mut described in described {
            self.view.task.check()?;
            let change = &described.change;
            described.generated = is_generated(old.as_ref(), &new, change)?
                && !named.iter().any(|wanted| path::below(wanted, &change.path).is_some());
            if self.options.detail == Detail::Content
                && !(described.generated && self.options.skip_generated)
            {
                self.describe(&mut described)?;
            }
            emit(described)?;
        }
        Ok(())
    }

    fn describe(&self, described: &mut Described) -> Result<()> {
        let Change { path, old, new, .. } = &described.change;
        let (old, new) = (old.as_ref(), new.as_ref());
        let as_image = |entry: Option<&Entry>| {
            if let Some(Content::Image(image)) = entry?.content() { Some(image) } else { None }
        };
        if let Some(either) = as_image(new).or(as_image(old)) {
            let [old, new]: [Image; 2] =
                [old, new].map(|entry| as_image(entry).unwrap_or_default());
            let pages = |bytes: u64| bytes.div_ceil(PAGE_BYTES as u64);
            let changed = image::changed_ranges(self.view, old, new)?
                .iter()
                .map(|range| pages(range.end - range.start))
                .sum();
            described.pages = Some((changed, pages(either.len)));
            return Ok(());
        }
        let same_body = old.map(|entry| &entry.body) == new.map(|entry| &entry.body);
        let text = |entry: Option<&Entry>, live| {
            entry
                .filter(|_| !same_body)
                .map_or(Ok(Some(Vec::new())), |entry| self.text(entry, path, live))
        };
        match (text(old, None)?, text(new, self.live)?) {
            (Some(before), Some(after)) => {
                let (old, new) = (old.and_then(patch::git_mode), new.and_then(patch::git_mode));
                described.patch = Patch::between(
                    path,
                    old.map(|mode| (mode, &before[..])),
                    new.map(|mode| (mode, &after[..])),
                );
            }
            _ => described.binary = true,
        }
        Ok(())
    }

    /// `None` for a binary file.
    fn text(&self, entry: &Entry, path: &[u8], live: Option<&Path>) -> Result<Option<Vec<u8>>> {
        let bytes = match (&entry.body, live) {
            (Body::Symlink(target), _) => Some(target.to_vec()),
            (Body::File(content), Some(_))
                if self.is_relocated
                    && let Ok(stored) = read::to_vec(self.view, *content, MAX_TEXT_BYTES) =>
            {
                stored
            }
            (Body::File(content), Some(root)) if content.size() <= MAX_TEXT_BYTES as u64 => {
                let path = path::below(self.shown.as_bytes(), path).unwrap_or(path);
                let mut bytes = Vec::new();
                let file = beneath::open_path(
                    beneath::open_reachable(self.view.task, root)?.as_fd(),
                    path,
                );
                file.and_then(|file| file.take(content.size()).read_to_end(&mut bytes))
                    .context("read", root.join(path::as_host(path)))?;
                Some(bytes)
            }
            (Body::File(content), _) => read::to_vec(self.view, *content, MAX_TEXT_BYTES)?,
            _ => Some(Vec::new()),
        };
        Ok(bytes.filter(|bytes| patch::is_text(bytes)))
    }
}

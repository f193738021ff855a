//! A working copy whose files name its own directory, and whose captures name the home.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::os::fd::AsFd;

use bstr::BString;
use sbx_store::content::{TreeEditor, diff, dir, path, read};
use sbx_store::history::{Held, Kind, Workspace};
use sbx_store::objects::{self, Body, Commit, CommitId, Content, Entry, Tree};
use sbx_store::storage::{Objects, Transaction, Writer};
use sbx_store::{Result, Store, Task, parallel, unless_lost};

use super::home::{Home, differences};
use super::memo::{Memo, Pair, pair};
use super::rewrite::Move;
use super::role::{self, Role};
use super::{cargo, worktree};
use crate::capture::{Capture, Captured, Goal};
use crate::driver::interruption::restore_marked;
use crate::driver::{Purpose, Request, RestoreOptions, WorkingCopy};
use crate::host::beneath;

/// A path at which the disk and the commits differ on purpose.
struct Swap {
    on_disk: Option<Entry>,
    stored: Option<Entry>,
}

type Swaps = BTreeMap<BString, Swap>;

fn body(entry: &Option<Entry>) -> Option<&Body> {
    entry.as_ref().map(|entry| &entry.body)
}

fn pairs(swaps: &Swaps) -> impl Iterator<Item = Pair> {
    swaps.iter().filter_map(|(at, swap)| Some(pair(at, body(&swap.on_disk), body(&swap.stored)?)))
}

/// `tree` with the entry that `side` picks at each of `swaps`.
fn edited(
    writer: &Writer,
    tree: &Tree,
    swaps: &Swaps,
    side: fn(&Swap) -> &Option<Entry>,
) -> Result<Tree> {
    let mut edits = swaps.iter().filter(|(_, swap)| swap.on_disk != swap.stored).peekable();
    if edits.peek().is_none() {
        return Ok(tree.clone());
    }
    let mut editor = TreeEditor::new(writer, Some(tree))?;
    for (at, swap) in edits {
        match side(swap).clone() {
            Some(entry) => editor.set(at, entry.meta, entry.body)?,
            None => editor.remove(at)?,
        }
    }
    editor.finish()
}

/// The translation between one workspace's files and its commits.
struct Place<'a> {
    store: &'a Store,
    workspace: &'a Workspace,
    memo: Memo,
    /// It is about to be removed, so its private git directories are stored after all.
    is_last: bool,
}

impl<'a> Place<'a> {
    fn new(store: &'a Store, workspace: &'a Workspace, purpose: Purpose) -> Self {
        let memo = Memo::load(store, workspace);
        Self { store, workspace, memo, is_last: purpose == Purpose::Remove }
    }

    fn dir(&self) -> &'a [u8] {
        self.workspace.path_key()
    }

    fn home(&self, commit: Option<&Held>) -> Home {
        let assumed = || match &self.memo.home {
            Some(dir) => Home::assumed(dir),
            // What lies under an overlay was there before it.
            None if self.workspace.tie.overlay.is_some() => Home::unnamed(self.dir()),
            None => Home::assumed(self.dir()),
        };
        commit.and_then(|commit| Home::of(commit)).unwrap_or_else(assumed)
    }

    fn remember(&mut self, pairs: HashSet<Pair>) {
        if pairs != self.memo.pairs {
            self.memo.pairs = pairs;
            self.memo.save(self.store, self.workspace);
        }
    }

    fn remember_too(&mut self, swaps: &Swaps) {
        self.remember(pairs(swaps).chain(self.memo.pairs.iter().copied()).collect());
    }

    /// A file that was just scanned. A dry writer has kept none of it.
    fn scanned(&self, writer: &Writer, at: &[u8], content: Content) -> Result<Option<Vec<u8>>> {
        if !writer.is_dry() {
            return read::to_vec(writer, content, role::MAX_BYTES);
        }
        let (root, mut bytes) =
            (beneath::open_reachable(writer.task(), &self.workspace.dir)?, Vec::new());
        let file = beneath::open_path(root.as_fd(), at);
        let read = file.and_then(|file| file.take(content.size()).read_to_end(&mut bytes));
        Ok(read.ok().map(|_| bytes))
    }

    /// What a commit holds for the files `present`. Only what differs from the parent can name
    /// this directory.
    fn to_store(&self, writer: &Writer, goal: &Goal, present: &Tree) -> Result<(Tree, Swaps)> {
        let (home, mut swaps, mut unknown) =
            (self.home(goal.parent.as_ref()), Swaps::new(), Vec::new());
        let (is_away, parent) = (home.dir != self.dir(), goal.parent.as_ref().map(|it| &it.tree));
        if !is_away && self.memo.pairs.is_empty() {
            return Ok((present.clone(), swaps));
        }
        differences(writer, parent, present, &mut |at, old, new| {
            let on_disk = new.map(|new| &new.body);
            let is_known = |old: &Entry| self.memo.pairs.contains(&pair(at, on_disk, &old.body));
            let stored = match (old, new) {
                (Some(old), Some(new))
                    if old.dir().is_none() && worktree::is_private(writer, new)? =>
                {
                    let is_replaced = |target: &Held| {
                        let next = dir::lookup(writer, &target.tree, at);
                        next.map(|next| next.is_none_or(|next| next.body != old.body))
                    };
                    if self.is_last || goal.target.as_ref().map_or(Ok(false), is_replaced)? {
                        return Ok(false);
                    }
                    Some(old.clone())
                }
                // A parent that has lost data may have lost this.
                (Some(old), Some(new)) if goal.reusable && is_known(old) => {
                    Some(Entry { body: old.body.clone(), ..new.clone() })
                }
                (Some(old), None) if goal.reusable && is_known(old) => Some(old.clone()),
                (_, Some(new)) if is_away => {
                    match role::of(writer, present, self.dir(), at, new)? {
                        Some(Role::BoundCache) => old.filter(|_| goal.reusable).cloned(),
                        None | Some(Role::Lock | Role::PidFile | Role::BuildRecord) => {
                            return Ok(true);
                        }
                        Some(role) => {
                            unknown.push((BString::from(at), new.clone(), role));
                            return Ok(false);
                        }
                    }
                }
                _ => return Ok(true),
            };
            swaps.insert(at.into(), Swap { on_disk: new.cloned(), stored });
            Ok(false)
        })?;
        if !unknown.is_empty() {
            writer.flush()?;
        }
        for (at, entry, role) in unknown {
            let read = |content| self.scanned(writer, &at, content);
            let body = Move { from: self.dir(), to: &home.dir }.body(writer, &entry, role, read)?;
            let stored = Some(Entry { body, ..entry.clone() });
            swaps.insert(at, Swap { on_disk: Some(entry), stored });
        }
        let tree = edited(writer, present, &swaps, |swap| &swap.stored)?;
        // At home, a lock that was left out is carried only until there is something to commit.
        if !is_away && !swaps.is_empty() {
            let changes = unless_lost(diff::trees(writer, parent, &tree, &[]), true)?;
            if changes.is_none_or(|changes| !changes.is_empty()) {
                return Ok((present.clone(), Swaps::new()));
            }
        }
        Ok((tree, swaps))
    }

    /// How the files for `to` differ from it here. `present` is what is on disk, unless the
    /// workspace is new; its objects are in `objects`.
    fn to_disk(
        &self,
        writer: &Writer,
        objects: &dyn Objects,
        present: Option<&Present>,
        to: &Held,
    ) -> Result<Swaps> {
        let (home, mut swaps) = (self.home(Some(to)), Swaps::new());
        let is_away = home.dir != self.dir();
        for (at, swap) in present.iter().filter(|it| it.is_stored).flat_map(|it| &it.swaps) {
            let stored = dir::lookup(objects, &to.tree, at)?;
            if let Some(entry) = stored.as_ref().filter(|_| body(&stored) == body(&swap.stored)) {
                let on_disk = swap.on_disk.clone().map(|on_disk| match on_disk.dir() {
                    Some(_) => on_disk,
                    None => Entry { body: on_disk.body, ..entry.clone() },
                });
                swaps.insert(at.clone(), Swap { on_disk, stored });
            }
        }
        let read = |content| read::to_vec(objects, content, role::MAX_BYTES);
        for (at, entry, role) in home.bound(objects, present.map(|it| &it.tree), &to.tree)? {
            if swaps.contains_key(&at) {
                continue;
            }
            let text = || entry.content().map_or(Ok(None), read).map(Option::unwrap_or_default);
            // A lock that is there belongs to whoever works here.
            let own_lock = || -> Result<Option<Entry>> {
                let Some(present) = present else { return Ok(None) };
                let own = dir::lookup(objects, &present.tree, &at)?;
                Ok(own.filter(|own| present.is_stored || own.body == entry.body))
            };
            let on_disk = match role {
                Role::Lock => own_lock()?,
                Role::PidFile if role::writer_lives(&text()?, entry.meta.mtime, &home.dir) => {
                    own_lock()?
                }
                Role::BuildRecord => match cargo::compiled_in(objects, &to.tree, &at)? {
                    Some(dir) if dir != self.dir() => None,
                    _ => continue,
                },
                _ if !is_away => continue,
                Role::BoundCache => None,
                Role::GitLink if worktree::leads_out(&home.dir, &at, &text()?) => {
                    Some(self.private_git(writer, &home, &at, &text()?, &entry)?)
                }
                role => {
                    let moved = Move { from: &home.dir, to: self.dir() };
                    Some(Entry { body: moved.body(writer, &entry, role, read)?, ..entry.clone() })
                }
            };
            if on_disk.as_ref() != Some(&entry) {
                swaps.insert(at, Swap { on_disk, stored: Some(entry) });
            }
        }
        Ok(swaps)
    }

    fn private_git(
        &self,
        writer: &Writer,
        home: &Home,
        at: &[u8],
        link: &[u8],
        entry: &Entry,
    ) -> Result<Entry> {
        for original in self.memo.sources.iter().chain([&home.dir]) {
            let git = path::as_host(original).join(path::as_host(at));
            if let Some(private) = worktree::copy(writer, &git, link, entry)? {
                return Ok(private);
            }
        }
        Ok(entry.clone())
    }

    /// `to` with `swaps`, as a commit that is in no repo and lasts while it is held.
    fn localized(&mut self, writer: &Writer, to: &Held, swaps: &Swaps) -> Result<Held> {
        let home = Some(self.home(Some(to)).dir).filter(|home| home != self.dir());
        if home != self.memo.home {
            self.memo.home = home;
            self.memo.save(self.store, self.workspace);
        }
        self.remember_too(swaps);
        let tree = edited(writer, &to.tree, swaps, |swap| &swap.on_disk)?;
        if tree == to.tree {
            return Ok(to.clone());
        }
        let commit = Commit { tree, ..Commit::clone(to) };
        let id = CommitId(writer.put(objects::Kind::Commit, &commit.encode(), Some(to.id.0))?);
        // The stat cache will name these objects.
        writer.flush()?;
        self.store.hold(id)
    }
}

/// What the last capture found on disk.
struct Present {
    tree: Tree,
    swaps: Swaps,
    /// Whether the store has all of it.
    is_stored: bool,
}

pub(crate) struct Relocated<'a> {
    copy: &'a mut dyn WorkingCopy,
    place: Place<'a>,
    present: Option<Present>,
}

/// In a sandbox, programs see paths of its own, whatever its place on the host.
fn runs_on_host(workspace: &Workspace) -> bool {
    matches!(workspace.kind(), Kind::Directory | Kind::Overlay)
        || (workspace.kind() == Kind::Lazy && workspace.tie.overlay.is_some())
}

impl Relocated<'_> {
    /// Lends `copy` to `work` as commits see it.
    pub fn lend<T>(
        store: &Store,
        workspace: &Workspace,
        purpose: Purpose,
        copy: &mut dyn WorkingCopy,
        work: impl FnOnce(&mut dyn WorkingCopy) -> T,
    ) -> T {
        if !runs_on_host(workspace) {
            return work(copy);
        }
        work(&mut Relocated { copy, place: Place::new(store, workspace, purpose), present: None })
    }
}

impl Capture for Relocated<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let captured = self.copy.capture(writer, goal)?;
        let (tree, swaps) = self.place.to_store(writer, goal, &captured.tree)?;
        let has_private_git =
            swaps.values().any(|swap| matches!(body(&swap.on_disk), Some(Body::Dir(_))));
        if writer.is_dry() && goal.discarding && goal.target.is_some() && has_private_git {
            // Giving up the files does not give up the repository, which only the store can carry over.
            return self.capture(&Writer::new(self.place.store.objects(), writer.task()), goal);
        }
        if !swaps.is_empty() && goal.target.is_some() {
            // The restore that follows keeps some of these files.
            writer.flush()?;
        }
        self.place.remember_too(&swaps);
        self.present =
            Some(Present { tree: captured.tree.clone(), swaps, is_stored: !writer.is_dry() });
        let home = captured.machine.is_none().then(|| self.place.home(goal.parent.as_ref()));
        Ok(Captured { tree, home, ..captured })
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
        if let Some(present) = &self.present {
            self.place.remember(pairs(&present.swaps).collect());
        }
    }
}

impl WorkingCopy for Relocated<'_> {
    fn make_way(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: &Tree,
        to: &Tree,
    ) -> Result<()> {
        self.copy.make_way(task, objects, from, to)
    }

    fn secure(&mut self, task: &Task, stored: &Tree, to: Option<&Tree>) -> Result<()> {
        self.copy.secure(task, stored, to)
    }

    fn restore(
        &mut self,
        task: &Task,
        objects: &dyn Objects,
        from: Option<&Tree>,
        to: &Held,
        options: RestoreOptions,
    ) -> Result<bool> {
        let (present, writer) =
            (self.present.take(), Writer::new(self.place.store.objects(), task));
        let swaps = self.place.to_disk(&writer, objects, present.as_ref(), to)?;
        let to = self.place.localized(&writer, to, &swaps)?;
        self.copy.restore(task, objects, present.as_ref().map(|it| &it.tree).or(from), &to, options)
    }
}

/// What the last commit of `workspace` holds for the files `present`.
pub(crate) fn as_stored(
    store: &Store,
    workspace: &Workspace,
    writer: &Writer,
    goal: &Goal,
    present: &Tree,
) -> Result<Tree> {
    Ok(Place::new(store, workspace, Purpose::Remove).to_store(writer, goal, present)?.0)
}

/// Gives a new `workspace`, which holds exactly `commit`, its own path.
pub(crate) fn settle(
    request: &Request,
    workspace: &Workspace,
    commit: &Held,
    source: Option<&Workspace>,
) -> Result<()> {
    let Request { store, task, .. } = *request;
    if !runs_on_host(workspace) {
        return Ok(());
    }
    let _guard = store.locks.take(task, workspace.lock_name())?;
    let mut place = Place::new(store, workspace, Purpose::Edit);
    if let Some(source) = source {
        place.memo = Memo::of_fork(store, source);
        place.memo.save(store, workspace);
    }
    let (writer, objects) = (Writer::new(store.objects(), task), store.objects().as_ref());
    let swaps = place.to_disk(&writer, objects, None, commit)?;
    let localized = place.localized(&writer, commit, &swaps)?;
    if localized.id == commit.id {
        return Ok(());
    }
    let write = |copy: &mut dyn WorkingCopy| {
        let (from, options) = (Some(&commit.tree), RestoreOptions::default());
        parallel::run(|| copy.restore(task, objects, from, &localized, options)).map(drop)
    };
    let open = || {
        request.driver(workspace.kind())?.open(request, workspace, Purpose::Edit, Box::new(write))
    };
    // Whatever this user cannot restore was noted as the workspace was filled.
    restore_marked(store, task, workspace, None, || open().map(|()| true), |_| Ok(()))
}

//! New workspaces from a commit: `checkout --to` and `fork`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use sbx_store::content::{dir, path, read};
use sbx_store::history::{
    Context, Head, Held, Identity, RefKind, Role, Tie, Workspace, WorkspaceError, check_ref_name,
};
use sbx_store::objects::{Body, CommitId, DirId};
use sbx_store::storage::{Intent, key};
use sbx_store::{Error, IoContext, Result, Store, Task, parallel};

use super::capture::Ingest;
use super::directory::with_copy;
use super::switch::{clear_interrupted, fill, mark_interrupted, rollback, was_interrupted};
use super::{Goal, RollbackOptions, WorkingCopy};

const MAX_FORKS: usize = 10_000;
/// Launcher scripts are small, and reading every program would slow a fork down.
const MAX_SCRIPT_BYTES: u64 = 16 << 10;

/// A workspace to be made.
#[derive(Clone, Debug)]
pub struct NewWorkspace {
    /// Canonical; `None` to make only the branch.
    pub dir: Option<PathBuf>,
    pub branch: Option<String>,
    /// Whether the branch is made too.
    pub is_new_branch: bool,
}

pub struct Forked {
    pub commit: Held,
    pub forks: Vec<NewWorkspace>,
    pub workspaces: Vec<Workspace>,
}

impl NewWorkspace {
    /// Branches `prefix/1` to `prefix/count`, at `to/1` and so on. The prefix defaults to `to`'s name.
    pub fn numbered(count: usize, to: Option<&Path>, prefix: Option<&str>) -> Result<Vec<Self>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::invalid(
                "number of forks",
                count.to_string(),
                format!("give 1 to {MAX_FORKS}"),
            ));
        }
        let to = to.map(Store::canonical).transpose()?;
        let prefix = prefix.map(str::to_owned).or_else(|| {
            Some(to.as_ref()?.file_name()?.to_string_lossy().replace(char::is_whitespace, "-"))
        });
        let prefix =
            prefix.ok_or_else(|| Error::invalid("fork", "", "it needs a directory or a prefix"))?;
        let fork = |number: usize| Self {
            dir: to.as_ref().map(|to| to.join(number.to_string())),
            branch: Some(format!("{}/{number}", prefix.trim_end_matches('/'))),
            is_new_branch: true,
        };
        Ok((1..=count).map(fork).collect())
    }
}

/// Makes a workspace at `revision` in an empty or absent directory.
pub fn checkout_to(
    store: &Store,
    task: &Task,
    context: &Context,
    revision: &str,
    new_branch: Option<&str>,
    to: &Path,
) -> Result<Workspace> {
    let resolved = store.resolve(task, context, revision)?;
    let repo = context.repo.as_ref().unwrap_or(&resolved.repo);
    let branch = new_branch.map(str::to_owned).or(resolved.branch.clone());
    let new = [NewWorkspace {
        dir: Some(Store::canonical(to)?),
        branch,
        is_new_branch: new_branch.is_some(),
    }];
    let made = match resume(store, task, repo, &new)? {
        Some(resumed)
            if resumed.iter().all(|workspace| workspace.head.commit == Some(resolved.id)) =>
        {
            resumed
        }
        _ => copy_out(store, task, "checkout", repo, &store.hold(resolved.id)?, &new)?,
    };
    made.into_iter().next().ok_or_else(|| Error::not_found("workspace", to.as_os_str().as_bytes()))
}

/// Makes `forks` by copying. An empty `revision` in a workspace includes its unsaved work.
pub fn fork(
    store: &Store,
    task: &Task,
    context: &Context,
    revision: &str,
    forks: Vec<NewWorkspace>,
    copy: Option<&mut dyn WorkingCopy>,
) -> Result<Forked> {
    let repo = match &context.repo {
        Some(repo) => repo.clone(),
        None => store.resolve(task, context, revision)?.repo,
    };
    if let Some(workspaces) = resume(store, task, &repo, &forks)?
        && let Some(id) = workspaces.last().and_then(|last| last.head.commit)
    {
        return Ok(Forked { commit: store.hold(id)?, forks, workspaces });
    }
    check_new_workspaces(store, task, &repo, &forks)?;
    let commit = fork_point(store, task, context, revision, copy)?;
    let workspaces = copy_out(store, task, "fork", &repo, &commit, &forks)?;
    if !workspaces.is_empty() {
        warn_of_links_back(store, task, context, &commit)?;
    }
    Ok(Forked { commit, forks, workspaces })
}

/// Warns once if forks of `commit` would use files of the context's workspace, as a virtualenv does.
pub fn warn_of_links_back(
    store: &Store,
    task: &Task,
    context: &Context,
    commit: &Held,
) -> Result<()> {
    if let Some(source) = context.workspace.as_ref()
        && let Some(found) =
            parallel::run(|| find_link_into(store, commit.tree.root, b"", source.path_key()))?
    {
        task.warn(format!("{found:?}, and perhaps others, points back into {}, so the forks use the original's files there", source.dir.display()));
    }
    Ok(())
}

/// The commit that forks start from. Unsaved work becomes one that the source does not move to.
pub fn fork_point(
    store: &Store,
    task: &Task,
    context: &Context,
    revision: &str,
    copy: Option<&mut dyn WorkingCopy>,
) -> Result<Held> {
    if context.workspace.is_none() || !revision.is_empty() {
        return store.hold(store.resolve(task, context, revision)?.id);
    }
    let (_guard, workspace) = store.lock_workspace(task, context)?;
    if was_interrupted(store, &workspace) {
        return Err(WorkspaceError::Interrupted(workspace.dir).into());
    }
    let intent = context.intent("save", "unsaved work, as forked");
    let saved = with_copy(store, &workspace, copy, |copy| {
        save_unsaved(store, task, &workspace, copy, intent, Role::Normal, false)
    })?;
    store.hold(saved.or(workspace.head.commit).ok_or(WorkspaceError::NoCommit)?)
}

/// Stores the locked `workspace` as a commit off its branch, unless nothing is unsaved.
pub(crate) fn save_unsaved(
    store: &Store,
    task: &Task,
    workspace: &Workspace,
    copy: &mut dyn WorkingCopy,
    intent: Intent,
    role: Role,
    exact: bool,
) -> Result<Option<CommitId>> {
    parallel::run(|| {
        let ingest = Ingest::new(store, task, false)?;
        let goal = ingest.goal(workspace.head.commit, Goal { exact, ..Goal::default() })?;
        let present = copy.capture(&ingest.writer, &goal)?;
        if goal.parent.is_some() && goal.unsaved(&ingest.writer, &present.tree)?.is_empty() {
            return Ok(None);
        }
        ingest
            .set_aside(intent, &workspace.tie.repo, &present, workspace.head.commit, role, copy)
            .map(Some)
    })
}

/// Fails unless the new branches are free, and the directories are empty or absent.
pub fn check_new_workspaces(
    store: &Store,
    task: &Task,
    repo: &str,
    all: &[NewWorkspace],
) -> Result<()> {
    for new in all {
        if let Some(branch) = new.branch.as_ref().filter(|_| new.is_new_branch) {
            check_ref_name(branch)?;
            store
                .read_ref(repo, RefKind::Branch, branch)?
                .map_or(Ok(()), |_| Err(Error::exists("branch", branch)))?;
        }
        let Some(dir) = &new.dir else { continue };
        if dir.starts_with(store.path()) || store.path().starts_with(dir) {
            return Err(Error::StoreInside { store: store.path().into(), dir: dir.clone() });
        }
        let is_taken = |old: Workspace| {
            old.tie.manager.is_some() || (!old.is_missing() && !task.sees(&old.tie.repo))
        };
        let is_empty = match fs::read_dir(dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => true,
            Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => false,
            entries => entries.context("list", dir)?.next().is_none(),
        };
        if !is_empty || Workspace::at(store.records(), dir)?.is_some_and(is_taken) {
            return Err(WorkspaceError::NotEmpty(dir.clone()).into());
        }
    }
    let above = all.iter().find_map(|new| new.dir.as_ref()?.parent());
    if let Some((outer, _)) = above.map(|dir| store.workspace_around(dir)).transpose()?.flatten()
        && task.sees(&outer.tie.repo)
        && !outer.is_missing()
    {
        task.warn(format!(
            "the new directory is inside the workspace {}, whose commits will hold it and \
             whose rollbacks will remove it; choose one outside, or list it in .sbxignore",
            outer.dir.display()
        ));
    }
    Ok(())
}

/// Logs new branches and `workspaces` as one operation.
pub fn add_workspaces(
    store: &Store,
    task: &Task,
    command: &str,
    repo: &str,
    commit: &Held,
    new: &[NewWorkspace],
    workspaces: &[Workspace],
) -> Result<()> {
    let intent =
        Intent::new(command, Some(repo), format!("{} from {}", new.len(), commit.id.short()));
    store.records().transact(task, intent, |transaction| {
        for branch in
            new.iter().filter(|new| new.is_new_branch).filter_map(|new| new.branch.as_ref())
        {
            store.add_ref(transaction, repo, RefKind::Branch, branch, commit.id)?;
        }
        workspaces.iter().try_for_each(|workspace| store.put_workspace(transaction, workspace))
    })
}

fn copy_out(
    store: &Store,
    task: &Task,
    command: &str,
    repo: &str,
    commit: &Held,
    new: &[NewWorkspace],
) -> Result<Vec<Workspace>> {
    let (mut workspaces, mut guards) = (Vec::new(), Vec::new());
    // Or two requests could both find a directory empty, and both fill it.
    for dir in BTreeSet::from_iter(new.iter().filter_map(|new| new.dir.as_ref())) {
        guards.push(store.locks.take(task, key(&[b"new", dir.as_os_str().as_bytes()]))?);
    }
    check_new_workspaces(store, task, repo, new)?;
    for (dir, branch) in new.iter().filter_map(|new| Some((new.dir.as_ref()?, &new.branch))) {
        fs::create_dir_all(dir).context("create", dir)?;
        let head = Head { branch: branch.clone(), commit: Some(commit.id), merging: None };
        let workspace =
            Workspace { dir: dir.clone(), tie: Tie::new(repo, Some(Identity::of(dir)?)), head };
        guards.push(store.locks.take(task, workspace.lock_name())?);
        mark_interrupted(store, &workspace)?;
        workspaces.push(workspace);
    }
    let added = add_workspaces(store, task, command, repo, commit, new, &workspaces);
    added.inspect_err(|_| {
        workspaces.iter().for_each(|workspace| clear_interrupted(store, workspace))
    })?;
    parallel::run(|| {
        workspaces.iter().try_for_each(|workspace| fill(store, task, workspace, None, commit))
    })?;
    Ok(workspaces)
}

/// Finishes `new`, if an earlier run made exactly these and was interrupted.
fn resume(
    store: &Store,
    task: &Task,
    repo: &str,
    new: &[NewWorkspace],
) -> Result<Option<Vec<Workspace>>> {
    let mut found = Vec::new();
    for new in new {
        let workspace =
            new.dir.as_ref().map(|dir| Workspace::at(store.records(), dir)).transpose()?.flatten();
        match workspace.filter(|old| {
            old.tie.repo == repo && old.head.branch == new.branch && !old.is_missing()
        }) {
            Some(workspace) => found.push(workspace),
            None => return Ok(None),
        }
    }
    let unfinished: Vec<_> =
        found.iter().filter(|workspace| was_interrupted(store, workspace)).cloned().collect();
    for workspace in &unfinished {
        rollback(
            store,
            task,
            &Context::of_workspace(workspace.clone()),
            "",
            RollbackOptions::default(),
            None,
        )?;
    }
    Ok((!unfinished.is_empty()).then_some(found))
}

/// A symlink, or a script whose first lines name an interpreter, under the host path `source`.
fn find_link_into(store: &Store, dir: DirId, at: &[u8], source: &[u8]) -> Result<Option<BString>> {
    let objects = store.objects().as_ref();
    for entry in dir::load(objects, dir)? {
        let points_back = match entry.body {
            Body::Dir(inner) => {
                match find_link_into(store, inner, &path::join(at, &entry.name), source)? {
                    None => false,
                    found => return Ok(found),
                }
            }
            Body::Symlink(ref target) => path::below(source, target).is_some(),
            Body::File(content)
                if entry.meta.mode & 0o111 != 0 && content.size() <= MAX_SCRIPT_BYTES =>
            {
                let text =
                    read::to_vec(objects, content, MAX_SCRIPT_BYTES as usize)?.unwrap_or_default();
                text.starts_with(b"#!")
                    && text.lines().take(2).any(|line| line.contains_str([source, b"/"].concat()))
            }
            _ => false,
        };
        if points_back {
            return Ok(Some(path::join(at, &entry.name)));
        }
    }
    Ok(None)
}

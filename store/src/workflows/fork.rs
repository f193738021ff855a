//! New workspaces from a commit: `checkout --to` and `fork`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};

use super::capture::Ingest;
use super::{Goal, RollbackOptions, WorkingCopy};
use crate::content::{dir, path, read};
use crate::history::{
    Context, Head, Held, RefKind, Role, Tie, Workspace, WorkspaceError, check_ref_name,
};
use crate::host::Identity;
use crate::objects::{Body, CommitId, DirId};
use crate::storage::{Intent, key};
use crate::{Error, IoContext, Result, Store, Task, parallel};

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

impl Store {
    /// Makes a workspace at `revision` in an empty or absent directory.
    pub fn checkout_to(
        &self,
        task: &Task,
        context: &Context,
        revision: &str,
        new_branch: Option<&str>,
        to: &Path,
    ) -> Result<Workspace> {
        let resolved = self.resolve(task, context, revision)?;
        let repo = context.repo.as_ref().unwrap_or(&resolved.repo);
        let branch = new_branch.map(str::to_owned).or(resolved.branch.clone());
        let new = [NewWorkspace {
            dir: Some(Self::canonical(to)?),
            branch,
            is_new_branch: new_branch.is_some(),
        }];
        let made = match self.resume(task, repo, &new)? {
            Some(resumed)
                if resumed.iter().all(|workspace| workspace.head.commit == Some(resolved.id)) =>
            {
                resumed
            }
            _ => self.copy_out(task, "checkout", repo, &self.hold(resolved.id)?, &new)?,
        };
        made.into_iter()
            .next()
            .ok_or_else(|| Error::not_found("workspace", to.as_os_str().as_bytes()))
    }

    /// Makes `forks` by copying. An empty `revision` in a workspace includes its unsaved work.
    pub fn fork(
        &self,
        task: &Task,
        context: &Context,
        revision: &str,
        forks: Vec<NewWorkspace>,
        copy: Option<&mut dyn WorkingCopy>,
    ) -> Result<Forked> {
        let repo = match &context.repo {
            Some(repo) => repo.clone(),
            None => self.resolve(task, context, revision)?.repo,
        };
        if let Some(workspaces) = self.resume(task, &repo, &forks)?
            && let Some(id) = workspaces.last().and_then(|last| last.head.commit)
        {
            return Ok(Forked { commit: self.hold(id)?, forks, workspaces });
        }
        self.check_new_workspaces(task, &repo, &forks)?;
        let commit = self.fork_point(task, context, revision, copy)?;
        let workspaces = self.copy_out(task, "fork", &repo, &commit, &forks)?;
        if !workspaces.is_empty() {
            self.warn_of_links_back(task, context, &commit)?;
        }
        Ok(Forked { commit, forks, workspaces })
    }

    /// Warns once if forks of `commit` would use files of the context's workspace, as a virtualenv does.
    pub fn warn_of_links_back(&self, task: &Task, context: &Context, commit: &Held) -> Result<()> {
        if let Some(source) = context.workspace.as_ref()
            && let Some(found) =
                parallel::run(|| self.find_link_into(commit.tree.root, b"", source.path_key()))?
        {
            task.warn(format!("{found:?}, and perhaps others, points back into {}, so the forks use the original's files there", source.dir.display()));
        }
        Ok(())
    }

    /// The commit that forks start from. Unsaved work becomes one that the source does not move to.
    pub fn fork_point(
        &self,
        task: &Task,
        context: &Context,
        revision: &str,
        copy: Option<&mut dyn WorkingCopy>,
    ) -> Result<Held> {
        if context.workspace.is_none() || !revision.is_empty() {
            return self.hold(self.resolve(task, context, revision)?.id);
        }
        let (_guard, workspace) = self.lock_workspace(task, context)?;
        if self.was_interrupted(&workspace) {
            return Err(WorkspaceError::Interrupted(workspace.dir).into());
        }
        let intent = context.intent("save", "unsaved work, as forked");
        let saved = self.with_copy(&workspace, copy, |copy| {
            self.save_unsaved(task, &workspace, copy, intent, Role::Normal, false)
        })?;
        self.hold(saved.or(workspace.head.commit).ok_or(WorkspaceError::NoCommit)?)
    }

    /// Stores the locked `workspace` as a commit off its branch, unless nothing is unsaved.
    pub(crate) fn save_unsaved(
        &self,
        task: &Task,
        workspace: &Workspace,
        copy: &mut dyn WorkingCopy,
        intent: Intent,
        role: Role,
        exact: bool,
    ) -> Result<Option<CommitId>> {
        parallel::run(|| {
            let ingest = Ingest::new(self, task, false)?;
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
        &self,
        task: &Task,
        repo: &str,
        all: &[NewWorkspace],
    ) -> Result<()> {
        for new in all {
            if let Some(branch) = new.branch.as_ref().filter(|_| new.is_new_branch) {
                check_ref_name(branch)?;
                self.read_ref(repo, RefKind::Branch, branch)?
                    .map_or(Ok(()), |_| Err(Error::exists("branch", branch)))?;
            }
            let Some(dir) = &new.dir else { continue };
            if dir.starts_with(self.path()) || self.path().starts_with(dir) {
                return Err(Error::StoreInside { store: self.path().into(), dir: dir.clone() });
            }
            let is_taken = |old: Workspace| {
                old.tie.manager.is_some() || (!old.is_missing() && !task.sees(&old.tie.repo))
            };
            let is_empty = match fs::read_dir(dir) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => true,
                Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => false,
                entries => entries.context("list", dir)?.next().is_none(),
            };
            if !is_empty || Workspace::at(self.records(), dir)?.is_some_and(is_taken) {
                return Err(WorkspaceError::NotEmpty(dir.clone()).into());
            }
        }
        let above = all.iter().find_map(|new| new.dir.as_ref()?.parent());
        if let Some((outer, _)) = above.map(|dir| self.workspace_around(dir)).transpose()?.flatten()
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
        &self,
        task: &Task,
        command: &str,
        repo: &str,
        commit: &Held,
        new: &[NewWorkspace],
        workspaces: &[Workspace],
    ) -> Result<()> {
        let intent =
            Intent::new(command, Some(repo), format!("{} from {}", new.len(), commit.id.short()));
        self.records().transact(task, intent, |transaction| {
            for branch in
                new.iter().filter(|new| new.is_new_branch).filter_map(|new| new.branch.as_ref())
            {
                self.add_ref(transaction, repo, RefKind::Branch, branch, commit.id)?;
            }
            workspaces.iter().try_for_each(|workspace| self.put_workspace(transaction, workspace))
        })
    }

    fn copy_out(
        &self,
        task: &Task,
        command: &str,
        repo: &str,
        commit: &Held,
        new: &[NewWorkspace],
    ) -> Result<Vec<Workspace>> {
        let (mut workspaces, mut guards) = (Vec::new(), Vec::new());
        // Or two requests could both find a directory empty, and both fill it.
        for dir in BTreeSet::from_iter(new.iter().filter_map(|new| new.dir.as_ref())) {
            guards.push(self.locks.take(task, key(&[b"new", dir.as_os_str().as_bytes()]))?);
        }
        self.check_new_workspaces(task, repo, new)?;
        for (dir, branch) in new.iter().filter_map(|new| Some((new.dir.as_ref()?, &new.branch))) {
            fs::create_dir_all(dir).context("create", dir)?;
            let head = Head { branch: branch.clone(), commit: Some(commit.id), merging: None };
            let workspace =
                Workspace { dir: dir.clone(), tie: Tie::new(repo, Some(Identity::of(dir)?)), head };
            guards.push(self.locks.take(task, workspace.lock_name())?);
            self.mark_interrupted(&workspace)?;
            workspaces.push(workspace);
        }
        let added = self.add_workspaces(task, command, repo, commit, new, &workspaces);
        added.inspect_err(|_| {
            workspaces.iter().for_each(|workspace| self.clear_interrupted(workspace))
        })?;
        parallel::run(|| {
            workspaces.iter().try_for_each(|workspace| self.fill(task, workspace, None, commit))
        })?;
        Ok(workspaces)
    }

    /// Finishes `new`, if an earlier run made exactly these and was interrupted.
    fn resume(
        &self,
        task: &Task,
        repo: &str,
        new: &[NewWorkspace],
    ) -> Result<Option<Vec<Workspace>>> {
        let mut found = Vec::new();
        for new in new {
            let workspace = new
                .dir
                .as_ref()
                .map(|dir| Workspace::at(self.records(), dir))
                .transpose()?
                .flatten();
            match workspace.filter(|old| {
                old.tie.repo == repo && old.head.branch == new.branch && !old.is_missing()
            }) {
                Some(workspace) => found.push(workspace),
                None => return Ok(None),
            }
        }
        let unfinished: Vec<_> =
            found.iter().filter(|workspace| self.was_interrupted(workspace)).cloned().collect();
        for workspace in &unfinished {
            self.rollback(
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
    fn find_link_into(&self, dir: DirId, at: &[u8], source: &[u8]) -> Result<Option<BString>> {
        let objects = self.objects().as_ref();
        for entry in dir::load(objects, dir)? {
            let points_back = match entry.body {
                Body::Dir(inner) => {
                    match self.find_link_into(inner, &path::join(at, &entry.name), source)? {
                        None => false,
                        found => return Ok(found),
                    }
                }
                Body::Symlink(ref target) => path::below(source, target).is_some(),
                Body::File(content)
                    if entry.meta.mode & 0o111 != 0 && content.size() <= MAX_SCRIPT_BYTES =>
                {
                    let text = read::to_vec(objects, content, MAX_SCRIPT_BYTES as usize)?
                        .unwrap_or_default();
                    text.starts_with(b"#!")
                        && text
                            .lines()
                            .take(2)
                            .any(|line| line.contains_str([source, b"/"].concat()))
                }
                _ => false,
            };
            if points_back {
                return Ok(Some(path::join(at, &entry.name)));
            }
        }
        Ok(None)
    }
}

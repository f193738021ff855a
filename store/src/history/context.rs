//! Which repo, branch and workspace a request is about.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BString;

use super::locks::Guard;
use super::{Store, Workspace, WorkspaceError, check_ref_name, check_repo_name};
use crate::content::path;
use crate::storage::Intent;
use crate::{Error, IoContext, Result, Task};

const DEFAULT_BRANCH: &str = "main";

/// What a caller says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope<'a> {
    /// A workspace of another repo is disregarded.
    pub repo: Option<&'a str>,
    /// A workspace on another branch implies only the repo.
    pub branch: Option<&'a str>,
    /// The workspace that contains it implies the repo and the branch.
    pub dir: Option<&'a Path>,
    /// For when neither `repo` nor a workspace names one.
    pub default_repo: Option<&'a str>,
}

/// What that comes to. The repo need not exist yet.
#[derive(Clone, Debug, Default)]
pub struct Context {
    pub repo: Option<String>,
    /// The one named, else the workspace's, else `main`.
    pub branch: String,
    pub workspace: Option<Workspace>,
    /// Where in the workspace the caller stands.
    pub subdir: BString,
    /// A workspace's path at which another directory now lies.
    replaced: Option<PathBuf>,
    /// The workspace here, if it was passed over for its repo or branch.
    passed_over: Option<PathBuf>,
}

impl Context {
    pub fn of_workspace(workspace: Workspace) -> Self {
        let branch = workspace.head.branch.clone().unwrap_or_else(|| DEFAULT_BRANCH.into());
        Self {
            repo: Some(workspace.tie.repo.clone()),
            branch,
            workspace: Some(workspace),
            ..Self::default()
        }
    }

    pub fn of_branch(repo: &str, branch: &str) -> Self {
        Self { repo: Some(repo.into()), branch: branch.into(), ..Self::default() }
    }

    pub fn repo(&self) -> Result<&str> {
        self.repo.as_deref().ok_or_else(|| self.lack(WorkspaceError::NoRepo))
    }

    pub fn workspace(&self) -> Result<&Workspace> {
        let why =
            || self.passed_over.clone().map_or(WorkspaceError::NotInOne, WorkspaceError::Another);
        self.workspace.as_ref().ok_or_else(|| self.lack(why()))
    }

    pub(super) fn lack(&self, otherwise: WorkspaceError) -> Error {
        self.replaced.clone().map_or(otherwise, WorkspaceError::Replaced).into()
    }

    /// The path in the tree that the caller means by `typed`.
    pub fn tree_path(&self, typed: &[u8]) -> Result<BString> {
        match (typed.starts_with(b"/"), &self.workspace) {
            (true, Some(workspace)) => {
                path::normalize(path::below(workspace.path_key(), typed).unwrap_or(typed))
            }
            _ => path::normalize(&path::join(&self.subdir, typed)),
        }
    }

    /// For an operation asked for here.
    pub fn intent(&self, command: &str, description: impl Into<String>) -> Intent {
        let workspace = self.workspace.as_ref().map(|workspace| workspace.tie.id);
        Intent { workspace, ..Intent::new(command, self.repo.as_deref(), description) }
    }
}

impl Store {
    pub fn context(&self, task: &Task, scope: Scope) -> Result<Context> {
        scope.repo.into_iter().chain(scope.default_repo).try_for_each(check_repo_name)?;
        scope.branch.into_iter().try_for_each(check_ref_name)?;
        let found = scope.dir.map(|dir| self.workspace_around(dir)).transpose()?.flatten();
        let found = found.filter(|(found, _)| task.sees(&found.tie.repo));
        let here = found.as_ref().map(|(found, _)| found.dir.clone());
        let found = found.filter(|(found, _)| scope.repo.is_none_or(|repo| repo == found.tie.repo));
        let mut context = match found {
            Some((workspace, subdir)) if !workspace.is_missing() => {
                Context { subdir, ..Context::of_workspace(workspace) }
            }
            other => Context {
                repo: scope.repo.or(scope.default_repo).map(str::to_owned),
                branch: DEFAULT_BRANCH.into(),
                replaced: other.map(|(workspace, _)| workspace.dir),
                ..Context::default()
            },
        };
        if let Some(branch) = scope.branch {
            context.workspace.take_if(|workspace| workspace.head.branch.as_deref() != Some(branch));
            context.branch = branch.to_owned();
        }
        context.passed_over = here.filter(|_| context.workspace.is_none());
        match context.repo.as_deref() {
            Some(repo) if !task.sees(repo) => Err(Error::not_found("repo", repo)),
            _ => Ok(context),
        }
    }

    /// The nearest workspace at or above `dir`, and the path from there.
    pub fn workspace_around(&self, dir: &Path) -> Result<Option<(Workspace, BString)>> {
        let dir = Self::canonical(dir)?;
        for ancestor in dir.ancestors() {
            if let Some(workspace) = Workspace::at(self.records(), ancestor)? {
                let subdir = dir.strip_prefix(ancestor).unwrap_or(&dir).as_os_str().as_bytes();
                return Ok(Some((workspace, subdir.into())));
            }
        }
        Ok(None)
    }

    /// `path` with symlinks resolved as far as it can be reached, which a dead mount cannot.
    pub fn canonical(path: &Path) -> Result<PathBuf> {
        let path = std::path::absolute(path).context("find", path)?;
        for ancestor in path.ancestors() {
            if let (Ok(real), Ok(rest)) = (ancestor.canonicalize(), path.strip_prefix(ancestor)) {
                let whole = path::normalize(real.join(rest).as_os_str().as_bytes())?;
                return Ok(Path::new("/").join(path::as_host(&whole)));
            }
        }
        Ok(path)
    }

    /// Takes the context's workspace for this caller alone, and reads its state afresh.
    pub fn lock_workspace(&self, task: &Task, context: &Context) -> Result<(Guard<'_>, Workspace)> {
        let known = context.workspace()?;
        let guard = self.locks.take(task, known.lock_name())?;
        let current = Workspace::at(self.records(), &known.dir)?
            .filter(|current| current.tie.id == known.tie.id);
        Ok((guard, current.ok_or_else(|| Error::not_found("workspace", known.path_key()))?))
    }
}

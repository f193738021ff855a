//! Workspaces that are about to be made from one commit.

use std::fs;
use std::path::{Path, PathBuf};

use sbx_store::history::{Head, Held, RefKind, Workspace, WorkspaceError, check_ref_name};
use sbx_store::storage::{Intent, Transaction};
use sbx_store::{Error, IoContext, Result, Store, Task};

const MAX_FORKS: usize = 10_000;

/// A workspace to be made.
#[derive(Clone, Debug)]
pub struct NewWorkspace {
    /// Canonical; `None` to make only the branch.
    pub dir: Option<PathBuf>,
    pub branch: Option<String>,
    /// Whether the branch is made too.
    pub is_new_branch: bool,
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

/// New branches and workspaces, which are logged as one operation.
pub struct Batch<'a> {
    pub command: &'a str,
    pub repo: &'a str,
    pub commit: &'a Held,
    pub new: &'a [NewWorkspace],
    /// The workspace that they are forks of.
    pub source: Option<&'a Workspace>,
    /// Let other users into what is mounted for them.
    pub allow_other: bool,
}

impl Batch<'_> {
    /// The directory and the head of each new workspace.
    pub fn places(&self) -> impl Iterator<Item = (&Path, Head)> {
        self.new.iter().filter_map(|new| {
            let head =
                Head { branch: new.branch.clone(), commit: Some(self.commit.id), merging: None };
            Some((new.dir.as_deref()?, head))
        })
    }

    pub fn intent(&self) -> Intent {
        let description = format!("{} from {}", self.new.len(), self.commit.id.short());
        Intent::new(self.command, Some(self.repo), description)
    }

    pub fn add_branches(&self, store: &Store, transaction: &mut Transaction) -> Result<()> {
        let new = self.new.iter().filter(|new| new.is_new_branch);
        new.filter_map(|new| new.branch.as_ref()).try_for_each(|branch| {
            store.add_ref(transaction, self.repo, RefKind::Branch, branch, self.commit.id)
        })
    }

    /// Logs the new branches, and `workspaces`.
    pub fn log(&self, store: &Store, task: &Task, workspaces: &[Workspace]) -> Result<()> {
        store.records().transact(task, self.intent(), |transaction| {
            self.add_branches(store, transaction)?;
            workspaces.iter().try_for_each(|workspace| store.put_workspace(transaction, workspace))
        })
    }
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
        if (dir.starts_with(store.path()) && !store.is_placed(dir)) || store.path().starts_with(dir)
        {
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

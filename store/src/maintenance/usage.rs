//! Where the space goes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::census::Census;
use super::roots;
use crate::history::RefKind;
use crate::{Result, Store, Task, parallel};

/// What a repo or a branch comes to, history included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// Those that have contents.
    pub commits: u64,
    /// The files of all those commits, each at its full size.
    pub logical_bytes: u64,
    /// Their distinct data, before compression. A quota counts this, less safety commits.
    pub unique_bytes: u64,
    pub stored_bytes: u64,
    /// The part of that which nothing else keeps.
    pub exclusive_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct BranchUsage {
    pub name: String,
    pub tip_bytes: u64,
    pub share: Share,
}

#[derive(Clone, Debug)]
pub struct RepoUsage {
    pub name: String,
    pub quota: Option<u64>,
    pub share: Share,
    pub branches: Vec<BranchUsage>,
}

/// The whole store. The last six add up to `disk_bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub logical_bytes: u64,
    pub saved_by_zeros: u64,
    pub saved_by_dedup: u64,
    /// Deltas included.
    pub saved_by_compression: u64,
    /// What the filesystem has allocated to the store's directory.
    pub disk_bytes: u64,
    pub data_bytes: u64,
    /// Commits, directories and nodes.
    pub structure_bytes: u64,
    /// What no repo has. A collection frees it once the undo window has passed.
    pub garbage_bytes: u64,
    pub log_bytes: u64,
    pub index_bytes: u64,
    /// The reserve, caches, workspaces' scratch space, and the unused ends of blocks.
    pub other_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub repos: Vec<RepoUsage>,
    /// Absent, as stored sizes are zero, for a task that sees only some repos.
    pub totals: Option<Totals>,
}

impl Totals {
    /// Adds what the filesystem says of the store at `root`.
    fn with_disk(mut self, root: &Path) -> Self {
        self.log_bytes = allocated(&root.join("log"));
        self.index_bytes = allocated(&root.join("index"));
        self.disk_bytes = allocated(root);
        let packs = self.data_bytes + self.structure_bytes + self.garbage_bytes;
        self.other_bytes =
            self.disk_bytes.saturating_sub(packs + self.log_bytes + self.index_bytes);
        self
    }
}

/// As `du -x`. Files may vanish meanwhile.
fn allocated(root: &Path) -> u64 {
    let device = root.metadata().map(|stat| stat.dev()).ok();
    let (mut next, mut bytes) = (vec![root.to_owned()], 0);
    while let Some(path) = next.pop() {
        let Some(stat) = path
            .symlink_metadata()
            .ok()
            .filter(|stat| !stat.is_dir() || Some(stat.dev()) == device)
        else {
            continue;
        };
        bytes += stat.blocks() * 512;
        if stat.is_dir() {
            next.extend(
                fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()),
            );
        }
    }
    bytes
}

impl Store {
    /// Lists `only` that repo, or all that `task` sees.
    pub fn usage(&self, task: &Task, only: Option<&str>) -> Result<Usage> {
        only.map(|repo| self.repo(task, repo)).transpose()?;
        let measure = || self.measure(task, only);
        if task.sees_everything() { self.maintain(task, measure) } else { parallel::run(measure) }
    }

    fn measure(&self, task: &Task, only: Option<&str>) -> Result<Usage> {
        task.begin("measuring", 0);
        let names = self.repos(task)?;
        let (mut branches, mut others) = (Vec::new(), Vec::new());
        for repo in &names {
            branches.push(self.refs(repo, RefKind::Branch, "", "", usize::MAX)?);
            others.extend(
                self.refs(repo, RefKind::Tag, "", "", usize::MAX)?.into_iter().map(|(_, id)| id),
            );
        }
        for workspace in self.workspaces(task, None)? {
            others.extend(workspace.tie.overlay.map(|overlay| overlay.base));
            // One that follows a branch has to go before the branch can.
            let is_detached = workspace.head.branch.is_none();
            others.extend(roots::of_head(workspace.head).filter(|_| is_detached));
        }
        let mut members = vec![Vec::new(); names.len()];
        self.for_each_member(|id, repo, _| {
            if let Ok(at) = names.binary_search_by(|name| name.as_str().cmp(repo))
                && Self::member(self.records(), repo, id)?.is_some()
            {
                members[at].push(id);
            }
            Ok(())
        })?;

        let mut census = Census::of(self, task, members.concat())?;
        let totals = task.sees_everything().then(|| census.weigh_packs()).transpose()?;
        let tips: Vec<_> = branches.iter().flatten().map(|(_, tip)| vec![*tip]).collect();
        let mut branch_shares = census.shares(&tips, &others)?.into_iter();
        let mut repos = Vec::new();
        for ((name, share), branches) in
            names.into_iter().zip(census.shares(&members, &[])?).zip(branches)
        {
            let describe = |((name, tip), share)| BranchUsage {
                name,
                tip_bytes: census.logical_bytes(tip),
                share,
            };
            let branches = branches.into_iter().zip(branch_shares.by_ref()).map(describe).collect();
            if only.is_none_or(|only| only == name) {
                repos.push(RepoUsage { quota: self.quota(&name)?, name, share, branches });
            }
        }
        Ok(Usage { repos, totals: totals.map(|totals| totals.with_disk(self.path())) })
    }
}

//! Where the space goes.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::graph::{Graph, bits, sized_children};
use super::mark::brief;
use super::{roots, sweep};
use crate::content::path;
use crate::content::walk::Link;
use crate::history::RefKind;
use crate::objects::{CommitId, Kind};
use crate::storage::Local;
use crate::{Error, Result, Store, Task, parallel};

/// What a repo or a branch comes to, history included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// Those that have contents.
    pub commits: u64,
    /// The files of all those commits, each at its full size.
    pub logical_bytes: u64,
    /// Their distinct data, before compression. A quota counts this.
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

#[derive(Clone, Copy, Default)]
struct Weight {
    /// For a commit or a directory, the files beneath it.
    logical: u64,
    /// The bytes beneath it that are not left out as zeros.
    data: u64,
    stored: u32,
    /// `None` for a commit without contents, and for a base that is kept only for its deltas.
    kind: Option<Kind>,
}

/// Who keeps a node: nobody, one owner, or several.
#[derive(Clone, Copy, Default, PartialEq)]
enum Owner {
    #[default]
    Nobody,
    Only(u32),
    Several,
}

impl Owner {
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nobody, owner) | (owner, Self::Nobody) => owner,
            (a, b) if a == b => a,
            _ => Self::Several,
        }
    }
}

/// Every object that a repo has, as a node.
struct Census<'a> {
    store: &'a Store,
    task: &'a Task,
    graph: Graph,
    nodes: HashMap<u64, u32>,
    weights: Vec<Weight>,
    /// Each delta and its base.
    bases: Vec<(u32, u32)>,
}

impl Census<'_> {
    fn add(&mut self, id: &[u8], targets: Vec<u32>, weight: Weight) -> u32 {
        let node = self.graph.add(targets);
        self.nodes.insert(brief(id), node);
        self.weights.push(weight);
        node
    }

    fn node(&self, id: CommitId) -> Option<u32> {
        self.nodes.get(&brief(id.as_bytes())).copied()
    }

    /// `len` is the bytes of file that `link` stands for.
    fn add_link(&mut self, link: Link, len: u64, depth: usize) -> Result<u32> {
        let (id, kind) = link.object();
        if let Some(node) = self.nodes.get(&brief(&id.0)) {
            return Ok(*node);
        }
        path::check_depth(depth / 2)?;
        self.task.advance(0, 1)?;
        let mut weight = Weight { kind: Some(kind), ..Weight::default() };
        let mut targets = Vec::new();
        match sized_children(&Local(self.store.objects()), link) {
            Err(Error::MissingObject(_)) => weight.data = len,
            _ if kind == Kind::Chunk => weight.data = len,
            children => {
                for (child, len) in children? {
                    let node =
                        child.map(|child| self.add_link(child, len, depth + 1)).transpose()?;
                    let below = node.map(|node| self.weights[node as usize]).unwrap_or_default();
                    let is_dir = below.kind == Some(Kind::Dir);
                    weight.logical =
                        weight.logical.saturating_add(if is_dir { below.logical } else { len });
                    weight.data = weight.data.saturating_add(if is_dir {
                        below.data
                    } else {
                        below.data.min(len)
                    });
                    targets.extend(node);
                }
            }
        }
        Ok(self.add(&id.0, targets, weight))
    }

    fn add_commits(&mut self, ids: Vec<CommitId>) -> Result<()> {
        for step in self.store.ancestry(self.task, ids)? {
            let mut targets: Vec<_> = step.parents.iter().filter_map(|id| self.node(*id)).collect();
            let mut weight = Weight::default();
            if let Some(commit) = self.store.contents(step.id)? {
                let mut roots = Link::roots(&commit.tree).map(|root| self.add_link(root, 0, 0));
                let roots: Vec<_> = roots.by_ref().collect::<Result<_>>()?;
                weight = Weight { kind: Some(Kind::Commit), ..self.weights[roots[0] as usize] };
                targets.extend(roots);
            }
            self.add(step.id.as_bytes(), targets, weight);
        }
        Ok(())
    }

    /// Gives each node its stored size, and returns the totals of the packs.
    fn weigh_packs(&mut self) -> Result<Totals> {
        let packs = &self.store.objects().packs;
        let all = packs.list()?;
        for pack in &all {
            for (frame, slots) in packs.scan(*pack)?.0 {
                for slot in &slots {
                    if let (Some(base), Some(&delta)) =
                        (slot.base, self.nodes.get(&brief(&slot.id.0)))
                        && packs.is_indexed_at(slot, frame)?
                    {
                        let known = self.nodes.get(&brief(&base)).copied();
                        let base =
                            known.unwrap_or_else(|| self.add(&base, Vec::new(), Weight::default()));
                        self.bases.push((delta, base));
                    }
                }
            }
        }
        let mut totals = Totals::default();
        for pack in all {
            for (frame, slots) in packs.scan(pack)?.0 {
                for (slot, bytes) in sweep::weigh(frame, &slots) {
                    match self.nodes.get(&brief(&slot.id.0)) {
                        Some(&node) if packs.is_indexed_at(slot, frame)? => {
                            self.weights[node as usize].stored = bytes as u32;
                            match slot.kind {
                                Kind::Chunk => totals.data_bytes += bytes,
                                _ => totals.structure_bytes += bytes,
                            }
                        }
                        _ => totals.garbage_bytes += bytes,
                    }
                }
            }
            self.task.check()?;
        }
        Ok(totals)
    }

    /// The share of each of `owners`. What `others` lead to is exclusive to none.
    fn shares(&self, owners: &[Vec<CommitId>], others: &[CommitId]) -> Result<Vec<Share>> {
        fn seeds<T: Copy>(census: &Census, ids: &[CommitId], value: T) -> Vec<(u32, T)> {
            ids.iter().filter_map(|id| Some((census.node(*id)?, value))).collect()
        }
        let mut shares = vec![Share::default(); owners.len()];
        for (group, shares) in owners.chunks(64).zip(shares.chunks_mut(64)) {
            self.task.check()?;
            let starts = (0..).zip(group).flat_map(|(bit, ids)| seeds(self, ids, 1u64 << bit));
            let own = self.graph.spread(starts, |a, b| a | b);
            let mut with_bases = own.clone();
            self.bases
                .iter()
                .for_each(|&(delta, base)| with_bases[base as usize] |= own[delta as usize]);
            for ((weight, own), with_bases) in self.weights.iter().zip(own).zip(with_bases) {
                bits(with_bases)
                    .for_each(|bit| shares[bit].stored_bytes += u64::from(weight.stored));
                for share in bits(own) {
                    let share = &mut shares[share];
                    match weight.kind {
                        Some(Kind::Chunk) => {
                            share.unique_bytes = share.unique_bytes.saturating_add(weight.data)
                        }
                        Some(Kind::Commit) => {
                            share.commits += 1;
                            share.logical_bytes =
                                share.logical_bytes.saturating_add(weight.logical);
                        }
                        _ => {}
                    }
                }
            }
        }
        let starts = (0..).zip(owners).flat_map(|(at, ids)| seeds(self, ids, Owner::Only(at)));
        let mut keepers =
            self.graph.spread(starts.chain(seeds(self, others, Owner::Several)), Owner::join);
        for &(delta, base) in &self.bases {
            keepers[base as usize] = keepers[base as usize].join(keepers[delta as usize]);
        }
        for (weight, keeper) in self.weights.iter().zip(keepers) {
            if let Owner::Only(owner) = keeper {
                shares[owner as usize].exclusive_bytes += u64::from(weight.stored);
            }
        }
        Ok(shares)
    }

    fn complete(&self, mut totals: Totals) -> Totals {
        let sum = |kind, part: fn(&Weight) -> u64| {
            let of_kind = self.weights.iter().filter(|weight| weight.kind == Some(kind));
            of_kind.map(part).fold(0, u64::saturating_add)
        };
        let (data, unique) =
            (sum(Kind::Commit, |weight| weight.data), sum(Kind::Chunk, |weight| weight.data));
        let local = sum(Kind::Chunk, |weight| if weight.stored > 0 { weight.data } else { 0 });
        totals.logical_bytes = sum(Kind::Commit, |weight| weight.logical);
        totals.saved_by_zeros = totals.logical_bytes.saturating_sub(data);
        totals.saved_by_dedup = data.saturating_sub(unique);
        totals.saved_by_compression = local.saturating_sub(totals.data_bytes);
        let root = self.store.path();
        (totals.log_bytes, totals.index_bytes) =
            (allocated(&root.join("log")), allocated(&root.join("index")));
        let named = totals.data_bytes
            + totals.structure_bytes
            + totals.garbage_bytes
            + totals.log_bytes
            + totals.index_bytes;
        totals.disk_bytes = allocated(root);
        totals.other_bytes = totals.disk_bytes.saturating_sub(named);
        totals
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

        let (graph, nodes, weights, bases) = Default::default();
        let mut census = Census { store: self, task, graph, nodes, weights, bases };
        census.add_commits(members.concat())?;
        let totals = task.sees_everything().then(|| census.weigh_packs()).transpose()?;
        let tips: Vec<_> = branches.iter().flatten().map(|(_, tip)| vec![*tip]).collect();
        let mut branch_shares = census.shares(&tips, &others)?.into_iter();
        let mut repos = Vec::new();
        for ((name, share), branches) in
            names.into_iter().zip(census.shares(&members, &[])?).zip(branches)
        {
            let describe = |((name, tip), share)| {
                let tip_bytes =
                    census.node(tip).map_or(0, |node| census.weights[node as usize].logical);
                BranchUsage { name, tip_bytes, share }
            };
            let branches = branches.into_iter().zip(branch_shares.by_ref()).map(describe).collect();
            if only.is_none_or(|only| only == name) {
                repos.push(RepoUsage { quota: self.quota(&name)?, name, share, branches });
            }
        }
        Ok(Usage { repos, totals: totals.map(|totals| census.complete(totals)) })
    }
}

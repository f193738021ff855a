//! Dropping the contents of commits that a retention policy does not keep.

use std::collections::HashMap;

use super::graph::{Graph, Step, bits};
use super::policy::Tally;
use super::{OPERATION_ITEMS, Policy, roots};
use crate::content::{TreeEditor, dir};
use crate::history::{Cause, RefKind, Remains, Thinning};
use crate::objects::{Body, Commit, CommitId, Content, FILES, MEMORY, Timestamp, VMSTATE};
use crate::storage::{Intent, Lookup, Table, Writer, key};
use crate::{Error, ErrorKind, Fault, Result, Store, Task};

/// By repo and commit: the repo would have pruned it, but another has it too. `true` for its
/// memory alone.
pub(super) const RELEASED: Table<bool> = Table::new("released");

#[derive(Debug, thiserror::Error)]
#[error("repo {0:?} has no retention rule")]
struct NoRule(String);

impl Fault for NoRule {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Invalid
    }

    fn hint(&self) -> Option<String> {
        Some(
            "give one such as --keep-last 10, or set one with `sbx config set keep-last 10`".into(),
        )
    }
}

#[derive(Clone, Debug, Default)]
pub struct PruneOptions {
    /// Without rules, the repo's own are used.
    pub policy: Policy,
    /// Leave alone every commit that another branch has.
    pub branch: Option<String>,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Pruned {
    /// Newest first.
    pub thinned: Vec<CommitId>,
    pub kept: u64,
    /// How many of those are kept only because another repo has them.
    pub shared: u64,
}

/// A repo's history: a node for each step.
struct History {
    steps: Vec<Step>,
    nodes: HashMap<CommitId, u32>,
    graph: Graph,
}

impl History {
    fn new(steps: Vec<Step>) -> Self {
        let (mut nodes, mut graph) = (HashMap::new(), Graph::default());
        for step in &steps {
            let node =
                graph.add(step.parents.iter().filter_map(|parent| nodes.get(parent).copied()));
            nodes.insert(step.id, node);
        }
        Self { steps, nodes, graph }
    }

    /// For each node, a bit for each of up to 64 `tips` that leads to it.
    fn reach(&self, tips: &[CommitId]) -> Vec<u64> {
        let seeds =
            (0..).zip(tips).filter_map(|(bit, tip)| Some((*self.nodes.get(tip)?, 1 << bit)));
        self.graph.spread(seeds, |a, b| a | b)
    }

    /// Whether more of `tips` lead to each node than to any child of it, as to every merge base.
    fn meeting_points(&self, tips: &[CommitId]) -> Vec<bool> {
        let mut counts = vec![0; self.steps.len()];
        for tips in tips.chunks(64) {
            counts
                .iter_mut()
                .zip(self.reach(tips))
                .for_each(|(count, mask)| *count += mask.count_ones());
        }
        let mut above = vec![0; counts.len()];
        for (node, count) in counts.iter().enumerate() {
            for &parent in self.graph.targets(node) {
                above[parent as usize] = above[parent as usize].max(*count);
            }
        }
        counts.into_iter().zip(above).map(|(count, above)| count > above).collect()
    }
}

/// What retention goes by.
pub struct Lineage {
    /// Parents first.
    pub steps: Vec<Step>,
    pub branches: Vec<(String, CommitId)>,
    /// The commits of workspaces. Their merge bases stay, as those of branches do.
    pub heads: Vec<CommitId>,
}

impl Lineage {
    /// The commits that no rule keeps, newest first, and how many have contents in all. With `only`,
    /// those that another branch has are kept.
    pub fn unkept(
        self,
        policy: &Policy,
        only: Option<&str>,
        has_contents: impl Fn(CommitId) -> Result<bool>,
    ) -> Result<(Vec<CommitId>, u64)> {
        let (branches, history) = (self.branches, History::new(self.steps));
        if let Some(only) = only.filter(|only| branches.iter().all(|(name, _)| name != only)) {
            return Err(Error::not_found("branch", only));
        }
        let tips = Vec::from_iter(branches.iter().map(|(_, tip)| *tip).chain(self.heads));
        let steps = &history.steps;

        let mut newest_first = Vec::new();
        for (node, step) in steps.iter().enumerate() {
            if has_contents(step.id)? {
                newest_first.push(node);
            }
        }
        newest_first.sort_by_key(|node| std::cmp::Reverse((steps[*node].time, *node)));
        let mut keep = history.meeting_points(&tips);
        let mut is_in_scope = vec![only.is_none(); steps.len()];
        for group in branches.chunks(64) {
            let reach = history.reach(&Vec::from_iter(group.iter().map(|(_, tip)| *tip)));
            let mut tallies = vec![Tally::new(policy); group.len()];
            for &node in &newest_first {
                for bit in bits(reach[node]) {
                    let is_other = only.is_some_and(|only| only != group[bit].0);
                    keep[node] |= tallies[bit].keeps(steps[node].time) || is_other;
                    is_in_scope[node] = true;
                }
            }
        }
        let since = policy.keep_within.map(|within| Timestamp::now().minus(within));
        let total = newest_first.len() as u64;
        newest_first.retain(|&node| {
            is_in_scope[node] && !keep[node] && since.is_none_or(|since| steps[node].time < since)
        });
        Ok((newest_first.into_iter().map(|node| steps[node].id).collect(), total))
    }
}

impl Thinning {
    /// `None` when `commit`, which is what an `earlier` thinning has left, has no memory.
    pub fn without_memory(
        writer: &Writer,
        commit: &Commit,
        earlier: Option<&Self>,
    ) -> Result<Option<Self>> {
        let memory = dir::find(writer, commit.tree.root, MEMORY.as_bytes())?;
        let names = || {
            dir::load(writer, commit.tree.root)
                .map(|all| Vec::from_iter(all.into_iter().map(|it| it.name)))
        };
        // A gVisor sandbox's memory is a directory, and its record also describes its files.
        let keeps_record = match memory.map(|entry| entry.body) {
            Some(Body::File(Content::Image(_))) => false,
            Some(Body::Dir(_)) if commit.machine.is_some() && names()? == [FILES, MEMORY] => true,
            _ => return Ok(None),
        };
        let mut editor = TreeEditor::new(writer, Some(&commit.tree))?;
        editor.remove(MEMORY.as_bytes())?;
        editor.remove(VMSTATE.as_bytes())?;
        let cause = earlier.map_or(Cause::Pruned, |earlier| earlier.cause);
        Ok(Some(Self {
            cause,
            remains: Some(Remains::new(&editor.finish()?, keeps_record, commit.attachments)),
        }))
    }
}

impl Store {
    /// `asked` if it has rules, and else the repo's own.
    pub fn retention(&self, repo: &str, asked: Policy) -> Result<Policy> {
        let mut policy = asked;
        if !policy.has_rules() {
            policy = self.policy(repo)?;
            policy.memory_only |= asked.memory_only;
        }
        if policy.has_rules() { Ok(policy) } else { Err(NoRule(repo.to_owned()).into()) }
    }

    /// The space comes back with the next [`gc`](Self::gc).
    pub fn prune(&self, task: &Task, repo: &str, options: &PruneOptions) -> Result<Pruned> {
        self.repo(task, repo)?;
        let policy = self.retention(repo, options.policy)?;
        self.maintain(task, || {
            task.begin("tracing history", 0);
            let has_contents = |id| Ok(self.thinning(id)?.is_none_or(|it| it.remains.is_some()));
            let (candidates, total) = self.lineage(task, repo)?.unkept(
                &policy,
                options.branch.as_deref(),
                has_contents,
            )?;
            let mut pruned = Pruned::default();
            for batch in candidates.chunks(OPERATION_ITEMS) {
                self.thin(task, repo, batch, policy.memory_only, options.dry_run, &mut pruned)?;
            }
            Ok(Pruned { kept: total - pruned.thinned.len() as u64, ..pruned })
        })
    }

    fn lineage(&self, task: &Task, repo: &str) -> Result<Lineage> {
        let branches = self.refs(repo, RefKind::Branch, "", "", usize::MAX)?;
        let workspaces = self.workspaces(task, Some(repo))?.into_iter();
        let heads = Vec::from_iter(workspaces.flat_map(|found| roots::of_head(found.head)));
        let tags = self.refs(repo, RefKind::Tag, "", "", usize::MAX)?;
        let starts = tags.iter().chain(&branches).map(|(_, id)| *id).chain(heads.clone());
        Ok(Lineage { steps: self.ancestry(task, starts.collect())?, branches, heads })
    }

    fn thin(
        &self,
        task: &Task,
        repo: &str,
        ids: &[CommitId],
        memory_only: bool,
        dry_run: bool,
        pruned: &mut Pruned,
    ) -> Result<()> {
        let objects = self.objects();
        let writer = if dry_run { Writer::dry(objects, task) } else { Writer::new(objects, task) };
        let released = |repo: &str, id: CommitId| key(&[repo.as_bytes(), id.as_bytes()]);
        // How far the other repos let a commit be thinned: `None` for not at all.
        let allowed = |id: CommitId| {
            let mut allowed = Some(memory_only);
            for other in Self::repos_with(self.records(), id)?.iter().filter(|other| *other != repo)
            {
                let theirs = self.records().get(&RELEASED, &released(other, id))?;
                allowed = allowed.zip(theirs).map(|(ours, theirs)| ours || theirs);
            }
            Ok::<_, Error>(allowed)
        };
        let mut planned = Vec::new();
        for &id in ids {
            let degree = allowed(id)?;
            let thinning = match degree.unwrap_or(memory_only) {
                true => match self.contents(id)? {
                    Some(commit) => {
                        Thinning::without_memory(&writer, &commit, self.thinning(id)?.as_ref())?
                    }
                    None => None,
                },
                false => Some(Thinning::PRUNED),
            };
            planned.extend(thinning.map(|thinning| (id, degree, thinning)));
        }
        writer.flush()?;
        let what = if memory_only { "drop the memory of" } else { "thin" };
        self.records().transact(task, Intent::new("prune", Some(repo), ""), |transaction| {
            let (anchors, before) = (self.anchors()?, pruned.thinned.len());
            for (id, degree, thinning) in planned.iter().filter(|(id, ..)| !anchors.contains(id)) {
                let goes = degree.is_some() && allowed(*id)? == *degree;
                pruned.thinned.extend(goes.then_some(*id));
                pruned.shared += u64::from(!goes);
                if !dry_run && goes {
                    Self::set_thinning(transaction, *id, Some(thinning))?;
                }
                let is_settled = goes && *degree == Some(memory_only);
                if !dry_run && !is_settled {
                    transaction.set(&RELEASED, &released(repo, *id), &memory_only)?;
                }
            }
            transaction.intent.description =
                format!("{what} {} commit(s)", pruned.thinned.len() - before);
            Ok(())
        })
    }
}

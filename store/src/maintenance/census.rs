//! Every object that the repos have, as a graph, to work out who keeps how much.

use std::collections::HashMap;

use super::graph::{Graph, bits};
use super::id_map::IdMap;
use super::{Share, Totals, sweep};
use crate::content::path;
use crate::content::walk::Link;
use crate::objects::{CommitId, Kind};
use crate::storage::Local;
use crate::storage::frame::{self, ShortId};
use crate::{Error, Result, Store, Task};

#[derive(Clone, Copy, Default)]
struct Weight {
    /// For a commit or a directory, the files beneath it.
    logical: u64,
    /// The bytes beneath it that are not left out as zeros.
    data: u64,
    stored: u32,
    /// `None` for a commit without contents.
    kind: Option<Kind>,
}

/// A chunk, or with no length a base that is kept only for its deltas. Nearly every object is one,
/// so it is small.
#[derive(Clone, Copy)]
struct Leaf {
    len: u32,
    stored: u32,
}

impl From<Leaf> for Weight {
    fn from(Leaf { len, stored }: Leaf) -> Self {
        Self { logical: 0, data: len.into(), stored, kind: Some(Kind::Chunk) }
    }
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

pub(super) struct Census<'a> {
    store: &'a Store,
    task: &'a Task,
    graph: Graph,
    /// Commits, directories and nodes.
    inner: HashMap<ShortId, u32>,
    weights: Vec<Weight>,
    /// A false match miscounts one chunk.
    leaf_nodes: IdMap<u32>,
    leaves: Vec<Leaf>,
    /// Each delta and its base.
    bases: Vec<(u32, u32)>,
}

impl<'a> Census<'a> {
    /// Takes in `commits`, their ancestors and their contents.
    pub fn of(store: &'a Store, task: &'a Task, commits: Vec<CommitId>) -> Result<Self> {
        let (graph, inner, weights, leaf_nodes, leaves, bases) = Default::default();
        let mut census = Self { store, task, graph, inner, weights, leaf_nodes, leaves, bases };
        census.add_commits(commits).map(|()| census)
    }

    /// Of the commit's files.
    pub fn logical_bytes(&self, id: CommitId) -> u64 {
        self.node(id).map_or(0, |node| self.weight(node).logical)
    }

    fn add(&mut self, id: ShortId, targets: Vec<u32>, weight: Weight) -> u32 {
        let node = self.graph.add(targets);
        self.inner.insert(id, node);
        self.weights.push(weight);
        node
    }

    fn add_leaf(&mut self, id: ShortId, len: u64) -> Result<u32> {
        if let Some(node) = self.leaf_nodes.get(&id) {
            return Ok(node);
        }
        let node = self.graph.add_leaf()?;
        self.leaf_nodes.put(&id, node);
        self.leaves.push(Leaf { len: len.try_into().unwrap_or(u32::MAX), stored: 0 });
        Ok(node)
    }

    fn find(&self, id: ShortId) -> Option<u32> {
        self.inner.get(&id).copied().or_else(|| self.leaf_nodes.get(&id))
    }

    fn node(&self, id: CommitId) -> Option<u32> {
        self.inner.get(&frame::short(id.0)).copied()
    }

    fn weight(&self, node: u32) -> Weight {
        Graph::as_leaf(node)
            .map_or_else(|| self.weights[node as usize], |at| self.leaves[at].into())
    }

    /// In the order of [`Graph::place`].
    fn all_weights(&self) -> impl Iterator<Item = Weight> {
        self.weights.iter().copied().chain(self.leaves.iter().map(|leaf| (*leaf).into()))
    }

    /// `len` is the bytes of file that `link` stands for.
    fn add_link(&mut self, link: Link, len: u64, depth: usize) -> Result<u32> {
        let (id, kind) = link.object();
        let id = frame::short(id);
        if kind == Kind::Chunk {
            return self.add_leaf(id, len);
        }
        if let Some(node) = self.inner.get(&id) {
            return Ok(*node);
        }
        path::check_depth(depth / 2)?;
        self.task.advance(0, 1)?;
        let mut weight = Weight { kind: Some(kind), ..Weight::default() };
        let mut targets = Vec::new();
        match link.spans(&Local(self.store.objects())) {
            Err(Error::MissingObject(_)) => weight.data = len,
            children => {
                for (child, len) in children? {
                    let node =
                        child.map(|child| self.add_link(child, len, depth + 1)).transpose()?;
                    let below = node.map(|node| self.weight(node)).unwrap_or_default();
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
        Ok(self.add(id, targets, weight))
    }

    fn add_commits(&mut self, ids: Vec<CommitId>) -> Result<()> {
        for step in self.store.ancestry(self.task, ids)? {
            let mut targets: Vec<_> = step.parents.iter().filter_map(|id| self.node(*id)).collect();
            let mut weight = Weight::default();
            if let Some(commit) = self.store.contents(step.id)? {
                let roots = Link::of_commit(&commit).map(|root| self.add_link(root, 0, 0));
                let roots: Vec<_> = roots.collect::<Result<_>>()?;
                weight = Weight { kind: Some(Kind::Commit), ..self.weight(roots[0]) };
                targets.extend(roots);
            }
            self.add(frame::short(step.id.0), targets, weight);
        }
        Ok(())
    }

    /// Gives each node its stored size, and returns the totals of the packs and commits.
    pub fn weigh_packs(&mut self) -> Result<Totals> {
        let packs = &self.store.objects().packs;
        let all = packs.list()?;
        for pack in &all {
            for (frame, slots) in packs.scan(*pack)?.0 {
                for slot in &slots {
                    if let Some(base) = slot.base
                        && let Some(delta) = self.find(frame::short(slot.id))
                        && packs.is_indexed_at(slot, frame)?
                    {
                        let base = self.find(base).map_or_else(|| self.add_leaf(base, 0), Ok)?;
                        self.bases.push((delta, base));
                    }
                }
            }
        }
        let mut totals = Totals::default();
        for pack in all {
            for (frame, slots) in packs.scan(pack)?.0 {
                for (slot, bytes) in sweep::weigh(frame, &slots) {
                    match self.find(frame::short(slot.id)) {
                        Some(node) if packs.is_indexed_at(slot, frame)? => {
                            match Graph::as_leaf(node) {
                                Some(at) => self.leaves[at].stored = bytes as u32,
                                None => self.weights[node as usize].stored = bytes as u32,
                            }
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
        Ok(self.with_savings(totals))
    }

    /// The share of each of `owners`. What `others` lead to is exclusive to none.
    pub fn shares(&self, owners: &[Vec<CommitId>], others: &[CommitId]) -> Result<Vec<Share>> {
        fn seeds<T: Copy>(census: &Census, ids: &[CommitId], value: T) -> Vec<(u32, T)> {
            ids.iter().filter_map(|id| Some((census.node(*id)?, value))).collect()
        }
        let mut shares = vec![Share::default(); owners.len()];
        for (group, shares) in owners.chunks(64).zip(shares.chunks_mut(64)) {
            self.task.check()?;
            let starts = (0..).zip(group).flat_map(|(bit, ids)| seeds(self, ids, 1u64 << bit));
            let mut masks = self.graph.spread(starts, |a, b| a | b);
            for (weight, mask) in self.all_weights().zip(&masks) {
                for share in bits(*mask) {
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
            self.pass_to_bases(&mut masks, |a, b| a | b);
            for (weight, mask) in self.all_weights().zip(masks) {
                bits(mask).for_each(|bit| shares[bit].stored_bytes += u64::from(weight.stored));
            }
        }
        let starts = (0..).zip(owners).flat_map(|(at, ids)| seeds(self, ids, Owner::Only(at)));
        let mut keepers =
            self.graph.spread(starts.chain(seeds(self, others, Owner::Several)), Owner::join);
        self.pass_to_bases(&mut keepers, Owner::join);
        for (weight, keeper) in self.all_weights().zip(keepers) {
            if let Owner::Only(owner) = keeper {
                shares[owner as usize].exclusive_bytes += u64::from(weight.stored);
            }
        }
        Ok(shares)
    }

    /// Whoever keeps a delta keeps its base.
    fn pass_to_bases<T: Copy>(&self, values: &mut [T], join: impl Fn(T, T) -> T) {
        for &(delta, base) in &self.bases {
            let (delta, base) = (self.graph.place(delta), self.graph.place(base));
            values[base] = join(values[base], values[delta]);
        }
    }

    fn with_savings(&self, mut totals: Totals) -> Totals {
        let sum = |kind, part: fn(Weight) -> u64| {
            let of_kind = self.all_weights().filter(|weight| weight.kind == Some(kind));
            of_kind.map(part).fold(0, u64::saturating_add)
        };
        let (data, unique) =
            (sum(Kind::Commit, |weight| weight.data), sum(Kind::Chunk, |weight| weight.data));
        let local = sum(Kind::Chunk, |weight| if weight.stored > 0 { weight.data } else { 0 });
        totals.logical_bytes = sum(Kind::Commit, |weight| weight.logical);
        totals.saved_by_zeros = totals.logical_bytes.saturating_sub(data);
        totals.saved_by_dedup = data.saturating_sub(unique);
        totals.saved_by_compression = local.saturating_sub(totals.data_bytes);
        totals
    }
}

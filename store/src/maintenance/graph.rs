//! Graphs without cycles, for working out who keeps what.

use std::collections::HashSet;

use crate::content::walk::ancestry;
use crate::objects::{CommitId, Timestamp};
use crate::{Error, Result, Store, Task};

/// Set in the number of a leaf.
const LEAF: u32 = 1 << 31;

/// Nodes are numbered as they are added, and edges lead only to earlier ones. Leaves are numbered
/// apart, and take no memory.
#[derive(Default)]
pub(super) struct Graph {
    ends: Vec<usize>,
    edges: Vec<u32>,
    leaves: u32,
}

impl Graph {
    pub fn add(&mut self, targets: impl IntoIterator<Item = u32>) -> u32 {
        self.edges.extend(targets);
        self.ends.push(self.edges.len());
        self.ends.len() as u32 - 1
    }

    pub fn add_leaf(&mut self) -> Result<u32> {
        if self.leaves == LEAF {
            return Err(Error::limit("the number of objects to measure", LEAF as usize));
        }
        self.leaves += 1;
        Ok(LEAF | (self.leaves - 1))
    }

    /// Which of the leaves `node` is, if it is one.
    pub fn as_leaf(node: u32) -> Option<usize> {
        node.checked_sub(LEAF).map(|leaf| leaf as usize)
    }

    /// Where [`spread`](Self::spread) puts a node's value: the leaves come last.
    pub fn place(&self, node: u32) -> usize {
        Self::as_leaf(node).map_or(node as usize, |leaf| self.ends.len() + leaf)
    }

    pub fn targets(&self, node: usize) -> &[u32] {
        &self.edges[node.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[node]]
    }

    /// For each node, the `join` of the values of the `seeds` that lead to it.
    pub fn spread<T: Copy + Default + PartialEq>(
        &self,
        seeds: impl IntoIterator<Item = (u32, T)>,
        join: impl Fn(T, T) -> T,
    ) -> Vec<T> {
        let mut values = vec![T::default(); self.ends.len() + self.leaves as usize];
        for (node, value) in seeds {
            values[self.place(node)] = join(values[self.place(node)], value);
        }
        for node in (0..self.ends.len()).rev() {
            let value = values[node];
            if value != T::default() {
                for target in self.targets(node).iter().map(|target| self.place(*target)) {
                    values[target] = join(values[target], value);
                }
            }
        }
        values
    }
}

/// The positions of the bits that are set.
pub(super) fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        bit
    })
}

pub struct Step {
    pub id: CommitId,
    pub time: Timestamp,
    pub parents: Vec<CommitId>,
}

impl Store {
    /// `starts` and their ancestors, parents first. Commits that are lost are left out.
    pub(super) fn ancestry(&self, task: &Task, starts: Vec<CommitId>) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        ancestry(task, &mut HashSet::new(), starts, |id| {
            if self.is_lost(id.0)? {
                return Ok(Vec::new());
            }
            let commit = self.read_commit(id)?;
            let step = Step { id, time: commit.time, parents: commit.parents.clone() };
            steps.push((commit.generation, step));
            task.advance(0, 1).map(|()| commit.parents)
        })?;
        steps.sort_unstable_by_key(|(generation, step)| (*generation, step.id));
        Ok(steps.into_iter().map(|(_, step)| step).collect())
    }
}

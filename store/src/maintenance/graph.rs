//! Graphs without cycles, for working out who keeps what.

use std::collections::HashMap;

use crate::content::dir::{self, Part};
use crate::content::walk::Link;
use crate::content::{PAGE_BYTES, blob, image};
use crate::objects::{Body, CommitId, Content, Timestamp};
use crate::storage::Objects;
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

pub(super) struct Step {
    pub id: CommitId,
    pub time: Timestamp,
    pub parents: Vec<CommitId>,
}

impl Store {
    /// `starts` and their ancestors, parents first. Commits that are lost are left out.
    pub(super) fn ancestry(&self, task: &Task, mut starts: Vec<CommitId>) -> Result<Vec<Step>> {
        let mut found = HashMap::new();
        while let Some(id) = starts.pop() {
            if !found.contains_key(&id) && !self.is_lost(id.0)? {
                task.advance(0, 1)?;
                let commit = self.read_commit(id)?;
                starts.extend(&commit.parents);
                let step = Step { id, time: commit.time, parents: commit.parents };
                found.insert(id, (commit.generation, step));
            }
        }
        let mut steps: Vec<_> = found.into_values().collect();
        steps.sort_unstable_by_key(|(generation, step)| (*generation, step.id));
        Ok(steps.into_iter().map(|(_, step)| step).collect())
    }
}

/// What `link` names, each with the bytes of file that it stands for. `None` is all zeros.
pub(super) fn sized_children(
    objects: &dyn Objects,
    link: Link,
) -> Result<Vec<(Option<Link>, u64)>> {
    let of_body = |body: &Body| match body {
        Body::File(content) => (Link::of_body(body), content.size()),
        _ => (Link::of_body(body), 0),
    };
    Ok(match link {
        Link::Dir(id) => match dir::load_part(objects, id)? {
            Part::Entries(entries) => entries.iter().map(|entry| of_body(&entry.body)).collect(),
            Part::Children(_, parts) => {
                parts.iter().map(|(_, id)| (Some(Link::Dir(*id)), 0)).collect()
            }
        },
        Link::FileNode { id, len } => {
            let spans = blob::load_node(objects, id, len)?.into_iter();
            spans.map(|span| of_body(&Body::File(Content::Blob(span)))).collect()
        }
        Link::ImageNode { level, .. } => {
            let len = (PAGE_BYTES as u64).saturating_mul(image::child_pages(level));
            link.children(objects)?.into_iter().map(|child| (Some(child), len)).collect()
        }
        Link::Chunk(_) => Vec::new(),
    })
}

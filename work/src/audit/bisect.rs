//! Choosing which commit to test next, in search of the first bad one.

use std::collections::{BTreeMap, HashMap, HashSet};

use sbx_store::objects::CommitId;
use sbx_store::{ErrorKind, Fault, Result, Store, Task};

use super::{Summaries, Summary};

#[derive(Debug, thiserror::Error)]
enum BisectError {
    #[error("the bad commit {} is a good one, or comes before it", .0.short())]
    Backwards(CommitId),
}

impl Fault for BisectError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Invalid
    }

    fn hint(&self) -> Option<String> {
        Some("name the older, good commit first: `sbx bisect GOOD BAD -- CMD`".to_owned())
    }
}

#[derive(Debug)]
pub struct Bisection {
    /// The commits of which one is the first bad one, oldest first.
    pub suspects: Vec<CommitId>,
    /// The one that halves them best. `None` once no test can narrow them.
    pub next: Option<CommitId>,
}

/// One step, from all that is known so far. Skipped and thinned commits are never proposed.
pub fn bisect(
    store: &Store,
    task: &Task,
    good: &[CommitId],
    bad: CommitId,
    skipped: &HashSet<CommitId>,
) -> Result<Bisection> {
    let (suspects, summaries): (Vec<_>, Vec<_>) =
        suspects(store, task, good, bad)?.into_iter().rev().unzip();
    if suspects.is_empty() {
        return Err(BisectError::Backwards(bad).into());
    }
    let index: HashMap<_, _> = suspects.iter().copied().zip(0..).collect();
    let within = |summary: &Summary| {
        Vec::from_iter(summary.parents.iter().filter_map(|parent| index.get(parent).copied()))
    };
    let parents = Vec::from_iter(summaries.iter().map(within));
    // A commit's weight is how many suspects remain if it is bad.
    let (mut weights, mut best) = (Vec::new(), (0, None));
    for (at, id) in suspects.iter().enumerate() {
        task.check()?;
        let weight = match parents[at][..] {
            [only] => weights.get(only).map_or(1, |weight| weight + 1),
            _ => count_ancestors(&parents, at),
        };
        weights.push(weight);
        let ruled_out = weight.min(suspects.len() - weight);
        if ruled_out > best.0 && !skipped.contains(id) && !is_emptied(store, *id)? {
            best = (ruled_out, Some(*id));
        }
        if best.0 == suspects.len() / 2 {
            break;
        }
    }
    Ok(Bisection { suspects, next: best.1 })
}

fn is_emptied(store: &Store, id: CommitId) -> Result<bool> {
    Ok(store.thinning(id)?.is_some_and(|thinning| thinning.remains.is_none()))
}

/// `bad` and its ancestors, without the good commits and theirs, newest first.
fn suspects(
    store: &Store,
    task: &Task,
    good: &[CommitId],
    bad: CommitId,
) -> Result<Vec<(CommitId, Summary)>> {
    let mut summaries = Summaries::new(store, task, true);
    let mut arrivals = Vec::from_iter(good.iter().map(|id| (*id, true)).chain([(bad, false)]));
    let (mut is_good, mut frontier) = (HashMap::new(), BTreeMap::new());
    let mut suspects = Vec::new();
    loop {
        task.check()?;
        for (id, from_good) in arrivals.drain(..) {
            if !is_good.contains_key(&id) {
                let summary = summaries.take(id)?;
                frontier.insert((summary.generation, id), summary);
            }
            *is_good.entry(id).or_insert(false) |= from_good;
        }
        let is_open = frontier.keys().any(|(_, id)| !is_good[id]);
        let Some(((_, id), summary)) = frontier.pop_last().filter(|_| is_open) else {
            return Ok(suspects);
        };
        arrivals.extend(summary.parents.iter().map(|parent| (*parent, is_good[&id])));
        if !is_good[&id] {
            suspects.push((id, summary));
        }
    }
}

/// Itself included.
fn count_ancestors(parents: &[Vec<usize>], of: usize) -> usize {
    let mut reached = vec![false; parents.len()];
    reached[of] = true;
    for at in (0..=of).rev() {
        if reached[at] {
            parents[at].iter().for_each(|parent| reached[*parent] = true);
        }
    }
    reached.into_iter().filter(|is_reached| *is_reached).count()
}

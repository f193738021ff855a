//! Reading objects from where they are stored, to know that they are whole.

use foldhash::HashSet;
use rayon::prelude::*;

use crate::content::walk::Link;
use crate::objects::Kind;
use crate::storage::frame::{self, ShortId};
use crate::storage::{Local, Objects, Unconfirmed};
use crate::{Result, Store, Task, parallel, unless_damaged};

/// Objects that one thread reads in a row, which keeps neighbours in one frame.
const ROW: usize = 64;

#[derive(Default)]
pub(super) struct ReadBack {
    /// How many were found whole on a remote.
    pub remote_objects: u64,
    /// Whole nowhere, and now on record as such.
    pub lost: Vec<Link>,
    /// Only on a remote that gave no answer.
    pub unreached: Vec<Link>,
}

impl Store {
    /// Whether all under `roots` is whole on the disk or on a remote; no cache answers for either.
    /// What is not, or cannot be reached, becomes known damage, which the next capture stores again.
    pub fn read_back(&self, task: &Task, roots: impl IntoIterator<Item = Link>) -> Result<bool> {
        let roots = Vec::from_iter(roots);
        let found = parallel::run(|| self.read_all(task, roots))?;
        found.unreached.iter().for_each(|link| self.objects().note_failure(link.object().0));
        Ok(found.lost.is_empty() && found.unreached.is_empty())
    }

    /// Goes a level at a time, so that a remote is read in bulk.
    pub(super) fn read_all(&self, task: &Task, mut level: Vec<Link>) -> Result<ReadBack> {
        let (objects, mut found) = (self.objects().as_ref(), ReadBack::default());
        let mut seen = HashSet::default();
        if !level.is_empty() {
            objects.forget_frames();
        }
        loop {
            level.retain(|link| seen.insert(*link));
            if level.is_empty() {
                found.lost.iter().for_each(|link| objects.note_failure(link.object().0));
                return Ok(found);
            }
            let rows = level.par_chunks(ROW).map(|row| self.not_in_packs(task, row));
            let absent = rows.collect::<Result<Vec<_>>>()?.concat();
            let asked = absent.len();
            let Unconfirmed { lost, unreached } = match objects.fallback.get() {
                Some(fallback) if asked > 0 => fallback.confirm(objects, task, absent)?,
                _ => Unconfirmed { lost: absent, unreached: Vec::new() },
            };
            found.remote_objects += asked.saturating_sub(lost.len() + unreached.len()) as u64;
            for (ids, links) in [(lost, &mut found.lost), (unreached, &mut found.unreached)] {
                let ids = HashSet::from_iter(ids);
                links.extend(level.extract_if(.., |link| ids.contains(&link.short_id())));
            }
            let children = level.par_iter().map(|link| unless_damaged(link.children(objects)));
            let children = children.collect::<Result<Vec<_>>>()?;
            let malformed = level.iter().zip(&children).filter(|(_, children)| children.is_none());
            found.lost.extend(malformed.map(|(link, _)| *link));
            level = children.into_iter().flatten().flatten().collect();
        }
    }

    fn not_in_packs(&self, task: &Task, links: &[Link]) -> Result<Vec<ShortId>> {
        task.check()?;
        let local = Local(self.objects());
        let (ids, kinds): (Vec<_>, Vec<_>) = links.iter().map(|link| link.object()).unzip();
        let mut absent = Vec::new();
        if kinds.iter().any(|kind| *kind != Kind::Chunk) || local.get_chunks(&ids).is_err() {
            for (id, kind) in ids.into_iter().zip(kinds) {
                absent.extend(
                    unless_damaged(local.get(id, kind))?.is_none().then(|| frame::short(id)),
                );
            }
        }
        Ok(absent)
    }
}

//! Pruning, collecting and compacting unasked, in a process that stays, such as the server.

use std::collections::VecDeque;
use std::time::Instant;

use super::policy::duration;
use super::{Collected, GcOptions, PruneOptions};
use crate::history::{Setting, parse_duration};
use crate::storage::packs::PackId;
use crate::{Result, Store, Task};

/// This many new packs call for a collection even where no repo has a policy.
const NEW_PACKS: u64 = 1000;

// Both are of the store alone, and zero is never.
pub(super) const GC_INTERVAL: Setting = duration("gc-interval", "1h");
pub(super) const COMPACT_AFTER: Setting = duration("compact-after", "10m");

pub struct Housekeeper {
    last_round: Instant,
    /// The newest pack after the last collection.
    last_pack: Option<u64>,
    /// The newest pack, and since when nobody else has stored anything.
    quiet: (PackId, Instant),
    /// The packs that compaction has yet to look at, and the newest that it knows of.
    waiting: VecDeque<PackId>,
    listed: PackId,
}

impl Default for Housekeeper {
    fn default() -> Self {
        let (now, none) = (Instant::now(), PackId::default());
        let waiting = VecDeque::new();
        Self { last_round: now, last_pack: None, quiet: (none, now), waiting, listed: none }
    }
}

impl Housekeeper {
    /// Does what is due. Call it every now and then.
    pub fn tick(&mut self, store: &Store, task: &Task) -> Result<()> {
        let has_passed = |setting, since: Instant| {
            let wait = parse_duration(&store.setting(None, setting)?)?;
            Result::<_>::Ok(!wait.is_zero() && since.elapsed() >= wait)
        };
        if has_passed(&GC_INTERVAL, self.last_round)? {
            let result = self.round(store, task);
            self.last_round = Instant::now();
            return result;
        }
        let newest = store.objects().packs.newest();
        if newest != self.quiet.0 {
            self.quiet = (newest, Instant::now());
        }
        if has_passed(&COMPACT_AFTER, self.quiet.1)? { self.compact(store, task) } else { Ok(()) }
    }

    /// One round only, so that it stops soon after a commit comes.
    fn compact(&mut self, store: &Store, task: &Task) -> Result<()> {
        if self.waiting.is_empty() {
            if self.listed == self.quiet.0 {
                return Ok(());
            }
            (self.waiting, self.listed) = (store.packs_after(self.listed)?, self.quiet.0);
        }
        let mut done = Collected::default();
        store.maintain(task, || store.compact_some(task, &mut self.waiting, &mut done))?;
        self.quiet.0.0 += done.written_packs;
        if done.removed_packs > 0 {
            tracing::info!(done.freed_bytes, "compacted");
        }
        Ok(())
    }

    fn round(&mut self, store: &Store, task: &Task) -> Result<()> {
        let packs = &store.objects().packs;
        let new_packs = match self.last_pack {
            Some(last) => packs.newest().0 - last,
            None => packs.list()?.len() as u64,
        };
        let mut is_due = new_packs >= NEW_PACKS || !store.condemned()?.is_empty();
        // One repo's trouble must not hold up the others.
        let mut outcome = Ok(());
        for repo in store.repos(task)? {
            let policy = store.policy(&repo)?;
            if policy.has_rules() {
                match store.prune(task, &repo, &PruneOptions { policy, ..PruneOptions::default() })
                {
                    Ok(pruned) => is_due |= new_packs > 0 || !pruned.thinned.is_empty(),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        if is_due {
            let collected = store.gc(task, GcOptions::default())?;
            tracing::info!(collected.commits, collected.freed_bytes, "collected");
            self.last_pack = Some(packs.newest().0);
        }
        outcome
    }
}

//! Collecting what nothing needs, beside writers and readers.
//!
//! 1. Log as dropped the commits that nothing leads to.
//! 2. Mark what the others need, and choose the packs to rewrite.
//! 3. Condemn those packs. From then on a new writer stores again whatever it finds only there.
//! 4. Wait for the writers that began earlier, and mark what they added.
//! 5. Copy what is marked, publish the copies, sync the index, and remove the packs.
//! 6. Compress the log's full segments, and on request [the packs](super::compact).
//!
//! A kill leaves duplicates and condemned packs at worst, and the next run takes those up.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use super::evacuate::Evacuation;
use super::mark::Marks;
use super::sweep::{self, Plan};
use crate::objects::CommitId;
use crate::storage::frame::ShortId;
use crate::{Result, Store, Task};

/// With less free space than this, the reserve is released and nothing is rewritten for tidiness.
pub(super) const TIGHT_BYTES: u64 = 32 << 20;
const STAT_CACHE_AGE: Duration = Duration::from_secs(7 * 24 * 3600);
const STAT_CACHES: usize = 4096;

#[derive(Clone, Copy, Debug, Default)]
pub struct GcOptions {
    /// Waive the undo window, and leave no dead byte in any pack.
    pub now: bool,
    /// Only work out what would go.
    pub dry_run: bool,
    /// Compress what stays again, for size. A dry run leaves that out.
    pub compact: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub commits: u64,
    pub removed_packs: u64,
    pub written_packs: u64,
    pub written_bytes: u64,
    /// By how much the packs shrank; an estimate in a dry run.
    pub freed_bytes: u64,
}

pub(super) struct Eviction<'a> {
    chunks: HashSet<ShortId>,
    spare: Spare<'a>,
}

type Spare<'a> = Box<dyn FnOnce(&mut HashSet<ShortId>) -> Result<()> + Send + 'a>;

impl Store {
    pub fn gc(&self, task: &Task, options: GcOptions) -> Result<Collected> {
        self.maintain(task, || {
            if options.dry_run {
                let dropped = self.drop_unreachable(task, options.now, true)?;
                let swept = self.sweep(task, "gc", options, &dropped, None)?;
                return Ok(Collected { commits: dropped.len() as u64, ..swept });
            }
            self.with_reserve(|| {
                self.drop_stale_caches();
                let commits = self.drop_unreachable(task, options.now, false)?.len() as u64;
                let mut swept = self.sweep(task, "gc", options, &HashSet::new(), None)?;
                self.drop_stale_records(task)?;
                self.drop_stale_summaries()?;
                if !self.is_tight() {
                    task.begin("compressing the log", 0);
                    self.records().seal_segments(task)?;
                }
                if options.compact {
                    self.compact_all(task, &mut swept)?;
                }
                Ok(Collected { commits, ..swept })
            })
        })
    }

    /// Removes `chunks` from the packs. The caller has made sure that remotes keep them. Once no
    /// new commit can come to rely on the copies, `spare` takes out those that have to stay.
    pub fn drop_local_copies(
        &self,
        task: &Task,
        chunks: HashSet<ShortId>,
        spare: impl FnOnce(&mut HashSet<ShortId>) -> Result<()> + Send,
    ) -> Result<()> {
        let evict = Some(Eviction { chunks, spare: Box::new(spare) });
        let sweep = || self.sweep(task, "evict", GcOptions::default(), &HashSet::new(), evict);
        self.maintain(task, || self.with_reserve(sweep)).map(drop)
    }

    fn is_tight(&self) -> bool {
        self.layout().free_bytes() < TIGHT_BYTES
    }

    pub(super) fn with_reserve<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_tight() {
            self.layout().release_reserve(u64::MAX);
        }
        let result = work();
        self.layout().restore_reserve();
        result
    }

    /// Removes the objects that no commit needs, counting those in `except` as gone.
    pub(super) fn sweep(
        &self,
        task: &Task,
        command: &str,
        options: GcOptions,
        except: &HashSet<CommitId>,
        evict: Option<Eviction>,
    ) -> Result<Collected> {
        let packs = &self.objects().packs;
        let purged = self.pending_purge()?;
        let (thorough, is_tight) =
            (options.now || evict.is_some() || purged.is_some(), self.is_tight());
        let (evict, spare) = evict.map(|evict| (evict.chunks, evict.spare)).unzip();
        let mut marks =
            Marks::new(self, task, purged.unwrap_or_default(), evict.unwrap_or_default());
        marks.update(except)?;
        let surveyed = sweep::survey(self.objects(), task, &marks)?;
        let mut condemned = sweep::choose(&surveyed, thorough, !is_tight);
        condemned.extend(self.condemned()?);
        let mut order: Vec<_> =
            surveyed.iter().filter(|found| condemned.contains(&found.pack)).collect();
        // Packs that need no copying go first. The rest keep their order, unless space is short.
        order.sort_by_key(|found| {
            Reverse(if is_tight { found.dead_share() } else { found.dead_share() / 1000 })
        });
        let bytes = order.iter().map(|found| found.bytes).sum::<u64>();
        let mut collected = Collected {
            removed_packs: order.len() as u64,
            freed_bytes: order.iter().map(|found| found.dead_bytes).sum(),
            ..Collected::default()
        };
        if options.dry_run {
            return Ok(collected);
        }
        if !order.is_empty() {
            self.condemn(task, command, &condemned)?;
            marks.update(except)?;
            spare.map_or(Ok(()), |spare| spare(&mut marks.evict))?;
            let plan = Plan::new(packs, &marks, &surveyed, &condemned, !is_tight)?;
            let mut evacuation = Evacuation::new(self, task, plan);
            task.begin("rewriting packs", bytes);
            order.iter().try_for_each(|found| evacuation.empty(found.pack))?;
            evacuation.flush()?;
            let written = &evacuation.output.filler;
            (collected.written_packs, collected.written_bytes) =
                (written.published_packs(), written.bytes());
            collected.freed_bytes = bytes.saturating_sub(written.bytes());
        }
        self.finish_retiring(task, command)?;
        // Compacting costs in proportion to the store, so it waits for a change of that order.
        if bytes > surveyed.iter().map(|found| found.bytes).sum::<u64>() / 32 && !self.is_tight() {
            task.begin("compacting the index", 0);
            packs.index.compact();
        }
        self.finish_purge().map(|()| collected)
    }

    /// The summaries that `log` keeps name authors, and must not outlast their commits.
    fn drop_stale_summaries(&self) -> Result<()> {
        for entry in fs::read_dir(self.path().join("cache")).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let id = name.to_str().and_then(|name| name.strip_suffix(".summaries")?.parse().ok());
            if let Some(id) = id
                && Self::repos_with(self.records(), id)?.is_empty()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// Losing a stat cache costs one full read of its directory, so failures here do not matter.
    fn drop_stale_caches(&self) {
        let entries = fs::read_dir(self.path().join("cache")).into_iter().flatten().flatten();
        let age = |entry: fs::DirEntry| {
            let stat = entry.metadata().ok()?;
            let used = stat.modified().ok()?.max(stat.accessed().ok()?);
            Some((used.elapsed().unwrap_or_default(), entry.path()))
        };
        let mut caches: Vec<_> = entries.filter_map(age).collect();
        caches.retain(|(_, path)| path.extension().is_some_and(|extension| extension == "stat"));
        caches.sort();
        for (rank, (age, path)) in caches.into_iter().enumerate() {
            if rank >= STAT_CACHES || age > STAT_CACHE_AGE {
                let _ = fs::remove_file(path);
            }
        }
    }
}

//! Space, retention and integrity.

mod attestation;
mod census;
mod compact;
mod evacuate;
mod gc;
mod graph;
mod housekeeper;
mod id_map;
mod mark;
mod policy;
mod prune;
mod purge;
mod quota;
mod read_back;
mod repack;
mod repair;
mod rescue;
mod roots;
mod sweep;
mod usage;
mod verify;

pub use attestation::{Attestation, Attested, Contents};
pub use gc::{Collected, GcOptions};
pub use graph::Step;
pub use housekeeper::Housekeeper;
pub use policy::Policy;
pub use prune::{Lineage, PruneOptions, Pruned};
pub use purge::{Found, PurgeOptions, Purged, Secrets};
pub use quota::Room;
pub use repair::Repaired;
pub use usage::{BranchUsage, RepoUsage, Share, Totals, Usage};
pub use verify::{Damage, Verified};

use crate::history::Feature;
use crate::{Result, Store, Task, parallel};

pub(crate) const FEATURE: Feature = Feature {
    settings: &[
        policy::KEEP_LAST,
        policy::KEEP_WITHIN,
        policy::KEEP_HOURLY,
        policy::KEEP_DAILY,
        policy::MEMORY_ONLY,
        housekeeper::GC_INTERVAL,
        housekeeper::COMPACT_AFTER,
        quota::QUOTA,
    ],
    repo_tables: &[prune::RELEASED.name, quota::CHARGED.name],
    admit: quota::charge,
    ..Feature::IDLE
};

/// Commits or objects in one operation, which keeps each small enough for a nearly full disk.
const OPERATION_ITEMS: usize = 2000;

impl Store {
    /// Runs `work` while no other maintenance does. Commits and reads go on.
    fn maintain<T: Send>(&self, task: &Task, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        task.begin("waiting for other maintenance", 0);
        let _guard = self.locks.take(task, b"maintenance".into())?;
        parallel::run(work)
    }
}

//! Fetching what the store's own commits took by id from borrowed ones, before the loan ends.
//!
//! A commit made on a lazy pull holds only what it changed. Once the pulled commit is pruned or
//! collected, neither a pull nor a lease covers the rest.

use std::collections::HashSet;

use sbx_store::content::walk::{Levels, Link};
use sbx_store::objects::CommitId;
use sbx_store::storage::Writer;
use sbx_store::{Result, Store, Task, parallel};

use super::catalog::Catalog;
use super::graph::roots_of;
use super::install::{Installer, Wanted};
use super::peer::Peer;
use super::reader::Reading;

/// Stores every object of `catalog` that a commit needs, unless that commit is `covered` or
/// shares the object with a parent. Returns the commits that need more than `catalog` has.
pub(super) fn fetch_leftovers(
    store: &Store,
    task: &Task,
    peer: &Peer,
    catalog: &Catalog,
    mut covered: HashSet<CommitId>,
) -> Result<HashSet<CommitId>> {
    let (objects, reader) = (store.objects().as_ref(), &peer.reader(catalog));
    let _holds_off_gc = Writer::new(objects, task);
    let reading = Reading { reader, task, local: Some(objects) };
    parallel::run(|| {
        let (mut wanted, mut lacking) = (Wanted::default(), HashSet::new());
        store.for_each_member(|id, _, _| {
            let commit = if covered.insert(id) { store.contents(id)? } else { None };
            let Some(commit) = commit else { return Ok(()) };
            let levels = Levels {
                task,
                objects: &reading,
                prefetch: &|ids| reading.prefetch(ids),
                known: Some((&reading, roots_of(store, commit.parents.clone())?)),
            };
            levels.walk(Link::of_commit(&commit).collect(), |link| {
                let object = link.object().0;
                if !objects.contains(object)? {
                    // Even a bare entry will do, since each child is looked for by itself.
                    let Some(entry) = catalog.find(link.short_id()) else {
                        lacking.insert(id);
                        return Ok(false);
                    };
                    wanted.add(object, entry.frame);
                }
                Ok(true)
            })
        })?;
        Installer::new(objects, task, reader, true).install(wanted).map(|_| lacking)
    })
}

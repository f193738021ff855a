//! Fetching what the store's own commits took by id from borrowed ones, before the loan ends.
//!
//! A commit made on a lazy pull holds only what it changed. Once the pulled commit is pruned or
//! collected, neither a pull nor a lease covers the rest.

use std::collections::HashSet;

use super::catalog::Catalog;
use super::graph::Levels;
use super::install::{Installer, Wanted};
use super::peer::Peer;
use super::reader::Reading;
use crate::content::walk::Link;
use crate::objects::CommitId;
use crate::storage::Writer;
use crate::{Result, Store, Task, parallel};

impl Store {
    /// Stores every object of `catalog` that a commit needs, unless that commit is `covered` or
    /// shares the object with a parent. Returns the commits that need more than `catalog` has.
    pub(super) fn fetch_leftovers(
        &self,
        task: &Task,
        peer: &Peer,
        catalog: &Catalog,
        mut covered: HashSet<CommitId>,
    ) -> Result<HashSet<CommitId>> {
        let (objects, reader) = (self.objects().as_ref(), &peer.reader(catalog));
        let _holds_off_gc = Writer::new(objects, task);
        let reading = Reading { reader, task, local: Some(objects) };
        parallel::run(|| {
            let (mut wanted, mut lacking) = (Wanted::default(), HashSet::new());
            self.for_each_member(|id, _, _| {
                let commit = if covered.insert(id) { self.contents(id)? } else { None };
                let Some(commit) = commit else { return Ok(()) };
                let levels = Levels {
                    task,
                    objects: &reading,
                    prefetch: &|ids| reading.prefetch(ids),
                    known: Some((&reading, self.roots_of(commit.parents)?)),
                };
                levels.walk(Link::roots(&commit.tree).collect(), |link| {
                    let object = link.object().0;
                    if !objects.contains(object)? {
                        let Some(at) = catalog.frame_of(object) else {
                            lacking.insert(id);
                            return Ok(false);
                        };
                        wanted.add(object, at);
                    }
                    Ok(true)
                })
            })?;
            Installer::new(objects, task, reader, true).install(wanted).map(|_| lacking)
        })
    }
}

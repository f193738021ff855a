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
    /// shares the object with a parent.
    pub(super) fn fetch_leftovers(
        &self,
        task: &Task,
        peer: &Peer,
        catalog: &Catalog,
        mut covered: HashSet<CommitId>,
    ) -> Result<()> {
        let (objects, reader) = (self.objects().as_ref(), &peer.reader(catalog));
        let _holds_off_gc = Writer::new(objects, task);
        let reading = Reading { reader, task, local: Some(objects) };
        parallel::run(|| {
            let mut wanted = Wanted::default();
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
                    let id = link.object().0;
                    if objects.contains(id)? {
                        return Ok(true);
                    }
                    Ok(catalog.frame_of(id).map(|at| wanted.add(id, at)).is_some())
                })
            })?;
            Installer::new(objects, task, reader, true).install(wanted).map(drop)
        })
    }
}

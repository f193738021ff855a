//! An open store: its layers, and what its callers share.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Feature;
use super::commits::Pins;
use super::locks::Locks;
use crate::storage::index::Index;
use crate::storage::layout::Layout;
use crate::storage::packs::{PackId, Packs};
use crate::storage::{Disk, Lookup, ObjectStore, Records, Table, Transaction, log};
use crate::{Error, IoContext, Result};

/// The state of the store that cached ids were good for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Validity {
    /// Changes when data that commits refer to may have gone: on a purge or a repair, and whenever
    /// damage is found.
    pub epoch: u64,
    /// Advances when data that no commit refers to may go: on a collection.
    pub sweep: u64,
}

/// An open store. It holds the store's lock until it is dropped, and is shared between threads.
pub struct Store {
    records: Records,
    objects: Arc<ObjectStore>,
    pub pins: Pins,
    pub locks: Locks,
    pub features: Vec<Feature>,
    extensions: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    /// Last, so that the lock outlives the index.
    layout: Arc<Layout>,
}

impl Store {
    /// One record, under the empty key.
    const VALIDITY: Table<Validity> = Table::new("validity");
    /// One record: the packs that a collection has set out to remove. It outlives a kill, since
    /// their deltas may have lost their bases by then.
    pub(crate) const CONDEMNED: Table<Vec<PackId>> = Table::new("condemned");

    /// Opens the store's layers, making it if need be.
    pub(crate) fn load(path: &Path, disk: Arc<dyn Disk>, features: Vec<Feature>) -> Result<Self> {
        let layout = Arc::new(Layout::open(path, disk)?);
        let held = Arc::clone(&layout);
        let index =
            Arc::new(Index::open(&layout.root.join("index"), move || log::sync_found(&held))?);
        let catch_up = || {
            let objects =
                Arc::new(ObjectStore::new(Packs::new(Arc::clone(&layout), Arc::clone(&index))));
            let records = Records::open(Arc::clone(&objects))?;
            objects.packs.catch_up(PackId(records.end().pack))?;
            records.guard_index()?;
            objects
                .writers
                .condemned
                .write()
                .extend(records.get(&Self::CONDEMNED, b"")?.unwrap_or_default());
            Ok((records, objects))
        };
        let (records, objects) = match catch_up() {
            Err(Error::Index(_) | Error::DamagedRecord { .. }) => {
                index.clear().and_then(|()| catch_up())?
            }
            opened => opened?,
        };
        Ok(Self {
            records,
            objects,
            pins: Pins::default(),
            locks: Locks::default(),
            features,
            extensions: Mutex::default(),
            layout,
        })
    }

    /// Canonical.
    pub fn path(&self) -> &Path {
        &self.layout.root
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn objects(&self) -> &Arc<ObjectStore> {
        &self.objects
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn validity(&self) -> Result<Validity> {
        let logged = self.records.get(&Self::VALIDITY, b"")?.unwrap_or_default();
        Ok(Validity { epoch: logged.epoch ^ self.layout.doubts.fingerprint(), ..logged })
    }

    /// Advances one of the counters of [`Validity`].
    pub(crate) fn advance(
        transaction: &mut Transaction,
        counter: fn(&mut Validity) -> &mut u64,
    ) -> Result<()> {
        let mut validity = transaction.get(&Self::VALIDITY, b"")?.unwrap_or_default();
        *counter(&mut validity) += 1;
        transaction.set(&Self::VALIDITY, b"", &validity)
    }

    /// A feature's own state, which lives as long as the store is open.
    pub fn extension<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut extensions = self.extensions.lock();
        let found = extensions.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default()));
        Arc::clone(found).downcast().unwrap_or_default()
    }

    /// A nameless scratch file on the store's filesystem.
    pub fn spool(&self) -> Result<File> {
        let folder = self.path().join("tmp");
        tempfile::tempfile_in(&folder).context("create a file in", &folder)
    }
}

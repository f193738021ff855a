//! All that the holder keeps, by name.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sbx_store::{Error, Result};

use crate::protocol::Name;

/// Dropping a thing may unmount it or wait for the server, so none is dropped under the lock.
#[derive(Default)]
pub struct Kept(Mutex<BTreeMap<Name, Arc<dyn Any + Send + Sync>>>);

impl Kept {
    /// In place of any other.
    pub fn insert(&self, name: Name, thing: Arc<dyn Any + Send + Sync>) {
        let _old = self.0.lock().insert(name, thing);
    }

    pub fn remove(&self, name: &Name) {
        let _old = self.0.lock().remove(name);
    }

    pub fn get<T: Any + Send + Sync>(&self, name: &Name) -> Result<Arc<T>> {
        let found = self.0.lock().get(name).cloned().and_then(|thing| thing.downcast().ok());
        found.ok_or_else(|| Error::not_found("held file or process", name))
    }

    /// Those of one type.
    pub fn all<T: Any + Send + Sync>(&self) -> Vec<(Name, Arc<T>)> {
        let all = self.0.lock();
        let wanted = all.iter().filter(|(_, thing)| thing.is::<T>());
        wanted.filter_map(|(name, it)| Some((name.clone(), it.clone().downcast().ok()?))).collect()
    }

    pub(super) fn names(&self) -> Vec<Name> {
        self.0.lock().keys().cloned().collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Drops those whose names start with `prefix`, a mount inside another first.
    pub(super) fn release(&self, prefix: &[u8]) {
        let gone: Vec<_> =
            self.0.lock().extract_if(.., |name, _| name.starts_with(prefix)).collect();
        gone.into_iter().rev().for_each(drop);
    }
}

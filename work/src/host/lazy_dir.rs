//! A stored tree, followed beside a scan and loaded only where the scan asks.

use std::sync::OnceLock;

use sbx_store::content::dir;
use sbx_store::objects::{DirId, Entry};
use sbx_store::storage::Objects;
use sbx_store::{Result, unless_lost};

pub(super) struct LazyDir<'a> {
    objects: &'a dyn Objects,
    place: Place<'a>,
    /// A lost directory then counts as empty.
    may_lack: bool,
    entries: OnceLock<Vec<Entry>>,
}

enum Place<'a> {
    Known(Option<DirId>),
    Inside(&'a LazyDir<'a>, &'a [u8]),
}

impl<'a> LazyDir<'a> {
    pub fn new(objects: &'a dyn Objects, dir: Option<DirId>, may_lack: bool) -> Self {
        Self { objects, place: Place::Known(dir), may_lack, entries: OnceLock::new() }
    }

    pub fn child(&'a self, name: &'a [u8]) -> Self {
        let place = match self.place {
            Place::Known(None) => Place::Known(None),
            _ => Place::Inside(self, name),
        };
        Self { objects: self.objects, place, may_lack: self.may_lack, entries: OnceLock::new() }
    }

    pub fn id(&self) -> Result<Option<DirId>> {
        match self.place {
            Place::Known(dir) => Ok(dir),
            Place::Inside(parent, name) => Ok(parent.get(name)?.and_then(Entry::dir)),
        }
    }

    pub fn entries(&self) -> Result<&[Entry]> {
        if let Some(entries) = self.entries.get() {
            return Ok(entries);
        }
        let entries =
            unless_lost(dir::load(self.objects, self.id()?), self.may_lack)?.unwrap_or_default();
        Ok(self.entries.get_or_init(|| entries))
    }

    /// Whether the tree has something other than a directory here, or above.
    pub fn is_under_a_file(&self) -> Result<bool> {
        let Place::Inside(parent, name) = self.place else { return Ok(false) };
        parent.get(name)?.map_or_else(|| parent.is_under_a_file(), |it| Ok(it.dir().is_none()))
    }

    pub fn get(&self, name: &[u8]) -> Result<Option<&Entry>> {
        Ok(dir::named(self.entries()?, name))
    }
}

//! A second place to look for objects that the packs lack.

use bytes::Bytes;

use super::ObjectStore;
use super::frame::ShortId;
use crate::objects::{Kind, ObjectId};
use crate::{Result, Task};

/// What is known of an object in that place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Absent,
    /// Listed, in a copy that has been found damaged or gone.
    Doubted,
    /// Listed, with all beneath it.
    Listed,
}

#[derive(Debug, Default)]
pub struct Unconfirmed {
    /// No copy is whole.
    pub lost: Vec<ShortId>,
    /// A copy may be whole, in a place that gave no answer.
    pub unreached: Vec<ShortId>,
}

pub trait Fetch: Send + Sync {
    /// The object's bytes, unchecked, or `None` when it is not there either.
    fn fetch(&self, objects: &ObjectStore, id: ObjectId, kind: Kind) -> Result<Option<Bytes>>;

    /// Answered without the network.
    fn standing(&self, _objects: &ObjectStore, _id: ObjectId) -> Result<Standing> {
        Ok(Standing::Absent)
    }

    /// Reads the objects where they are stored, from no cache, and checks them against their ids.
    fn confirm(
        &self,
        _objects: &ObjectStore,
        _task: &Task,
        ids: Vec<ShortId>,
    ) -> Result<Unconfirmed> {
        Ok(Unconfirmed { lost: ids, unreached: Vec::new() })
    }

    /// The object, checked, if an earlier read has left it in a cache.
    fn cached(&self, _objects: &ObjectStore, _id: ObjectId, _kind: Kind) -> Option<Bytes> {
        None
    }
}

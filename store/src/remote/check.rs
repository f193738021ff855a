//! Checking a frame's objects against their ids.

use crate::objects::{Kind, PAGE_BYTES, page_ids};
use crate::storage::ObjectStore;
use crate::storage::frame::{Frame, Slot};

/// The size of each slot's object, or `None` where it is not the object that it claims to be.
/// Deltas are applied to the store's own bases.
pub(super) fn checked_sizes(
    objects: &ObjectStore,
    frame: &Frame,
    slots: &[&Slot],
) -> Vec<Option<usize>> {
    let page = |slot: &Slot| -> Option<&[u8; PAGE_BYTES]> {
        let is_plain = slot.kind == Kind::Chunk && slot.base.is_none();
        frame.payload[slot.span.clone()].try_into().ok().filter(|_| is_plain)
    };
    // Pages are hashed faster side by side.
    let mut ids = page_ids(&Vec::from_iter(slots.iter().filter_map(|slot| page(slot)))).into_iter();
    let size = |slot: &&Slot| match page(slot) {
        Some(_) => (ids.next() == Some(slot.id)).then_some(PAGE_BYTES),
        None => objects.restore(slot, frame.stored(slot)).ok().map(|object| object.len()),
    };
    slots.iter().map(size).collect()
}

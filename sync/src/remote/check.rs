//! Checking a frame's objects against their ids.

use bytes::Bytes;
use sbx_store::objects::{Kind, PAGE_BYTES, page_ids};
use sbx_store::storage::ObjectStore;
use sbx_store::storage::frame::{Frame, Slot};

/// The size of each slot's object, or `None` where it is not the object that it claims to be.
/// Deltas are applied to the store's own bases.
pub(super) fn checked_sizes(
    objects: &ObjectStore,
    frame: &Frame,
    slots: &[&Slot],
) -> Vec<Option<usize>> {
    let unchecked =
        slots.iter().map(|&slot| (slot, objects.undelta(slot, frame.stored(slot)).ok()));
    let unchecked: Vec<_> = unchecked.collect();
    // Pages are hashed faster side by side.
    let mut ids = page_ids(&Vec::from_iter(unchecked.iter().filter_map(as_page))).into_iter();
    let size = |object @ (slot, bytes): &(&Slot, Option<Bytes>)| {
        let bytes = bytes.as_ref()?;
        let id = as_page(object).map_or_else(|| Some(slot.kind.id_of(bytes)), |_| ids.next());
        (id == Some(slot.id)).then_some(bytes.len())
    };
    unchecked.iter().map(size).collect()
}

fn as_page<'a>((slot, bytes): &'a (&Slot, Option<Bytes>)) -> Option<&'a [u8; PAGE_BYTES]> {
    bytes.as_deref()?.try_into().ok().filter(|_| slot.kind == Kind::Chunk)
}

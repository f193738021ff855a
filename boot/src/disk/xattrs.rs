//! A file's extended attributes, as one block.

use sbx_store::objects::Meta;

use super::{BLOCK, Put};

const HEADER_BYTES: usize = 32;
const ITEM_BYTES: usize = 16;
/// The numbers that stand for the starts of names. The first match counts.
const PREFIXES: [(&str, u8); 7] = [
    ("user.", 1),
    ("system.posix_acl_access", 2),
    ("system.posix_acl_default", 3),
    ("trusted.", 4),
    ("security.", 6),
    ("system.", 7),
    ("", 0),
];

pub(super) fn block(meta: &Meta) -> Result<Vec<u8>, &'static str> {
    let mut items = Vec::new();
    for (name, value) in &meta.xattrs {
        let split =
            |(prefix, index): (&str, u8)| Some((index, name.strip_prefix(prefix.as_bytes())?));
        let (index, name) = PREFIXES.into_iter().find_map(split).unwrap_or_default();
        let value = if matches!(index, 2 | 3) { short_acl(value)? } else { value.to_vec() };
        let length = u8::try_from(name.len()).map_err(|_| "the name of an xattr is too long")?;
        items.push((index, length, name, value));
    }
    // The kernel stops looking at the first item that sorts later.
    items.sort();

    let mut block = vec![0; BLOCK];
    // The magic, one user, one block.
    block.put(0, &[0xea02_0000u32, 1, 1].map(u32::to_le_bytes).concat());
    let (mut at, mut values) = (HEADER_BYTES, BLOCK);
    for (index, length, name, mut value) in items {
        let (size, next) = (value.len(), at + (ITEM_BYTES + name.len()).next_multiple_of(4));
        value.resize(size.next_multiple_of(4), 0);
        // Four zeros end the items.
        values = values
            .checked_sub(value.len())
            .filter(|values| *values >= next + 4)
            .ok_or("its xattrs take more than a block")?;
        block.put(values, &value);
        let hash = name.iter().fold(0u32, |hash, byte| hash.rotate_left(5) ^ u32::from(*byte));
        let words = value.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        let hash = words.fold(hash, |hash, word| hash.rotate_left(16) ^ word);
        block.put(at, &[length, index]);
        block.put16(at + 2, if size == 0 { 0 } else { values as u64 });
        block.put32(at + 8, size as u64);
        block.put32(at + 12, hash.into());
        block.put(at + ITEM_BYTES, name);
        at = next;
    }
    Ok(block)
}

/// On disk, only the rules for a named user or group have an id.
fn short_acl(acl: &[u8]) -> Result<Vec<u8>, &'static str> {
    let Some((rules, [])) = acl.strip_prefix(&2u32.to_le_bytes()).map(<[u8]>::as_chunks::<8>)
    else {
        return Err("its ACL is malformed");
    };
    let rules = rules.iter().flat_map(|rule| &rule[..if matches!(rule[0], 2 | 8) { 8 } else { 4 }]);
    Ok(1u32.to_le_bytes().iter().chain(rules).copied().collect())
}

//! The paths in a git index, of versions 2 to 4.

use std::collections::HashSet;

use bstr::{BString, ByteSlice};

/// Times, device, inode, mode, owner and size.
const STATUS_BYTES: usize = 40;
const EXTENDED: u16 = 0x4000;
const NAME_LENGTH: u16 = 0xfff;

/// None if it cannot be read. It does not say which hash it uses, so each is tried.
pub(super) fn paths(index: &[u8]) -> HashSet<BString> {
    [20, 32].into_iter().find_map(|id_bytes| read(index, id_bytes)).unwrap_or_default()
}

fn read(index: &[u8], id_bytes: usize) -> Option<HashSet<BString>> {
    let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (count, mut rest) = rest.split_first_chunk()?;
    let (mut paths, mut name) = (HashSet::new(), Vec::new());
    for _ in 0..u32::from_be_bytes(*count) {
        let entry = rest;
        let (flags, after) = entry.get(STATUS_BYTES + id_bytes..)?.split_first_chunk()?;
        let flags = u16::from_be_bytes(*flags);
        rest = after.get(if flags & EXTENDED == 0 { 0 } else { 2 }..)?;
        let is_compressed = u32::from_be_bytes(*version) == 4;
        let kept = if is_compressed { name.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        let (end, after) = rest.split_once_str(b"\0")?;
        name.splice(kept.., end.iter().copied());
        rest = match is_compressed {
            true => after,
            false => entry.get((entry.len() - after.len()).next_multiple_of(8)..)?,
        };
        if name.is_empty() || name.len() != usize::from(flags & NAME_LENGTH) {
            return None;
        }
        paths.insert(name.as_bstr().into());
    }
    Some(paths)
}

fn varint(input: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *input.split_off_first()?;
        value = value.checked_mul(128)? | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

//! Refs in git's `reftable` format: reading a stack of tables, and adding one to it.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};

const MAGIC: &[u8] = b"REFT";
const REF_BLOCK: u8 = b'r';
const DELETION: usize = 0;
const ID: usize = 1;
const ID_AND_PEELED: usize = 2;
const SYMBOLIC: usize = 3;
/// A block's length has 24 bits.
const MAX_BLOCK_BYTES: usize = (1 << 24) - 1;
const MAX_NAME_BYTES: usize = 4096;

/// As [`Refs`](super::refs::Refs) has values; `None` for a deletion.
pub(super) type Records = BTreeMap<BString, Option<BString>>;

/// What a table that follows another has to know of it.
#[derive(Clone, Copy)]
pub(super) struct Header {
    version: u8,
    id_bytes: usize,
    last_update: u64,
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn fixed(&mut self, len: usize) -> Option<u64> {
        Some(self.take(len)?.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    fn varint(&mut self) -> Option<usize> {
        let mut value = 0usize;
        loop {
            let byte = self.take(1)?[0];
            value = value.checked_mul(128)? | usize::from(byte & 0x7f);
            if byte & 0x80 == 0 {
                return Some(value);
            }
            value = value.checked_add(1)?;
        }
    }
}

fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    let start = out.len();
    out.push(value as u8 & 0x7f);
    while value >= 128 {
        value = (value >> 7) - 1;
        out.insert(start, value as u8 | 0x80);
    }
}

/// Lays one table over `records`. `None` if it is malformed.
pub(super) fn read(table: &[u8], records: &mut Records) -> Option<Header> {
    let mut input = Input(table.strip_prefix(MAGIC)?);
    let version = input.take(1)?[0];
    // The size of a block, and the first update.
    input.take(3 + 8)?;
    let last_update = input.fixed(8)?;
    let id_bytes = match version {
        1 => 20,
        2 if input.take(4)? == b"s256" => 32,
        2 => 20,
        _ => return None,
    };
    // The first block counts the table's header as its own.
    let mut start = 0;
    while input.take(1)? == [REF_BLOCK] {
        let end = start + input.fixed(3)? as usize;
        let block = input.take(end.checked_sub(table.len() - input.0.len())?)?;
        let (block, restarts) = block.split_last_chunk()?;
        let restarts = 3 * usize::from(u16::from_be_bytes(*restarts));
        read_block(Input(&block[..block.len().checked_sub(restarts)?]), id_bytes, records)?;
        input.take(input.0.iter().take_while(|byte| **byte == 0).count())?;
        start = table.len() - input.0.len();
    }
    Some(Header { version, id_bytes, last_update })
}

fn read_block(mut block: Input, id_bytes: usize, records: &mut Records) -> Option<()> {
    let mut name = BString::default();
    while !block.0.is_empty() {
        let (shared, packed) = (block.varint()?, block.varint()?);
        name = [name.get(..shared)?, block.take(packed >> 3)?].concat().into();
        let _update = block.varint().filter(|_| name.len() <= MAX_NAME_BYTES)?;
        let value = match packed & 7 {
            DELETION => None,
            count @ (ID | ID_AND_PEELED) => {
                Some(hex::encode(&block.take(count * id_bytes)?[..id_bytes]).into())
            }
            SYMBOLIC => {
                let len = block.varint()?;
                Some([b"ref: ", block.take(len)?].concat().into())
            }
            _ => return None,
        };
        records.insert(name.clone(), value);
    }
    Some(())
}

/// The name and the bytes of a table that follows `newest`; `None` if the records do not fit one block.
pub(super) fn write(newest: Header, records: &Records) -> Option<(String, Vec<u8>)> {
    let update = newest.last_update.checked_add(1)?;
    let mut body = Vec::new();
    for (name, value) in records {
        let mut encoded = Vec::new();
        let kind = match value.as_ref().map(|value| value.strip_prefix(b"ref: ").ok_or(value)) {
            None => DELETION,
            Some(Ok(target)) => {
                put_varint(&mut encoded, target.len());
                encoded.extend(target);
                SYMBOLIC
            }
            Some(Err(id)) => {
                encoded =
                    hex::decode(id.as_bytes()).ok().filter(|id| id.len() == newest.id_bytes)?;
                ID
            }
        };
        // No name shares a prefix with the one before, and all belong to the one update.
        body.push(0);
        put_varint(&mut body, name.len() << 3 | kind);
        body.extend([name.as_slice(), &[0], &encoded].concat());
    }
    let hash: &[u8] = match (newest.version, newest.id_bytes) {
        (1, _) => b"",
        (_, 32) => b"s256",
        _ => b"sha1",
    };
    let u24 = |value: usize| (value as u32).to_be_bytes()[1..].to_vec();
    let first_record = 24 + hash.len() + 4;
    let len = Some(first_record + body.len() + 3 + 2).filter(|len| *len <= MAX_BLOCK_BYTES)?;
    let updates = [update.to_be_bytes(); 2].concat();
    let header = [MAGIC, &[newest.version], &u24(len.max(4096)), &updates, hash].concat();
    // Five offsets, of indexes and logs that this table does without.
    let footer = [&header[..], &[0; 5 * 8]].concat();
    let mut crc = flate2::Crc::new();
    crc.update(&footer);
    let block =
        [&[REF_BLOCK][..], &u24(len), &body, &u24(first_record), &1u16.to_be_bytes()].concat();
    let name = format!("0x{update:012x}-0x{update:012x}-{:08x}.ref", crc32c::crc32c(&body));
    Some((name, [header, block, footer, crc.sum().to_be_bytes().into()].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_reads_back_and_damage_causes_no_panic() {
        let records = Records::from([
            ("HEAD".into(), Some("ref: refs/heads/main".into())),
            (format!("refs/heads/{}", "long".repeat(600)).into(), None),
            ("refs/heads/main".into(), Some("ab".repeat(32).into())),
        ]);
        let (_, table) =
            write(Header { version: 2, id_bytes: 32, last_update: 7 }, &records).unwrap();
        let mut found = Records::new();
        assert_eq!(read(&table, &mut found).unwrap().last_update, 8);
        assert_eq!(found, records);
        for at in 0..table.len() {
            let mut damaged = table.clone();
            damaged[at] = !damaged[at];
            read(&damaged, &mut Records::new());
            assert!(at > 2400 || read(&table[..at], &mut Records::new()).is_none());
        }
    }
}

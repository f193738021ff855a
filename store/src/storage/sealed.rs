//! A full log segment in compressed form.
//!
//! One wrong byte would cost all that follows it in a compressed stream, so the stream is cut into
//! checksummed blocks, and parity blocks follow from which a bad one can be worked out.

use std::io::{self, Read};

const MAGIC: [u8; 4] = *b"sbxZ";
const BLOCK_BYTES: usize = 4096;
const HEAD_BYTES: usize = 8;
const DATA_BYTES: usize = BLOCK_BYTES - HEAD_BYTES;
/// Block `n` belongs to stripe `n % STRIPES`, and the blocks of a stripe cancel out. So this many
/// in a row may be lost.
const STRIPES: usize = 4;
const COMPRESSION_LEVEL: i32 = 9;
/// More than a full segment and the largest record.
const MAX_BYTES: u64 = 1 << 29;

pub(super) struct Unsealed {
    /// As many as could be had. Their hashes have yet to be checked.
    pub records: Vec<u8>,
    pub is_intact: bool,
}

/// What each stripe lacks to cancel out.
fn parity<'a>(blocks: impl Iterator<Item = Option<&'a [u8]>>) -> [[u8; DATA_BYTES]; STRIPES] {
    let mut stripes = [[0; DATA_BYTES]; STRIPES];
    for (number, data) in blocks.enumerate() {
        let pairs = stripes[number % STRIPES].iter_mut().zip(data.unwrap_or_default());
        pairs.for_each(|(sum, byte)| *sum ^= byte);
    }
    stripes
}

pub(super) fn seal(records: &[u8]) -> io::Result<Vec<u8>> {
    let mut data = zstd::bulk::compress(records, COMPRESSION_LEVEL)?;
    let blocks = data.len().div_ceil(DATA_BYTES);
    data.resize(blocks * DATA_BYTES, 0);
    let stripes = parity(data.chunks(DATA_BYTES).map(Some));
    (blocks..blocks + STRIPES).for_each(|number| data.extend(stripes[number % STRIPES]));
    let block = |data| [&MAGIC[..], &crc32c::crc32c(data).to_le_bytes(), data].concat();
    Ok(data.chunks(DATA_BYTES).map(block).collect::<Vec<_>>().concat())
}

fn data_of(block: &[u8]) -> Option<&[u8]> {
    let (check, data) = block.strip_prefix(&MAGIC)?.split_first_chunk()?;
    (data.len() == DATA_BYTES && crc32c::crc32c(data).to_le_bytes() == *check).then_some(data)
}

/// `None` if `bytes` have no block of a sealed segment.
pub(super) fn unseal(bytes: &[u8]) -> Option<Unsealed> {
    let blocks: Vec<_> = bytes.chunks(BLOCK_BYTES).map(data_of).collect();
    blocks.iter().flatten().next()?;
    let stripes = parity(blocks.iter().copied());
    let mended = (0..).zip(&blocks).map(|(at, data)| data.unwrap_or(&stripes[at % STRIPES]));
    let (data, mut records) = (mended.collect::<Vec<_>>().concat(), Vec::new());
    let decoded = zstd::Decoder::with_buffer(data.as_slice())
        .and_then(|stream| stream.single_frame().take(MAX_BYTES).read_to_end(&mut records));
    let is_intact =
        decoded.is_ok() && !blocks.contains(&None) && stripes == [[0; DATA_BYTES]; STRIPES];
    Some(Unsealed { records, is_intact })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_run_of_12_kib_may_be_lost_and_is_noticed() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in [1, 5000, 100_000] {
            let records = Vec::from_iter((0..len).map(|_| random.u8(..16)));
            let whole = seal(&records).unwrap();
            let found = unseal(&whole).unwrap();
            assert!(found.is_intact && found.records == records);
            for _ in 0..60 {
                let (mut bytes, start) = (whole.clone(), random.usize(..whole.len()));
                let run = if random.bool() { 1 } else { random.usize(1..=3 * BLOCK_BYTES) };
                bytes[start..].iter_mut().take(run).for_each(|byte| *byte ^= random.u8(1..));
                let found = unseal(&bytes).unwrap();
                assert!(!found.is_intact && found.records == records, "{run} bytes at {start}");
            }
            let found = unseal(&whole[..whole.len() - 3 * BLOCK_BYTES - 1]).unwrap();
            assert!(!found.is_intact && found.records == records);
        }
    }
}

//! The ids of many pages at once.
//!
//! A page is four BLAKE3 chunks, which fill half of an AVX2 register and a quarter of an AVX-512
//! one. Hashing pages side by side fills them all. The crate offers that only through its
//! undocumented `platform` module, hence the pinned version and the test against the plain call.

use blake3::IncrementCounter;
use blake3::platform::{Platform, words_from_le_bytes_32};

use super::{Kind, ObjectId};

pub const PAGE_BYTES: usize = 4096;

const BATCH: usize = 32;
const CHUNK_START: u8 = 1;
const CHUNK_END: u8 = 2;
const PARENT: u8 = 4;
const ROOT: u8 = 8;
const KEYED: u8 = 16;

/// One chaining value for each page of a batch.
type Values = [[u8; 32]; BATCH];

/// The same as [`Kind::id_of`] for each page as a chunk.
pub fn page_ids(pages: &[&[u8; PAGE_BYTES]]) -> Vec<ObjectId> {
    let (platform, key) = (Platform::detect(), words_from_le_bytes_32(Kind::Chunk.key()));
    let mut ids = Vec::with_capacity(pages.len());
    for pages in pages.chunks(BATCH) {
        let leaves = |chunk: usize| {
            let inputs: Vec<&[u8; 1024]> =
                pages.iter().map(|page| &page.as_chunks().0[chunk]).collect();
            let mut out: Values = [[0; 32]; BATCH];
            platform.hash_many(
                &inputs,
                &key,
                chunk as u64,
                IncrementCounter::No,
                KEYED,
                CHUNK_START,
                CHUNK_END,
                out.as_flattened_mut(),
            );
            out
        };
        let parents = |left: Values, right: Values, flags: u8| {
            let pairs: [[[u8; 32]; 2]; BATCH] = std::array::from_fn(|at| [left[at], right[at]]);
            let blocks = pairs.as_flattened().as_flattened().as_chunks().0;
            let inputs: Vec<&[u8; 64]> = blocks[..pages.len()].iter().collect();
            let mut out: Values = [[0; 32]; BATCH];
            platform.hash_many(
                &inputs,
                &key,
                0,
                IncrementCounter::No,
                KEYED | PARENT | flags,
                0,
                0,
                out.as_flattened_mut(),
            );
            out
        };
        let roots =
            parents(parents(leaves(0), leaves(1), 0), parents(leaves(2), leaves(3), 0), ROOT);
        ids.extend(roots[..pages.len()].iter().copied().map(ObjectId));
    }
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_of_every_size_match_the_plain_hash() {
        let mut bytes = vec![0; 70 * PAGE_BYTES];
        fastrand::Rng::with_seed(5).fill(&mut bytes);
        let pages: Vec<_> = bytes.as_chunks().0.iter().collect();
        let plain: Vec<_> = bytes.chunks(PAGE_BYTES).map(|page| Kind::Chunk.id_of(page)).collect();
        for count in 0..=pages.len() {
            assert_eq!(page_ids(&pages[..count]), plain[..count]);
        }
    }
}

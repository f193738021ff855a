//! Files and images against a plain vector.

use sbx_store::content::{PAGE_BYTES, blob, image, pages, read};
use sbx_store::objects::Content;

use crate::{Fixture, Sparse, dense, noise};

/// Runs of noise and of zeros, and the extents that a filesystem might report for them.
fn patchy(random: &mut fastrand::Rng, max_run: usize) -> (Vec<u8>, Vec<std::ops::Range<u64>>) {
    let (mut bytes, mut extents) = (Vec::new(), Vec::new());
    for _ in 0..random.usize(0..7) {
        let longest = [9, 5000, 70_000, max_run][random.usize(0..4)];
        let (start, len) = (bytes.len(), random.usize(1..longest));
        if random.bool() {
            bytes.resize(start + len, 0);
        } else {
            bytes.extend(noise(&random.u64(..).to_string(), len));
            extents.push(start as u64..bytes.len() as u64);
        }
    }
    (bytes, extents)
}

fn assert_reads_as(fixture: &Fixture, content: Content, bytes: &[u8], random: &mut fastrand::Rng) {
    let objects = fixture.store.objects().as_ref();
    assert!(read::to_vec(objects, content, usize::MAX).unwrap().unwrap() == bytes);
    for _ in 0..5 {
        let offset = random.usize(0..=bytes.len());
        let mut buffer = vec![1; random.usize(0..20_000)];
        let len = read::read_at(objects, content, offset as u64, &mut buffer).unwrap();
        assert_eq!(buffer[..len], bytes[offset..bytes.len().min(offset + buffer.len())]);
        let data = read::next_data(objects, content, offset as u64)
            .unwrap()
            .map_or(bytes.len(), |at| at as usize);
        assert!(bytes[offset..data].iter().all(|byte| *byte == 0));
    }
}

#[test]
fn ids_depend_on_bytes_alone_and_reads_match() {
    let (fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(3));
    for round in 0..40 {
        let (bytes, extents) = patchy(&mut random, if round % 8 == 0 { 6 << 20 } else { 400_000 });
        let (writer, holey) = (fixture.writer(), Sparse { bytes: &bytes, extents });
        let file = blob::write(&writer, &holey, None).unwrap();
        assert_eq!(blob::write(&writer, &dense(&bytes), None).unwrap(), file);
        assert_eq!(blob::write_bytes(&writer, &bytes).unwrap(), file);
        let pages = image::write(&writer, &holey, None).unwrap();
        assert_eq!(image::write(&writer, &dense(&bytes), None).unwrap(), pages);
        writer.flush().unwrap();
        assert_reads_as(&fixture, Content::Blob(file), &bytes, &mut random);
        assert_reads_as(&fixture, Content::Image(pages), &bytes, &mut random);
    }
}

#[test]
fn a_chain_of_diffs_equals_each_full_image() {
    let (fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(4));
    let mut bytes = noise("memory", 1100 * PAGE_BYTES + 77);
    let writer = fixture.writer();
    let mut parent = image::write(&writer, &dense(&bytes), None).unwrap();
    for _ in 0..25 {
        let before = bytes.clone();
        let mut extents = Vec::new();
        for page in (0..=1100).filter(|page| page % 1100 == 0 || page % 37 == 0) {
            let range = page * PAGE_BYTES..bytes.len().min((page + 1) * PAGE_BYTES);
            match random.u8(0..5) {
                0 => bytes[range.clone()].fill(0),
                1 => random.fill(&mut bytes[range.clone()]),
                2 => bytes[random.usize(range.clone())] ^= 1,
                _ => continue,
            }
            extents.push(range.start as u64..range.end as u64);
        }
        let next = image::write_over(&writer, &Sparse { bytes: &bytes, extents }, parent).unwrap();
        assert_eq!(image::write(&writer, &dense(&bytes), None).unwrap(), next);
        writer.flush().unwrap();
        assert_reads_as(&fixture, Content::Image(next), &bytes, &mut random);

        let pages = before.chunks(PAGE_BYTES).zip(bytes.chunks(PAGE_BYTES));
        let expected: Vec<_> = (0..)
            .step_by(PAGE_BYTES)
            .zip(pages)
            .filter(|(_, (a, b))| a != b)
            .map(|(at, _)| at)
            .collect();
        let changed = image::changed_ranges(&writer, parent, next).unwrap();
        assert_eq!(
            changed.into_iter().flat_map(|range| range.step_by(PAGE_BYTES)).collect::<Vec<_>>(),
            expected
        );
        parent = next;
    }
}

#[test]
fn images_of_different_heights_compare_page_by_page() {
    let fixture = Fixture::new();
    let (writer, long) = (fixture.writer(), noise("disk", 1500 * PAGE_BYTES));
    let mut short = long[..3 * PAGE_BYTES].to_vec();
    short[PAGE_BYTES] ^= 1;
    let [short, long] =
        [&short, &long].map(|bytes| image::write(&writer, &dense(bytes), None).unwrap());
    let page = PAGE_BYTES as u64;
    assert_eq!(
        image::changed_ranges(&writer, short, long).unwrap(),
        [page..2 * page, 3 * page..1500 * page]
    );
}

#[test]
fn lightly_changed_pages_are_stored_as_deltas() {
    let fixture = Fixture::new();
    let mut bytes = noise("memory", 256 * PAGE_BYTES);
    let mut parent = None;
    for round in 0..4 {
        bytes.chunks_mut(PAGE_BYTES).for_each(|page| page[round * 100] ^= 1);
        let writer = fixture.writer();
        parent = Some(image::write(&writer, &dense(&bytes), parent).unwrap());
        let stored = writer.flush().unwrap().stored_bytes as usize;
        assert!(round == 0 || stored < bytes.len() / 25, "round {round} stored {stored} bytes");
    }
}

#[test]
fn an_insertion_stores_only_the_chunks_around_it() {
    let fixture = Fixture::new();
    let mut bytes = noise("file", 6 << 20);
    let first = fixture.writer();
    blob::write(&first, &dense(&bytes), None).unwrap();
    first.flush().unwrap();
    bytes.splice(1_000_000..1_000_000, *b"inserted");
    let second = fixture.writer();
    blob::write(&second, &dense(&bytes), None).unwrap();
    assert!(second.flush().unwrap().bytes < 300_000);
}

#[test]
fn packed_pages_cost_what_changed_wherever_they_move() {
    let (fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(6));
    let (mut bytes, mut like) = (noise("packed", 3000 * PAGE_BYTES + 77), None);
    for round in 0..12 {
        let page = |random: &mut fastrand::Rng| random.usize(..2900) * PAGE_BYTES;
        let (cut, put, zeros) = (page(&mut random), page(&mut random), page(&mut random));
        bytes.drain(cut..cut + 3 * PAGE_BYTES);
        bytes.splice(put..put, noise(&round.to_string(), PAGE_BYTES));
        bytes[zeros..][..2 * PAGE_BYTES].fill(0);
        (0..50).for_each(|_| bytes[page(&mut random) + 9] ^= 1);

        let writer = fixture.writer();
        let file = pages::write(&writer, &dense(&bytes), like).unwrap();
        let stored = writer.flush().unwrap().stored_bytes;
        // Whole, the changed pages would take 200 KiB, and new nodes for all 100 KiB.
        assert!(like.is_none() || stored < 40 << 10, "round {round} stored {stored} bytes");
        assert_eq!(pages::write(&writer, &dense(&bytes), None).unwrap(), file);
        like = Some(Content::Blob(file));
        assert_reads_as(&fixture, Content::Blob(file), &bytes, &mut random);
    }
    for _ in 0..20 {
        let (bytes, writer) = (patchy(&mut random, 400_000).0, fixture.writer());
        let file = Content::Blob(pages::write(&writer, &dense(&bytes), like).unwrap());
        writer.flush().unwrap();
        assert_reads_as(&fixture, file, &bytes, &mut random);
    }
}

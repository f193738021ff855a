//! Test data, and large sparse files.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{SeekFrom, seek};

pub const PAGE: u64 = 4096;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Bytes that neither compress nor deduplicate, the same for the same seed.
pub fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    let mut stream = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    stream.fill(&mut bytes);
    bytes
}

/// The seeds of a property test: `0..count`, or `0..SBX_TEST_SEEDS`, or only `SBX_TEST_SEED`.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let var = |name| Some(std::env::var(name).ok()?.parse::<u64>().expect(name));
    let range = match var("SBX_TEST_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..var("SBX_TEST_SEEDS").unwrap_or(count),
    };
    range.inspect(|seed| println!("SBX_TEST_SEED={seed}"))
}

/// Writes into a file, which is made if need be, and leaves the rest as it is.
pub fn write_at(path: &Path, offset: u64, bytes: &[u8]) {
    let mut options = File::options();
    let file = options.write(true).create(true).truncate(false).open(path);
    file.unwrap().write_all_at(bytes, offset).unwrap();
}

pub fn read_at(path: &Path, offset: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    let file = File::open(path).unwrap();
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// The bytes allocated to the files at or below `path`. Files may vanish meanwhile.
pub fn disk_usage(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(stat) if stat.is_dir() => {
            let children = fs::read_dir(path).into_iter().flatten().flatten();
            children.map(|child| disk_usage(&child.path())).sum()
        }
        Ok(stat) => stat.blocks() * 512,
        Err(_) => 0,
    }
}

/// Compares two files, reading only where either has data.
#[track_caller]
pub fn assert_same_bytes(found: &Path, wanted: &Path) {
    let len = |path: &Path| path.metadata().unwrap().len();
    assert_eq!(len(found), len(wanted), "the length of {found:?}");
    for extent in [extents(found), extents(wanted)].concat() {
        for offset in extent.clone().step_by(MIB as usize) {
            let len = MIB.min(extent.end - offset);
            let same = read_at(found, offset, len) == read_at(wanted, offset, len);
            assert!(same, "{found:?} is not {wanted:?} in the MiB from {offset}");
        }
    }
}

fn extents(path: &Path) -> Vec<Range<u64>> {
    let file = File::open(path).unwrap();
    let (mut extents, mut end) = (Vec::new(), 0);
    loop {
        let start = match seek(&file, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => return extents,
            start => start.unwrap(),
        };
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        extents.push(start..end);
    }
}

//! Driving a store through its library, where a test can stand between it and the disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sbx_store::content::{dir, read};
use sbx_store::history::Context;
use sbx_store::maintenance::{GcOptions, Policy, PruneOptions, Pruned};
use sbx_store::objects::CommitId;
use sbx_store::{Result, Store, Task};
use sbx_work::capture::DirectorySource;
use sbx_work::verbs;
use sbx_work::verbs::CommitOptions;

use crate::common::noise;

pub type Files = BTreeMap<String, Vec<u8>>;

pub const REPO: &str = "lab";
pub const NOW: GcOptions = GcOptions { now: true, dry_run: false, compact: false };
pub const COMPACT: GcOptions = GcOptions { compact: true, ..NOW };

pub fn task() -> Task {
    Task::new("tester")
}

/// A file that all versions share, one of this version alone, and two that are stored as deltas
/// on an earlier version's.
pub fn version(number: u64) -> Files {
    let edited = |seed| {
        let mut bytes = noise(seed, 3000);
        bytes[100..108].copy_from_slice(&number.to_le_bytes());
        bytes
    };
    let files = [
        ("shared", noise(1_000_000, 5000)),
        ("own", noise(number, 9000)),
        ("edited", edited(2_000_000)),
        ("edited-twice", edited(3_000_000 + number / 2)),
    ];
    files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect()
}

pub fn put(dir: &Path, files: &Files) {
    fs::create_dir_all(dir).unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(dir.join(name), bytes).unwrap());
}

/// Commits `files` by way of `dir`.
pub fn commit(store: &Store, branch: &str, dir: &Path, files: &Files) -> Result<CommitId> {
    put(dir, files);
    let (context, mut source) =
        (Context::of_branch(REPO, branch), DirectorySource::new(store, dir));
    Ok(verbs::commit_to_branch(store, &task(), &context, &CommitOptions::default(), &mut source)?
        .id)
}

/// Logs operations until `count` more segments of the log are full.
pub fn fill_segments(store: &Store, count: usize) {
    let segments = || fs::read_dir(store.path().join("log")).unwrap().count();
    let (context, wanted) = (Context::of_branch(REPO, "main"), segments() + count);
    for round in (0..).take_while(|_| segments() < wanted) {
        let notes = [("filler".to_owned(), format!("{round:04}").repeat(3000))].into();
        verbs::annotate(store, &task(), &context, "main", &notes).unwrap();
    }
}

pub fn keep_last(store: &Store, count: u32) -> Result<Pruned> {
    let policy = Policy { keep_last: Some(count), ..Policy::default() };
    store.prune(&task(), REPO, &PruneOptions { policy, ..PruneOptions::default() })
}

pub fn files_of(store: &Store, id: CommitId) -> Result<Files> {
    let (held, mut files) = (store.hold(id)?, Files::new());
    for entry in dir::load(store.objects().as_ref(), held.tree.root)? {
        let bytes = read::to_vec(store.objects().as_ref(), entry.content().unwrap(), usize::MAX)?;
        files.insert(entry.name.to_string(), bytes.unwrap());
    }
    Ok(files)
}

/// The store verifies, and has each of these commits byte for byte.
#[track_caller]
pub fn assert_holds(store: &Store, commits: &[(CommitId, Files)]) {
    let damage = store.verify(&task(), None).unwrap().damage;
    assert!(damage.is_empty(), "{damage:#?}");
    for (id, files) in commits {
        assert!(files_of(store, *id).unwrap() == *files, "commit {id} has other files");
    }
}

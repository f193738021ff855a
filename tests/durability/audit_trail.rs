//! The operation log once gc has compressed it.

use std::fs;
use std::path::PathBuf;

use sbx_store::Store;
use sbx_store::objects::Timestamp;

use crate::common::{TestEnv, assert_contains, exit, read_at, write_at};
use crate::lab::{self, version};
use crate::number;

struct Sample {
    env: TestEnv,
    first: String,
    /// When that was the tip.
    then: String,
    /// What `op log` gave before the collection.
    operations: Vec<serde_json::Value>,
}

impl Sample {
    fn new() -> Self {
        let env = TestEnv::direct();
        let store = Store::try_open(env.store()).unwrap();
        let commit = |number| lab::commit(&store, "main", &env.join("files"), &version(number));
        let first = commit(0).unwrap().to_string();
        let Timestamp { seconds, nanos } = Timestamp::now();
        let then = env.sh(&format!("date -u -d @{seconds}.{nanos:09} +%FT%T.%NZ")).trim().into();
        commit(1).unwrap();
        lab::fill_segments(&store, 2);
        drop(store);
        let mut sample = Self { env, first, then, operations: Vec::new() };
        sample.operations = sample.listed();
        sample.env.sbx("gc").ok();
        sample
    }

    /// Oldest first.
    fn listed(&self) -> Vec<serde_json::Value> {
        let listed = self.env.sbx("op log -n 500").json();
        listed["operations"].as_array().unwrap().iter().rev().cloned().collect()
    }

    fn oldest_segment(&self) -> PathBuf {
        self.env.store().join("log/000000000001.log")
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert!(self.operations.len() > 64 && self.listed().starts_with(&self.operations));
        let oldest = self.operations[0]["hash"].as_str().unwrap();
        self.env.sbx("verify --op").arg(oldest).ok();
        let log = self.env.sbx("log --repo lab -q").arg(format!("main@{{{}}}", self.then));
        assert_eq!(log.line(), self.first);
    }
}

#[test]
fn it_reads_as_before_with_its_index_and_without() {
    let sample = Sample::new();
    assert!(sample.oldest_segment().metadata().unwrap().len() < 100_000);
    sample.assert_whole();
    sample.env.sh("rm -r store/index");
    sample.assert_whole();
    sample.env.sbx("undo 2 --repo lab").ok();
    assert_eq!(sample.env.sbx("log --repo lab -q").line(), sample.first);
}

#[test]
fn a_flipped_byte_or_a_lost_block_is_found_and_costs_nothing() {
    let sample = Sample::new();
    let path = sample.oldest_segment();
    let whole = fs::read(&path).unwrap();
    let flipped = |offset| (offset, vec![read_at(&path, offset, 1)[0] ^ 0x10]);
    let last = whole.len() as u64 - 1;
    // The second is how a plain segment starts.
    for (offset, bytes) in
        [flipped(0), (0, vec![0xb5]), flipped(100), flipped(last), (0, vec![0; 8192])]
    {
        write_at(&path, offset, &bytes);
        assert_contains(&sample.env.sbx("verify").run().expect(exit::DAMAGED).text(), "01.log");
        assert_eq!(number(&sample.env.sbx("repair").json()["lost_operations"]), 0);
        sample.assert_whole();
        sample.env.sbx("gc").ok();
        assert!(fs::read(&path).unwrap() == whole);
    }
}

#[test]
fn a_time_does_not_lead_into_a_deleted_repo_of_the_same_name() {
    let env = TestEnv::direct();
    env.sh("mkdir files; echo secret > files/f; sbx commit --repo r --branch main --dir files");
    let then = env.sh("date -u +%FT%T.%NZ");
    let cat = || env.sbx("cat --repo r").arg(format!("main@{{{}}}:f", then.trim()));
    assert_eq!(cat().line(), "secret");
    env.sbx("repo rm r").ok();
    cat().fails(exit::NOT_FOUND);
    env.sh("echo other > files/f; sbx commit --repo r --branch main --dir files");
    cat().fails(exit::NOT_FOUND);
}

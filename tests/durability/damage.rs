//! A flipped byte in every kind of file, and files that are cut short or gone.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use sbx_store::content::blob;
use sbx_store::maintenance::Housekeeper;
use sbx_store::storage::Writer;
use sbx_store::{ErrorKind, Store};
use sbx_work::verbs;

use crate::common::{
    Snapshot, TestEnv, Workspace, assert_contains, exit, noise, read_at, seeds, wait_until,
    write_at,
};
use crate::lab::{self, Files};
use crate::{number, purge};

fn flip(path: &Path, offset: u64) {
    write_at(path, offset, &[read_at(path, offset, 1)[0] ^ 0x10]);
}

fn len(path: &Path) -> u64 {
    path.metadata().unwrap().len()
}

struct Sample {
    env: TestEnv,
    ws: Workspace,
    commits: Vec<(String, Snapshot)>,
}

impl Sample {
    /// Three commits. With `folded`, the index is in RocksDB, which then covers the first two.
    fn new(folded: bool) -> Self {
        let env = TestEnv::direct();
        let ws = env.workspace("ws");
        let mut commits = Vec::new();
        for round in 0..3 {
            ws.write(format!("dir/{round}"), noise(round, 20_000));
            ws.write(format!("dir/{round}.other"), noise(round + 10, 20_000));
            commits.push((ws.commit("step"), ws.snapshot()));
            if folded && round == 1 {
                let store = Store::try_open(env.store()).unwrap();
                for days in 1..70 {
                    verbs::set_config(
                        &store,
                        &lab::task(),
                        None,
                        "undo-window",
                        &format!("{days}d"),
                    )
                    .unwrap();
                }
            }
        }
        env.sh("rm store/reserve; cp -a store pristine");
        Self { env, ws, commits }
    }

    fn reset(&self) {
        self.env.sh("rm -r store; cp -a pristine store");
    }

    fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.env.store().join(folder)).unwrap();
        let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        paths.retain(|path| path.is_file() && len(path) > 0);
        paths.sort();
        paths
    }

    fn sized_files(&self, folder: &str) -> Vec<(PathBuf, u64)> {
        self.files(folder).into_iter().map(|path| (path.clone(), len(&path))).collect()
    }

    #[track_caller]
    fn assert_whole(&self) {
        self.env.sbx("verify").ok();
        for (id, files) in &self.commits {
            let out = self.env.spare();
            self.ws.sbx("checkout").arg(id).arg("--to").arg(out.path()).ok();
            out.snapshot().assert_eq(files);
        }
        assert_eq!(self.ws.sbx("log -q -n 1").line(), self.commits[2].0);
    }
}

#[test]
fn verify_names_commits_and_paths_and_committing_the_data_again_heals_them() {
    let sample = Sample::new(false);
    let (pack, offset) = purge::find(sample.env.store(), &noise(1, 64)).unwrap();
    flip(&pack, offset);
    sample.ws.sbx("cat main:dir/1").fails(exit::DAMAGED);
    let named = |report: &serde_json::Value| {
        let damage =
            report["damage"].as_array().unwrap().iter().filter(|found| found["path"] == "dir/1");
        let mut ids =
            Vec::from_iter(damage.map(|found| found["commit"].as_str().unwrap().to_owned()));
        ids.sort();
        ids
    };
    let mut affected = [1, 2].map(|at| sample.commits[at].0.clone());
    affected.sort();
    assert_eq!(
        named(&sample.env.sbx("verify --json").run().expect(exit::DAMAGED).json()),
        affected
    );

    let repaired = sample.env.sbx("repair").json();
    assert_eq!((number(&repaired["lost_objects"]), named(&repaired)), (1, affected.to_vec()));
    assert_eq!(sample.ws.sbx("cat main:dir/1.other").bytes(), noise(11, 20_000));
    sample.env.sbx("verify").run().expect(exit::DAMAGED);
    sample.env.sbx("gc --now").ok();
    sample.ws.sbx("commit").ok();
    sample.assert_whole();
}

#[test]
fn a_flipped_byte_anywhere_in_a_pack_is_found_and_the_store_goes_on() {
    for seed in seeds(1) {
        let (sample, mut rng) = (Sample::new(seed % 2 == 1), Rng::with_seed(seed));
        for (pack, size) in sample.sized_files("packs") {
            for offset in [0, 9, 30, rng.u64(0..600), rng.u64(0..size), size - 1] {
                println!("{pack:?} at {offset}");
                sample.reset();
                flip(&pack, offset);
                sample.env.sbx("verify").run().expect(exit::DAMAGED);
                sample.env.sbx("repair").ok();
                assert_goes_on(&sample);
            }
        }
    }
}

/// The workspace commits again, and that commit is whole.
#[track_caller]
fn assert_goes_on(sample: &Sample) {
    sample.ws.sh("sbx commit --allow-empty; sbx gc --now");
    let out = sample.env.spare();
    sample.ws.sbx("checkout main --to").arg(out.path()).ok();
    out.snapshot().assert_eq(&sample.ws.snapshot());
}

#[test]
fn a_pack_that_is_gone_or_cut_short_is_found() {
    let sample = Sample::new(true);
    for pack in sample.files("packs") {
        for script in ["rm", "truncate -s -100"] {
            println!("{script} {pack:?}");
            sample.reset();
            sample.env.sh(&format!("{script} {}", pack.display()));
            sample.env.sbx("verify").run().expect(exit::DAMAGED);
            sample.env.sbx("repair").ok();
            assert_goes_on(&sample);
        }
    }
}

#[test]
fn gc_leaves_a_store_alone_while_a_pack_is_away() {
    let sample = Sample::new(false);
    let pack = &sample.files("packs")[1];
    fs::rename(pack, sample.env.join("away")).unwrap();
    sample.env.sbx("gc --now").fails(exit::DAMAGED);
    fs::rename(sample.env.join("away"), pack).unwrap();
    sample.assert_whole();
}

#[test]
fn a_pack_that_was_away_while_the_index_was_rebuilt_is_not_taken_for_garbage() {
    let (env, task) = (TestEnv::direct(), lab::task());
    let store = Store::try_open(env.store()).unwrap();
    let files = Files::from([("data".into(), noise(1, 20_000))]);
    // The first pack holds the file's data and no directory.
    let writer = Writer::new(store.objects(), &task);
    blob::write_bytes(&writer, &files["data"]).and_then(|_| writer.flush()).unwrap();
    drop(writer);
    let id = lab::commit(&store, "main", &env.join("files"), &files).unwrap();
    verbs::set_config(&store, &task, None, "compact-after", "1s").unwrap();
    drop(store);
    env.sh("mv store/packs/0000000001.pack away; rm -rf store/index");
    let store = Store::try_open(env.store()).unwrap();
    env.sh("mv away store/packs/0000000001.pack");

    let mut housekeeper = Housekeeper::default();
    wait_until("it to compact", || {
        housekeeper.tick(&store, &task).unwrap();
        !env.has("store/packs/0000000002.pack")
    });
    assert_eq!(store.gc(&task, lab::NOW).unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(store.repair(&task, false).unwrap().lost_objects, 0);
    lab::assert_holds(&store, &[(id, files)]);
}

#[test]
fn repair_finds_the_last_pack_when_it_is_put_back_under_a_running_server() {
    let sample = Sample::new(false);
    let pack = &sample.files("packs")[2];
    fs::rename(pack, sample.env.join("away")).unwrap();
    let _server = sample.env.serve("");
    fs::rename(sample.env.join("away"), pack).unwrap();
    assert_eq!(sample.env.sbx("repair").json()["lost_objects"], 0);
    sample.assert_whole();
}

#[test]
fn a_tip_that_repair_gave_up_is_recovered_once_its_pack_is_back() {
    let sample = Sample::new(false);
    let (pack, (id, files)) = (&sample.files("packs")[2], &sample.commits[2]);
    sample.env.sh("sbx commit --repo deleted --dir ws/dir; sbx repo rm deleted");
    fs::rename(pack, sample.env.join("away")).unwrap();
    sample.env.sbx("repair").run();
    assert_eq!(sample.ws.sbx("show -q main").line(), sample.commits[1].0);
    fs::rename(sample.env.join("away"), pack).unwrap();
    assert_eq!(sample.env.sbx("repair").json()["recovered"], serde_json::json!([id]));
    sample.env.sh(&format!("sbx gc --now; sbx checkout {id} --repo ws --to out"));
    sample.env.dir("out").snapshot().assert_eq(files);
}

#[test]
fn a_flipped_byte_in_the_log_is_found_and_put_right() {
    for (seed, folded) in seeds(1).flat_map(|seed| [(seed, false), (seed, true)]) {
        let (sample, mut rng) = (Sample::new(folded), Rng::with_seed(seed));
        let log = &sample.files("log")[0];
        let (whole, size) = (fs::read(log).unwrap(), len(log));
        for offset in [0, 2, 6, 40, rng.u64(0..size), size - 200, size - 5, size - 1] {
            println!("at {offset}");
            sample.reset();
            flip(log, offset);
            sample.env.sbx("verify").run().expect(exit::DAMAGED);
            assert_eq!(number(&sample.env.sbx("repair").json()["lost_operations"]), 0);
            assert!(fs::read(log).unwrap().starts_with(&whole));
            sample.assert_whole();
        }
    }
}

#[test]
fn commits_whose_operations_are_destroyed_come_back_from_the_packs() {
    for script in [
        "truncate -s -1200 store/log/*",
        "printf %0300d 7 | dd of=$(echo store/log/*) conv=notrunc bs=1 seek=$(($(stat -c %s store/log/*) - 400))",
    ] {
        let sample = Sample::new(false);
        sample.env.sh(script);
        let recovered = sample.env.sbx("repair --recover").json();
        assert_contains(&recovered["recovered"].to_string(), &sample.commits[2].0);
        sample.ws.sbx("rollback").arg(format!("recovered/{}", &sample.commits[2].0[..12])).ok();
        sample.assert_whole();
    }
}

#[test]
fn a_damaged_index_is_rebuilt_without_being_asked() {
    for seed in seeds(1) {
        let (sample, mut rng) = (Sample::new(true), Rng::with_seed(seed));
        let files = sample.sized_files("index");
        assert!(
            files
                .iter()
                .any(|(file, _)| file.extension().is_some_and(|extension| extension == "sst"))
        );
        for (file, size) in files {
            for offset in [size / 20, size / 2, rng.u64(0..size)] {
                println!("{file:?} at {offset}");
                sample.reset();
                flip(&file, offset);
                sample.assert_whole();
            }
            sample.reset();
            fs::remove_file(&file).unwrap();
            sample.assert_whole();
        }
        sample.env.sh("rm -r store/index");
        sample.assert_whole();
    }
}

#[test]
fn a_damaged_stat_cache_costs_nothing_but_time() {
    let sample = Sample::new(false);
    let cache = &sample.files("cache")[0];
    flip(cache, len(cache) / 2);
    assert_eq!(sample.ws.commit("nothing new"), sample.commits[2].0);
    sample.assert_whole();
}

#[test]
fn a_damaged_format_file_is_named_and_repaired() {
    let sample = Sample::new(false);
    for script in ["echo sbx stpre 1 > store/format", "rm store/format"] {
        sample.env.sh(script);
        assert_contains(&sample.ws.sbx("log").fails(exit::DAMAGED), "format");
        sample.env.sbx("repair").ok();
        sample.assert_whole();
    }
}

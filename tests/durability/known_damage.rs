//! Once damage is known, no commit builds on it.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use sbx_store::Store;
use sbx_store::content::walk::Link;
use sbx_store::objects::CommitId;

use crate::common::{MIB, TestEnv, exit, noise, read_at, seeds, write_at};
use crate::lab::{self, Files, task, version};
use crate::purge;

fn flip(path: &Path, offset: u64) {
    write_at(path, offset, &[!read_at(path, offset, 1)[0]]);
}

fn reads_back(store: &Store, id: CommitId) -> bool {
    store.read_back(&task(), Link::roots(&store.hold(id).unwrap().tree)).unwrap()
}

#[test]
fn whichever_command_found_it_the_next_commit_stores_the_data_again() {
    for finder in ["verify", "cat main:data", "checkout main --to ../out", "export main -o ../tar"]
    {
        let env = TestEnv::new();
        let (ws, data) = (env.workspace("ws"), noise(1, MIB));
        ws.write("data", &data);
        let first = ws.commit("good so far");
        // The stat cache now vouches for the file.
        ws.sbx("commit").ok();
        let (pack, offset) = purge::find(env.store(), &data[500_000..][..64]).unwrap();
        flip(&pack, offset);
        ws.sbx(finder).run().expect(exit::DAMAGED);

        ws.write("other", "text");
        let second = ws.commit("after the damage");
        for id in [first, second] {
            assert!(ws.sbx(&format!("cat {id}:data")).bytes() == data, "after {finder}");
        }
        assert_eq!(env.sbx("repair").json()["lost_objects"], 0);
        env.sbx("verify").ok();
        assert_eq!(env.metadata("store/doubts").len(), 0);
    }
}

/// Any byte of any pack: a table, a directory, a delta, or the base of one.
#[test]
fn after_damage_anywhere_has_been_found_new_commits_are_whole() {
    for seed in seeds(40) {
        let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(seed));
        let (dir, mut store) = (env.join("files"), Store::try_open(env.store()).unwrap());
        let commit = |store: &Store, branch: &str, files: &Files| {
            lab::commit(store, branch, &dir, files).unwrap()
        };
        let ids =
            [0, 1, 2].map(|number| commit(&store, &format!("old/{number}"), &version(number)));
        assert!(ids.iter().all(|id| reads_back(&store, *id)));
        let pack = env.store().join(format!("packs/{:010}.pack", rng.u8(1..=3)));
        match rng.u8(..5) {
            0 => fs::remove_file(&pack).unwrap(),
            _ => flip(&pack, rng.u64(..pack.metadata().unwrap().len())),
        }
        assert!(!store.verify(&task(), None).unwrap().damage.is_empty());
        if rng.bool() {
            drop(store);
            store = Store::try_open(env.store()).unwrap();
        }
        for number in [2, 0, 1, 3] {
            let id = commit(&store, &format!("new/{number}"), &version(number));
            assert!(reads_back(&store, id), "version {number}");
            assert!(lab::files_of(&store, id).unwrap() == version(number));
        }
    }
}

#[test]
fn reading_back_goes_past_the_caches_and_records_all_that_it_finds() {
    let env = TestEnv::direct();
    let (store, dir) = (Store::try_open(env.store()).unwrap(), env.join("files"));
    let files = Files::from([("big".into(), noise(1, 3 * MIB))]);
    let id = lab::commit(&store, "main", &dir, &files).unwrap();
    assert!(lab::files_of(&store, id).unwrap() == files);
    for at in [1000, 2 * MIB as usize] {
        let (pack, offset) = purge::find(env.store(), &files["big"][at..][..64]).unwrap();
        flip(&pack, offset);
    }
    assert!(lab::files_of(&store, id).is_ok(), "its frames were to be cached");
    assert!(!reads_back(&store, id));
    assert!(!store.is_reusable(&store.hold(id).unwrap()).unwrap());
    lab::commit(&store, "main", &dir, &files).unwrap();
    assert!(reads_back(&store, id));
}

#[test]
fn verify_drops_the_doubts_about_a_pack_that_is_back() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    let id = lab::commit(&store, "main", &env.join("files"), &version(0)).unwrap();
    let (held, pack) = (store.hold(id).unwrap(), env.store().join("packs/0000000001.pack"));
    fs::rename(&pack, env.join("away")).unwrap();
    assert!(!store.read_back(&task(), Link::roots(&held.tree)).unwrap());
    fs::rename(env.join("away"), pack).unwrap();
    assert!(!store.is_reusable(&held).unwrap());
    lab::assert_holds(&store, &[(id, version(0))]);
    assert!(store.is_reusable(&held).unwrap());
}

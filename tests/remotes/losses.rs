//! A remote that has lost data which a store relies on.

use std::fs;
use std::path::PathBuf;

use sbx_store::Task;
use sbx_store::content::walk::Link;
use sbx_store::history::RefKind;

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, exit, noise, seeds};
use crate::place::{Host, Place, files_under, flip_byte, number};

fn pushed(place: &Place) -> Host {
    let host = place.host_in(TestEnv::direct());
    host.commit_noise("dir/file", 1, MIB);
    host.sbx("push").ok();
    host
}

fn packs(place: &Place) -> Vec<PathBuf> {
    files_under(&place.path().join("packs"))
}

fn change_a_byte(place: &Place) {
    flip_byte(&packs(place)[0], MIB / 2);
}

fn cut_a_pack(place: &Place) {
    let pack = fs::File::options().write(true).open(&packs(place)[0]).unwrap();
    pack.set_len(MIB / 2).unwrap();
}

fn remove_packs(place: &Place) {
    packs(place).iter().for_each(|pack| fs::remove_file(pack).unwrap());
}

fn remove_all(place: &Place) {
    fs::remove_dir_all(place.path()).unwrap();
}

const HARMS: [fn(&Place); 4] = [change_a_byte, cut_a_pack, remove_packs, remove_all];

#[test]
fn verify_and_repair_name_what_was_lost_and_a_commit_brings_it_back() {
    for harm in HARMS {
        let place = Place::directory();
        let a = pushed(&place);
        a.sbx("remote evict").ok();
        assert!(number(&a.sbx("verify").json()["remote_objects"]) > 0);
        harm(&place);
        let unread = a.sbx("verify --local").json();
        assert!(number(&unread["unchecked_objects"]) > 0 && unread["remote_objects"] == 0);
        for command in ["verify", "verify --local"] {
            assert_contains(&a.sbx(command).run().expect(exit::DAMAGED).text(), "dir/file");
        }
        let repaired = a.sbx("repair").ok();
        assert_contains(&repaired, "dir/file");
        assert_lacks(&repaired, "No data is lost");

        a.sbx("commit").ok();
        assert!(a.sbx("cat main:dir/file").bytes() == noise(1, MIB));
        a.sbx("verify").ok();
    }
}

#[test]
fn a_failed_read_is_enough_for_the_next_commit_to_store_its_files() {
    for harm in HARMS {
        let place = Place::directory();
        let (_a, b) = (pushed(&place), place.host_in(TestEnv::direct()));
        b.sh("sbx pull --lazy; sbx checkout main; sbx status; rm -r $SBX_STORE/remotes/*/frames");
        harm(&place);
        b.sbx("cat main:dir/file").run().expect(exit::DAMAGED);
        b.commit_noise("new", 2, 100);
        b.checked_out("main").snapshot().assert_eq(&b.snapshot());
    }
}

#[test]
fn reading_back_asks_the_remote_though_the_data_was_fetched_before() {
    for harm in HARMS {
        let place = Place::directory();
        let (_a, b) = (pushed(&place), place.host_in(TestEnv::direct()));
        b.sh("sbx pull --lazy; sbx checkout main");
        let reads_back = || {
            let store = sbx_sync::open(b.env.store()).unwrap();
            let tip = store.read_ref("ws", RefKind::Branch, "main").unwrap().unwrap();
            let roots = Link::roots(&store.hold(tip).unwrap().tree);
            store.read_back(&Task::new("tester"), roots).unwrap()
        };
        assert!(reads_back());
        harm(&place);
        assert!(!reads_back());
        b.sbx("commit").ok();
        assert!(reads_back());
    }
}

#[test]
fn repair_keeps_what_was_fetched_before_the_remote_lost_it() {
    let place = Place::directory();
    let (a, b) = (pushed(&place), place.host_in(TestEnv::direct()));
    b.sh("sbx pull --lazy; sbx cat main:dir/file > /dev/null");
    remove_all(&place);
    b.sbx("verify").run().expect(exit::DAMAGED);
    b.sbx("remote evict").ok();
    assert_contains(&b.sbx("repair").ok(), "No data is lost");
    fs::remove_dir_all(b.env.store().join("remotes")).unwrap();
    b.checked_out("main").snapshot().assert_eq(&a.snapshot());
}

#[test]
fn a_remote_that_gives_no_answer_is_neither_whole_nor_damaged() {
    let place = Place::directory();
    let a = pushed(&place);
    a.sbx("remote evict").ok();
    let (manifests, away) = (place.path().join("manifests"), place.path().join("away"));
    fs::rename(&manifests, &away).unwrap();
    std::os::unix::fs::symlink("manifests", &manifests).unwrap();
    for command in ["verify", "repair"] {
        let outcome = a.sbx(command).run().expect(exit::FAILED);
        assert_contains(&outcome.stderr, "no answer");
        assert_lacks(&outcome.text().to_lowercase(), "lost");
    }
    a.sbx("verify --local").ok();
    fs::remove_file(&manifests).and(fs::rename(away, manifests)).unwrap();
    a.sbx("verify").ok();
}

#[test]
fn evict_keeps_what_is_not_whole_there_and_push_sends_it_again() {
    for harm in HARMS {
        let place = Place::directory();
        let a = pushed(&place);
        harm(&place);
        a.sbx("remote evict").ok();
        assert!(a.sbx("cat main:dir/file").bytes() == noise(1, MIB));
        a.commit_noise("new", 2, 100);
        a.sbx("push").ok();
        assert_eq!(a.sbx("push").run().expect(0).stderr, "");
        place.cloned().snapshot().assert_eq(&a.snapshot());
        a.sbx("remote evict").ok();
        assert!(a.pack_bytes() < MIB / 10);
        a.sbx("verify").ok();
    }
}

#[test]
fn a_push_mends_deltas_whose_bases_are_gone() {
    for seed in seeds(3) {
        let place = Place::directory();
        let (a, b) = (place.host_in(TestEnv::direct()), place.host_in(TestEnv::direct()));
        let (mut memories, mut written) = (Vec::new(), Vec::new());
        for step in 0..3 {
            memories.push(a.commit_vm(step));
            a.sbx("push origin vm").ok();
            written.extend(packs(&place).into_iter().find(|pack| !written.contains(pack)));
        }
        fs::remove_file(&written[seed as usize % 3]).unwrap();
        assert_contains(&a.sbx("push origin vm").run().expect(0).stderr, "sends again");
        b.sbx("pull origin vm").ok();
        for (age, memory) in memories.iter().rev().enumerate() {
            assert!(b.sbx(&format!("cat vm~{age}:memory")).bytes() == *memory);
        }
    }
}

#[test]
fn a_push_fails_when_nobody_has_what_the_remote_lost() {
    let place = Place::directory();
    let a = pushed(&place);
    a.sbx("remote evict").ok();
    remove_packs(&place);
    a.sbx("push").fails(exit::DAMAGED);
}

#[test]
fn a_read_goes_to_any_remote_that_has_the_data() {
    for gone in [0, 1] {
        let (env, places) = (TestEnv::direct(), [Place::directory(), Place::directory()]);
        for (repo, place) in places.iter().enumerate() {
            env.write("files/shared", noise(1, MIB));
            env.write("files/own", noise(repo as u64 + 2, 1000));
            let (repo, url) = (format!("--repo r{repo}"), place.address());
            env.sh(&format!(
                "sbx commit {repo} --dir files; sbx remote add origin {url} {repo}; sbx push {repo}"
            ));
        }
        env.sbx("remote evict").ok();
        let _server = env.serve("");
        env.sbx(&format!("cat main:own --repo r{gone}")).bytes();
        fs::remove_dir_all(places[gone].path()).unwrap();
        env.sh("rm -rf store/remotes/*/frames");
        let out = env.spare();
        env.sbx(&format!("checkout main --repo r{} --to", 1 - gone)).arg(out.path()).ok();
        assert!(fs::read(out.join("shared")).unwrap() == noise(1, MIB));
    }
}

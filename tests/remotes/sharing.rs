//! Many repos on one remote.

use std::fs;

use crate::common::{MIB, TestEnv, assert_contains, disk_usage, exit, noise, wait_until};
use crate::place::{Host, Place, any_file_holds, bytes_under, files_under, received, sent};

pub const IMAGE_BYTES: u64 = 4 * MIB;

pub fn write_image(dir: &crate::common::Dir) {
    (0..200).for_each(|at| dir.write(format!("usr/{}/{at}", at % 7), noise(at, IMAGE_BYTES / 200)));
    dir.sh("find usr -exec touch -d @0 {} +");
}

/// A host of its own whose repo has the image, and `own_bytes` more.
pub fn sandbox(place: &Place, number: u64, own_bytes: u64) -> Host {
    let host = place.host_of(TestEnv::direct(), &format!("box{number}"));
    write_image(&host);
    host.commit_noise("own", 1000 + number, own_bytes);
    host
}

#[track_caller]
pub fn assert_whole_there(place: &Place, host: &Host) {
    let repo = host.path().file_name().unwrap().to_str().unwrap();
    let other = place.host_of(TestEnv::direct(), repo);
    other.keyed("pull").ok();
    other.checked_out("main").snapshot().assert_eq(&host.snapshot());
}

#[test]
fn an_image_is_stored_once_and_goes_with_the_last_repo_that_has_it() {
    for place in [Place::directory().shared(), Place::directory().shared().encrypted()] {
        let hosts = [0, 1, 2].map(|number| sandbox(&place, number, 100));
        let first = sent(hosts[0].sbx("push"));
        assert!(first > IMAGE_BYTES);
        let one = bytes_under(&place.path());
        hosts[1..].iter().for_each(|host| assert!(sent(host.sbx("push")) < first / 1000));
        assert!(one < IMAGE_BYTES * 101 / 100);
        // Each adds 2 KB, or 3 KB if one of its own ids happens to be small enough for a hook.
        assert!(bytes_under(&place.path()) < one + 2 * first / 1000);
        for (at, host) in hosts.iter().enumerate() {
            host.sh("sbx gc --remote --now");
            assert_whole_there(&place, host);
            host.sh("sbx push origin --delete main; sbx gc --remote --now");
            assert_eq!(bytes_under(&place.path()) > IMAGE_BYTES, at < 2);
        }
        for folder in ["bases", "hooks"] {
            assert_eq!(files_under(&place.path().join(folder)), [] as [std::path::PathBuf; 0]);
        }
        assert!(sent(hosts[1].sbx("push")) > IMAGE_BYTES);
        assert_whole_there(&place, &hosts[1]);
    }
}

#[test]
fn it_is_found_among_more_of_each_repos_own_data_and_in_a_later_push() {
    let place = Place::directory().shared();
    let hosts = [0, 1].map(|number| sandbox(&place, number, 2 * IMAGE_BYTES));
    hosts[0].sbx("push").ok();
    assert!(sent(hosts[1].sbx("push")) < 2 * IMAGE_BYTES + MIB / 10);
    let late = place.host_of(TestEnv::direct(), "late");
    late.sh("echo 1 > first; sbx commit; sbx push");
    write_image(&late);
    late.commit("image");
    assert!(sent(late.sbx("push")) < MIB / 10);
    hosts[0].sh("sbx push origin --delete main; sbx gc --remote --now");
    for host in [&hosts[1], &late] {
        host.sbx("gc --remote --now").ok();
        assert_whole_there(&place, host);
    }
    hosts[1].sh("sbx push origin --delete main; sbx gc --remote --now");
    late.sbx("gc --remote --now").ok();
    assert!(
        bytes_under(&place.path()) < IMAGE_BYTES + MIB / 10,
        "the last user copies out its part"
    );
    assert_whole_there(&place, &late);
}

#[test]
fn pushes_that_start_together_send_it_once() {
    let place = Place::directory().shared().encrypted();
    let hosts = [0, 1, 2].map(|number| sandbox(&place, number, 100));
    for push in hosts.each_ref().map(|host| host.sbx("push").spawn()) {
        push.wait().expect(0);
    }
    assert!(bytes_under(&place.path()) < IMAGE_BYTES * 11 / 10);
    hosts.iter().for_each(|host| assert_whole_there(&place, host));
}

#[test]
fn it_is_downloaded_once_and_a_fork_of_a_lazy_pull_moves_none_of_it() {
    let place = Place::directory().shared();
    let hosts = [0, 1].map(|number| sandbox(&place, number, 100));
    hosts.iter().for_each(|host| drop(host.sbx("push").ok()));
    let (full, lazy) = (TestEnv::direct(), TestEnv::direct());
    for env in [&full, &lazy] {
        env.sbx(&format!("remote add origin {} --default", place.address())).ok();
    }
    assert!(received(full.sbx("pull --repo box0")) > IMAGE_BYTES);
    assert!(received(full.sbx("pull --repo box1")) < MIB / 10);

    let fetched = || disk_usage(&lazy.store().join("remotes"));
    lazy.sh("sbx pull --lazy --repo box0; sbx pull --lazy --repo box1");
    lazy.sbx(&format!("branch main {} --repo fork", hosts[0].tip("main"))).ok();
    assert!(sent(lazy.sbx("push --repo fork")) < MIB / 100);
    assert!(fetched() < MIB / 2);
    lazy.sh("sbx checkout main --repo box1 --to one; sbx checkout main --repo box0 --to zero");
    assert!(fetched() < IMAGE_BYTES + MIB / 2);
    lazy.dir("one").snapshot().assert_eq(&hosts[1].snapshot());
}

#[test]
fn a_lost_pack_of_a_base_is_not_taken_and_is_sent_again() {
    let place = Place::directory().shared();
    let hosts = [0, 1].map(|number| sandbox(&place, number, 100));
    hosts[0].sbx("push").ok();
    let mut files = files_under(&place.path().join("bases"));
    files.sort_by_key(|file| file.metadata().unwrap().len());
    fs::remove_file(files.pop().unwrap()).unwrap();
    for host in hosts.iter().rev() {
        assert!(sent(host.sbx("push")) > IMAGE_BYTES);
        assert_whole_there(&place, host);
    }
}

#[test]
fn a_purge_leaves_a_base_that_holds_the_secret_and_says_who_still_has_it() {
    let place = Place::directory().shared();
    let hosts = [0, 1].map(|number| sandbox(&place, number, 100));
    hosts.iter().for_each(|host| drop(host.sbx("push").ok()));
    let secret = &noise(3, 64);
    assert_contains(&hosts[0].sbx("purge usr/3/3 --remote --yes").ok(), "share the data");
    assert!(any_file_holds(&place.path(), secret));
    assert_whole_there(&place, &hosts[1]);
    assert!(!hosts[1].sbx("purge usr/3/3 --remote --yes").ok().contains("share the data"));
    assert!(!any_file_holds(&place.path(), secret));
    let other = place.host_of(TestEnv::direct(), "box0");
    other.sh("sbx pull; sbx verify; sbx checkout main; test ! -e usr/3/3; test -e usr/4/4");
}

#[test]
fn new_repos_get_the_default_remote() {
    let (place, env) = (Place::directory().shared(), TestEnv::direct());
    let old = env.workspace("old");
    env.sbx(&format!("remote add origin {} --default", place.url())).fails(exit::USAGE);
    env.sbx(&format!("remote add origin {} --default", place.address())).ok();
    assert_eq!(env.sbx("remote list --default -q").ok(), "origin\n");
    env.sbx("config set auto-push origin").ok();
    let (_server, new, declining) =
        (env.serve(""), env.workspace("new"), env.workspace("declining"));
    declining.sbx("remote rm origin").ok();
    env.sbx("remote rm origin --default").ok();
    for ws in [&old, &declining, &env.workspace("later")] {
        assert_eq!(ws.sbx("remote -q").ok(), "");
    }
    new.sh("echo text > file; sbx commit");
    wait_until("it is pushed", || new.sbx("remote show -q").ok() == "main\n");
    assert!(place.path().join("repos/new/manifests").exists());
}

#[test]
fn a_remote_is_shared_or_not_for_good() {
    for is_shared in [true, false] {
        let place = Place::directory();
        let [first, second] = [is_shared, !is_shared].map(|is_shared| {
            let env = TestEnv::direct();
            env.sh("mkdir d; echo text > d/file; sbx commit --repo r --dir d");
            let flag = if is_shared { "--shared" } else { "" };
            env.sbx(&format!("remote add origin {} {flag} --repo r", place.url())).ok();
            env
        });
        first.sbx("push --repo r").ok();
        for command in ["push", "pull"] {
            assert_contains(
                &second.sbx(command).args(["--repo", "r"]).fails(exit::FAILED),
                "--shared",
            );
        }
    }
}

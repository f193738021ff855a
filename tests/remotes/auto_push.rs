//! Auto-push as a backup: rollbacks, other hosts' work, failures, and going back in time afterwards.

use std::fs;
use std::io::{Read, Write};

use sbx_proto::InfoRequest;
use sbx_proto::sbx_client::SbxClient;

use crate::common::{TestEnv, assert_contains, assert_lacks, exit, noise, wait_until};
use crate::place::{Host, Place};

fn await_tip(host: &Host, id: &str) {
    wait_until("the branch to be pushed", || host.remote_tip("main") == id);
}

fn failure(host: &Host) -> String {
    host.sbx("status").json()["auto_push_failure"].as_str().unwrap().into()
}

fn now(host: &Host) -> String {
    host.sh("date -u +%FT%T.%NZ").trim().into()
}

#[test]
fn it_follows_rollbacks_and_undo_and_another_host_can_go_back_to_any_time() {
    let place = Place::directory();
    let (a, standby) = (place.host_in(TestEnv::direct()), place.host());
    let (_server, mut timeline) = (a.auto_pushing(), Vec::new());
    let before = now(&a);
    for step in ["1", "2", "rollback HEAD~1", "undo", "rollback HEAD~1", "3"] {
        match step.parse() {
            Ok(seed) => drop(a.commit_noise("file", seed, 1000)),
            Err(_) => drop(a.sbx(step).ok()),
        }
        timeline.push((now(&a), a.tip("main")));
        await_tip(&a, &a.tip("main"));
        standby.sbx("pull").ok();
        assert_eq!(standby.tip("main"), a.tip("main"), "after {step}");
    }
    assert_eq!(failure(&a), "");
    a.sbx("gc --remote").ok();
    let b = place.host();
    b.sbx("pull --lazy").ok();
    for (time, id) in &timeline {
        assert_eq!(b.tip(&format!("main@{{{time}}}")), *id);
    }
    assert!(b.sbx(&format!("cat main@{{{}}}:file", timeline[1].0)).bytes() == noise(2, 1000));
    b.sbx(&format!("show main@{{{before}}}")).fails(exit::NOT_FOUND);
}

#[test]
fn what_was_left_before_it_could_be_pushed_is_kept_for_the_undo_window() {
    for (window, is_kept) in [("30d", true), ("0", false)] {
        let place = Place::directory();
        let a = place.host_in(TestEnv::direct());
        a.sbx(&format!("config set undo-window {window}")).ok();
        let first = a.commit_noise("file", 1, 1000);
        a.sbx("push").ok();
        let left = a.commit_noise("file", 2, 1000);
        a.sbx("rollback HEAD~1").ok();
        let _server = a.auto_pushing();
        let tip = a.commit_noise("file", 3, 1000);
        await_tip(&a, &tip);
        let b = place.cloned();
        assert_eq!(b.tip("main~1"), first);
        assert_eq!(b.sbx(&format!("cat {left}:file")).run().stdout == noise(2, 1000), is_kept);
        a.sbx("gc --remote --now").ok();
        place.cloned().sbx(&format!("show {left}")).fails(exit::NOT_FOUND);
    }
}

#[test]
fn many_rollbacks_do_not_make_the_manifest_grow() {
    let place = Place::directory();
    let a = place.host_in(TestEnv::direct());
    let ids = [1, 2].map(|seed| a.commit_noise("file", seed, 10));
    let server = a.env.serve("");
    a.sh(&format!("for n in $(seq 65); do sbx rollback {}; sbx rollback {}; done", ids[1], ids[0]));
    a.sbx("config set auto-push origin").ok();
    await_tip(&a, &ids[0]);
    drop(server);
    assert!(crate::place::bytes_under(&place.path().join("manifests")) < 2000);
    a.sbx("gc --remote").ok();
    assert!(place.cloned().sbx(&format!("cat {}:file", ids[1])).bytes() == noise(2, 10));
}

#[test]
fn another_hosts_work_is_never_overwritten() {
    for steps in ["", "sbx pull || true", "sbx pull || true; sbx merge origin/main; sbx undo"] {
        let place = Place::directory();
        let a = place.host_in(TestEnv::direct());
        a.commit_noise("base", 1, 10);
        a.sbx("push").ok();
        let b = place.cloned();
        let theirs = b.commit_noise("theirs", 2, 10);
        b.sbx("push").ok();
        let ours = a.commit_noise("ours", 3, 10);
        a.sh(steps);
        let _server = a.auto_pushing();
        wait_until("the refusal", || !failure(&a).is_empty());
        assert_contains(&failure(&a), "another host's work");
        let names = a.sbx("remote show -q").ok();
        let aside = names.lines().find(|name| name.starts_with("main-from-")).unwrap();
        assert_eq!([a.remote_tip("main"), a.remote_tip(aside)], [theirs, ours]);

        a.sh("sbx pull || true; sbx merge origin/main");
        await_tip(&a, &a.tip("main"));
        wait_until("the failure to clear", || failure(&a).is_empty());
        assert_eq!(a.sbx("remote show -q").ok(), "main\n");
    }
}

#[test]
fn nor_is_what_another_host_has_built_on_the_branch_aside() {
    let place = Place::directory();
    let (a, b) = (place.host_in(TestEnv::direct()), place.host());
    b.commit_noise("theirs", 1, 10);
    b.sbx("push").ok();
    let _server = a.auto_pushing();
    a.commit_noise("ours", 2, 10);
    wait_until("the refusal", || failure(&a).contains("main-from-"));
    let names = a.sbx("remote show -q").ok();
    let aside = names.lines().find(|name| name.starts_with("main-from-")).unwrap();
    b.sh(&format!("sbx pull origin {aside}; sbx checkout {aside}"));
    let theirs = b.commit_noise("more", 3, 10);
    b.sbx("push").ok();

    let ours = a.commit_noise("ours", 4, 10);
    wait_until("a further branch", || a.remote_tip(&format!("{aside}-2")) == ours);
    assert_eq!(a.remote_tip(aside), theirs);
}

#[test]
fn it_writes_nothing_in_place_of_a_directory_that_is_away() {
    let place = Place::directory();
    let a = place.host_in(TestEnv::direct());
    let (_server, away) = (a.auto_pushing(), a.env.join("away"));
    await_tip(&a, &a.commit_noise("file", 1, 10));
    wait_until("the push to end", || a.sbx("op log").ok().contains("push"));
    fs::rename(place.path(), &away).unwrap();
    let later = a.commit_noise("file", 2, 10);
    wait_until("the failure", || failure(&a).contains("no longer holds"));
    assert!(!place.path().exists());
    fs::rename(away, place.path()).unwrap();
    await_tip(&a, &later);
}

#[test]
fn undoing_a_pull_leaves_the_remote_alone() {
    let place = Place::directory();
    let a = place.host_in(TestEnv::direct());
    a.commit_noise("base", 1, 10);
    a.sbx("push").ok();
    let b = place.cloned();
    let theirs = b.commit_noise("theirs", 2, 10);
    b.sbx("push").ok();
    let _server = a.auto_pushing();
    a.sh("sbx pull; sbx undo");
    wait_until("the refusal", || !failure(&a).is_empty());
    assert_eq!(a.remote_tip("main"), theirs);
}

#[test]
fn a_tag_on_a_pushed_commit_is_pushed() {
    let place = Place::directory();
    let a = place.host_in(TestEnv::direct());
    let (_server, id) = (a.auto_pushing(), a.commit_noise("file", 1, 10));
    await_tip(&a, &id);
    a.sbx("tag golden").ok();
    wait_until("the tag", || a.remote_tip("golden") == id);
}

#[tokio::test(flavor = "multi_thread")]
async fn status_commit_and_a_metric_say_when_it_fails() {
    let place = Place::directory();
    let a = place.host_in(TestEnv::direct());
    let commit = || a.sbx("commit --allow-empty").run().expect(0).stderr;
    a.sbx("config set auto-push orign").ok();
    assert_contains(&commit(), "no remote \"orign\"");
    a.sbx("config set auto-push origin").ok();
    assert_contains(&commit(), "no server is running");
    std::fs::write(place.path(), "in the way").unwrap();
    let server = a.env.serve("--metrics 127.0.0.1:0");
    let client = SbxClient::connect(format!("unix://{}", server.socket().display())).await;
    let address = client.unwrap().info(InfoRequest {}).await.unwrap().into_inner().metrics_address;
    let metrics = || {
        let (mut stream, mut page) =
            (std::net::TcpStream::connect(&address).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).map(|_| page).unwrap()
    };
    wait_until("the failure", || !failure(&a).is_empty());
    assert_contains(&a.sbx("status").run().stderr, "auto-push is failing");
    assert_contains(&commit(), "auto-push is failing");
    assert_contains(&metrics(), "\nsbx_auto_push_failing_repos 1\n");
    std::fs::remove_file(place.path()).unwrap();
    wait_until("it to work again", || failure(&a).is_empty());
    assert_contains(&metrics(), "\nsbx_auto_push_failing_repos 0\n");
    assert_lacks(&commit(), "auto-push");
}

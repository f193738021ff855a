//! Annotations travel with their commits, and are merged key by key.

use serde_json::{Value, json};

use crate::common::{Server, TestEnv, assert_contains, wait_until};
use crate::place::{Host, Place, sent};

fn notes(host: &Host, rev: &str) -> Value {
    host.sbx(&format!("show {rev}")).json()["commit"]["annotations"].clone()
}

/// Two hosts whose one commit has `reward=1` and `verdict=pass`.
fn pair(place: &Place) -> (Host, Host) {
    let a = place.host();
    a.commit_noise("file", 1, 100);
    a.sh("sbx annotate main reward=1 verdict=pass; sbx push");
    (a, place.cloned())
}

#[test]
fn changes_and_removals_travel_both_ways() {
    let place = Place::directory();
    let (a, b) = pair(&place);
    assert_eq!(notes(&b, "main"), json!({ "reward": "1", "verdict": "pass" }));
    assert_eq!([&a, &b].map(|host| sent(host.sbx("push"))), [0, 0]);

    a.sh("sbx annotate main reward=2 verdict=; sbx push");
    // A host that has not seen those changes does not take them back.
    b.sh("sbx push; sbx annotate main judge=b; sbx push; sbx pull");
    a.sh("sbx gc --remote --now; sbx pull");
    let lazy = place.host();
    lazy.sbx("pull --lazy").ok();
    for host in [&a, &b, &lazy] {
        assert_eq!(notes(host, "main"), json!({ "reward": "2", "judge": "b" }));
    }
    assert_eq!(lazy.sbx("log main -q --where reward=2").line(), a.tip("main"));

    a.sh("sbx annotate main reward= judge=; sbx push; sbx gc --remote --now");
    b.sbx("pull").ok();
    assert_eq!(notes(&b, "main"), json!({}));
}

#[test]
fn of_two_changes_to_one_key_the_last_pushed_wins_with_a_warning() {
    let place = Place::directory();
    let (a, b) = pair(&place);
    a.sh("sbx annotate main reward=a; sbx push");
    b.sbx("annotate main reward=b").ok();
    assert_contains(&b.sbx("pull").run().expect(0).stderr, r#"changed elsewhere, to "a""#);
    assert_eq!(notes(&b, "main")["reward"], "b");
    b.sbx("push").ok();
    a.sbx("annotate main reward=again").ok();
    assert_contains(&a.sbx("push").run().expect(0).stderr, r#"changed elsewhere, to "b""#);
    b.sbx("pull").ok();
    assert_eq!(notes(&b, "main")["reward"], "again");
}

#[test]
fn neither_undo_nor_gc_passes_for_a_removal() {
    let place = Place::directory();
    let ((a, _), b) = (pair(&place), place.host());
    b.sh("sbx pull; sbx undo; sbx pull; sbx push; sbx undo; sbx gc --now; sbx pull; sbx push");
    let wanted = json!({ "reward": "1", "verdict": "pass" });
    assert_eq!(notes(&place.cloned(), "main"), wanted);
    assert_eq!(notes(&b, "main"), wanted);
    a.sh("sbx push origin --delete main; sbx gc --remote --now; sbx push");
    assert_eq!(notes(&place.cloned(), "main"), wanted);
}

#[test]
fn a_bundle_adds_those_that_are_missing() {
    let (a, b) = (Place::directory().host(), Place::directory().host());
    a.commit_noise("file", 1, 100);
    let carry = || {
        a.sbx("export -o").arg(b.env.join("x.bundle")).ok();
        b.sbx("import ../x.bundle").ok();
    };
    a.sbx("annotate main reward=1").ok();
    carry();
    assert_eq!(notes(&b, "main"), json!({ "reward": "1" }));
    b.sbx("annotate main reward=2").ok();
    a.sbx("annotate main verdict=pass").ok();
    carry();
    assert_eq!(notes(&b, "main"), json!({ "reward": "2", "verdict": "pass" }));
}

#[test]
fn a_server_pushes_them_by_itself() {
    let place = Place::directory();
    let a = place.host_in(TestEnv::direct());
    a.commit_noise("file", 1, 100);
    a.sh("sbx push; sbx config set auto-push origin");
    let (_server, b) = (Server::start(a.sbx("serve"), a.env.store()), place.cloned());
    for reward in ["1", "2"] {
        a.sbx(&format!("annotate main reward={reward}")).ok();
        wait_until("the annotation is pushed", || {
            b.sbx("pull").ok();
            notes(&b, "main")["reward"] == reward
        });
    }
}

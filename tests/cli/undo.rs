//! `undo`. Long mixed sequences are in `model`.

use crate::ask::{Ask, history};
use crate::common::{TestEnv, exit};

#[test]
fn undoing_commits_walks_back_and_leaves_the_files() {
    let env = TestEnv::new();
    let (ws, [one, two, _]) = history(&env, ["one", "two", "three"]);
    for id in [two, one] {
        assert_eq!(ws.sbx("undo").json()["undone"]["kind"], "commit");
        assert_eq!([ws.id_of("main"), ws.id_of("HEAD")], [&*id, &*id]);
        assert_eq!(ws.read("f"), "three");
    }
    assert_eq!(ws.changes("status"), ["modified f"]);
}

#[test]
fn undoing_a_rollback_or_a_checkout_brings_back_unsaved_work() {
    let env = TestEnv::new();
    let (ws, [_, two]) = history(&env, ["one", "two"]);
    ws.write("notes", "unsaved");
    let before = ws.snapshot();
    for command in ["rollback", "rollback HEAD~1", "checkout HEAD~1 --save -b side"] {
        ws.sbx(command).ok();
        ws.write("later", "also unsaved");
        let saved = ws.saved_by("undo");
        ws.snapshot().assert_eq(&before);
        assert_eq!(ws.position(), ("main".into(), two.clone()));
        assert_eq!(ws.changes("status"), ["added notes"]);
        assert_eq!(ws.sbx("branch -q").ok(), "main\n");
        assert_eq!(ws.sbx(&format!("cat {saved}:later")).ok(), "also unsaved");
    }
}

#[test]
fn a_named_operation_is_undone_alone() {
    let env = TestEnv::new();
    let (ws, [one]) = history(&env, ["one"]);
    ws.sh("sbx branch side; sbx branch -d side");
    let deletion = ws.sbx("op log").json()["operations"][0]["sequence"].to_string();
    ws.write("f", "two");
    let two = ws.commit("two");
    ws.sbx("undo").arg(deletion).ok();
    assert_eq!([ws.id_of("side"), ws.id_of("main")], [one, two]);
    ws.sbx("undo 99999999").fails(exit::NOT_FOUND);
}

#[test]
fn another_workspaces_operations_are_left_alone() {
    let env = TestEnv::new();
    let (ws, [one, _]) = history(&env, ["one", "two"]);
    let other = ws.fresh("main -b side");
    other.write("f", "theirs");
    let theirs = other.sbx("commit -q").line();
    ws.write("f", "ours");
    ws.commit("ours");
    other.write("f", "theirs again");
    other.sbx("commit").ok();

    ws.sbx("undo").ok();
    assert_eq!([ws.id_of("main~1"), ws.id_of("side~1")], [one, theirs]);
}

#[test]
fn a_commit_that_others_have_built_on_is_not_undone() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one", "two"]);
    env.write("dir/f", "three");
    let tip = env.sbx("commit -q --repo ws --branch main --dir dir").line();
    ws.sbx("undo").fails(exit::REFUSED);
    assert_eq!(ws.id_of("main"), tip);
}

#[test]
fn undoing_everything_ends_in_an_error_with_the_files_intact() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one", "two"]);
    let undone = (0..10).take_while(|_| ws.sbx("undo").run().status.success());
    assert!((2..=3).contains(&undone.count()));
    assert_eq!(ws.read("f"), "two");
    env.sbx("verify").ok();
}

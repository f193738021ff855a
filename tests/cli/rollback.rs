//! `rollback` destroys nothing that is not stored.

use std::time::{Duration, SystemTime};

use crate::ask::{Ask, each, history};
use crate::common::{TestEnv, assert_contains};

#[test]
fn unsaved_output_goes_into_a_safety_commit_off_the_branch() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write(".sbxignore", "cache/\n");
    let id = ws.commit("start");
    ws.write("out/results.jsonl", "{}");
    ws.write("cache/entry", "kept");

    let outcome = ws.sbx("rollback").run().expect(0);
    assert_eq!(ws.snapshot().paths(), [".sbxignore", "cache", "cache/entry"]);
    assert_eq!(ws.position(), ("main".into(), id));
    assert_eq!(ws.messages(""), ["start"]);
    let saved = each(&ws.sbx("log --saved").json()["commits"], "id");
    assert_eq!(saved.len(), 1);
    assert_contains(&outcome.to_string(), &saved[0][..8]);
    let results = format!("cat {}:out/results.jsonl", saved[0]);
    assert_eq!(ws.sbx(&results).ok(), "{}");
}

#[test]
fn git_commits_made_since_are_saved_whole() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("git init -q; echo 0 >f; git add f; git commit -qm zero");
    ws.commit("start");
    let before = ws.snapshot();
    ws.sh("for n in 1 2; do echo $n >f; git commit -qam $n; done");

    let saved = ws.saved_by("rollback");
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sh("git fsck --strict; git log --format=%s"), "zero\n");
    ws.sbx("checkout").arg(saved).ok();
    assert_eq!(ws.sh("git fsck --strict; git log --format=%s"), "2\n1\nzero\n");
}

#[test]
fn a_revision_moves_the_branch_and_later_commits_stay_readable() {
    let env = TestEnv::new();
    let (ws, [one, _, three]) = history(&env, ["one", "two", "three"]);
    let reply = ws.sbx("rollback HEAD~2").json();
    assert_eq!([&reply["id"], &reply["previous"], &reply["saved"]], [&*one, &three, ""]);
    assert_eq!((ws.read("f"), ws.id_of("main")), ("one".into(), one));
    assert_eq!(ws.messages(&three), ["three", "two", "one"]);
}

#[test]
fn with_no_revision_a_workspace_that_is_behind_moves_no_ref() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    let behind = ws.fresh("main");
    ws.write("f", "two");
    let tip = ws.commit("two");
    behind.write("f", "scribble");
    behind.sbx("rollback").ok();
    assert_eq!((behind.read("f"), ws.id_of("main")), ("one".into(), tip));
}

#[test]
fn a_dry_run_lists_the_changes_and_makes_none() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one", "two"]);
    ws.write("new", "");
    let (files, log) = (ws.snapshot(), ws.sbx("op log").json());
    assert_eq!(ws.changes("rollback HEAD~1 --dry-run"), ["modified f", "deleted new"]);
    ws.snapshot().assert_eq(&files);
    assert_eq!(ws.sbx("op log").json(), log);
}

#[test]
fn discard_makes_no_safety_commit() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    ws.write("f", "scribble");
    assert_eq!(ws.sbx("rollback --discard").json()["saved"], "");
    assert_eq!(ws.read("f"), "one");
    assert_eq!(ws.messages("--saved"), [""; 0]);
}

#[test]
fn touch_gives_only_rewritten_files_the_present_time() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo 1 | tee edited same; touch -d @1000 edited same; sbx commit; echo 2 >edited");
    ws.sbx("rollback --touch").ok();
    let mtime = |name| ws.metadata(name).modified().unwrap();
    assert_eq!(ws.read("edited"), "1\n");
    assert!(mtime("edited") > SystemTime::now() - Duration::from_secs(600));
    assert_eq!(mtime("same"), SystemTime::UNIX_EPOCH + Duration::from_secs(1000));
    assert!(ws.is_clean());
}

#[test]
fn without_a_workspace_only_the_branch_moves() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    env.sbx("rollback main~1 --repo ws --branch main").ok();
    assert_eq!([ws.id_of("main"), ws.id_of("HEAD")], [one, two]);
    assert_eq!(ws.read("f"), "two");
}

//! Every way of putting data on a branch obeys the quota.

use std::sync::mpsc;
use std::thread;

use sbx_store::history::RefKind;
use sbx_store::storage::{Intent, Transaction};
use sbx_store::{ErrorKind, Store};
use sbx_work::verbs;

use crate::common::{MIB, TestEnv, Workspace, assert_contains, exit, noise};
use crate::lab::{self, Files, REPO, task};
use crate::number;

#[test]
fn a_commit_past_the_quota_is_refused_each_time_until_there_is_room() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("data", noise(0, MIB));
    ws.commit("before the quota");
    env.sbx("config set --repo ws quota lots").fails(exit::USAGE);
    env.sbx("config set --repo ws quota 2.5MiB").ok();
    ws.write("data", noise(1, MIB));
    ws.commit("within it");
    ws.sh("cp data twin");
    let tip = ws.commit("a copy costs nothing");

    ws.write("data", noise(2, MIB));
    for _ in 0..2 {
        let refusal = ws.sbx("commit").fails(exit::REFUSED);
        ["2.0 MiB", "3.0 MiB", "2.5 MiB"]
            .iter()
            .for_each(|figure| assert_contains(&refusal, figure));
    }
    assert_eq!(ws.sbx("log -q -n 1").line(), tip);
    let other = env.workspace("other");
    other.write("data", noise(3, 3 * MIB));
    other.commit("another repo has no quota");
    ws.sbx("prune --keep-last 1").ok();
    ws.commit("there is room again");
    assert_eq!(number(&env.sbx("du --repo ws").json()["repos"][0]["unique_bytes"]), 2 * MIB);
}

/// A small commit in a repo with a quota of 1 MiB, and 2 MiB of unsaved work.
fn overfull(env: &TestEnv) -> Workspace {
    let ws = env.workspace("ws");
    ws.sh("echo one > small; sbx commit; sbx config set --repo ws quota 1MiB");
    ws.write("big", noise(0, 2 * MIB));
    ws
}

#[track_caller]
fn assert_refused(ws: &Workspace, command: &str) {
    let refs = || ws.sh("sbx branch; sbx tag");
    let before = refs();
    assert_contains(&ws.sbx(command).fails(exit::REFUSED), "quota");
    assert_eq!(refs(), before, "after {command}");
}

#[test]
fn unsaved_work_past_the_quota_is_not_forked() {
    let env = TestEnv::new();
    let ws = overfull(&env);
    for command in ["fork --to ../forks", "fork --to ../forks", "commit"] {
        assert_refused(&ws, command);
    }
    ws.sh("rm big; echo two > small; sbx fork --to ../forks; sbx commit");
}

#[test]
fn a_safety_commit_past_the_quota_is_kept_and_joins_no_branch() {
    let env = TestEnv::new();
    let ws = overfull(&env);
    ws.sbx("rollback").ok();
    let saved = ws.sbx("log --saved -q").line();
    for command in ["branch x", "tag x", "checkout -b x --to ../x", "fork --to ../y"] {
        assert_refused(&ws, &format!("{command} {saved}"));
    }
    for command in ["rollback", "checkout -b x"] {
        assert_refused(&ws, &format!("{command} {saved}"));
        assert!(!ws.has("big"), "{command} wrote files");
    }
    env.sbx(&format!("rollback --repo ws {saved}")).fails(exit::REFUSED);
    // It takes no room from other work, and its files can be had.
    ws.sh("sbx gc; echo two > small; sbx commit");
    ws.sbx("checkout").arg(&saved).ok();
    assert_eq!(ws.metadata("big").len(), 2 * MIB);
    assert_refused(&ws, "commit -b same");
    ws.sh("rm big");
    assert_refused(&ws, "commit -b child");
    ws.sh("sbx config set --repo ws quota 3MiB; sbx commit -b child");
    ws.write("more", noise(1, 2 * MIB));
    assert_refused(&ws, "commit");
}

#[test]
fn another_repos_commit_counts_from_when_a_ref_leads_to_it() {
    let env = TestEnv::new();
    let (ws, other) = (overfull(&env), env.workspace("other"));
    other.write("big", noise(1, 2 * MIB));
    let id = other.commit("no quota here");
    other.sh(
        "sbx export main --format bundle -o ../bundle; sbx remote add origin ../remote; sbx push",
    );
    ws.sh("rm big; sbx remote add origin ../remote");
    for command in [&format!("branch x {id}"), "import ../bundle --branch x", "pull"] {
        assert_refused(&ws, command);
    }
    ws.sbx("checkout").arg(&id).ok();
    assert_refused(&ws, "branch x");
}

#[test]
fn a_repo_past_its_quota_still_moves_within_its_history() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    for seed in 0..2 {
        ws.write("data", noise(seed, MIB));
        ws.commit("more");
    }
    ws.sh(
        "sbx config set --repo ws quota 1KiB; sbx tag top; sbx rollback HEAD~1; sbx rollback top",
    );
    ws.sh("sbx fork --to ../forks; mv data moved; sbx commit; sbx undo");
}

#[test]
fn a_repo_is_measured_while_another_holds_the_log() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    let files = |seed| Files::from([("data".into(), noise(seed, 100_000))]);
    let first = lab::commit(&store, "main", &env.join("files"), &files(0)).unwrap();
    verbs::set_config(&store, &task(), Some(REPO), "quota", "150KiB").unwrap();
    let (done, outcome) = mpsc::channel();
    let refusal = thread::scope(|scope| {
        let hold_the_log = |_: &mut Transaction| {
            scope.spawn(|| done.send(lab::commit(&store, "main", &env.join("files"), &files(1))));
            Ok(outcome.recv_timeout(std::time::Duration::from_secs(60)))
        };
        store.records().transact(&task(), Intent::default(), hold_the_log).unwrap()
    });
    let refusal = refusal.expect("measuring waited for the log").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Refused);
    assert_eq!(store.read_ref(REPO, RefKind::Branch, "main").unwrap(), Some(first));
}

#[test]
fn of_racing_commits_only_those_that_fit_get_in() {
    let env = TestEnv::direct();
    let store = Store::try_open(env.store()).unwrap();
    verbs::set_config(&store, &task(), None, "quota", "350KiB").unwrap();
    let commit = |seed: u64| {
        let files = Files::from([("data".into(), noise(seed, 100 << 10))]);
        lab::commit(&store, &format!("b{seed}"), &env.join(format!("d{seed}")), &files).is_ok()
    };
    let fitted = thread::scope(|scope| {
        let racers = Vec::from_iter((0..8).map(|seed| scope.spawn(move || commit(seed))));
        racers.into_iter().map(|racer| racer.join().unwrap()).filter(|fits| *fits).count()
    });
    assert_eq!(fitted, 3);
}

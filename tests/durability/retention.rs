//! What prune and gc keep, and what they let go.

use crate::common::{
    Dir, MIB, TestEnv, Workspace, assert_contains, disk_usage, exit, noise, wait_until,
};
use crate::number;

fn commits(ws: &Workspace, seeds: std::ops::Range<u64>) -> Vec<String> {
    let commit = |seed| {
        ws.write("data", noise(seed, 100_000));
        ws.commit(&format!("step {seed}"))
    };
    seeds.map(commit).collect()
}

/// The positions of those that can still be read.
fn whole(dir: &Dir, ids: &[String]) -> Vec<usize> {
    let is_whole = |at: &usize| dir.sbx(&format!("cat {}:data", ids[*at])).run().status.success();
    (0..ids.len()).filter(is_whole).collect()
}

fn packed(env: &TestEnv) -> u64 {
    disk_usage(&env.store().join("packs"))
}

#[test]
fn prune_keeps_the_graph_and_what_is_anchored_and_gc_frees_the_rest() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let mut ids = commits(&ws, 0..10);
    ws.sh("sbx tag golden HEAD~8; sbx branch side HEAD~6; sbx checkout side --to ../side");
    ws.sh("sbx checkout HEAD~4 --to ../detached");
    ids.extend(commits(&env.existing_workspace("side"), 10..13));
    let log = ws.sbx("log -q").ok();

    let planned = ws.sbx("prune --keep-last 2 --dry-run -q").ok();
    assert_eq!(whole(&ws, &ids).len(), ids.len());
    assert_eq!(ws.sbx("prune --keep-last 2 -q").ok(), planned);
    assert!(number(&env.sbx("gc").json()["freed_bytes"]) > 600_000);
    // The tag, the merge base, the detached workspace, and two for each branch.
    assert_eq!(whole(&ws, &ids), [1, 3, 5, 8, 9, 11, 12]);
    assert!(packed(&env) < 730_000);
    assert_eq!(ws.sbx("log -q").ok(), log);
    assert_contains(&ws.sbx("show").arg(&ids[0]).ok(), "step 0");
    for command in ["checkout", "rollback", "tag again", "ls"] {
        assert_contains(&ws.sbx(command).arg(&ids[0]).fails(exit::NOT_FOUND), "thinned");
    }
    env.sbx("verify").ok();
}

#[test]
fn the_rules_about_time_go_by_each_commits_own() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let times = [
        "2020-01-01T10:00Z",
        "2020-01-01T23:59Z",
        "2020-01-02T08:10Z",
        "2020-01-02T09:10Z",
        "2020-01-02T09:50Z",
        "2020-01-02T11:00Z",
        "now",
        "now",
    ];
    let commit = |(seed, time)| {
        ws.write("data", noise(seed, 1000));
        ws.sbx("commit -q --date").arg(time).line()
    };
    let ids = Vec::from_iter((0..).zip(times).map(commit));
    ws.sbx("prune").fails(exit::USAGE);
    ws.sbx("prune --keep-within soon").fails(exit::USAGE);
    ws.sbx("prune --keep-within 1h --keep-hourly 99").ok();
    assert_eq!(whole(&ws, &ids), [0, 1, 2, 4, 5, 6, 7]);
    ws.sbx("prune --keep-within 1h --keep-daily 99").ok();
    assert_eq!(whole(&ws, &ids), [1, 5, 6, 7]);
}

#[test]
fn a_commit_that_two_repos_have_goes_once_both_have_pruned_it() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let ids = commits(&ws, 0..3);
    env.sh(&format!(
        "mkdir empty; sbx commit --repo copy --branch main --dir empty --parent {}",
        ids[2]
    ));
    assert_eq!(number(&ws.sbx("prune --keep-last 1").json()["shared_count"]), 2);
    assert_eq!(whole(&ws, &ids), [0, 1, 2]);
    env.sbx("prune --repo copy --keep-last 1").ok();
    assert_eq!(whole(&ws, &ids), [2]);
}

#[test]
fn memory_only_keeps_the_disks() {
    let env = TestEnv::new();
    let commit = |seed: u64| {
        for (n, name) in (0..).zip(["mem", "state", "disk"]) {
            env.write(name, noise(seed * 10 + n, MIB));
        }
        env.sbx("commit -q --repo vm --branch main --memory mem --vmstate state --disk root=disk")
            .line()
    };
    let ids = [0, 1, 2].map(commit);
    let prune =
        || number(&env.sbx("prune --repo vm --keep-last 1 --memory-only").json()["thinned_count"]);
    assert_eq!([prune(), prune()], [2, 0]);
    env.sbx("gc").ok();
    assert!(packed(&env) < 5 * MIB + MIB / 5);
    assert_eq!(env.sbx(&format!("cat {}:disks/root", ids[0])).bytes(), noise(2, MIB));
    env.sbx(&format!("cat {}:memory", ids[0])).fails(exit::NOT_FOUND);
    assert_eq!(env.sbx(&format!("cat {}:memory", ids[2])).bytes(), noise(20, MIB));
    env.sbx("verify").ok();
}

#[test]
fn the_undo_window_keeps_what_is_off_every_branch_until_it_ends_or_is_waived() {
    for waiver in ["sbx gc --now", "sbx config set undo-window 0; sbx gc"] {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        let mut ids = commits(&ws, 0..3);
        ws.write("data", noise(9, 100_000));
        ids.push(ws.sbx("rollback HEAD~2").json()["saved"].as_str().unwrap().to_owned());
        ids.extend(commits(&env.workspace("gone"), 20..21));
        env.sh("sbx repo rm gone --force");

        assert_eq!(number(&env.sbx("gc").json()["dropped_commits"]), 0);
        assert_eq!(number(&env.sbx("gc --now --dry-run").json()["dropped_commits"]), 4);
        assert_eq!(whole(&ws, &ids), [0, 1, 2, 3]);
        env.sh(waiver);
        assert_eq!(whole(&ws, &ids), [0]);
        assert!(packed(&env) < 120_000);
        assert_eq!(ws.sbx("log --saved -q").ok(), "");
        assert_contains(&ws.sbx("undo").fails(exit::NOT_FOUND), "gc removed it");
        env.sbx("verify").ok();
    }
}

#[test]
fn a_server_applies_the_repos_policy_by_itself() {
    let env = TestEnv::direct();
    let _server = env.serve("");
    let (ws, other) = (env.workspace("ws"), env.workspace("other"));
    let (ids, untouched) = (commits(&ws, 0..5), commits(&other, 5..8));
    env.sbx("config set keep-last many").fails(exit::USAGE);
    env.sh("sbx config set --repo ws keep-last 2; sbx config set gc-interval 1s");
    wait_until("the server to collect", || packed(&env) < 530_000);
    assert_eq!(whole(&ws, &ids), [3, 4]);
    assert_eq!(whole(&other, &untouched), [0, 1, 2]);
}

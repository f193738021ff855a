//! `gc --compact`, and the server doing the same when it is idle.

use fastrand::Rng;

use crate::common::{TestEnv, exit, noise, wait_until};
use crate::number;

/// Text that repays a thorough search for matches.
fn prose(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let word = |_| String::from_iter((0..rng.usize(2..12)).map(|_| rng.lowercase())) + " ";
    let words = Vec::from_iter((0..1500).map(word));
    std::iter::repeat_with(|| rng.choice(&words).unwrap().bytes()).flatten().take(len).collect()
}

fn packed(env: &TestEnv) -> u64 {
    let packs = std::fs::read_dir(env.store().join("packs")).unwrap();
    packs.filter_map(|pack| Some(pack.ok()?.metadata().ok()?.len())).sum()
}

/// Three versions of a guest's memory, the later ones mostly as deltas.
fn commit_guest(env: &TestEnv) -> Vec<(String, Vec<u8>)> {
    let mut memory = [prose(1, 2 << 20), noise(2, 256 << 10)].concat();
    env.write("vmstate", prose(3, 700_000));
    let commit = |round: u8| {
        memory.iter_mut().step_by(5 * 4096 + 8).for_each(|byte| *byte = round);
        env.write("memory", &memory);
        let id = env.sbx("commit -q --repo vm --branch main --memory memory --vmstate vmstate");
        (id.ok().trim().to_owned(), memory.clone())
    };
    (0..3).map(commit).collect()
}

#[track_caller]
fn assert_whole(env: &TestEnv, commits: &[(String, Vec<u8>)]) {
    env.sbx("verify").ok();
    for (id, memory) in commits {
        assert!(env.sbx(&format!("cat --repo vm {id}:memory")).bytes() == *memory);
        assert!(env.sbx(&format!("cat --repo vm {id}:vmstate")).bytes() == prose(3, 700_000));
    }
}

#[test]
fn compacting_shrinks_the_packs_once_and_changes_no_commit() {
    let env = TestEnv::direct();
    let commits = commit_guest(&env);
    env.sbx("gc").ok();
    let before = packed(&env);
    let freed = number(&env.sbx("gc --compact").json()["freed_bytes"]);
    assert_eq!(packed(&env), before - freed);
    assert!(freed > before / 20, "{freed} of {before}");
    assert_whole(&env, &commits);
    assert_eq!(number(&env.sbx("gc --compact").json()["removed_packs"]), 0);

    env.sh("rm -rf store/index");
    env.sbx("prune --repo vm --keep-last 1").ok();
    env.sbx("gc --now --compact").ok();
    assert_whole(&env, &commits[2..]);
    env.sbx("gc --compact --dry-run").fails(exit::USAGE);
}

#[test]
fn compacting_passes_no_damage_on_as_new() {
    let env = TestEnv::direct();
    commit_guest(&env);
    env.sbx("gc").ok();
    let pack =
        std::fs::read_dir(env.store().join("packs")).unwrap().next().unwrap().unwrap().path();
    let whole = std::fs::read(&pack).unwrap();
    let mut damaged = whole.clone();
    damaged[whole.len() / 2] ^= 1;
    std::fs::write(&pack, &damaged).unwrap();
    env.sbx("gc --compact").fails(exit::DAMAGED);
    assert!(std::fs::read(&pack).unwrap() == damaged);
}

#[test]
fn an_idle_server_compacts_by_itself() {
    let env = TestEnv::direct();
    let _server = env.serve("");
    let commits = commit_guest(&env);
    let before = packed(&env);
    env.sbx("config set compact-after 1s").ok();
    wait_until("the server to compact", || packed(&env) < before * 19 / 20);
    assert_whole(&env, &commits);
}

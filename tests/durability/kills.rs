//! Real kills, and a really full disk.

use fastrand::Rng;

use crate::common::{MIB, Mount, TestEnv, Workspace, Writes, disk_usage, noise, seeds};

/// Commits files in pairs, so that every pack is half dead once one of each pair is pruned.
fn half_dead(env: &TestEnv, seed: u64, commits: u64, pairs: u64, len: u64) -> Workspace {
    let ws = env.workspace(&format!("ws{seed}"));
    for commit in 0..commits {
        for pair in commit * pairs..(commit + 1) * pairs {
            ws.write(format!("{pair}.keep"), noise(seed << 32 | pair << 1, len));
            ws.write(format!("{pair}.drop"), noise(seed << 32 | pair << 1 | 1, len));
        }
        ws.commit("more");
    }
    ws.sh("rm *.drop; sbx commit; sbx prune --keep-last 1");
    ws
}

#[track_caller]
fn assert_whole(ws: &Workspace) {
    ws.sbx("verify").ok();
    let out = ws.spare();
    ws.sbx("checkout main --to").arg(out.path()).ok();
    out.snapshot().assert_eq(&ws.snapshot());
}

#[test]
fn gc_can_be_killed_anywhere() {
    for seed in seeds(1) {
        let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(seed));
        let ws = half_dead(&env, seed, 6, 8, 64 << 10);
        env.sh("cp -a store pristine");
        let usual = Writes::of(env.sbx("gc --now"));
        let clean = disk_usage(&env.store().join("packs"));
        for _ in 0..8 {
            env.sh("rm -r store; cp -a pristine store");
            for _ in 0..2 {
                usual.kill(env.sbx("gc --now"), &mut rng);
            }
            assert_whole(&ws);
            env.sbx("gc --now").ok();
            assert!(disk_usage(&env.store().join("packs")) < clean + MIB / 10);
        }
    }
}

#[test]
fn what_killed_commits_leave_is_collected() {
    let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(0));
    let ws = env.workspace("ws");
    ws.write("big", noise(0, 4 * MIB));
    let usual = Writes::of(ws.sbx("commit"));
    for round in 1..=10 {
        ws.write("big", noise(round, 4 * MIB));
        usual.kill(ws.sbx("commit"), &mut rng);
    }
    ws.sh("sbx commit; sbx prune --keep-last 1; sbx gc");
    assert_whole(&ws);
    let used = disk_usage(env.store()) - disk_usage(&env.store().join("reserve"));
    assert!(used < 4 * MIB * 11 / 10, "{used}");
}

mod root {
    use super::*;

    fn fill(disk: &Mount) {
        disk.sh("for size in 1M 4k; do dd if=/dev/zero bs=$size >> filler 2>/dev/null || sync -f .; done");
        assert!(std::fs::write(disk.join("probe"), [1; 8192]).is_err());
    }

    #[test]
    #[ignore = "needs root, for a loop device"]
    fn gc_frees_half_dead_packs_on_a_full_disk() {
        let env = TestEnv::direct().with_store("disk/store");
        let disk = Mount::ext4(&env, "disk", 64);
        let ws = half_dead(&env, 0, 1, 80, MIB / 4);
        ws.sh("for day in $(seq 70); do sbx config set undo-window ${day}d; done; test -d $SBX_STORE/index");
        fill(&disk);
        env.sbx("gc").ok();
        assert!(disk_usage(&env.store().join("packs")) < 21 * MIB);
        assert_eq!(disk_usage(&env.store().join("reserve")), 2 * MIB);
        assert_whole(&ws);
        ws.write("new", noise(99, 8 * MIB));
        ws.commit("there is room again");
    }

    #[test]
    #[ignore = "needs root, for a loop device"]
    fn branches_can_be_deleted_and_pruned_on_a_full_disk() {
        let env = TestEnv::direct().with_store("disk/store");
        let disk = Mount::ext4(&env, "disk", 32);
        let ws = env.workspace("ws");
        for round in 0..4 {
            ws.write("data", noise(round, 3 * MIB));
            ws.commit("more");
        }
        ws.sh("for n in $(seq 20); do sbx branch old/$n HEAD~2; done");
        for n in 1..=20 {
            fill(&disk);
            ws.sbx(&format!("branch -d old/{n}")).ok();
        }
        ws.sh("sbx prune --keep-last 1; sbx gc --now");
        assert!(disk_usage(&env.store().join("packs")) < 4 * MIB);
        assert_whole(&ws);
    }
}

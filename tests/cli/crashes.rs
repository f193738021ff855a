//! Kills, full disks and damage. No server runs, so that a kill hits the process at work.

use std::fs;
use std::path::PathBuf;

use fastrand::Rng;

use crate::ask::{Ask, history};
use crate::common::{
    MIB, Mount, TestEnv, Writes, assert_contains, assert_same_bytes, disk_usage, exit, kill_at,
    noise, read_at, seeds, write_at,
};
use crate::images::Vm;

#[test]
fn after_a_killed_commit_the_next_command_works_and_nothing_is_lost() {
    for seed in seeds(1) {
        let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(seed));
        let ws = env.workspace("ws");
        ws.sh("git init -q nested");
        ws.write("data", noise(seed, 2 * MIB));
        let usual = Writes::of(ws.sbx("commit"));
        let mut acknowledged = Vec::new();
        for _ in 0..12 {
            ws.write("data", noise(rng.u64(..), 2 * MIB));
            let files = ws.snapshot();
            usual.kill(ws.sbx("commit"), &mut rng);
            ws.snapshot().assert_eq(&files);
            acknowledged.push((ws.commit("after the kill"), files));
        }
        for (id, files) in acknowledged {
            ws.fresh(&id).snapshot().assert_eq(&files);
        }
        assert_eq!(ws.messages("").len(), 13);
        env.sbx("verify").ok();
    }
}

#[test]
fn a_killed_checkout_or_rollback_can_be_run_again() {
    for seed in seeds(1) {
        let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(seed));
        let ws = env.workspace("ws");
        let versions = [0, 1].map(|version| {
            for n in version * 50..300 {
                ws.write(format!("{}/{n}", n % 7), noise(version * 1000 + n, 10_000));
            }
            ws.sh(&format!("rm -f */{version}?"));
            (ws.commit("version"), ws.snapshot())
        });
        let usual = Writes::of(ws.sbx("checkout").arg(&versions[0].0));
        for command in ["checkout", "rollback"].repeat(4) {
            for (id, files) in versions.iter().rev() {
                usual.kill(ws.sbx(command).arg(id), &mut rng);
                ws.sbx(command).arg(id).ok();
                ws.snapshot().assert_eq(files);
            }
        }
        for _ in 0..5 {
            let (out, (id, files)) = (env.spare(), &versions[1]);
            let checkout = || ws.sbx("checkout").arg(id).arg("--to").arg(out.path());
            usual.kill(checkout(), &mut rng);
            // The kill may have come after the end, and then the directory is rightly in use.
            let again = checkout().run();
            assert!(matches!(again.status.code(), Some(0 | exit::REFUSED)), "{again}");
            out.snapshot().assert_eq(files);
        }
    }
}

#[test]
fn a_killed_rollback_never_loses_unsaved_work() {
    let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(0));
    let (ws, _) = history(&env, ["one"]);
    ws.write("notes", noise(0, MIB));
    let usual = Writes::of(ws.sbx("rollback"));
    for round in 1..10 {
        ws.write("notes", noise(round, MIB));
        usual.kill(ws.sbx("rollback"), &mut rng);
        ws.sbx("rollback").ok();
        let saved = ws.sbx("log --saved -q -n 2").ok();
        let holds_it = |id| ws.sbx(&format!("cat {id}:notes")).run().stdout == noise(round, MIB);
        assert!(saved.lines().any(holds_it), "round {round}");
    }
}

#[test]
fn killed_commits_leave_no_growing_pile() {
    let env = TestEnv::direct();
    let (ws, _) = history(&env, ["one"]);
    ws.write("big", noise(0, 48 * MIB));
    (0..10).for_each(|_| assert!(kill_at(ws.sbx("commit"), "pwrite64", 5)));
    ws.commit("at last");
    let usage = disk_usage(env.store());
    assert!(usage < 58 * MIB, "the store takes {usage} bytes");
    assert_same_bytes(&ws.fresh("HEAD").join("big"), &ws.join("big"));
}

#[test]
fn a_killed_vm_commit_leaves_the_whole_old_set_or_the_whole_new_one() {
    let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(0));
    let mut current = Vm::new(&env, 0, 2 * MIB);
    let usual = Writes::of(current.commit("--memory mem"));
    for seed in 1..8 {
        let (tip, next) = (env.id_of("main --repo vm"), Vm::new(&env, seed, 2 * MIB));
        usual.kill(next.commit("--memory mem"), &mut rng);
        if env.id_of("main --repo vm") != tip {
            current = next;
        }
        current.assert_is("main");
    }
}

#[test]
fn a_killed_diff_commit_can_be_retried() {
    let env = TestEnv::direct();
    let (parent, vm) = (Vm::new(&env, 1, MIB), Vm(env.dir("running")));
    let id = parent.commit("--memory mem -q").line();
    env.sh("cp -a vm1 running");
    vm.dirty(&[(4 * MIB, noise(5, 48 * MIB))]);
    let files = vm.0.snapshot();
    let commit = || vm.commit(&format!("--memory-diff diff --expect {id} --request-id step"));
    assert!(kill_at(commit(), "pwrite64", 20));
    parent.assert_is(&id);
    vm.0.snapshot().assert_eq(&files);
    commit().ok();
    vm.assert_is("main");
}

/// The store's file that holds `bytes`, which must not compress, and their offset in it.
fn find_in_store(env: &TestEnv, bytes: &[u8]) -> (PathBuf, u64) {
    let files = env.dir(env.store()).sh("find \"$PWD\" -type f");
    let found = files.lines().find_map(|file| {
        let content = fs::read(file).unwrap();
        let offset = content.windows(bytes.len()).position(|at| at == bytes)?;
        Some((file.into(), offset as u64))
    });
    found.expect("the bytes are in the store")
}

#[test]
fn damaged_data_is_reported_and_never_handed_out() {
    let env = TestEnv::direct();
    let (ws, [whole]) = history(&env, ["one"]);
    let data = noise(0, MIB);
    ws.write("victim", &data);
    let damaged = ws.commit("to be damaged");
    assert_eq!(env.sbx("verify").json()["ok"], true);
    let (pack, offset) = find_in_store(&env, &data[500_000..][..16]);
    env.call("chmod").arg("u+w").arg(&pack).ok();
    write_at(&pack, offset, &[!read_at(&pack, offset, 1)[0]]);

    let report = env.sbx("verify").run().expect(exit::DAMAGED).text();
    assert_contains(&report, "victim");
    assert_contains(&report, &damaged[..8]);
    let cat = ws.sbx("cat HEAD:victim").run().expect(exit::DAMAGED);
    assert!(data.starts_with(&cat.stdout));
    ws.sbx("checkout HEAD --to ../out").fails(exit::DAMAGED);
    assert!(!env.has("out/victim"), "a partial file was left under its name");
    assert_eq!(ws.fresh(&whole).read("f"), "one");
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_full_disk_fails_the_commit_and_needs_no_repair() {
        let env = TestEnv::direct().with_store("disk/store");
        let disk = Mount::ext4(&env, "disk", 96);
        let env = env.serving_if_asked();
        let (ws, [first]) = history(&env, ["one"]);
        disk.sh("fallocate -l 56M ballast");
        ws.write("big", noise(0, 40 * MIB));

        assert_contains(&ws.sbx("commit").fails(exit::FAILED), "space");
        assert_eq!(ws.id_of("main"), first);
        disk.call("cp").args(["/dev/zero", "last-bytes"]).fails(1);
        assert_eq!(ws.sbx("cat main:f").ok(), "one");

        disk.sh("rm ballast last-bytes; sync -f .");
        ws.commit("fits");
        ws.fresh("main").snapshot().assert_eq(&ws.snapshot());
        env.sbx("verify").ok();
    }

    #[test]
    #[ignore = "needs root"]
    fn a_checkout_that_ran_out_of_space_can_be_run_again() {
        let env = TestEnv::new();
        let disk = Mount::ext4(&env, "disk", 32);
        let (ws, _) = history(&env, ["one"]);
        (0..8).for_each(|n| ws.write(format!("big{n}"), noise(n, 2 * MIB)));
        ws.commit("large");
        ws.sbx("checkout HEAD~1 --to ../disk/out").ok();
        disk.sh("fallocate -l 18M ballast");

        let out = disk.dir("out");
        assert_contains(&out.sbx("checkout main").fails(exit::FAILED), "space");
        disk.sh("rm ballast; sync -f .");
        out.sbx("checkout main").ok();
        out.snapshot().assert_eq(&ws.snapshot());
    }
}

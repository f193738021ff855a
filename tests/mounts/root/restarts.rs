//! What becomes of mounts when their server ends.

use std::fs;

use crate::common::*;
use crate::fixtures::*;

fn survives(end: fn(Server) -> Outcome) {
    let env = TestEnv::direct();
    let source = varied(&env);
    env.write("disk", noise(1, MIB));
    commit_vm(&env);
    let server = env.serve("");
    let (ws, vm) = (lazy_checkout(&env, "src", "ws"), lazy_checkout(&env, "vm", "guest"));
    env.sh("sbx mount main view --repo src; sbx mount all --repo src");
    ws.sh("echo unsaved > new; rm other");
    for (offset, bytes) in [(100, "committed"), (5000, "not even synced")] {
        vm.commit("so far");
        for disk in ["disk", "guest/disks/root"] {
            write_at(&env.join(disk), offset, bytes.as_bytes());
        }
    }
    let (before, mounts) = (ws.snapshot(), mounts_under(env.path()).len());

    end(server);
    env.sbx("repo list").ok();
    assert_eq!(mounts_under(env.path()).len(), mounts);
    ws.snapshot().assert_eq(&before);
    env.dir("view").snapshot().assert_eq(&source.snapshot());
    assert_eq!(env.read("all/branches/main/other"), "other\n");
    assert_same_bytes(&vm.join("disks/root"), &env.join("disk"));
    assert_commits_as_shown(&ws);
    assert_same_bytes(&copy_of(&vm, &vm.commit("kept")).join("disks/root"), &env.join("disk"));
    env.sh("for dir in view all ws guest; do sbx unmount $dir; done");
    assert_nothing_left(&env);
}

#[test]
#[ignore = "needs root"]
fn after_a_kill_the_next_command_mounts_everything_again() {
    survives(Server::kill);
}

#[test]
#[ignore = "needs root"]
fn a_stopped_server_unmounts_and_the_next_command_mounts_again() {
    survives(|server| {
        let store = server.socket().parent().unwrap().to_owned();
        let outcome = server.stop();
        assert_eq!(mounts_under(store.parent().unwrap()), Vec::<std::path::PathBuf>::new());
        outcome
    });
}

/// A thread that waits for its own process's reply cannot be killed, and keeps the store's lock.
#[test]
#[ignore = "needs root"]
fn a_server_killed_while_it_reads_its_own_mount_still_dies() {
    let env = TestEnv::direct();
    let source = env.workspace("src");
    source.write("large", noise(1, 32 * MIB));
    source.commit("large");
    for round in 0..3 {
        let server = env.serve("");
        source.sbx("mount main ../view").ok();
        let reading = env.sbx(&format!("commit --repo copy --branch b{round} --dir view")).spawn();
        let io = format!("/proc/{}/io", server.pid());
        wait_until("the commit to be under way", || {
            let text = fs::read_to_string(&io).unwrap();
            text.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() > 8 * MIB
        });
        server.kill();
        reading.kill();
    }
    env.sbx("verify").ok();
}

#[test]
#[ignore = "needs root"]
fn a_workspace_unmounted_by_hand_comes_back_when_it_is_used() {
    let env = TestEnv::new();
    varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    ws.write("new", "unsaved");
    umount(&env, "ws");
    assert_contains(&env.sbx("-C ws status").ok(), "new");
    assert_eq!(ws.read("new"), "unsaved");
}

#[test]
#[ignore = "needs root"]
fn a_server_started_for_a_mount_leaves_after_the_last_unmount() {
    let env = TestEnv::direct();
    let ws = varied(&env);
    let is_serving = || env.has("store/sbx.sock");
    ws.sbx("mount main ../view").ok();
    ws.write("other", "commands go on meanwhile");
    ws.commit("while mounted");
    assert!(is_serving());
    env.sbx("unmount view").ok();
    wait_until("the server to leave", || !is_serving());
}

#[test]
#[ignore = "needs root"]
fn a_kill_in_the_middle_of_a_fork_leaves_all_or_nothing() {
    let env = TestEnv::direct();
    varied(&env);
    env.write("disk", "disk");
    commit_vm(&env);
    for repo in ["src", "vm"] {
        let server = env.serve("");
        let fork = env.sbx(&format!("fork main --repo {repo} -n 200 --lazy --to forks")).spawn();
        wait_until("some forks to be mounted", || mounts_under(&env.join("forks")).len() > 3);
        server.kill();
        fork.kill();
        let made = env.sbx("mount -q").ok();
        assert!(matches!(made.lines().count(), 0 | 200), "{made}");
        made.lines().for_each(|dir| drop(env.sbx("unmount").arg(dir).ok()));
        assert_eq!(env.sh("ls forks"), "");
        assert_nothing_left(&env);
        wait_until("the server to leave", || !env.has("store/sbx.sock"));
    }
}

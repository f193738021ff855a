//! What becomes of mounts when their server or their holder ends.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::common::*;
use crate::fixtures::*;

/// One mount of each kind, with unsaved work.
struct Mounted {
    source: Workspace,
    ws: Workspace,
    vm: Workspace,
    before: Snapshot,
    env: TestEnv,
}

impl Mounted {
    fn start() -> (Self, Server) {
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
        (Self { before: ws.snapshot(), source, ws, vm, env }, server)
    }

    fn kill_holder(&self) {
        assert!(Server::end_process(Server::holder_of(self.env.store()).unwrap(), Signal::KILL));
    }

    fn assert_whole(&self) {
        let Self { source, ws, vm, before, env } = self;
        ws.snapshot().assert_eq(before);
        env.dir("view").snapshot().assert_eq(&source.snapshot());
        assert_eq!(env.read("all/branches/main/other"), "other\n");
        assert_same_bytes(&vm.join("disks/root"), &env.join("disk"));
        assert_commits_as_shown(ws);
        assert_same_bytes(&copy_of(vm, &vm.commit("kept")).join("disks/root"), &env.join("disk"));
        env.sh("for dir in view all ws guest; do sbx unmount $dir; test ! -e $dir; done");
        assert_nothing_left(env);
    }

    fn assert_next_command_mounts_again(&self, mounts: usize) {
        self.env.sbx("repo list").ok();
        assert_eq!(mounts_under(self.env.path()).len(), mounts);
        self.assert_whole();
    }
}

fn mount_table(env: &TestEnv) -> String {
    env.sh("grep -F \"$PWD/\" /proc/self/mountinfo")
}

fn open_files_go_on(end: fn(Server) -> Outcome) {
    let (mut all, server) = Mounted::start();
    let (env, ws) = (&all.env, &all.ws);
    let mut log = File::options().append(true).open(ws.join("new")).unwrap();
    let disk = File::options().write(true).open(env.join("guest/disks/root")).unwrap();
    let memory = File::open(env.join("guest/memory")).unwrap();
    let table = mount_table(env);

    end(server);
    for offset in [9000, 70_000] {
        log.write_all(b"more\n").unwrap();
        disk.write_all_at(b"meanwhile", offset).and_then(|()| disk.sync_all()).unwrap();
        write_at(&env.join("disk"), offset, b"meanwhile");
        let mut page = [0; 4096];
        memory.read_exact_at(&mut page, offset * 10).unwrap();
        assert!(page[..] == read_at(&env.join("memory"), offset * 10, 4096));
        all.vm.commit("by the next server");
    }
    assert_eq!(mount_table(env), table);
    assert_eq!(ws.read("new"), "unsaved\nmore\nmore\n");
    drop((log, disk, memory));
    all.before = all.ws.snapshot();
    all.assert_whole();
}

#[test]
#[ignore = "needs root"]
fn open_files_go_on_when_the_server_is_killed() {
    open_files_go_on(Server::kill);
}

#[test]
#[ignore = "needs root"]
fn open_files_go_on_when_the_server_is_stopped() {
    open_files_go_on(|server| server.stop().expect(0));
}

#[test]
#[ignore = "needs root"]
fn after_both_are_killed_the_next_command_mounts_everything_again() {
    let (all, server) = Mounted::start();
    let mounts = mounts_under(all.env.path()).len();
    server.kill();
    all.kill_holder();
    all.assert_next_command_mounts_again(mounts);
}

#[test]
#[ignore = "needs root"]
fn a_server_that_outlives_its_holder_mounts_everything_again() {
    let (all, _server) = Mounted::start();
    let mounts = mounts_under(all.env.path()).len();
    all.kill_holder();
    all.assert_next_command_mounts_again(mounts);
}

#[test]
#[ignore = "needs root"]
fn stopping_everything_unmounts_and_the_bare_directory_refuses_writes() {
    for has_server in [true, false] {
        let (all, server) = Mounted::start();
        let (env, mounts) = (&all.env, mounts_under(all.env.path()).len());
        let _server = if has_server { Ok(server) } else { Err(server.kill()) };
        assert_eq!(env.sbx("serve --stop --all").json()["stopped"], true);
        assert_eq!(mounts_under(env.path()), Vec::<std::path::PathBuf>::new());
        assert_eq!((Server::of(env.store()), Server::holder_of(env.store())), (None, None));
        fs::write(all.ws.join("hidden"), "by the next mount").unwrap_err();
        all.assert_next_command_mounts_again(mounts);
    }
}

#[test]
#[ignore = "needs root"]
fn what_got_under_a_workspace_all_the_same_is_not_hidden() {
    let env = TestEnv::direct();
    varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    env.sh("sbx serve --stop --all; chattr -i ws; echo result > ws/out");
    assert_contains(&ws.sbx("commit").fails(exit::REFUSED), "would hide");
    env.sh("mv ws/out .");
    assert!(is_clean(&ws));
}

#[test]
#[ignore = "needs root"]
fn a_collection_by_a_later_server_keeps_what_the_holder_reads() {
    let env = TestEnv::direct();
    let ws = env.workspace("ws");
    ws.commit("empty");
    for (seed, branch) in [(1, "one"), (2, "two")] {
        ws.write("data", noise(seed, MIB));
        ws.sh(&format!("sbx commit -b {branch}; sbx checkout main"));
    }
    ws.sh("sbx mount one ../view; sbx mount ../all");
    // Only these descriptors lead to the commits now.
    let files = ["view/data", "all/branches/two/data"].map(|it| File::open(env.join(it)).unwrap());
    ws.sh("sbx unmount ../view; sbx branch -d one; sbx branch -d two; sbx serve --stop");
    env.sbx("gc --now").ok();
    for (seed, file) in (1..).zip(files) {
        let mut bytes = vec![0; MIB as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert!(bytes == noise(seed, MIB));
    }
}

#[test]
#[ignore = "needs root"]
fn a_read_starts_the_program_that_has_replaced_the_server() {
    let env = TestEnv::direct();
    varied(&env);
    env.sh("cp -L home/bin/sbx installed; ./installed mount all --repo src
            printf '#!/bin/sh\\ntouch %s/upgraded; exec sbx \"$@\"' $PWD > new; chmod +x new
            mv new installed; sbx serve --stop");
    assert_eq!(env.read("all/branches/main/other"), "other\n");
    assert!(env.has("upgraded"));
}

/// A thread that waits for the holder cannot be killed, and keeps the store's lock. So the holder
/// must answer it with no server to ask.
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
        assert_same_bytes(&env.join("view/large"), &source.join("large"));
        env.sbx("serve --stop --all").ok();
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
fn the_server_and_the_holder_leave_after_the_last_unmount() {
    let env = TestEnv::direct();
    let ws = varied(&env);
    let is_serving = || env.has("store/sbx.sock");
    ws.sbx("mount main ../view").ok();
    ws.write("other", "commands go on meanwhile");
    ws.commit("while mounted");
    assert!(is_serving());
    env.sbx("unmount view").ok();
    wait_until("both to leave", || !is_serving() && !env.has("store/holder/requests.sock"));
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

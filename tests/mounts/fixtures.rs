//! Commits to mount, and what must hold of every lazy workspace.

use std::fs;

use crate::common::{Dir, MIB, TestEnv, Workspace, mounts_under, noise, write_at};

pub const TWIN: &str = include_str!("twin.py");

/// The workspace and repo `src`, committed with one of everything that a plain user can make.
pub fn varied(env: &TestEnv) -> Workspace {
    let ws = env.workspace("src");
    ws.sh("mkdir -p dir/deep empty many locked
           echo hello > dir/deep/file; echo other > other; : > nothing
           echo linked > first; ln first dir/second; ln -s dir/deep/file link; mkfifo pipe
           cp /bin/echo program; echo odd > $'odd\\n\\xff name'
           setfattr -n user.note -v kept other; setfattr -n user.top -v root .
           for n in $(seq 400); do echo $n > many/file-$n; done
           echo inside > locked/file; chmod 555 locked; chmod 4750 program
           touch -d '1960-01-02 03:04:05.678' nothing; touch large sparse");
    write_at(&ws.join("large"), 0, &noise(1, 5 * MIB + 123));
    write_at(&ws.join("sparse"), 64 * MIB, &noise(2, MIB));
    ws.commit("one of everything");
    ws
}

pub fn lazy_checkout(env: &TestEnv, repo: &str, name: &str) -> Workspace {
    env.sbx(&format!("checkout main --repo {repo} --lazy -b {name} --to {name}")).ok();
    env.existing_workspace(name)
}

/// The repo `vm`, with the file `disk` as its disk `root`.
pub fn commit_vm(env: &TestEnv) {
    env.write("memory", noise(3, MIB));
    env.write("vmstate", "devices");
    env.sbx("commit --repo vm --branch main --memory memory --vmstate vmstate --disk root=disk")
        .ok();
}

pub fn is_clean(ws: &Dir) -> bool {
    ws.sbx("status").json()["clean"] == true
}

/// A plain checkout of `rev`.
pub fn copy_of(ws: &Dir, rev: &str) -> Dir {
    let copy = ws.spare();
    ws.sbx(&format!("checkout {rev} --to")).arg(copy.path()).ok();
    copy
}

/// Commits, and compares the commit with what the mount shows.
#[track_caller]
pub fn assert_commits_as_shown(ws: &Workspace) -> String {
    let id = ws.commit("as shown");
    copy_of(ws, &id).snapshot().assert_eq(&ws.snapshot());
    assert!(is_clean(ws));
    id
}

#[track_caller]
pub fn assert_nothing_left(env: &TestEnv) {
    let mut mounts = mounts_under(env.path());
    // It serves VMs too, and stays for as long as the server does.
    mounts.retain(|mount| *mount != env.store().join("mounts/images"));
    assert!(mounts.is_empty(), "still mounted: {mounts:?}");
    assert_eq!(fs::read_dir(env.store().join("lazy")).map_or(0, Iterator::count), 0);
    assert_eq!(env.sbx("mount -q").ok(), "");
}

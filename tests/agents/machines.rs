//! A VM's parts never come from different commits.

use crate::common::{TestEnv, exit};
use crate::{listed, new_env};

/// Commits a VM whose memory, device state and disk start with the three letters of `state`.
fn commit(env: &TestEnv, branch: &str, state: &str, file: &str) {
    env.sh(&format!(
        "s={state}; echo ${{s:0:1}} > memory; echo ${{s:1:1}} > vmstate; echo ${{s:2:1}} > disk; truncate -s 64K memory disk
         rm -rf files; mkdir files; touch files/{file}
         sbx commit --repo vm --branch {branch} --memory memory --vmstate vmstate --disk root=disk --dir files \
             --machine '{{\"cpu\": \"{state}\"}}'"
    ));
}

fn state(env: &TestEnv) -> String {
    let letters = env.sh("for part in memory vmstate disks/root; do sbx cat --repo vm main:$part | tr -d '\\0\\n'; done");
    let record = env.sbx("show --repo vm main").json()["commit"]["machine"].to_string();
    assert!(record.contains(&letters), "{record} is not the record of {letters}");
    letters
}

fn forked(ours: &str, theirs: &str) -> TestEnv {
    let env = new_env();
    commit(&env, "main", "aaa", "base");
    env.sbx("branch side main --repo vm").ok();
    commit(&env, "main", ours, "ours");
    commit(&env, "side", theirs, "theirs");
    env
}

#[test]
fn a_machine_that_one_side_changed_comes_from_there() {
    for (ours, theirs) in [("aaa", "bbb"), ("bbb", "aaa")] {
        let env = forked(ours, theirs);
        env.sbx("merge side --repo vm").ok();
        assert_eq!(state(&env), "bbb");
        env.sh("sbx cat --repo vm main:files/ours; sbx cat --repo vm main:files/theirs");
    }
}

#[test]
fn changes_to_different_parts_are_still_a_conflict() {
    let env = forked("baa", "aac");
    env.sbx("checkout main --repo vm --to ws").ok();
    for place in ["--repo vm", "-C ws"] {
        let reply =
            env.sbx(&format!("merge side --json {place}")).run().expect(exit::REFUSED).json();
        assert_eq!(listed(&reply), ["memory machine"]);
        assert_eq!(env.sbx("status -q -C ws").ok(), "");
    }
    env.sbx("restore side disks/root -C ws").fails(exit::REFUSED);
    for (args, expected) in [
        ("--ours", "baa"),
        ("--theirs=disks/root", "aac"),
        ("--theirs -- disks", "aac"),
        ("-- files", "baa"),
    ] {
        env.sbx(&format!("-C ws merge side {args}")).ok();
        assert_eq!(
            (state(&env).as_str(), env.sbx("status -q -C ws").ok().as_str()),
            (expected, ""),
            "{args}"
        );
        env.sbx("undo -C ws").ok();
    }
    env.sbx("restore side memory vmstate disks --repo vm").ok();
    assert_eq!(state(&env), "aac");
}

#[test]
fn restore_brings_files_out_of_a_disk() {
    let env = new_env();
    env.sh("mkdir -p guest/etc; echo root > guest/etc/passwd; ln guest/etc/passwd guest/etc/same; echo top > guest/top
            PATH=$PATH:/sbin:/usr/sbin mke2fs -q -t ext4 -d guest disk 4M; truncate -s 64K memory; echo 0 > vmstate
            sbx commit --repo vm --memory memory --vmstate vmstate --disk root=disk");
    env.sbx("restore --repo vm main disks/root/etc disks/root/top disks/root/ --to out").ok();
    assert_eq!(
        env.sh("cd out; cat etc/passwd top root/top; stat -c %h etc/same"),
        "root\ntop\ntop\n2\n"
    );
    env.sbx("restore --repo vm main disks/root/none --to none").fails(exit::NOT_FOUND);

    let (ws, vm) = (env.workspace("ws"), env.sbx("show -q --repo vm main").line());
    ws.sh(&format!("sbx restore {vm} disks/root/etc/passwd; sbx commit; sbx verify"));
    assert_eq!(ws.sbx("cat HEAD:disks/root/etc/passwd").ok(), "root\n");
    env.sbx("checkout main --repo vm --to machine").ok();
    env.sbx("restore -C machine main disks/root/top").fails(exit::REFUSED);
}

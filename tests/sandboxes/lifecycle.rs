//! Suspending, waking, stopping, and outliving the server.

use rustix::process::Signal;

use crate::common::{Server, TestEnv, assert_contains, exit, wait_until};
use crate::{container, for_both_users, state};

for_both_users!(it_is_suspended_woken_and_stopped);

fn it_is_suspended_woken_and_stopped(env: &TestEnv) {
    let sandbox = container(env, "-w /work");
    sandbox.exec("--no-commit", "echo 1 >f").ok();
    env.sbx("sandbox suspend box").ok();
    assert_eq!(
        (state(&sandbox), sandbox.sbx("cat HEAD:/work/f").line()),
        ("suspended".into(), "1".into())
    );
    sandbox.exec("--no-commit", "echo 2 >f").ok();
    assert_eq!(state(&sandbox), "running");

    env.sbx("vm stop box").ok();
    assert_contains(&sandbox.exec("--no-commit", "true").fails(125), "sbx sandbox resume");
    let listed = &env.sbx("sandbox list").json()["vms"][0];
    assert_eq!([&listed["state"], &listed["network"]], ["stopped", "none"]);
    assert_contains(listed["image"].as_str().unwrap(), "image.tar");
    sandbox.sbx("sandbox resume").ok();
    assert_eq!(sandbox.exec("--no-commit", "cat f").line(), "2");

    sandbox.exec("--no-commit --detach", "sleep 1000").ok();
    let saved = env.sbx("workspace rm box --delete").json()["saved"].as_str().unwrap().to_owned();
    assert_eq!(env.sbx(&format!("cat --repo box {saved}:/work/f")).line(), "2");
    assert!(!env.has("box"));
    env.workspace("plain").sbx("sandbox suspend").fails(exit::USAGE);
}

#[test]
fn an_idle_one_is_suspended_unless_something_runs_in_it() {
    let env = TestEnv::new();
    let [busy, idle] = ["busy", "idle"].map(|name| env.sandbox(name, "--kind container --idle 1s"));
    busy.exec("--detach", "sleep 1000").ok();
    idle.exec("--no-commit", "echo 1 >/work/f").ok();
    for _ in 0..2 {
        wait_until("it to be suspended", || state(&idle) == "suspended");
        assert_eq!(idle.exec("", "cat /work/f").line(), "1");
    }
    busy.exec("", "ps | grep 'sleep 100[0]'").ok();
}

#[test]
fn it_outlives_its_server_and_starts_again_after_its_holder() {
    let env = TestEnv::direct();
    let sandbox = container(&env, "");
    sandbox.exec("--no-commit --detach", "echo 1 >/work/f; sleep 1000").ok();
    wait_until("it to write", || sandbox.has("work/f") && sandbox.read("work/f") == "1\n");
    assert!(Server::end_process(Server::of(env.store()).unwrap(), Signal::KILL));
    sandbox.exec("--no-commit", "ps | grep 'sleep 100[0]'").ok();

    assert!(Server::end_process(Server::holder_of(env.store()).unwrap(), Signal::KILL));
    // Its directory is a mount that has just lost its other end.
    wait_until("it to end", || !env.sbx("sandbox list").ok().contains("running"));
    let script = "cat /work/f /etc/group | head -2; ! ps | grep 'sleep 100[0]'";
    assert_eq!(env.sbx("-C box exec -q -- sh -ec").arg(script).ok(), "1\nroot:x:0:\n");
}

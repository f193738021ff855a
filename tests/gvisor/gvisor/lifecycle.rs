//! Suspending, stopping, limits, and outliving the server.

use rustix::process::Signal;

use crate::common::{Server, TestEnv, assert_contains, exit, mounts_under, wait_until};
use crate::{add, counting, inside, state};

/// Those on the host whose command line names the test's directory.
pub fn processes(env: &TestEnv, pattern: &str) -> Vec<String> {
    let pattern = format!("{pattern}.*{}", env.store().display());
    env.call("pgrep").args(["-f", &pattern]).run().text().lines().map(String::from).collect()
}

#[test]
#[ignore = "needs root and runsc"]
fn it_is_suspended_woken_stopped_and_removed() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    add(&sandbox, 1);
    assert!(!processes(&env, "runsc").is_empty());
    sandbox.sbx("sandbox suspend").ok();
    assert_eq!(state(&sandbox), "suspended");
    wait_until("its processes to end", || processes(&env, "(runsc|gateway)").is_empty());
    sandbox.write("work/f", "from the host");
    assert_eq!((add(&sandbox, 1), inside(&sandbox, "cat f")), (2, "from the host".into()));

    sandbox.sbx("sandbox stop").ok();
    assert_contains(&sandbox.exec("--no-commit", "true").fails(125), "sbx sandbox resume");
    sandbox.sbx("sandbox resume").ok();
    assert_eq!(add(&sandbox, 1), 3);

    let writer = std::fs::File::create(sandbox.join("work/open")).unwrap();
    env.sbx("workspace rm box --delete").fails(exit::REFUSED);
    drop(writer);
    let saved = env.sbx("workspace rm box --delete").json()["saved"].as_str().unwrap().to_owned();
    assert!(mounts_under(sandbox.path()).is_empty() && !env.has("box"));
    wait_until("its processes to end", || processes(&env, "(runsc|gateway)").is_empty());
    env.sbx(&format!("run {saved} --repo box --kind gvisor --to again")).ok();
    assert_eq!(add(&env.existing_workspace("again"), 0), 3);
}

#[test]
#[ignore = "needs root and runsc"]
fn an_idle_one_is_suspended_with_its_processes() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "--idle 1s");
    for sum in 1..=2 {
        wait_until("it to be suspended", || state(&sandbox) == "suspended");
        assert_eq!(add(&sandbox, 1), sum);
    }
    assert_eq!(inside(&sandbox, "sleep 3; echo silent, not idle"), "silent, not idle\n");
}

#[test]
#[ignore = "needs root and runsc"]
fn it_outlives_its_server_and_is_saved_when_all_stops() {
    let env = TestEnv::direct();
    let sandbox = counting(&env, "");
    add(&sandbox, 1);
    assert!(Server::end_process(Server::of(env.store()).unwrap(), Signal::KILL));
    assert_eq!(add(&sandbox, 1), 2);
    sandbox.commit("by the next server");
    add(&sandbox, 1);
    assert!(Server::end_process(Server::holder_of(env.store()).unwrap(), Signal::TERM));
    wait_until("its processes to end", || processes(&env, "runsc").is_empty());
    let script = "echo 0 >/dev/shm/ask; head -1 /dev/shm/say";
    assert_eq!(env.sbx("-C box exec -q -- sh -ec").arg(script).line(), "3");
}

#[test]
#[ignore = "needs root and runsc"]
fn its_cpus_and_memory_are_limited() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "--cpus 1 --mem 256M");
    sandbox.exec("", "dd if=/dev/zero of=/dev/null bs=32M count=1").ok();
    sandbox.sbx("rollback").ok();
    let [kernel] = &processes(&env, "runsc-sandbox")[..] else { panic!("not one sandbox") };
    assert_eq!(env.sh(&format!("taskset $(taskset -p {kernel} | sed 's/.* //') nproc")), "1\n");
    let outcome = sandbox.exec("--no-commit", "dd if=/dev/zero of=/dev/null bs=600M count=1").run();
    assert!(!outcome.status.success(), "{outcome}");
    sandbox.sbx("rollback").ok();
    assert_eq!(add(&sandbox, 1), 1);
}

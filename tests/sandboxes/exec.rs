//! `exec` and `shell` in a sandbox.

use rustix::process::Signal;

use crate::common::{MIB, TestEnv, assert_contains, noise, wait_until};
use crate::{container, for_both_users};

for_both_users!(a_step_runs_inside_and_is_committed, it_can_have_a_terminal);

fn a_step_runs_inside_and_is_committed(env: &TestEnv) {
    let sandbox = container(env, "");
    let outcome =
        sandbox.exec("", "echo out; echo err >&2; echo 1 >/work/f; exit 7").run().expect(7);
    assert_eq!((outcome.text().as_str(), outcome.stderr.as_str()), ("out\n", "err\n"));
    assert_eq!(sandbox.sbx("cat HEAD:/work/f").line(), "1");
    assert_eq!(sandbox.sbx("log -q --where exit_code=7").line(), sandbox.sbx("show -q").line());
    sandbox.exec("--no-commit", "echo 2 >/work/f").ok();
    assert_eq!(sandbox.sbx("cat HEAD:/work/f").line(), "1");
    sandbox.exec("--rollback-on-failure", "rm -r /work; false").fails(1);
    assert_eq!(sandbox.exec("", "cat /work/f").line(), "2");

    assert_contains(&sandbox.sbx("exec -- absent").fails(127), "absent");
    sandbox.sbx("exec -- /etc/passwd").fails(126);
    sandbox.exec("", "kill -SEGV $$").fails(139);
    assert_eq!(sandbox.dir("work").sbx("exec -q -- pwd").line(), "/work");
}

fn it_can_have_a_terminal(env: &TestEnv) {
    let sandbox = container(env, "");
    sandbox.exec("", "test -t 1").fails(1);
    assert_eq!(sandbox.exec("-t", "test -t 0; stty size >&2").ok(), "24 80\r\n");
    assert_contains(&sandbox.exec("-it", "read a; echo got $a").stdin("key\n").ok(), "got key");
    assert_eq!(
        sandbox.sbx("shell -q").stdin("echo 3 >/work/f; echo hi; exit 4").run().expect(4).text(),
        "hi\n"
    );
    assert_eq!(sandbox.sbx("cat HEAD:/work/f").line(), "3");
}

#[test]
fn streams_go_on_across_commits_and_servers() {
    let env = TestEnv::direct();
    let (sandbox, data) = (container(&env, ""), noise(1, 6 * MIB));
    assert_eq!(sandbox.exec("", "cat").stdin("unasked").ok(), "");
    assert_contains(
        &sandbox.call("sh").args(["-c", "sbx exec -i -- cat </"]).fails(125),
        "cannot read the input",
    );
    let script = "touch /work/on; dd bs=65536 count=20 2>/dev/null; until test -e /work/go; do sleep 0.05; done; cat";
    let running = sandbox.exec("-i", script).stdin(&data).spawn();
    wait_until("it to start", || sandbox.has("work/on"));
    sandbox.commit("meanwhile");
    env.sbx("serve --stop").ok();
    sandbox.exec("", "touch /work/go").ok();
    assert!(running.wait().expect(0).stdout == data);
}

#[test]
fn signals_and_timeouts_reach_it() {
    let env = TestEnv::new();
    let sandbox = container(&env, "");
    let script = "trap 'echo caught >/work/f; exit 9' TERM; touch /work/on; sleep 1000 & wait";
    let mut running = sandbox.exec("", script).spawn();
    wait_until("it to start", || sandbox.has("work/on"));
    running.signal(Signal::TERM);
    running.wait().expect(9);
    assert_eq!(sandbox.sbx("cat HEAD:/work/f").line(), "caught");

    sandbox.exec("--timeout 1s", "sleep 1001 & sleep 1001").fails(124);
    sandbox.exec("", "! ps | grep 'sleep 100[1]'").ok();
    env.sh("cd box; { sbx exec -q -- yes || echo $? >../code; } | head -1");
    assert_eq!(env.read("code"), "141\n");
}

#[test]
fn a_detached_command_runs_on() {
    let env = TestEnv::new();
    let sandbox = container(&env, "");
    let id = sandbox
        .exec("--detach", "echo one; until test -e /work/go; do sleep 0.05; done; echo two")
        .line();
    wait_until("its output", || env.sbx(&format!("-C box sandbox logs {id}")).ok() == "one\n");
    sandbox.exec("", "touch /work/go").ok();
    assert_eq!(sandbox.sbx(&format!("sandbox logs --follow {id}")).ok(), "one\ntwo\n");
}

#[test]
fn what_needs_a_sandbox_never_runs_on_the_host() {
    let env = TestEnv::new();
    let workspace = env.workspace("ws");
    for options in ["--detach", "--timeout 1h", "--user app", "-e A=1", "-w /"] {
        assert_contains(
            &workspace.exec(options, "touch ran").fails(125),
            "not the workspace of a sandbox",
        );
    }
    workspace.sbx("shell").stdin("touch ran").fails(125);
    assert!(!workspace.has("ran"));
}

#[test]
fn a_rollback_on_failure_spares_the_steps_beside_it() {
    let env = TestEnv::new();
    let workspace = env.workspace("ws");
    workspace.sh("echo 1 >f; sbx commit");
    let other = workspace
        .exec("", "touch ../on; until test -e ../go; do sleep 0.02; done; touch slow")
        .spawn();
    wait_until("the first step", || env.has("on"));
    let script = "sbx exec --rollback-on-failure -- sh -c 'echo 2 >f; exit 1' 2>../said";
    let failing = workspace.call("sh").args(["-c", script]).spawn();
    wait_until("the second to wait", || env.has("said") && env.read("said").contains("waiting"));
    env.write("go", "");
    other.wait().expect(0);
    failing.wait().expect(1);
    assert_eq!((workspace.read("f").as_str(), workspace.has("slow")), ("1\n", true));
    workspace.sbx("cat main:slow").ok();

    workspace.exec("--rollback-on-failure", "sbx exec -- touch inner").ok();
    workspace.sbx("cat main:inner").ok();
}

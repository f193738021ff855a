//! `sbx exec`.

use rustix::process::Signal;

use crate::common::{assert_contains, exit, wait_until};
use crate::{id_of, new_env};

const OWN_FAILURE: i32 = 125;

#[test]
fn streams_and_the_exit_code_pass_through_and_the_step_is_recorded() {
    let env = new_env();
    let ws = env.workspace("ws");
    let script = "cat | tee in; echo err >&2; sleep 0.05; exit 7";
    let outcome = env
        .sbx("-C ws exec -q --meta turn=1 -- sh -c")
        .arg(script)
        .stdin(b"a\0\xff")
        .run()
        .expect(7);
    assert_eq!((&outcome.stdout[..], outcome.stderr.as_str()), (&b"a\0\xff"[..], "err\n"));
    let log = ws.sbx("log --where exit_code=7 --where turn=1").json();
    let metadata = &log["commits"][0]["metadata"];
    assert_eq!(metadata["command"], format!("sh -c '{script}'"));
    assert!(metadata["duration_ms"].as_str().unwrap().parse::<u64>().unwrap() >= 50);
    assert_eq!(ws.sbx("cat HEAD:in").bytes(), b"a\0\xff");
    assert_eq!(ws.sbx("log -q").ok().lines().count(), 1);
}

#[test]
fn the_command_gets_the_signal_state_limits_and_descriptors_of_a_plain_one() {
    let env = new_env();
    let script = "ulimit -Sn 512; probe='ulimit -Sn; grep SigBlk /proc/self/status; yes 2>&3 | head -1; ls /proc/self/fd'
                  echo \"exec 3>&1; $probe\" > probe; chmod +x probe
                  sh probe > ../plain; sbx exec -- ./probe > ../wrapped; diff ../plain ../wrapped";
    env.workspace("ws").sh(script);
}

#[test]
fn a_failed_step_is_rolled_back_to_the_unsaved_work_before_it() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh("echo 0 > a; sbx commit; echo unsaved > a");
    let before = ws.snapshot();
    let stderr =
        ws.sbx("exec --rollback-on-failure -- sh -c").arg("rm a; touch junk; exit 2").fails(2);
    ws.snapshot().assert_eq(&before);
    ws.sbx("undo").ok();
    assert!(ws.has("junk") && !ws.has("a"));
    assert_contains(&stderr, &id_of(&ws, "HEAD")[..12]);
    ws.sbx("exec --rollback-on-failure -- touch kept").ok();
    assert_eq!(ws.sbx("diff HEAD~1 HEAD --name-status").ok(), "A\tkept\n");

    let empty = env.workspace("empty");
    empty.sbx("exec --rollback-on-failure -- sh -c").arg("touch junk; false").fails(1);
    assert!(!empty.has("junk"));
}

#[test]
fn signals_reach_the_command_and_its_work_is_still_committed() {
    let env = new_env();
    let ws = env.workspace("ws");
    for (trap, signal, code) in [("trap 'exit 9' INT", Signal::INT, 9), (":", Signal::TERM, 143)] {
        let name = format!("started-{code}");
        let script = format!("{trap}; touch {name}; while sleep 0.02; do :; done");
        let mut running = ws
            .call("env")
            .args(["--default-signal", "sbx", "exec", "--", "sh", "-c", &script])
            .spawn();
        wait_until("the command runs", || ws.has(&name));
        // The store is free meanwhile.
        ws.sbx("status").ok();
        running.signal(signal);
        running.wait().expect(code);
        assert_eq!(ws.sbx("show").json()["commit"]["metadata"]["exit_code"], code.to_string());
        ws.sbx(&format!("cat HEAD:{name}")).ok();
    }
}

#[test]
fn what_would_stop_the_commit_stops_the_command() {
    let env = new_env();
    env.sbx("exec -- touch ran").fails(OWN_FAILURE);
    let ws = env.workspace("ws");
    ws.sh("touch plain; sbx commit; sbx tag v1");
    ws.sbx("exec").fails(exit::USAGE);
    ws.sbx("exec -- no-such-program").fails(127);
    ws.sbx("exec -- ./plain").fails(126);
    ws.sbx("checkout v1").ok();
    assert_contains(&ws.sbx("exec -- touch ran").fails(OWN_FAILURE), "no branch");
    assert!(!env.has("ran") && !ws.has("ran"));
}

//! Checkpoints and restores that fail, and processes that die.

use std::os::unix::fs::PermissionsExt;

use rustix::process::{Pid, Signal};

use super::lifecycle::processes;
use crate::common::{Server, TestEnv, assert_contains, exit, tool, wait_until};
use crate::{add, counting, inside, state};

/// Puts a `runsc` first on the path, which runs `script` and then the real one.
fn stand_in(env: &TestEnv, script: &str) {
    let text = format!(
        "#!/bin/bash\nscratch={:?}\n{script}\nexec {:?} \"$@\"\n",
        env.path(),
        tool("runsc")
    );
    env.write("home/bin/next", text);
    std::fs::set_permissions(env.join("home/bin/next"), PermissionsExt::from_mode(0o755)).unwrap();
    env.sh("mv home/bin/next home/bin/runsc");
}

fn kill(env: &TestEnv, pattern: &str) {
    let [pid] = &processes(env, pattern)[..] else { panic!("not one {pattern}") };
    assert!(Server::end_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL));
}

#[test]
#[ignore = "needs root and runsc"]
fn a_failed_checkpoint_leaves_it_running() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    let hold = |file: &str| {
        let script =
            format!("f={file}; touch $f; exec 3<$f; rm $f; sleep 1000 >/dev/null 2>&1 & echo $!");
        inside(&sandbox, &script)
    };
    hold("$(mktemp)");
    sandbox.commit("a temporary file is no obstacle");
    let holder = hold("/work/gone");
    add(&sandbox, 1);
    for command in ["commit", "rollback", "sandbox suspend"] {
        assert_contains(&sandbox.sbx(command).fails(exit::REFUSED), "\"/work/gone\"");
        assert_eq!(add(&sandbox, 0), 1);
    }
    sandbox.exec("", &format!("kill {holder}")).ok();
    sandbox.sbx("rollback").ok();
    assert_eq!(add(&sandbox, 0), 1);
}

#[test]
#[ignore = "needs root and runsc"]
fn a_failed_restore_goes_back_to_what_ran() {
    let env = TestEnv::new();
    stand_in(
        &env,
        r#"[[ " $* " == *" restore "* ]] && rm $scratch/fail 2>/dev/null && echo no luck >&2 && exit 1"#,
    );
    let sandbox = counting(&env, "");
    add(&sandbox, 4);
    inside(&sandbox, "echo unsaved >f");
    for command in ["rollback", "fork --to ../try"] {
        env.write("fail", "");
        assert_contains(&sandbox.sbx(command).fails(exit::FAILED), "no luck");
        assert_eq!((add(&sandbox, 0), inside(&sandbox, "cat f")), (4, "unsaved\n".into()));
    }
    assert_eq!(sandbox.sbx("branch -q").line(), "main");
    sandbox.commit("nothing is left half done");
}

#[test]
#[ignore = "needs root and runsc"]
fn another_runsc_is_refused_and_the_files_can_be_started() {
    let env = TestEnv::new();
    let claim = |version: &str| {
        stand_in(&env, &format!("[[ $1 == --version ]] && echo runsc version {version} && exit"))
    };
    claim("0.0~20221219.0");
    let refusal = env.sbx("run --kind gvisor --to box").arg(env.image()).fails(exit::FAILED);
    assert_contains(&refusal, "too old: its version is 0.0~20221219.0");

    claim("release-20250101.0");
    let sandbox = counting(&env, "");
    sandbox.exec("", "echo 1 >f").ok();
    claim("release-20260101.0");
    for command in ["rollback", "fork --to ../try", "run HEAD --kind gvisor --to ../new"] {
        let refusal = sandbox.sbx(command).fails(exit::REFUSED);
        ["20250101", "20260101", "--from-files"]
            .iter()
            .for_each(|part| assert_contains(&refusal, part));
    }
    assert_eq!(add(&sandbox, 1), 1);
    sandbox.sbx("run HEAD --kind gvisor --from-files --to ../new").ok();
    assert_eq!(inside(&env.existing_workspace("new"), "cat f"), "1\n");
}

#[test]
#[ignore = "needs root and runsc"]
fn a_crash_loses_no_file() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    add(&sandbox, 1);
    sandbox.exec("", "echo committed >f").ok();
    kill(&env, "gateway");
    assert_eq!(add(&sandbox, 1), 2);

    inside(&sandbox, "echo later >f");
    kill(&env, "runsc-sandbox");
    assert_eq!(state(&sandbox), "crashed");
    let warning = sandbox.sbx("sandbox resume").run().expect(0).stderr;
    assert_eq!((add(&sandbox, 0), inside(&sandbox, "cat f")), (1, "committed\n".into()));
    let saved = warning.split_once("saved as ").unwrap().1.split_whitespace().next().unwrap();
    assert_eq!(sandbox.sbx(&format!("cat {saved}:/work/f")).line(), "later");
}

#[test]
#[ignore = "needs root and runsc"]
fn a_server_that_is_killed_in_a_pause_does_not_leave_it_paused() {
    let env = TestEnv::direct();
    stand_in(&env, r#"[[ " $* " == *" checkpoint "* && -e $scratch/hang ]] && exec sleep 1000"#);
    let sandbox = counting(&env, "");
    add(&sandbox, 1);
    env.write("hang", "");
    let commit = sandbox.sbx("commit").spawn();
    let ask = "cd store/sandboxes/*/ && runsc --root /proc/self/cwd/state state sandbox";
    wait_until("the pause", || env.sh(ask).contains("paused"));
    env.sh("rm hang");
    commit.kill();
    assert!(Server::end_process(Server::of(env.store()).unwrap(), Signal::KILL));
    assert_eq!(add(&sandbox, 1), 2);
    sandbox.commit("afterwards");
}

#[test]
#[ignore = "needs root and runsc"]
fn a_stopped_one_keeps_its_memory_and_the_hosts_edits_through_gc_and_a_failed_start() {
    let env = TestEnv::new();
    stand_in(&env, r#"[[ " $* " == *" restore "* ]] && rm $scratch/fail 2>/dev/null && exit 1"#);
    let sandbox = counting(&env, "");
    add(&sandbox, 4);
    sandbox.sh("sbx sandbox stop; echo edited >work/f; sbx gc --now");
    env.write("fail", "");
    sandbox.sbx("sandbox resume").fails(exit::FAILED);
    sandbox.sbx("sandbox resume").ok();
    assert_eq!((add(&sandbox, 0), inside(&sandbox, "cat f")), (4, "edited\n".into()));

    sandbox.sbx("sandbox stop --discard").ok();
    assert_contains(&sandbox.sbx("sandbox resume").run().expect(0).stderr, "saved as");
    assert_eq!((add(&sandbox, 0), inside(&sandbox, "ls")), (0, String::new()));
}

#[test]
#[ignore = "needs root and runsc"]
fn a_restore_does_not_overwrite_what_was_written_after_its_safety_commit() {
    let env = TestEnv::new();
    let write_late = format!(r#"{:?} "$@"; echo late >$scratch/box/work/f; exit"#, tool("runsc"));
    stand_in(
        &env,
        &format!(r#"if [[ " $* " == *" resume "* && -e $scratch/write ]]; then {write_late}; fi"#),
    );
    let sandbox = counting(&env, "");
    sandbox.exec("", "echo stored >f").ok();
    inside(&sandbox, "echo unsaved >f");
    env.write("write", "");
    assert_contains(&sandbox.sbx("restore HEAD /work/f").fails(exit::REFUSED), "work/f");
    assert_eq!(inside(&sandbox, "cat f"), "late\n");
}

//! `bisect`.

use rustix::process::Signal;

use crate::common::{Call, Dir, TestEnv, Workspace, assert_contains, exit, wait_until};

/// Commits in which the file `sub/n` counts from 0.
fn history(env: &TestEnv, count: usize) -> (Workspace, Vec<String>) {
    let ws = env.workspace("ws");
    let step = |number: usize| {
        ws.write("sub/n", number.to_string());
        ws.commit(&format!("step {number}"))
    };
    let ids = (0..count).map(step).collect();
    (ws, ids)
}

fn bisect(env: &TestEnv, dir: &Dir, args: &str, script: &str) -> Call {
    let call = dir.sbx(&format!("bisect {args} -- sh -c")).arg(script);
    call.env("TMPDIR", env.mkdir("scratch").path()).env("OUT", env.path())
}

#[track_caller]
fn assert_tidy(env: &TestEnv) {
    assert_eq!(env.sh("ls -A scratch"), "");
    assert_eq!(env.sbx("workspace list -q").ok().lines().count(), 1);
}

#[test]
fn it_finds_the_commit_in_few_runs_and_touches_nothing() {
    let env = TestEnv::new();
    let (ws, ids) = history(&env, 17);
    ws.write("unsaved", "work");
    let before = ws.snapshot();
    for broken in [1, 11, 16] {
        env.write("runs", "");
        let script = format!(
            "echo noise; echo $SBX_COMMIT >> $OUT/runs; test -e litter && exit 125
             touch litter; sbx status -q >&2; test $(cat n) -lt {broken}"
        );
        assert_eq!(bisect(&env, &ws.dir("sub"), "-q HEAD~16 main", &script).line(), ids[broken]);
        assert_eq!(env.read("runs").lines().count(), 2 + 4);
        assert!(env.read("runs").starts_with(&ids[0]));
    }
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sbx("log -q -n 1 main").line(), ids[16]);
    assert_tidy(&env);
}

#[test]
fn commits_that_cannot_be_tested_are_worked_around() {
    let env = TestEnv::new();
    let (ws, ids) = history(&env, 9);
    let script = |skip| format!("n=$(cat sub/n); test $n = {skip} && exit 125; test $n -lt 6");
    let found = bisect(&env, &ws, "--json HEAD~8 HEAD", &script(4)).run().expect(0).json();
    assert_eq!(found["first_bad"]["id"], ids[6]);
    let unsure = bisect(&env, &ws, "HEAD~8 HEAD", &script(5)).run().expect(exit::FAILED);
    assert_contains(&unsure.text(), &format!("  {}\n  {}\n", ids[5], ids[6]));
}

#[test]
fn ends_that_are_not_what_they_claim_are_refused() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, 3);
    let fails = |range, script, code| bisect(&env, &ws, range, script).fails(code);
    assert_contains(&fails("HEAD~2 HEAD", "true", exit::REFUSED), "succeeds at the bad");
    assert_contains(&fails("HEAD~2 HEAD", "mispelt", exit::REFUSED), "fails at the good");
    assert_contains(&fails("HEAD HEAD~2", "true", exit::USAGE), "comes before");
    fails("absent HEAD", "true", exit::NOT_FOUND);
    assert_contains(&ws.sbx("bisect HEAD~2 HEAD -- ./absent").fails(exit::FAILED), "cannot run");
    assert_tidy(&env);
}

#[test]
fn an_interruption_removes_the_scratch_workspace() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, 3);
    let mut running = bisect(&env, &ws, "HEAD~2 HEAD", "touch $OUT/started; sleep 600").spawn();
    wait_until("the command to start", || env.has("started"));
    running.signal(Signal::TERM);
    running.wait().expect(143);
    assert_tidy(&env);
}

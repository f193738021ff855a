//! From events to commits.

use std::fs::File;
use std::thread;

use serde_json::json;

use super::{Claude, head, offline, send};
use crate::common::{MIB, assert_contains, assert_lacks, exit, noise, wait_until};

#[test]
#[ignore = "needs root"]
fn each_call_that_changed_something_is_a_commit_with_its_story() {
    let (env, dir) = offline();
    let claude = Claude::install(&env, &dir);
    claude.prompt("fix the adder");
    let first = claude.bash("a", "echo 1 >calc.py");
    assert_eq!(claude.bash("b", "cat calc.py"), first);
    claude.bash("c", "echo 2 >calc.py; echo 1 failed; exit 3");
    let expected = json!({
        "agent": "claude", "call": "c", "command": "echo 2 >calc.py; echo 1 failed; exit 3",
        "conversation": Claude::ID, "exit_code": "3", "failed": "true",
        "input": r#"{"command":"echo 2 >calc.py; echo 1 failed; exit 3"}"#,
        "prompt": "fix the adder", "tool": "Bash", "turn": "1",
    });
    assert_eq!(head(&dir)["metadata"], expected);
    assert_eq!(dir.sbx("show --output").ok(), "Exit code 3\n1 failed\n");
    claude.event("Stop", json!({}));

    dir.write("mine", "");
    // Installed for the user too, it runs twice.
    (0..2).for_each(|_| claude.event("UserPromptSubmit", json!({"prompt": "go on"})));
    assert_eq!(head(&dir)["message"], "Edits by the user between turns");
    claude.bash("d", "touch theirs");
    assert_contains(&dir.sbx("timeline").ok(), "turn 2  touch theirs  theirs");
    assert_eq!(dir.sbx("log -q").ok().lines().count(), 5);
    assert_eq!(dir.sbx("log -q --where").arg("command=echo 1 >calc.py").line(), first);
    assert_eq!(dir.sbx("timeline -q --grep ADDER").ok().lines().count(), 2);
}

#[test]
#[ignore = "needs root"]
fn calls_at_once_lose_nothing() {
    let (env, dir) = offline();
    let claude = &Claude::install(&env, &dir);
    thread::scope(|threads| {
        for call in 0..8 {
            threads.spawn(move || claude.bash(&call.to_string(), &format!("echo {call} >f{call}")));
        }
    });
    let status = dir.sbx("status").json();
    assert_eq!((&status["clean"], &status["hook_failure"]), (&json!(true), &json!("")));
    dir.sbx("verify").ok();
}

#[test]
#[ignore = "needs root"]
fn a_failure_shows_in_status_and_never_to_the_agent() {
    let (env, dir) = offline();
    let claude = Claude::install(&env, &dir);
    for event in ["", "[]", "{}", "\u{0}", &"[".repeat(100_000)] {
        send(&dir, "claude", event);
        assert_contains(&dir.sbx("status").ok(), "checkpoints are failing: invalid event");
        claude.bash("a", "true");
        assert_lacks(&dir.sbx("status").ok(), "failing");
    }
    for words in ["hook run", "hook run other", "hook run claude --unknown"] {
        dir.sbx(words).fails(exit::FAILED);
    }
    dir.sh("sbx checkout $(sbx show -q)");
    claude.bash("b", "touch f");
    assert_contains(&dir.sbx("status").ok(), "failing: the workspace follows no branch");
    dir.sbx("checkout main --save").ok();

    dir.write("f", "");
    let event =
        json!({"hook_event_name": "PostToolUse", "tool_response": "x".repeat(9 << 20) + "END"});
    send(&dir, "claude", event.to_string().replace("END", r"\ud83d"));
    let output = dir.sbx("show --output").ok();
    assert!(output.len() < 200_000 && output.ends_with("x\u{fffd}"));
}

#[test]
#[ignore = "needs root"]
fn a_busy_store_delays_the_commit_and_not_the_agent() {
    let (env, dir) = offline();
    let env = env.with_store("busy");
    let dir = env.dir(dir.path());
    dir.sh("sbx hook install claude; touch f");
    let lock = File::open(env.store()).unwrap();
    lock.lock().unwrap();
    send(
        &dir,
        "claude",
        json!({"hook_event_name": "PostToolUse", "tool_name": "Late"}).to_string(),
    );
    drop(lock);
    wait_until("the late commit", || head(&dir)["message"] == "Late");
    wait_until("status to be well", || dir.sbx("status").json()["hook_failure"] == "");
}

#[test]
#[ignore = "needs root"]
fn a_transcript_costs_what_it_grew_by() {
    let (env, dir) = offline();
    let claude = Claude::install(&env, &dir);
    let text: String = noise(0, MIB).iter().map(|byte| format!("{byte:02x}")).collect();
    claude.record("user", json!({"type": "text", "text": text}));
    let added = |call: usize| {
        claude.bash(&call.to_string(), &format!("echo {call} >f"));
        dir.sbx("show").json()["stats"]["new_bytes"].as_u64().unwrap()
    };
    assert!(added(0) > 2 * MIB);
    assert!((1..10).map(added).all(|bytes| bytes < 4096));
    assert_eq!(dir.sbx("ls -q").ok().lines().count(), 3);
}

#[test]
#[ignore = "needs root"]
fn no_login_is_stored() {
    let (_env, dir) = offline();
    dir.write("agent/auth.json", "made-up key");
    dir.sh("ln -s auth.json agent/link.jsonl");
    let sbx = |words: &str| dir.sbx(words).env("CODEX_HOME", dir.join("agent"));
    sbx("hook install codex").ok();
    for name in ["auth.json", "link.jsonl"] {
        dir.write(name, "");
        let path = dir.join("agent").join(name);
        let event = json!({"hook_event_name": "PostToolUse", "transcript_path": path});
        sbx("hook run codex").stdin(event.to_string()).ok();
        assert_contains(&sbx("rewind").ok(), "no transcript");
    }
    assert_eq!(dir.sbx("log -q -- agent/auth.json").ok(), "");
    assert_eq!(dir.read("agent/auth.json"), "made-up key");
}

#[test]
#[ignore = "needs root"]
fn nor_is_one_in_a_home_that_is_the_workspace() {
    let (_env, dir) = offline();
    dir.write(".claude.json", "made-up key");
    dir.write(".config/cursor/auth.json", "made-up key");
    dir.sbx("hook install claude").env("HOME", dir.path()).ok();
    assert_ne!(dir.sbx("log -q -- README").ok(), "");
    assert_eq!(dir.sbx("log -q -- .claude.json .config/cursor").ok(), "");
}

#[test]
#[ignore = "needs root"]
fn purge_removes_prompts_commands_output_and_transcripts() {
    let (env, dir) = offline();
    let claude = Claude::install(&env, &dir);
    let secret = String::from_iter(noise(1, 600).iter().map(|it| char::from(b'A' + it % 26)));
    claude.prompt(&secret);
    let step = claude.bash("a", &format!("touch a; echo {secret}"));
    claude.bash("b", "touch b");
    dir.sbx("exec -- echo unrelated").ok();
    let all = "log --json; sbx timeline --json; sbx op log --json";
    assert_contains(&dir.sh(&format!("sbx {all}")), &secret);
    assert_eq!(dir.sbx(&format!("purge --steps --rev {step} --dry-run")).json()["commit_count"], 2);

    let reply = dir.sbx(&format!("purge --steps --rev {step} --yes")).json();
    assert_lacks(&reply["out_of_reach"].to_string(), "stay in the store");
    assert_lacks(
        &dir.sh(&format!("sbx {all}; find ../store -type f -exec cat {{}} +")),
        &secret[..40],
    );
    dir.sbx(&format!("show {step} --output")).fails(exit::NOT_FOUND);
    assert_eq!(dir.sbx("show --output").ok(), "unrelated\n");
    assert_contains(&dir.sbx(&format!("show {step}")).ok(), "A\ta");
    assert_contains(&dir.sbx(&format!("rewind {step}")).ok(), "Only the files");
    dir.sbx("verify").ok();
}

//! New conversations from Claude Code's transcripts.

use serde_json::Value;

use super::{Claude, offline};
use crate::common::{Dir, assert_contains, assert_lacks};

/// The reply, and the new transcript.
fn rewind(dir: &Dir, words: &str) -> (Value, String) {
    let reply = dir.sbx(&format!("rewind {words}")).json();
    let transcript = dir.read(reply["transcript"].as_str().unwrap());
    (reply, transcript)
}

#[test]
#[ignore = "needs root"]
fn a_conversation_ends_at_the_steps_result_wherever_that_is_found() {
    let (env, dir) = offline();
    let claude = Claude::install(&env, &dir);
    claude.prompt("count");
    let steps = ["one", "two", "three"].map(|it| claude.bash(it, &format!("echo {it} | tee n")));
    let old = claude.home.read(Claude::TRANSCRIPT);
    let (reply, new) = rewind(&dir, &steps[1]);
    let id = reply["conversation"].as_str().unwrap();
    let expected = String::from_iter(old.split_inclusive('\n').take(5));
    assert_eq!((new, dir.read("n")), (expected.replace(Claude::ID, id), "two\n".into()));
    assert_eq!(reply["resume"], format!("cd {} && claude --resume {id}", dir.path().display()));
    assert_eq!(claude.home.read(Claude::TRANSCRIPT), old);
    dir.sh("sbx undo; sbx export --format bundle -o ../all.bundle; rm -r ../home/.claude");

    // In another store there are only the commits.
    let env = env.with_store("other");
    env.sh("sbx import all.bundle --repo r; sbx checkout main --repo r --to copy; sbx gc --now; sbx verify");
    let copy = env.dir("copy");
    let (reply, new) = rewind(&copy, &format!("{} --fork ../fork", steps[1]));
    let moved = expected.replace(dir.path().to_str().unwrap(), env.join("fork").to_str().unwrap());
    assert_eq!(new, moved.replace(Claude::ID, reply["conversation"].as_str().unwrap()));
    assert_eq!((copy.read("n"), env.read("fork/n")), ("three\n".into(), "two\n".into()));
    assert_contains(reply["transcript"].as_str().unwrap(), "-fork/");
    let last = rewind(&copy, "").1.lines().last().unwrap().to_owned();
    assert_contains(&last, r#""tool_use_id":"three","content":"three\n""#);
}

#[test]
#[ignore = "needs root"]
fn a_persons_edits_go_back_with_the_turns_before_them() {
    let (env, dir) = offline();
    let claude = Claude::install(&env, &dir);
    claude.prompt("first");
    claude.bash("a", "touch a");
    dir.write("mine", "");
    claude.prompt("second");
    claude.bash("b", "touch b");
    let (_, transcript) = rewind(&dir, "HEAD~1");
    assert_contains(&transcript, "tool_result");
    assert_lacks(&transcript, "second");
    assert!(dir.has("mine") && !dir.has("b"));
    assert_contains(&dir.sbx("rewind HEAD~2").ok(), "Only the files were rewound");
    assert!(!dir.has("a"));
}

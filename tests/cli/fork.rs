//! `fork` by copying.

use crate::ask::{Ask, history};
use crate::common::{TestEnv, assert_contains, exit};

#[test]
fn forks_include_unsaved_work_and_then_diverge() {
    let env = TestEnv::new();
    let (ws, [id]) = history(&env, ["one"]);
    ws.write("notes", "unsaved");
    let source = ws.snapshot();
    ws.sbx("fork -n 3 --to ../try").ok();
    assert_eq!(ws.sbx("branch -q").ok(), "main\ntry/1\ntry/2\ntry/3\n");

    for name in ["try/1", "try/2", "try/3"] {
        let fork = env.existing_workspace(name);
        fork.snapshot().assert_eq(&source);
        assert!(fork.is_clean());
        fork.write("f", name);
        assert_eq!(fork.commit(name), ws.id_of(name));
    }
    assert_eq!(ws.sbx("cat try/1:f").ok(), "try/1");
    ws.snapshot().assert_eq(&source);
    assert_eq!(ws.id_of("main"), id);
}

#[test]
fn a_revision_and_a_prefix_can_be_given_from_anywhere() {
    let env = TestEnv::new();
    let (_, [one, _]) = history(&env, ["one", "two"]);
    let fork = env.sbx("fork main~1 --repo ws -n 2 --to runs --prefix exp");
    assert_eq!(fork.json()["id"], one);
    assert_eq!(env.dir("runs/2").position(), ("exp/2".into(), one));
    assert_eq!(env.read("runs/2/f"), "one");
}

#[test]
fn a_fork_that_cannot_be_whole_makes_nothing() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    ws.sbx("branch taken/2").ok();
    env.write("full/2/precious", "");
    for to in ["taken", "full"] {
        let fork = ws.sbx(&format!("fork -n 3 --to ../{to}"));
        assert_contains(&fork.fails(exit::REFUSED), &format!("{to}/2"));
        assert!(!env.has(format!("{to}/1")));
    }
    ws.sbx("fork -n 4000000000 --to ../many").fails(exit::USAGE);
    assert_eq!(ws.sbx("branch -q").ok(), "main\ntaken/2\n");
}

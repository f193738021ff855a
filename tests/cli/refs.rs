//! `branch`, `tag`, `repo`, `config` and `op log`.

use crate::ask::{Ask, each, history, number};
use crate::common::{TestEnv, assert_contains, exit};

#[test]
fn branches_and_tags_are_made_listed_and_deleted() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    for (kind, already) in [("branch", "main\n"), ("tag", "")] {
        let sbx = |args: &str| ws.sbx(&format!("{kind} {args}"));
        sbx("try/new").ok();
        sbx("v1.0 HEAD~1").ok();
        assert_contains(&sbx("v1.0").fails(exit::REFUSED), "v1.0");
        assert_eq!(sbx("-q").ok(), format!("{already}try/new\nv1.0\n"));
        assert_eq!([ws.id_of("v1.0"), ws.id_of("try/new")], [&*one, &*two]);
        sbx("-d try/new").ok();
        sbx("-d v1.0").ok();
        assert_eq!(sbx("-q").ok(), already);
    }
    assert_eq!(ws.position(), ("main".into(), two));
}

#[test]
fn a_tag_stays_while_the_branch_moves() {
    let env = TestEnv::new();
    let (ws, [one]) = history(&env, ["one"]);
    ws.sbx("tag v1").ok();
    ws.write("f", "two");
    ws.commit("two");
    assert_eq!(ws.id_of("v1"), one);
}

#[test]
fn names_that_a_revision_could_not_spell_are_refused() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    for name in ["HEAD", "a~1", "a:b", "a@{1}", "a..b", "new\nline"] {
        for command in ["branch", "tag", "checkout main -b", "commit --allow-empty -b"] {
            ws.sbx(command).arg(name).fails(exit::USAGE);
        }
    }
    let endless = ws.sbx("branch").arg("n".repeat(70_000));
    assert_contains(&endless.fails(exit::FAILED), "limit");
    assert_eq!(ws.sbx("branch -q").ok(), "main\n");
}

#[test]
fn repos_are_separate_and_can_be_removed() {
    let env = TestEnv::new();
    env.write("dir/f", "shared");
    for repo in ["app", "app2"] {
        env.sbx("commit --dir dir --repo").arg(repo).ok();
    }
    env.sbx("branch --repo app2 extra").ok();
    assert_eq!(env.sbx("branch -q --repo app").ok(), "main\n");
    assert_eq!(each(&env.sbx("repo list").json()["repos"], "name"), ["app", "app2"]);

    env.sbx("repo rm app").ok();
    assert_eq!(env.sbx("repo list -q").ok(), "app2\n");
    env.sbx("log --repo app").fails(exit::NOT_FOUND);
    assert_eq!(env.sbx("cat --repo app2 extra:f").ok(), "shared");
}

#[test]
fn a_repo_with_a_workspace_is_not_removed_by_accident() {
    let env = TestEnv::new();
    let (ws, [id]) = history(&env, ["one"]);
    env.sbx("repo rm ws").fails(exit::REFUSED);
    assert_eq!(ws.id_of("main"), id);
}

#[test]
fn a_repo_setting_overrides_the_stores() {
    let env = TestEnv::new();
    history(&env, ["one"]);
    let window = |scope: &str| env.sbx(&format!("config get undo-window {scope}")).line();
    assert_eq!(window(""), "30d");
    env.sbx("config set undo-window 7d").ok();
    assert_eq!(window("--repo ws"), "7d");
    env.sbx("config set undo-window 2h --repo ws").ok();
    assert_eq!([window(""), window("--repo ws")], ["7d", "2h"]);

    assert_contains(&env.sbx("config set undo-window soon").fails(exit::USAGE), "soon");
    assert_contains(&env.sbx("config set colour red").fails(exit::USAGE), "colour");
    assert_eq!(window(""), "7d");
}

#[test]
fn the_operation_log_says_who_moved_what() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    ws.write("f", "unsaved");
    let saved = ws.saved_by("rollback HEAD~1");
    ws.sbx("log").ok();

    let log = ws.sbx("op log").json();
    let operations = &log["operations"];
    assert_eq!(each(operations, "kind"), ["rollback", "save", "commit", "commit", "init"]);
    assert!(each(operations, "actor").iter().all(|actor| !actor.is_empty()));
    let last = &operations[0];
    assert!(number(&last["sequence"]) > number(&operations[1]["sequence"]));
    assert_eq!(operations[1]["saved"], saved);
    let updates = last["updates"].as_array().unwrap();
    let moved = updates.iter().find(|update| update["kind"] == "branch").unwrap();
    assert_eq!([&moved["name"], &moved["old"], &moved["new"]], ["main", &two, &one]);
    assert_contains(&ws.sbx("op log").ok(), "rollback");
}

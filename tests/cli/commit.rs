//! `commit` and its flags.

use crate::ask::{Ask, history, number, text};
use crate::common::{MIB, TestEnv, assert_contains, disk_usage, exit, noise};

#[test]
fn a_commit_records_its_parent_message_and_metadata() {
    let env = TestEnv::new();
    let (ws, [first]) = history(&env, ["one"]);
    ws.write("f", "two");
    let args = "commit -q --meta step=2 --meta query=a=b -m";
    let id = ws.sbx(args).arg("subject\n\nbody é").line();
    assert!(id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()));

    let commit = &ws.sbx("show").json()["commit"];
    assert_eq!(commit["id"], id);
    assert_eq!(commit["parents"], serde_json::json!([first]));
    assert_eq!(commit["message"], "subject\n\nbody é");
    assert_eq!(commit["metadata"], serde_json::json!({"step": "2", "query": "a=b"}));
    assert!(!text(&commit["author"]).is_empty());
    text(&commit["time"]).parse::<jiff::Timestamp>().unwrap();
}

#[test]
fn nothing_changed_makes_no_commit_unless_asked() {
    let env = TestEnv::new();
    let (ws, [first]) = history(&env, ["one"]);
    assert_eq!(ws.commit("again"), first);
    assert_eq!(ws.sbx("commit").json()["created"], false);
    ws.sbx("commit -m empty --allow-empty").ok();
    ws.sbx("commit -m noted --meta k=v").ok();
    assert_eq!(ws.messages(""), ["noted", "empty", "one"]);
}

#[test]
fn an_mtime_alone_is_stored_but_is_not_unsaved() {
    let env = TestEnv::new();
    let (ws, [first]) = history(&env, ["one"]);
    ws.sh("touch -d 2001-02-03T04:05:06.123456789 f");
    assert!(ws.is_clean());
    assert_ne!(ws.commit("touched"), first);
    ws.fresh("HEAD").snapshot().assert_eq(&ws.snapshot());
}

#[test]
fn a_new_branch_takes_the_commit_and_the_workspace() {
    let env = TestEnv::new();
    let (ws, [first]) = history(&env, ["one"]);
    ws.write("f", "two");
    ws.sbx("commit -b main").fails(exit::REFUSED);
    let id = ws.sbx("commit -q -b side").line();
    assert_eq!(ws.position(), ("side".into(), id));
    assert_eq!(ws.id_of("side~1"), first);
    assert_eq!(ws.id_of("main"), first);
}

#[test]
fn expect_guards_the_tip() {
    let env = TestEnv::new();
    let (ws, [first, second]) = history(&env, ["one", "two"]);
    ws.write("f", "three");
    ws.sbx("commit --expect").arg(&first).fails(exit::REFUSED);
    assert_eq!(ws.id_of("main"), second);
    ws.sbx("commit --expect").arg(&second).ok();
    assert_eq!(ws.id_of("main~1"), second);
}

#[test]
fn a_repeated_request_id_returns_the_first_result() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("f", "one");
    let first = ws.sbx("commit -q -m one --request-id r1").line();
    ws.write("f", "two");
    ws.commit("two");
    ws.write("f", "three");

    let replay = ws.sbx("commit -m one --request-id r1").json();
    assert_eq!((text(&replay["id"]), &replay["replayed"]), (first, &true.into()));
    let different = ws.sbx("commit -m other --request-id r1");
    assert_contains(&different.fails(exit::REFUSED), "r1");
    assert_eq!(ws.messages(""), ["two", "one"]);

    let elsewhere = env.sbx("commit --repo other --dir ws -m one --request-id r1");
    assert_eq!(elsewhere.json()["replayed"], false);
}

#[test]
fn a_workspace_that_is_behind_or_on_no_branch_is_told_to_branch() {
    let env = TestEnv::new();
    let (ws, [first]) = history(&env, ["one"]);
    let (behind, detached) = (ws.fresh("main"), ws.fresh(&first));
    ws.write("f", "two");
    let tip = ws.commit("two");
    for (other, branch) in [(behind, "x"), (detached, "y")] {
        other.write("f", branch);
        assert_contains(&other.sbx("commit").fails(exit::REFUSED), "commit -b");
        other.sbx("commit -b").arg(branch).ok();
        assert_eq!(other.id_of("HEAD~1"), first);
    }
    assert_eq!(ws.id_of("main"), tip);
}

#[test]
fn any_directory_can_be_committed_without_a_workspace() {
    let env = TestEnv::new();
    let commit = |args: &str| env.sbx(&format!("commit -q --repo r --dir dir {args}")).line();
    env.write("dir/f", "one");
    commit("--branch main -m one");
    env.write("dir/f", "two");
    commit("-m two");
    commit("--branch orphan -m alone");
    env.write("dir/f", "three");
    commit("--branch child --parent main~1 -m three");

    assert_eq!(env.messages("--repo r"), ["two", "one"]);
    assert_eq!(env.messages("--repo r orphan"), ["alone"]);
    assert_eq!(env.messages("--repo r --branch child"), ["three", "one"]);
    assert_eq!(env.sbx("workspace list -q").ok(), "");
}

#[test]
fn equal_trees_have_equal_ids_in_any_store() {
    let tree_id = |script: &str| {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        ws.sh(&format!("{script}; touch -d 2020-01-01 a b ."));
        ws.commit("any");
        text(&ws.sbx("show").json()["commit"]["tree"])
    };
    assert_eq!(
        tree_id("echo a >a; truncate -s 3M b; echo end >>b"),
        tree_id("head -c 3M /dev/zero >b; echo end >>b; echo old >a; sbx commit; echo a >a")
    );
}

#[test]
fn data_is_stored_once_even_when_shifted_or_in_another_repo() {
    let env = TestEnv::new();
    let (ws, data) = (env.workspace("ws"), noise(1, 16 * MIB));
    ws.write("a", &data);
    ws.write("copy", &data);
    ws.commit("twice");
    assert!(disk_usage(env.store()) < 24 * MIB);

    let other = env.workspace("other");
    other.write("shifted", [b"prefix", &data[..]].concat());
    let stats = &other.sbx("commit").json()["stats"];
    assert_eq!(stats["read_bytes"], 16 * MIB + 6);
    assert!(number(&stats["stored_bytes"]) < MIB, "{stats}");
    let shown = &other.sbx("show").json()["stats"];
    assert_eq!(shown["new_bytes"], stats["new_bytes"]);
}

#[test]
fn concurrent_commits_all_land_and_one_racer_wins() {
    let env = TestEnv::new();
    let (_, [base]) = history(&env, ["one"]);
    let race = |args: &dyn Fn(u32) -> String| {
        let start = |n: u32| {
            env.write(format!("dir{n}/f"), n.to_string());
            let args = format!("commit --repo ws --dir dir{n} {}", args(n));
            env.sbx(&args).spawn()
        };
        let running = Vec::from_iter((0..6).map(start));
        let mut codes = Vec::from_iter(running.into_iter().map(|run| run.wait().status.code()));
        codes.sort();
        codes
    };
    assert_eq!(race(&|n| format!("--branch b{n}")), [Some(0); 6]);
    for n in 0..6 {
        let cat = env.sbx(&format!("cat --repo ws b{n}:f"));
        assert_eq!(cat.ok(), n.to_string());
    }
    let codes = race(&|_| format!("--branch main --expect {base}"));
    assert_eq!(codes, [0, 3, 3, 3, 3, 3].map(Some));
    assert_eq!(env.id_of("main~1 --repo ws"), base);
}

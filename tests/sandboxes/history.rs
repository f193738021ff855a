//! The commands of history, on a sandbox.

use serde_json::{Value, json};

use crate::common::{TestEnv, assert_contains, exit};
use crate::{container, for_both_users, state};

for_both_users!(
    the_images_owners_stay,
    forks_are_merged_and_rolled_back,
    a_rollback_ends_what_would_write_afterwards
);

fn forks_are_merged_and_rolled_back(env: &TestEnv) {
    let sandbox = container(env, "-w /work");
    sandbox.exec("", "seq 9 >f; echo >>/etc/group").ok();
    sandbox.sbx("fork -n 2 --to ../try").ok();
    let fork = env.existing_workspace("try/2");
    fork.exec("", "sed -i s/1/one/ f; rm /bin/vi; mkdir d; touch d/new").ok();
    sandbox.exec("", "sed -i s/9/nine/ f; test -e /bin/vi").ok();
    sandbox.sbx("merge try/2").ok();
    assert_eq!(sandbox.exec("", "test ! -e /bin/vi; ls d; grep n f").ok(), "new\none\nnine\n");
    assert_eq!(sandbox.sbx("status").json()["clean"], true);
    sandbox.sbx("rollback HEAD~2").ok();
    assert_eq!(sandbox.exec("", "test -e /bin/vi; ls; head -1 f").ok(), "f\n1\n");
    assert_eq!(sandbox.sbx("status").json()["clean"], true);
    env.sbx("workspace rm try/1 --delete").ok();
    assert!(!env.has("try/1"));
    assert_eq!(env.sbx("sandbox list -q").ok().lines().count(), 2);
    env.sbx("verify").ok();
}

fn the_images_owners_stay(env: &TestEnv) {
    let sandbox = container(env, "");
    sandbox.exec("", "touch /home/app/new").ok();
    assert_eq!(sandbox.sbx("diff -q HEAD~1 HEAD").line(), "home/app/new");
    sandbox.exec("", "su app -c true || grep -q Sandbox::User $APT_CONFIG").ok();
    sandbox.exec("", "rm -r /home").ok();
    sandbox.sbx("rollback HEAD~1").ok();
    assert_eq!(sandbox.sbx("diff").ok(), "");
    assert_eq!(sandbox.sbx("ls HEAD:/home").json()["entries"][0]["uid"], 1000);
}

fn a_rollback_ends_what_would_write_afterwards(env: &TestEnv) {
    let sandbox = container(env, "-w /work");
    let start = sandbox.sbx("show -q").line();
    sandbox.exec("--detach --no-commit", "while true; do touch $((++n)); sleep 0.01; done").ok();
    sandbox.exec("--no-commit", "until test -e 2; do sleep 0.01; done").ok();
    sandbox.sbx("checkout").arg(&start).fails(exit::REFUSED);
    sandbox.exec("--no-commit", "ps | grep 'while tru[e]'").ok();
    assert_contains(
        &sandbox.sbx("rollback").arg(start).run().expect(0).stderr,
        "processes were ended",
    );
    assert_eq!(state(&sandbox), "running");
    assert_eq!(sandbox.exec("--no-commit", "! ps | grep 'while tru[e]'; ls").ok(), "");
}

#[test]
fn absolute_paths_are_the_sandboxs_own() {
    let env = TestEnv::new();
    let sandbox = container(&env, "");
    sandbox
        .exec("", "echo 1 >/share/f; ln -s ../../share/f /work/link; ln -s loop /work/loop")
        .ok();
    sandbox.exec("", "echo 2 >/share/f; touch /work/other").ok();
    sandbox.exec("", "rm /work/other").ok();
    assert_eq!(sandbox.sbx("cat HEAD~2:/work/link").line(), "1");
    assert_contains(&sandbox.sbx("ls HEAD:/share").line(), "f");
    assert_contains(&sandbox.sbx("blame /work/link").line(), "2");
    assert_contains(&sandbox.sbx("diff -q HEAD~2 HEAD~1 -- /share/f").line(), "usr/share/f");
    assert_eq!(sandbox.sbx("log -q -- /share/").ok().lines().count(), 3);
    assert_contains(&sandbox.sbx("cat HEAD:/work/loop").run().stderr, "number of links");
    sandbox.sbx("restore HEAD~2 /share/f").ok();
    assert_eq!(sandbox.exec("", "cat /share/f").line(), "1");
}

#[test]
fn bisect_tests_inside_a_scratch_fork() {
    let env = TestEnv::new();
    let sandbox = container(&env, "-w /work");
    for number in 1..=5 {
        sandbox.exec("", &format!("echo {number} >n")).ok();
    }
    let test = ["--", "sh", "-c", "test $(hostname) = sandbox -a $(cat n) -lt 3 -a -n $SBX_COMMIT"];
    let found = sandbox.sbx("bisect -q HEAD~4 HEAD").args(test).line();
    assert_eq!(found, sandbox.sbx("show -q HEAD~2").line());
    assert_eq!(sandbox.sbx("branch -q").line(), "main");
    env.sbx("sandbox list -q").line();
    let outside = env.sbx("bisect --repo box main~4 main").args(test).fails(exit::REFUSED);
    assert_contains(&outside, "inside a fork");
}

#[test]
fn mcp_runs_commands_inside() {
    let env = TestEnv::new();
    let sandbox = container(&env, "");
    let client = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "test", "version": "1" } });
    let command = "cat >/work/f; seq 100000; hostname >&2; exit 2";
    let call = json!({ "name": "exec", "arguments": { "command": command, "input": "text" } });
    let messages = [
        json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
        json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call }),
    ];
    env.write("requests", messages.map(|message| format!("{message}\n")).concat());
    sandbox.sh(r#"{ cat ../requests; until grep -qs '"id":2' ../replies; do sleep 0.05; done; } | sbx mcp >../replies"#);
    let reply: Value = serde_json::from_str(env.read("replies").lines().last().unwrap()).unwrap();
    let result = &reply["result"]["structuredContent"];
    assert_eq!((&result["exit_code"], &result["stderr"]), (&json!(2), &json!("sandbox\n")));
    let stdout = result["stdout"].as_str().unwrap();
    assert!(
        stdout.starts_with("1\n2\n")
            && stdout.contains("left out")
            && stdout.ends_with("\n100000\n")
    );
    assert_eq!(
        sandbox.sbx(&format!("cat {}:/work/f", result["id"].as_str().unwrap())).ok(),
        "text"
    );
}

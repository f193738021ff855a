//! The hook in the agents' settings.

use serde_json::json;

use super::{head, offline};
use crate::common::{assert_contains, assert_lacks, exit};

const FILES: [(&str, &str); 4] = [
    ("claude", ".claude/settings.local.json"),
    ("codex", ".codex/hooks.json"),
    ("gemini", ".gemini/settings.json"),
    ("cursor", ".cursor/hooks.json"),
];

#[test]
#[ignore = "needs root"]
fn settings_come_back_to_the_byte_however_they_were_saved() {
    let (_env, dir) = offline();
    let theirs = r#"{"hooks": {"PostToolUse": [{"hooks": [{"command": "lint"}]}], "stop": []}}"#;
    let saved = ["", "{}", theirs, "\u{feff}{\r\n\t// mine\r\n\t\"theme\": \"dark\",\r\n}\r\n"];
    for (agent, file) in FILES {
        let run = |verb: &str| dir.sbx(&format!("hook {verb} {agent}")).json()["changed"] == true;
        assert!(run("install") && run("uninstall") && !run("uninstall"));
        assert_eq!(dir.snapshot().paths(), ["README"]);
        for text in saved {
            dir.write(file, text);
            assert!(run("install") && !run("install"));
            let installed = dir.read(file);
            assert_contains(&installed, &format!("hook run {agent}"));
            assert!(
                ["lint", "// mine"].iter().all(|it| installed.contains(it) == text.contains(it))
            );
            assert!(run("uninstall"));
            assert_eq!(dir.read(file), text);
        }
        dir.sh(&format!("rm -r .{agent}"));
    }
}

#[test]
#[ignore = "needs root"]
fn edits_since_the_install_stay_and_broken_settings_are_left_alone() {
    let ((_env, dir), file) = (offline(), ".gemini/settings.json");
    for broken in ["{\"a\": ", "[]", r#"{"hooks": 1}"#, r#"{"hooks": {"AfterTool": {}}}"#] {
        dir.write(file, broken);
        assert_contains(&dir.sbx("hook install gemini").fails(exit::USAGE), file);
        assert_eq!((dir.read(file), dir.sbx("repo list -q").ok()), (broken.into(), "".into()));
    }
    dir.sh("rm -r .gemini; sbx hook install gemini");
    dir.write(file, dir.read(file).replacen('{', r#"{"theme": "dark","#, 1));
    dir.sbx("hook uninstall gemini").ok();
    let left: serde_json::Value = serde_json::from_str(&dir.read(file)).unwrap();
    assert_eq!(left, json!({"theme": "dark"}));
}

#[test]
#[ignore = "needs root"]
fn the_installed_command_needs_no_environment_and_acts_only_in_workspaces() {
    let (env, dir) = offline();
    env.sh("mkdir home/{dotfiles,.cursor}; echo {} >home/dotfiles/h; ln -s ../dotfiles/h home/.cursor/hooks.json");
    env.dir("home").sbx("hook install cursor --user").ok();
    assert_eq!(env.sbx("repo list -q").ok(), "");
    let settings: serde_json::Value = serde_json::from_str(&env.read("home/dotfiles/h")).unwrap();
    let command = settings["hooks"]["postToolUse"][0]["command"].as_str().unwrap();
    let event = json!({
        "hook_event_name": "postToolUse", "conversation_id": "c", "workspace_roots": [dir.path()],
        "tool_name": "Shell", "tool_input": {"command": "make"},
        "tool_output": json!({"output": "no rule", "exitCode": 2}).to_string(),
    });
    let run =
        || env.call("env").args(["-i", "/bin/sh", "-c", command]).stdin(event.to_string()).ok();
    run();
    assert_eq!(env.sbx("repo list -q").ok(), "");
    dir.sbx("hook install cursor --user").ok();
    run();
    assert_eq!(
        (&head(&dir)["message"], &head(&dir)["metadata"]["exit_code"]),
        (&json!("make"), &json!("2"))
    );
    assert_contains(&dir.sbx("rewind").ok(), "Only the files were rewound: Cursor");
}

#[test]
#[ignore = "needs root"]
fn going_back_to_before_the_install_keeps_the_hook() {
    let (_env, dir) = offline();
    dir.write(".gemini/settings.json", r#"{"theme": "old"}"#);
    dir.sh(
        "sbx init; sbx commit; sbx tag early; sed -i s/old/new/ .gemini/settings.json; touch later",
    );
    dir.sh("sbx hook install gemini; sbx hook install claude");
    for back in ["rollback early", "rollback --exact --discard", "undo", "rewind early"] {
        dir.sbx(back).ok();
        assert_contains(&dir.read(".gemini/settings.json"), "hook run gemini");
        assert_contains(&dir.read(".claude/settings.local.json"), "hook run claude");
    }
    assert!(dir.read(".gemini/settings.json").contains("old") && !dir.has("later"));
    dir.sh("sbx hook uninstall gemini; sbx rollback; sbx gc --now; sbx verify");
    assert_lacks(&dir.read(".gemini/settings.json"), "hook run");
}

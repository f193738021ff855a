//! The real Gemini CLI and Codex, which `scripts/deps test` installs, against a scripted model.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{head, offline};
use crate::common::{Dir, TestEnv, assert_contains, assert_lacks};

struct Agent<'a> {
    env: &'a TestEnv,
    /// Makes the shell command that gives it one prompt, from the one that a person would type.
    headless: fn(&str) -> String,
}

impl Agent<'_> {
    /// Returns the conversation that the model was first sent.
    fn turn(&self, dir: &Dir, typed: &str, prompt: &str) -> String {
        let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cache"));
        let script = format!(r#"PATH=$PATH:$AGENTS; {} "$0""#, (self.headless)(typed));
        self.env.write("sent", "");
        dir.call("python3")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hooks/model.py"))
            .arg(self.env.join("sent"))
            .args(["sh", "-c", &script, prompt])
            .env("AGENTS", cache.join("sbx/agents/node_modules/.bin"))
            .env("MADE_UP_KEY", "made-up")
            .env("GEMINI_API_KEY", "made-up")
            .env("GEMINI_CLI_TRUST_WORKSPACE", "true")
            .env("GOOGLE_GEMINI_BASE_URL", "http://127.0.0.1:8000")
            .ok();
        self.env.read("sent").lines().next().unwrap().to_owned()
    }
}

fn rewinds_and_resumes(agent: &Agent, dir: &Dir, name: &str, again: &str) {
    dir.sbx(&format!("hook install {name}")).ok();
    agent.turn(dir, name, "run: echo one >n ;; cat n");
    let first = head(dir);
    dir.write("mine", "");
    let conversation = first["metadata"]["conversation"].as_str().unwrap();
    let script =
        "run: echo two >n; pwd; printf res%s ult2; exit 3 ;; echo three >n; printf res%s ult3";
    agent.turn(dir, &format!("{name} {again} {conversation}"), script);
    let timeline = dir.sbx("timeline").ok();
    for line in
        ["turn 1  echo one >n", "Edits by the user", "exit 3  n +1 -1", "turn 2  echo three"]
    {
        assert_contains(&timeline, line);
    }
    assert_eq!(dir.sbx("log -q").ok().lines().count(), 5);
    let [failed, last] = ["HEAD~1", "HEAD"].map(|rev| dir.sbx("show -q").arg(rev).line());
    let resume = |words: &str| {
        let reply: Value = dir.sbx(&format!("rewind {words}")).json();
        agent.turn(dir, reply["resume"].as_str().unwrap(), "run: cp n seen")
    };
    let old = || {
        agent.env.sh(&format!("find home -name '*{}*.jsonl' -exec cat {{}} +", &conversation[..8]))
    };
    let before = old();

    let sent = resume(&format!("{failed} --fork ../fork"));
    assert_contains(&sent, "result2");
    assert_contains(&sent, &format!(r"{}\nresult2", agent.env.join("fork").display()));
    assert_lacks(&sent, "result3");
    assert_eq!((agent.env.read("fork/seen"), dir.read("n")), ("two\n".into(), "three\n".into()));
    assert_eq!(head(&agent.env.dir("fork"))["message"], "cp n seen");

    let sent = resume(first["id"].as_str().unwrap());
    assert_contains(&sent, "echo one >n");
    assert_lacks(&sent, "echo two");
    assert_eq!((dir.read("seen"), dir.has("mine")), ("one\n".into(), false));
    assert_eq!(head(dir)["metadata"]["turn"], "2");
    assert!(before.contains("result3") && old() == before);

    // With the agent's own files gone, the last step's result is only in its commit.
    agent.env.sh("find home -name '*.jsonl' -delete");
    assert_contains(&resume(&last), "result3");
}

#[test]
#[ignore = "needs root, and the agents from npm"]
fn gemini_goes_on_from_a_rewound_step() {
    let (env, dir) = offline();
    let settings = json!({
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": false},
        "general": {"enableAutoUpdate": false},
    });
    env.write("home/.gemini/settings.json", settings.to_string());
    let headless = |typed: &str| format!("{typed} --model gemini-2.5-flash --yolo --prompt");
    rewinds_and_resumes(&Agent { env: &env, headless }, &dir, "gemini", "--resume");
}

#[test]
#[ignore = "needs root, and the agents from npm"]
fn codex_goes_on_from_a_rewound_step() {
    let (env, dir) = offline();
    let trusted = |name| format!("[projects.{:?}]\ntrust_level = 'trusted'\n", env.join(name));
    let settings = "model = 'scripted'\nmodel_provider = 'scripted'\ncheck_for_update_on_startup = false\n\
        [analytics]\nenabled = false\n\
        [model_providers.scripted]\nname = 'scripted'\nenv_key = 'MADE_UP_KEY'\n\
        base_url = 'http://127.0.0.1:8000/v1'\n";
    env.write(
        "home/.codex/config.toml",
        [settings, &trusted("project"), &trusted("fork")].concat(),
    );
    // The flag stands for the user's approval of the hook, which is asked for only on a terminal.
    let headless = |typed: &str| {
        let flags = "--skip-git-repo-check --dangerously-bypass-hook-trust -s danger-full-access";
        typed.replacen("codex", &format!("codex exec {flags}"), 1)
    };
    rewinds_and_resumes(&Agent { env: &env, headless }, &dir, "codex", "resume");
}

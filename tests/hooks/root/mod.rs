//! Root makes the network namespace.

mod checkpoints;
mod install;
mod npm;
mod rewind;

use std::fs::File;
use std::io::Write;

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use crate::common::{Dir, TestEnv};

/// An environment whose programs have no network, and the directory of a project in it.
fn offline() -> (TestEnv, Dir) {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    let env = TestEnv::new();
    let project = env.mkdir("project");
    project.write("README", "");
    (env, project)
}

/// Gives `agent`'s hook an event, and expects no word from it.
#[track_caller]
fn send(dir: &Dir, agent: &str, event: impl AsRef<[u8]>) {
    let outcome = dir.sbx(&format!("hook run {agent}")).stdin(event).run().expect(0);
    assert!(outcome.stdout.is_empty() && outcome.stderr.is_empty(), "{outcome}");
}

fn head(dir: &Dir) -> Value {
    dir.sbx("show").json()["commit"].take()
}

/// Plays Claude Code's part, with events and records in the shapes of its manual.
struct Claude {
    dir: Dir,
    home: Dir,
}

impl Claude {
    const ID: &str = "0a0a0a0a-1111-4222-8333-444444444444";
    const TRANSCRIPT: &str = ".claude/projects/p/old.jsonl";

    fn install(env: &TestEnv, dir: &Dir) -> Self {
        dir.sbx("hook install claude").ok();
        env.dir("home").write(Self::TRANSCRIPT, "");
        Self { dir: dir.clone(), home: env.dir("home") }
    }

    fn event(&self, name: &str, mut event: Value) {
        event["hook_event_name"] = name.into();
        event["session_id"] = Self::ID.into();
        event["cwd"] = json!(self.dir.path());
        event["transcript_path"] = json!(self.home.join(Self::TRANSCRIPT));
        send(&self.dir, "claude", event.to_string());
    }

    fn record(&self, role: &str, block: Value) {
        let message = json!({"role": role, "content": [block]});
        let record = json!({"type": role, "sessionId": Self::ID, "cwd": self.dir.path(), "message": message});
        let file = File::options().append(true).open(self.home.join(Self::TRANSCRIPT));
        file.unwrap().write_all(format!("{record}\n").as_bytes()).unwrap();
    }

    fn prompt(&self, text: &str) {
        self.event("UserPromptSubmit", json!({"prompt": text}));
        self.record("user", json!({"type": "text", "text": text}));
    }

    /// Returns the commit that `HEAD` is at afterwards.
    fn bash(&self, id: &str, command: &str) -> String {
        let input = json!({"command": command});
        self.record(
            "assistant",
            json!({"type": "tool_use", "id": id, "name": "Bash", "input": input}),
        );
        let outcome = self.dir.call("sh").args(["-c", command]).run();
        let mut event = json!({"tool_name": "Bash", "tool_use_id": id, "tool_input": input});
        if outcome.status.success() {
            event["tool_response"] = json!({"stdout": outcome.text(), "stderr": ""});
            self.event("PostToolUse", event);
        } else {
            let code = outcome.status.code().unwrap();
            event["error"] = format!("Exit code {code}\n{}", outcome.text()).into();
            self.event("PostToolUseFailure", event);
        }
        self.record(
            "user",
            json!({"type": "tool_result", "tool_use_id": id, "content": outcome.text()}),
        );
        self.dir.sbx("show -q").line()
    }
}

//! Short ways to ask sbx about its state, and set-up that many tests start from.

use serde_json::Value;

use crate::common::{Dir, TestEnv, Workspace};

#[track_caller]
pub fn text(value: &Value) -> String {
    let text = value.as_str();
    text.unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().expect("a number")
}

/// One string field of each object in a list.
#[track_caller]
pub fn each(list: &Value, field: &str) -> Vec<String> {
    let items = list.as_array().expect("a list");
    items.iter().map(|item| text(&item[field])).collect()
}

pub trait Ask {
    /// The id that a revision names. Flags may follow it.
    fn id_of(&self, rev: &str) -> String;
    /// The workspace's branch (empty if none) and commit.
    fn position(&self) -> (String, String);
    fn is_clean(&self) -> bool;
    /// The messages that `log` lists.
    fn messages(&self, args: &str) -> Vec<String>;
    /// "KIND PATH" for each change that a command reports.
    fn changes(&self, command: &str) -> Vec<String>;
    /// The id of the safety commit that a command must make.
    fn saved_by(&self, command: &str) -> String;
    /// Checks a revision out into a new directory.
    fn fresh(&self, rev: &str) -> Dir;
}

impl Ask for Dir {
    #[track_caller]
    fn id_of(&self, rev: &str) -> String {
        text(&self.sbx(&format!("show {rev}")).json()["commit"]["id"])
    }

    #[track_caller]
    fn position(&self) -> (String, String) {
        let workspace = &self.sbx("status").json()["workspace"];
        (text(&workspace["branch"]), text(&workspace["head"]))
    }

    #[track_caller]
    fn is_clean(&self) -> bool {
        self.sbx("status").json()["clean"].as_bool().unwrap()
    }

    #[track_caller]
    fn messages(&self, args: &str) -> Vec<String> {
        let log = self.sbx(&format!("log --json {args}")).run().expect(0);
        each(&log.json()["commits"], "message")
    }

    #[track_caller]
    fn changes(&self, command: &str) -> Vec<String> {
        let reply = self.sbx(&format!("--json {command}")).run().expect(0);
        let changes = &reply.json()["changes"];
        let pairs = each(changes, "kind").into_iter().zip(each(changes, "path"));
        pairs.map(|(kind, path)| format!("{kind} {path}")).collect()
    }

    #[track_caller]
    fn saved_by(&self, command: &str) -> String {
        let saved = text(&self.sbx(command).json()["saved"]);
        assert!(!saved.is_empty(), "`{command}` made no safety commit");
        saved
    }

    #[track_caller]
    fn fresh(&self, rev: &str) -> Dir {
        let out = self.spare();
        self.sbx(&format!("checkout {rev} --to")).arg(out.path()).ok();
        out
    }
}

/// A workspace "ws" whose file "f" has been committed with each of `versions`, and their ids.
pub fn history<const N: usize>(env: &TestEnv, versions: [&str; N]) -> (Workspace, [String; N]) {
    let ws = env.workspace("ws");
    let ids = versions.map(|version| {
        ws.write("f", version);
        ws.commit(version)
    });
    (ws, ids)
}

/// Waits until the files are older than any margin within which sbx distrusts their timestamps.
pub fn let_timestamps_age() {
    std::thread::sleep(std::time::Duration::from_millis(2100));
}

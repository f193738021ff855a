//! Merging, and what is made for agents: `exec`, `mcp` and their guide.

#[path = "../common/mod.rs"]
mod common;

mod conflicts;
mod exec;
mod generated;
mod git_dirs;
mod grpc;
mod guide;
mod machines;
mod mcp;
mod merge;
mod moved_dirs;
mod oracle;
mod relocation;
mod restore;

use common::{Dir, TestEnv, Workspace, exit};

/// What git needs where there is no user, and nothing that runs in the background.
const GIT_CONFIG: &str = "[user]\nname = test\nemail = test@example.com\n[init]\ndefaultBranch = main\n\
    [gc]\nauto = 0\n[maintenance]\nauto = false\n";

fn new_env() -> TestEnv {
    let env = TestEnv::new();
    env.write("home/.gitconfig", GIT_CONFIG);
    env
}

/// A workspace and its fork `side/1`, each with one commit made by a script since their common one.
struct Forked {
    ours: Workspace,
    theirs: Dir,
    env: TestEnv,
}

impl Forked {
    fn new(base: &str, ours: &str, theirs: &str) -> Self {
        let env = new_env();
        let workspace = env.workspace("ws");
        workspace.sh(&format!("{base}\nsbx commit -m base; sbx fork -n 1 --to ../side"));
        workspace.sh(&format!("{ours}\nsbx commit -m ours"));
        let fork = env.dir("side/1");
        fork.sh(&format!("{theirs}\nsbx commit -m theirs"));
        Self { ours: workspace, theirs: fork, env }
    }

    /// Expects conflicts from `sbx ARGS`, and returns each as `PATH KIND`.
    #[track_caller]
    fn conflicts(&self, args: &str) -> Vec<String> {
        listed(&self.ours.sbx(args).arg("--json").run().expect(exit::REFUSED).json())
    }
}

fn listed(reply: &serde_json::Value) -> Vec<String> {
    let line = |conflict: &serde_json::Value| {
        ["path", "kind"].map(|key| conflict[key].as_str().unwrap()).join(" ")
    };
    reply["conflicts"].as_array().unwrap().iter().map(line).collect()
}

fn id_of(dir: &Dir, rev: &str) -> String {
    dir.sbx("show -q").arg(rev).line()
}

fn parents(dir: &Dir) -> Vec<String> {
    serde_json::from_value(dir.sbx("show").json()["commit"]["parents"].clone()).unwrap()
}

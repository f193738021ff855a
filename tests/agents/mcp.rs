//! `sbx mcp`.

use crate::common::{assert_contains, exit};
use crate::new_env;

const CLIENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents/mcp_client.py");

#[test]
fn the_official_python_client_uses_every_tool() {
    let env = new_env();
    let foreign = env.workspace("other").sh("touch secret; sbx commit -q");
    env.workspace("ws").call("python3").args([CLIENT, foreign.trim()]).ok();
}

#[test]
fn it_needs_a_repo_and_ends_with_its_input() {
    let env = new_env();
    assert_contains(&env.sbx("mcp").stdin("").fails(exit::USAGE), "workspace");
    assert_eq!(env.workspace("ws").sbx("mcp").stdin("").ok(), "");
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn lazy_forks_are_made_and_removed() {
        new_env().workspace("ws").call("python3").args([CLIENT, "--lazy"]).ok();
    }
}

//! `sbx mcp`.

use crate::common::{assert_contains, exit};
use crate::new_env;

#[test]
fn the_official_python_client_uses_every_tool() {
    let env = new_env();
    let foreign = env.workspace("other").sh("touch secret; sbx commit -q");
    let client = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents/mcp_client.py");
    env.workspace("ws").call("python3").args([client, foreign.trim()]).ok();
}

#[test]
fn it_needs_a_repo_and_ends_with_its_input() {
    let env = new_env();
    assert_contains(&env.sbx("mcp").stdin("").fails(exit::USAGE), "workspace");
    assert_eq!(env.workspace("ws").sbx("mcp").stdin("").ok(), "");
}

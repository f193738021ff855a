//! The commands in the documentation work as they are written.

use crate::common::assert_contains;
use crate::new_env;

/// Runs a page's `sh` blocks in one shell. A `text` block is part of what the block before it prints.
fn follow(page: &str) {
    const SEPARATOR: &str = "=== next block ===";
    let (mut script, mut expected) = (String::from("exec 2>&1\n"), Vec::new());
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => {
                script += &format!("{commands}echo '{SEPARATOR}'\n");
                expected.push("");
            }
            ("text", output) => *expected.last_mut().unwrap() = output,
            _ => {}
        }
    }
    assert!(expected.iter().any(|output| !output.is_empty()));
    let printed = new_env().sh(&script);
    assert_eq!(printed.matches(SEPARATOR).count(), expected.len());
    printed
        .split(SEPARATOR)
        .zip(expected)
        .for_each(|(printed, expected)| assert_contains(printed, without_last_id(expected)));
}

/// An id differs from run to run.
fn without_last_id(output: &str) -> &str {
    let rest = output.trim_end().trim_end_matches(|c: char| c.is_ascii_hexdigit());
    if rest.ends_with('-') { rest } else { output }
}

#[test]
fn the_guide_for_agents() {
    follow(include_str!("../../docs/agents.md"));
}

#[test]
fn the_page_on_merging() {
    follow(include_str!("../../docs/merging.md"));
}

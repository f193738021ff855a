//! The README's example holds as it is written.

use crate::common::*;

#[test]
fn the_readme_example_runs() {
    let blocks: Vec<_> = include_str!("../../README.md").split("```sh\n").skip(1).collect();
    let example = blocks.iter().find(|block| block.starts_with("mkdir")).unwrap();
    let env = TestEnv::new();
    env.sh(example.split("```").next().unwrap());
    assert_eq!(env.read("project/answer.py"), "print(6 * 7)\nprint(\"done\")\n");
    assert!(!env.has("project/junk.txt"));
}

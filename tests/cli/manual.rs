//! The README's example and the install page's commands hold as they are written.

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

#[test]
fn the_install_page_names_the_rocksdb_that_the_lock_file_needs() {
    let lock = include_str!("../../Cargo.lock");
    let (_, entry) = lock.split_once("name = \"librocksdb-sys\"\n").unwrap();
    let (_, version) = entry.lines().next().unwrap().trim_end_matches('"').split_once('+').unwrap();
    assert_contains(include_str!("../../docs/install.md"), &format!("rocksdb-{version}-static"));
}

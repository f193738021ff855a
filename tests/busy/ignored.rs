//! Going back and undoing that leave ignored files as they were.

use crate::common::TestEnv;

#[test]
fn files_that_the_target_ignores_stay_and_are_not_stored() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("code", "1");
    let first = ws.commit("before anything was ignored");
    ws.sh("echo modules >.sbxignore; mkdir modules; echo big >modules/f");
    ws.commit("ignoring");
    let before = ws.snapshot().without_mtimes();
    for back in ["undo".to_owned(), format!("rollback {}", ws.commit("ignoring"))] {
        ws.sbx("rollback").arg(&first).ok();
        assert_eq!(ws.sbx(&back).json()["saved"], "");
        ws.snapshot().without_mtimes().assert_eq(&before);
    }
}

#[test]
fn undo_takes_away_and_brings_back_ignored_files() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir cache; echo old >cache/both; echo old >cache/gone");
    ws.commit("with the cache");
    ws.sh("echo cache >.sbxignore; rm cache/gone; echo new >cache/both; echo new >cache/own");
    ws.commit("without it");
    let before = ws.snapshot().without_mtimes();
    for args in ["restore HEAD~1 cache", "rollback HEAD~1", "rollback --exact"] {
        ws.sbx(args).ok();
        assert!(ws.snapshot().without_mtimes() != before, "{args}");
        ws.sbx("undo").ok();
        ws.snapshot().without_mtimes().assert_eq(&before);
    }
}

#[test]
fn what_a_directory_ignores_is_saved_when_a_file_takes_its_place() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("name", "a file");
    ws.commit("first");
    ws.sh("rm name; mkdir name; echo secret >name/.sbxignore; echo 1 >name/secret");
    ws.sbx("rollback").ok();
    assert_eq!(ws.read("name"), "a file");
    ws.sbx("undo").ok();
    assert_eq!(ws.read("name/secret"), "1\n");
}

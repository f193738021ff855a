//! `init` and `workspace`: the tie between a directory and a repo.

use crate::ask::{Ask, each, history};
use crate::common::{TestEnv, assert_contains, exit};

#[test]
fn init_names_the_repo_after_the_directory_unless_that_is_taken() {
    let env = TestEnv::new();
    env.sh("mkdir -p a/app b/app");
    let workspace = &env.sbx("init a/app").json()["workspace"];
    assert_eq!([&workspace["repo"], &workspace["branch"]], ["app", "main"]);
    assert_contains(&env.sbx("init b/app").fails(exit::REFUSED), "--repo");
    env.sbx("init b/app --repo second").ok();

    let listed = &env.sbx("workspace list").json()["workspaces"];
    assert_eq!(each(listed, "repo"), ["app", "second"]);
    assert_eq!(listed[1]["dir"], env.join("b/app").to_str().unwrap());
}

#[test]
fn a_new_workspace_has_no_history_and_all_its_files_are_new() {
    let env = TestEnv::new();
    env.write("my project/f", "one");
    let ws = env.workspace("my project");
    assert_eq!(ws.position(), ("main".into(), String::new()));
    assert_eq!(ws.changes("status"), ["added f"]);
    assert!(!ws.sbx("rollback").run().status.success());
    assert_eq!(ws.read("f"), "one");
}

#[test]
fn a_second_init_keeps_the_history() {
    let env = TestEnv::new();
    let (ws, [id]) = history(&env, ["one"]);
    ws.sbx("init --repo other").fails(exit::REFUSED);
    assert_eq!(ws.position(), ("main".into(), id));
}

#[test]
fn a_workspace_is_found_through_a_symlink_but_not_by_a_longer_name() {
    let env = TestEnv::new();
    let (_, [id]) = history(&env, ["one"]);
    env.sh("ln -s ws alias; mkdir ws2");
    assert_eq!(env.sbx("-C alias status").json()["workspace"]["head"], id);
    assert!(!env.sbx("-C ws2 status").run().status.success());
}

#[test]
fn another_directory_at_the_same_path_must_be_attached() {
    let env = TestEnv::new();
    let (ws, [id]) = history(&env, ["one"]);
    // ext4 gives the new directory the old one's inode number.
    env.sh("rm -r ws; mkdir ws; echo stranger >ws/g");
    for command in ["status", "commit", "rollback", "checkout main --save"] {
        assert_contains(&ws.sbx(command).fails(exit::REFUSED), "workspace attach");
    }
    ws.sbx("workspace attach").ok();
    assert_eq!(ws.position(), ("main".into(), id));
    assert_eq!(ws.changes("status"), ["deleted f", "added g"]);
}

#[test]
fn a_moved_workspace_can_be_attached() {
    let env = TestEnv::new();
    let (_, [id]) = history(&env, ["one"]);
    env.sh("mv ws moved");
    assert_eq!(env.sbx("workspace list").json()["workspaces"][0]["missing"], true);
    env.sbx("workspace attach moved --repo ws --branch main").ok();
    assert_eq!(env.dir("moved").position(), ("main".into(), id));
    assert!(env.dir("moved").is_clean());
}

#[test]
fn rm_saves_unsaved_work_and_removes_only_what_it_is_told_to() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    ws.sbx("fork -n 3 --to ../try").ok();
    for (name, flags) in [("try/1", ""), ("try/2", "--delete"), ("try/3", "--with-branch")] {
        env.dir(name).write("notes", name);
        let saved = env.saved_by(&format!("workspace rm {name} {flags}"));
        assert_eq!(ws.sbx(&format!("cat {saved}:notes")).ok(), name);
        assert_eq!(env.has(name), flags != "--delete");
    }
    assert_eq!(ws.sbx("branch -q").ok(), "main\ntry/1\ntry/2\n");
    assert_eq!(env.sbx("workspace list -q").line(), ws.path().to_str().unwrap());
    env.sbx("workspace rm try/1 --delete").fails(exit::NOT_FOUND);
    assert!(env.has("try/1/notes"));
}

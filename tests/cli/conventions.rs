//! What holds for every command: help, flags, streams, exit codes and where the store is.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::ask::{Ask, history, text};
use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, exit, noise};

#[test]
fn every_command_has_help_with_an_example() {
    let env = TestEnv::direct();
    let overview = env.sbx("--help").ok();
    let commands = "init commit status log show diff ls cat branch tag repo workspace annotate \
                    config checkout rollback undo op fork verify";
    for command in commands.split_whitespace() {
        assert_contains(&overview, &format!("  {command} "));
        let help = env.sbx(command).arg("--help").ok();
        let (_, examples) = help.split_once("Examples:").expect(command);
        assert_contains(examples, &format!("sbx {command}"));
    }
    assert_contains(&env.sbx("--version").line(), env!("CARGO_PKG_VERSION"));
    assert!(!env.store().exists(), "help made a store");
}

#[test]
fn bad_usage_exits_2() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    for args in [
        "frobnicate",
        "log --frobnicate",
        "log -n many",
        "commit --meta no-equals-sign",
        "commit --upper .",
        "commit --upper . --lower . --dialect aufs",
        "commit --memory f",
        "commit --memory f --vmstate f --disk no-name",
        "diff --stat --name-status",
        "cat main",
        "fork --to ../forks -n 0",
        "annotate main",
    ] {
        let outcome = ws.sbx(args).run().expect(exit::USAGE);
        assert!(outcome.stdout.is_empty() && !outcome.stderr.is_empty(), "{outcome}");
    }
}

#[test]
fn what_does_not_exist_exits_4_and_is_named() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    for args in [
        "log absent",
        "log --repo absent",
        "show absent",
        "diff main absent",
        "ls main:absent",
        "cat main:absent",
        "branch new absent",
        "branch -d absent",
        "tag -d absent",
        "repo rm absent",
        "annotate absent k=v",
        "checkout absent",
        "rollback absent",
        "fork absent -n 1 --to ../forks",
        "commit --repo ws --branch other --dir ../absent",
    ] {
        assert_contains(&ws.sbx(args).fails(exit::NOT_FOUND), "absent");
    }
}

#[test]
fn outside_a_workspace_the_error_says_what_to_do() {
    let env = TestEnv::new();
    for args in ["status", "commit", "log", "rollback"] {
        let outcome = env.mkdir("plain").sbx(args).run();
        assert!(!outcome.status.success(), "{outcome}");
        let advised = ["sbx init", "--repo"].map(|hint| outcome.stderr.contains(hint));
        assert!(advised.contains(&true), "{outcome}");
    }
}

#[test]
fn json_errors_are_one_value_with_the_same_exit_code() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    for (args, code) in [("show absent", exit::NOT_FOUND), ("show --absent", exit::USAGE)] {
        let stderr = ws.sbx("--json").args(args.split(' ')).fails(code);
        let report: Value = serde_json::from_str(&stderr).unwrap();
        assert_contains(&text(&report["error"]["message"]), "absent");
    }
}

#[test]
fn the_repo_comes_from_the_directory_a_flag_or_the_environment() {
    let env = TestEnv::new();
    let (ws, [id]) = history(&env, ["one"]);
    assert_eq!(ws.mkdir("deep/down").id_of("HEAD"), id);
    for call in [
        env.sbx("-C ws show"),
        env.sbx("show -C ws/deep"),
        env.sbx("--repo ws show"),
        env.sbx("show --repo ws --branch main"),
        env.sbx("show").env("SBX_REPO", "ws"),
    ] {
        assert_eq!(call.json()["commit"]["id"], id);
    }
}

#[test]
fn the_store_is_the_flag_then_the_variable_then_the_data_directory() {
    let env = TestEnv::direct();
    env.write("dir/f", "one");
    let commit = || env.sbx("commit --repo r --branch main --dir dir");
    let xdg = env.join("xdg");
    for (call, store) in [
        (commit().args(["--store", "flagged"]), "flagged"),
        (commit().env("XDG_DATA_HOME", &xdg), "store"),
        (commit().env_remove("SBX_STORE").env("XDG_DATA_HOME", &xdg), "xdg/sbx"),
        (commit().env_remove("SBX_STORE"), "home/.local/share/sbx"),
    ] {
        assert!(!env.has(store));
        assert_eq!(call.json()["created"], true);
        assert_eq!(env.metadata(store).mode() & 0o777, 0o700);
    }
}

#[test]
fn a_store_inside_the_captured_directory_is_refused() {
    let env = TestEnv::direct().with_store("dir/inner/store");
    env.write("dir/f", "one");
    env.sh("ln -s dir alias");
    for dir in ["dir", "alias"] {
        let commit = env.sbx("commit --repo r --branch main --dir").arg(dir);
        assert_contains(&commit.fails(exit::REFUSED), "store");
    }
    env.sbx("init dir").fails(exit::REFUSED);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("big", noise(0, 4 * MIB));
    ws.commit("big");
    let mut cat = ws.sbx("cat HEAD:big").into_command().spawn().unwrap();
    cat.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = cat.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_stalled_reader_blocks_no_other_command() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("big", noise(0, 8 * MIB));
    ws.commit("big");
    let mut cat = ws.sbx("cat HEAD:big").into_command().spawn().unwrap();
    let mut bytes = vec![0; 10];
    cat.stdout.as_mut().unwrap().read_exact(&mut bytes).unwrap();

    ws.write("small", "meanwhile");
    ws.commit("small");
    bytes.extend(cat.wait_with_output().unwrap().stdout);
    assert!(bytes == noise(0, 8 * MIB));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    let full = File::create("/dev/full").unwrap();
    let output = ws.sbx("cat HEAD:f").into_command().stdout(full).output();
    assert_eq!(output.unwrap().status.code(), Some(exit::FAILED));
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    ws.write("name\x1b[2J", "");
    assert_lacks(&ws.sbx("status").ok(), "\x1b");
    let commit = ws.sbx("commit -m message\x1b[2J --meta k=\x1b[2J");
    assert_lacks(&commit.ok(), "\x1b");
    for args in ["log", "show", "ls HEAD", "diff HEAD~1 HEAD", "op log"] {
        assert_lacks(&ws.sbx(args).ok(), "\x1b");
    }
    assert_lacks(&ws.sbx("cat HEAD:\x1b[2J").fails(exit::NOT_FOUND), "\x1b");
    assert_eq!(ws.messages("-n 1"), ["message\x1b[2J"]);
}

#[test]
fn without_a_terminal_success_leaves_stderr_empty() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("big", noise(0, 32 * MIB));
    for args in ["commit", "checkout main --to ../out", "verify"] {
        assert_eq!(ws.sbx(args).run().expect(0).stderr, "");
    }
}

#[test]
fn a_noun_alone_lists() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    ws.sbx("token create ci --repos ws").ok();
    for long in ["repo list", "workspace list", "token list", "config get", "op log", "vm list"] {
        let (noun, _) = long.split_once(' ').unwrap();
        assert_eq!(ws.sbx(noun).json(), ws.sbx(long).json(), "{noun}");
    }
}

#[test]
fn habits_from_git_work_or_get_a_hint() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir sub; echo top > f; echo inner > sub/f; sbx commit -am subject -m body");
    assert_eq!(ws.messages("-n 1"), ["subject\n\nbody"]);
    assert_eq!(ws.sbx("log --oneline").ok(), ws.sbx("log").ok());
    let sub = ws.dir("sub");
    for (path, content) in [("f", "top"), ("./f", "inner"), ("../f", "top")] {
        assert_eq!(sub.sbx(&format!("cat HEAD:{path}")).line(), content);
    }
    assert_eq!(sub.sbx("ls HEAD:.").line(), "f");
    for args in ["diff f", "log f", "ls sub", "checkout f"] {
        assert_contains(&ws.sbx(args).fails(exit::NOT_FOUND), "that is a path");
    }
    assert_lacks(&ws.sbx("log absent").fails(exit::NOT_FOUND), "that is a path");
    assert_contains(&ws.sbx("show HEAD:f").fails(exit::NOT_FOUND), "sbx cat");
    ws.sbx("fork --to ../try").ok();
    assert_contains(&ws.sbx("fork --to ../try").fails(exit::REFUSED), "--prefix");
}

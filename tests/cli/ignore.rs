//! `.sbxignore`, with git as the oracle for its syntax.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::ask::{Ask, history};
use crate::common::{TestEnv, seeds};

#[test]
fn patterns_mean_what_they_mean_to_git_however_the_file_was_saved() {
    let patterns = "*.log\n\n# comment\n!keep.log\n/top\nbuild/\n!build/wanted\ndocs/**/draft\n\
                    \\#hash\nspaced   \n[ab].tmp\nlast";
    let files = "x.log sub/y.log keep.log top sub/top build/wanted sub/build other/build/o \
                 docs/draft docs/a/b/draft ./#hash spaced a.tmp c.tmp last X.LOG sub/local local";
    let windows = patterns.replace('\n', "\r\n");
    for saved in [patterns, &windows, &format!("\u{feff}{windows}")] {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        files.split_whitespace().for_each(|file| ws.write(file, ""));
        for name in [".sbxignore", ".gitignore"] {
            ws.write(name, saved);
            ws.write(format!("sub/{name}"), "local\n!y.log\n");
        }
        ws.commit("some");
        let stored = ws.fresh("HEAD").sh("find . -type f -printf '%P\\n' | sort");
        let unignored = ws.sh("git init -q --bare ../git
             git --git-dir ../git --work-tree . ls-files --others --exclude-standard | sort");
        assert_eq!(stored, unignored);
    }
}

#[test]
fn ignored_paths_are_not_changes_and_survive_checkout_and_rollback() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write(".sbxignore", "*.cache\n");
    let first = ws.commit("first");
    ws.write("dir/f", "stored");
    ws.commit("second");
    ws.write("dir/x.cache", "precious");
    assert!(ws.is_clean());

    for command in ["checkout", "rollback"] {
        ws.sbx(command).arg(&first).ok();
        assert_eq!(ws.snapshot().paths(), [".sbxignore", "dir", "dir/x.cache"]);
        ws.sbx("checkout main --save").ok();
    }
    assert_eq!(ws.read("dir/x.cache"), "precious");
}

#[test]
fn rolling_back_past_the_ignore_file_keeps_what_it_ignored() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    ws.sh("echo secret >.sbxignore; echo precious >secret");
    ws.commit("ignoring");
    ws.sbx("rollback HEAD~1").ok();
    assert!(!ws.has(".sbxignore"));
    assert_eq!(ws.read("secret"), "precious\n");
}

#[test]
fn rolling_back_to_an_ignore_file_that_was_removed_keeps_what_it_ignores() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo data >.sbxignore; mkdir data; echo precious >data/db; sbx commit");
    for steps in ["rm .sbxignore; sbx rollback", ": >.sbxignore; sbx rollback --discard"] {
        assert_eq!(ws.sh(&format!("{steps} >&2; cat .sbxignore data/db")), "data\nprecious\n");
    }
    assert_eq!(ws.sh("sbx ls -rq $(sbx log --saved -q)"), "");
}

#[test]
fn what_a_discarding_rollback_spares_is_not_listed_and_is_read_when_it_counts_again() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo data >.sbxignore; sbx commit
           : >.sbxignore; mkdir data; echo 1 >data/f; sbx commit; echo 2 >data/f; sleep 0.02");
    assert!(!ws.sbx("rollback --dry-run HEAD~1").ok().contains("data"));
    ws.sh("sbx rollback --discard HEAD~1; rm .sbxignore; sbx commit");
    assert_eq!(ws.sbx("cat HEAD:data/f").line(), "2");
}

#[test]
fn an_ignored_file_in_the_way_of_a_stored_one_is_not_lost() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["stored"]);
    ws.sh("echo f >.sbxignore; rm f");
    ws.commit("ignoring");
    ws.write("f", "precious");

    let outcome = ws.sbx("rollback HEAD~1 --json").run();
    if ws.read("f") != "precious" {
        let saved = crate::ask::text(&outcome.json()["saved"]);
        assert_eq!(ws.sbx(&format!("cat {saved}:f")).ok(), "precious");
    }
}

#[test]
fn exact_rollback_removes_what_a_sandbox_hid_and_saves_it_first() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one"]);
    let before = ws.snapshot();
    ws.sh("echo '*' >.sbxignore; echo answers >hidden; echo two >f");
    let saved = ws.saved_by("rollback --exact");
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sbx(&format!("cat {saved}:hidden")).ok(), "answers\n");
}

#[test]
fn an_ignore_file_that_is_no_regular_file_is_stored_and_not_read() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    env.write("outside", "*\n");
    ws.sh("mkdir a b c; touch a/f b/f c/f
           mkfifo a/.sbxignore; mkdir b/.sbxignore; ln -s ../../outside c/.sbxignore");
    ws.commit("odd");
    ws.fresh("HEAD").snapshot().assert_eq(&ws.snapshot());
}

fn pick(rng: &mut Rng, choices: &[&str], count: std::ops::RangeInclusive<usize>) -> String {
    (0..rng.usize(count)).map(|_| choices[rng.usize(..choices.len())]).collect()
}

fn random_name(rng: &mut Rng) -> String {
    let odd = [
        "a", "b", "A", "1", "é", " ", "\t", "\r", "-", "!", "#", "[", "]", "{", "}", ",", "\\", "*",
    ];
    if rng.bool() { pick(rng, &["a", "b"], 1..=2) } else { pick(rng, &odd, 1..=2) }
}

fn random_pattern(rng: &mut Rng) -> String {
    let members = [
        "a",
        "b",
        "-",
        "]",
        "[",
        ":",
        "!",
        "^",
        "\\",
        "/",
        "A",
        "é",
        "[:alpha:]",
        "[:space:]",
        "[:blank:]",
        "[:punct:]",
        "[:upper:]",
        "[:odd:]",
        "[:",
    ];
    let piece = |rng: &mut Rng| match rng.u8(..10) {
        0..3 => random_name(rng),
        3..6 => pick(rng, &["*", "*", "?", "a", "b"], 1..=1),
        6 | 7 => format!("[{}{}]", pick(rng, &["!", "^"], 0..=1), pick(rng, &members, 1..=3)),
        _ => pick(rng, &["\\", "\\ ", "\\*", "\\/", " ", "{a,b}", "{}", "**"], 1..=1),
    };
    let name = |rng: &mut Rng| match rng.u8(..6) {
        0 => "**".to_owned(),
        _ => (0..rng.usize(1..=2)).map(|_| piece(rng)).collect(),
    };
    let names = Vec::from_iter((0..[1, 1, 2, 2, 3, 4][rng.usize(..6)]).map(|_| name(rng)));
    let start = pick(rng, &["", "", "", "!", "/", "!/"], 1..=1);
    let pattern = start + &names.join("/") + &pick(rng, &["", "", "", "/", " ", "\r"], 1..=1);
    // Versions of git differ on `a**/b`. Its manual says that those are plain stars.
    let before = &pattern[..pattern.find(['*', '?', '[', '\\']).unwrap_or(0)];
    let is_disputed = pattern[before.len()..].starts_with("**")
        && !(before.ends_with('/') || matches!(before, "" | "!"));
    if is_disputed { random_pattern(rng) } else { pattern }
}

#[test]
fn random_patterns_agree_with_git_check_ignore() {
    for seed in seeds(2) {
        let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
        let (ws, mut files) = (env.workspace("ws"), BTreeSet::new());
        for case in 0..150 {
            let mut dirs = vec![format!("{case}")];
            for _ in 0..24 {
                let path = format!("{}/{}", dirs[rng.usize(..dirs.len())], random_name(&mut rng));
                if rng.u8(..3) == 0 && !files.contains(&path) {
                    dirs.push(path);
                } else if !dirs.contains(&path) {
                    ws.write(&path, "");
                    files.insert(path);
                }
            }
            for dir in [&dirs[0], &dirs[rng.usize(..dirs.len())]] {
                let lines = Vec::from_iter((0..rng.usize(1..6)).map(|_| random_pattern(&mut rng)));
                for name in [".sbxignore", ".gitignore"] {
                    ws.write(format!("{dir}/{name}"), lines.join("\n") + "\n");
                }
            }
        }
        ws.commit("some");
        let copy = ws.fresh("HEAD");
        ws.sh("git init -q");
        let asked = String::from_iter(files.iter().map(|path| format!("{path}\0")));
        let answer = ws.call("git").args(["check-ignore", "--stdin", "-z"]).stdin(asked).ok();
        let ignored = BTreeSet::from_iter(answer.split_terminator('\0'));
        assert!((files.len() / 10..files.len() * 9 / 10).contains(&ignored.len()));
        for path in &files {
            let rules = || {
                ws.sh(&format!(
                    "grep -r --include=.gitignore '' {}",
                    path.split('/').next().unwrap()
                ))
            };
            assert_eq!(
                !copy.has(path),
                ignored.contains(&path[..]),
                "seed {seed}: {path:?} under {:?}",
                rules()
            );
        }
    }
}

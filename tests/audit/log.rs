//! The filters of `log`, over a history long enough to be summarised.

use std::fs;

use fastrand::Rng;

use crate::common::{TestEnv, exit};

struct Step {
    id: String,
    author: &'static str,
    turn: u8,
    path: String,
}

#[test]
fn filters_agree_with_a_model_whatever_the_cache_holds() {
    let (env, mut rng) = (TestEnv::direct(), Rng::with_seed(1));
    let _server = env.serve("");
    let ws = env.workspace("ws");
    ws.sh("mkdir -p a/b wide; touch wide/{1..400}");
    let (first, mut steps) = (ws.commit("start"), Vec::new());
    for number in 0..140 {
        let (author, turn) = (["ann", "bob", "agent-7"][rng.usize(..3)], rng.u8(..9));
        let path = format!("{}{}", ["", "a/", "a/b/", "wide/"][rng.usize(..4)], rng.u8(1..4));
        ws.write(&path, number.to_string());
        if number == 50 {
            ws.sh("mkdir bulk; touch bulk/{1..99} {10..99}");
        }
        let id = ws.sbx(&format!("commit -q --author {author} --meta turn={turn}")).line();
        steps.insert(0, Step { id, author, turn, path });
    }
    ws.sbx(&format!("annotate {} turn=3", steps[70].id)).ok();
    steps[70].turn = 3;

    let check = |filter: &str, wanted: &dyn Fn(&Step) -> bool| {
        let found = ws.sbx(&format!("log -q {filter}")).ok();
        let wanted = steps.iter().filter(|step| wanted(step)).map(|step| &step.id);
        let found = found.lines().filter(|id| *id != first);
        assert_eq!(Vec::from_iter(found), Vec::from_iter(wanted), "{filter}");
    };
    let check_all = || {
        check("--author gent", &|step| step.author == "agent-7");
        check("--where turn=3", &|step| step.turn == 3);
        check("--where turn=99", &|_| false);
        check("--where turn!=3 --where turn>=2 --where turn<6", &|step| {
            [2, 4, 5].contains(&step.turn)
        });
        check("--where turn=3 --where turn=4", &|_| false);
        check("-- a/*2", &|step| step.path == "a/2" || step.path == "a/b/2");
        check("-- *b/[13]", &|step| step.path == "a/b/1" || step.path == "a/b/3");
        check("-- a", &|step| step.path.starts_with("a/"));
        check("-- wide/2 1", &|step| step.path == "wide/2" || step.path == "1");
        check("-- bulk/7", &|step| step.id == steps[89].id);
        check("--author bob -- a/b", &|step| step.author == "bob" && step.path.starts_with("a/b/"));
    };
    check_all();
    let cached = fs::read_dir(env.store().join("cache")).unwrap().map(|file| file.unwrap().path());
    let is_summary = |path: &std::path::PathBuf| path.extension() == Some("summaries".as_ref());
    let [summaries] = &Vec::from_iter(cached.filter(is_summary))[..] else {
        panic!("not one file")
    };
    let sound = fs::read(summaries).unwrap();
    let mut damaged = sound.clone();
    damaged[sound.len() / 2] ^= 1;
    fs::write(summaries, damaged).unwrap();
    check_all();
    assert!(fs::read(summaries).unwrap() == sound);

    let last_write = steps.iter().find(|step| step.path == "a/b/1").unwrap();
    assert_eq!(ws.sbx("blame -q a/b/1").line(), last_write.id);
    let good = "test ! -e bulk";
    assert_eq!(ws.sbx(&format!("bisect -q {first} HEAD -- {good}")).line(), steps[89].id);
}

#[test]
fn since_leaves_out_older_commits() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let id = ws.commit("only");
    assert_eq!(ws.sbx("log -q --since").arg("1h ago").line(), id);
    assert_eq!(ws.sbx("log -q --since").arg("2999-01-01 00:00").ok(), "");
}

#[test]
fn a_head_kept_elsewhere_is_found_again() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.commit("first");
    let log = ws.sbx("op log").json();
    ws.sbx("tag later").ok();
    ws.sbx("verify --op").arg(log["head"].as_str().unwrap()).ok();
    ws.sbx("verify --op").arg("7".repeat(64)).fails(exit::DAMAGED);
}

#[test]
fn a_filter_that_is_not_understood_is_an_error() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.commit("only");
    for filter in ["--where a", "--where a>b", "-- :!a", "-- *.{a,b}", "--until never"] {
        ws.sbx(&format!("log {filter}")).fails(exit::USAGE);
    }
}

#[test]
fn diff_takes_the_same_wildcards() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.commit("empty");
    ws.sh("mkdir src; touch a.py src/b.py src/c.rs");
    assert_eq!(ws.sbx("diff -q -- *.py").ok(), "a.py\nsrc/b.py\n");
    ws.commit("files");
    assert_eq!(ws.dir("src").sbx("diff -q HEAD~1 HEAD -- *.py").ok(), "src/b.py\n");
    ws.sbx("diff -- *.{py,rs}").fails(exit::USAGE);
}

#[test]
fn ranges_times_and_messages_select_as_in_git() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let base = ws.commit("Base");
    ws.sh("sbx fork --to ../side; cd ../side/1; touch theirs; sbx commit -m 'Their fix'");
    let theirs = env.dir("side/1").sbx("show -q").line();
    ws.write("ours", "");
    let ours = ws.commit("Our FIX");
    ws.sbx(&format!("merge {theirs} -m Join")).ok();
    let merge = ws.sbx("show -q").line();
    let time =
        ws.sbx(&format!("show {theirs}")).json()["commit"]["time"].as_str().unwrap().to_owned();
    for (filter, expected) in [
        (format!("{theirs}.."), vec![&merge, &ours]),
        (format!("{ours}..main"), vec![&merge, &theirs]),
        (format!("main..{theirs}"), vec![]),
        ("--grep fix".into(), vec![&ours, &theirs]),
        (format!("--until {time}"), vec![&theirs, &base]),
    ] {
        assert_eq!(
            Vec::from_iter(ws.sbx(&format!("log -q {filter}")).ok().lines()),
            expected,
            "{filter}"
        );
    }
    assert_eq!(ws.sbx("log -q --since").arg("yesterday 9:30").ok().lines().count(), 4);
    assert_eq!(ws.sbx("log -q --until").arg("yesterday 9:30").ok(), "");
}

#[test]
fn pages_that_large_commits_fill_early_leave_none_out() {
    let env = TestEnv::new();
    let (ws, value) = (env.workspace("ws"), "x".repeat(100_000));
    let meta = String::from_iter((0..8).map(|key| format!(" --meta {key}={value}")));
    let mut ids = Vec::from_iter((0..7).map(|_| ws.sbx(&format!("commit -q{meta}")).line()));
    ids.reverse();
    assert_eq!(Vec::from_iter(ws.sbx("log -q").ok().lines()), ids);
}

#[test]
fn ranges_and_parents_select_what_git_selects() {
    let env = TestEnv::new();
    let (ws, git) = (env.workspace("ws"), env.mkdir("git"));
    let history = "c() { touch $1; save $1; }; c base; $T checkout -qb side main; c s1
        $T checkout -q main; c m1; $T merge side -m joined; c m2; $T checkout -q side; c s2";
    ws.sh(&format!("T=sbx; save() {{ sbx commit -m $1; }}; {history}"));
    git.sh(&format!(
        "git init -qb main; git config user.name tester; git config user.email tester@example.com
         T=git; save() {{ git add .; git commit -m $1; }}; {history}"
    ));
    let in_order = |text: String| {
        Vec::from_iter(
            text.lines().filter_map(|line| line.split(' ').next_back().map(String::from)),
        )
    };
    let subjects = |text| std::collections::BTreeSet::from_iter(in_order(text));
    for query in [
        "main...side",
        "side..main",
        "main --first-parent",
        "main --merges",
        "main --no-merges",
        "main side",
        "^side main",
        "main side ^main~1 ^main~2",
        "main...side ^side",
    ] {
        let expected = subjects(git.sh(&format!("git log --format=%s {query}")));
        assert!(!expected.is_empty());
        assert_eq!(subjects(ws.sbx(&format!("log {query}")).ok()), expected, "{query}");
    }
    for options in ["--reverse", "--skip 1", "--skip 1 -n 2 --reverse", "--skip 9"] {
        let query = format!("main --first-parent {options}");
        let expected = in_order(git.sh(&format!("git log --format=%s {query}")));
        assert_eq!(in_order(ws.sbx(&format!("log {query}")).ok()), expected, "{query}");
    }
    for time in ["2.hours.ago", "last week", "yesterday 2pm", "yesterday 9:30 AM"] {
        assert_eq!(ws.sbx("log -q side --after").arg(time).ok().lines().count(), 3, "{time}");
    }
}

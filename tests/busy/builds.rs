//! After files are rewritten, a build gives the right output.

use std::time::Duration;

use crate::common::{Dir, TestEnv, Workspace, seeds};

/// Where the output lies, and the file that hides it.
const PLACES: [(&str, Option<&str>); 4] =
    [("out", None), ("out", Some(".gitignore")), ("out", Some(".sbxignore")), ("../out", None)];

/// File times move in ticks, and make takes equal ones for up to date.
fn let_the_clock_tick() {
    std::thread::sleep(Duration::from_millis(12));
}

fn edit(dir: &Dir, name: &str, text: &str) {
    let_the_clock_tick();
    dir.write(name, text);
    let_the_clock_tick();
}

#[track_caller]
fn assert_builds_right(ws: &Dir, out: &str, story: &str) {
    let_the_clock_tick();
    ws.call("make").ok();
    assert_eq!(ws.read(out), ws.read("a") + &ws.read("b"), "{story}");
}

fn project(env: &TestEnv, out: &str, hidden_by: Option<&str>) -> Workspace {
    let ws = env.workspace("ws");
    ws.write("Makefile", format!("OUT = {out}\n$(OUT): a b\n\tcat a b >$@\n"));
    hidden_by.inspect(|file| ws.write(file, "out\n"));
    ws.sh("echo a0 >a; echo b0 >b");
    assert_builds_right(&ws, out, "at first");
    ws.commit("first");
    ws
}

#[test]
fn make_is_right_after_any_steps() {
    for (seed, (out, hidden_by)) in seeds(8).zip(PLACES.into_iter().cycle()) {
        let (env, mut random) = (TestEnv::new(), fastrand::Rng::with_seed(seed));
        let ws = project(&env, out, hidden_by);
        let mut commits = vec![ws.commit("first")];
        let mut story = format!("seed {seed}, {out} hidden by {hidden_by:?}:");
        for step in 0..30 {
            let (source, old) = (["a", "b"][random.usize(..2)], random.choice(&commits).unwrap());
            let args = match random.u8(..10) {
                0..3 => {
                    story += &format!(" edit {source};");
                    edit(&ws, source, &format!("{source}{step}\n"));
                    continue;
                }
                3 | 4 => {
                    story += " make;";
                    assert_builds_right(&ws, out, &story);
                    continue;
                }
                5 | 6 => {
                    story += " commit;";
                    commits.push(ws.commit("step"));
                    continue;
                }
                7 => format!("rollback {old}"),
                8 if hidden_by != Some(".sbxignore") && out == "out" && random.bool() => {
                    format!("restore {old} out")
                }
                8 => format!("restore {old} {source}"),
                _ => "undo".into(),
            };
            story += &format!(" {args};");
            // The very first commit cannot be undone into anything.
            if args != "undo" || ws.sbx("log -q").ok().lines().count() > 1 {
                ws.sbx(&args).ok();
            }
        }
        assert_builds_right(&ws, out, &story);
    }
}

#[test]
fn make_is_right_after_a_merge_and_a_revert_and_untouched_files_keep_their_times() {
    for (out, hidden_by) in PLACES {
        let env = TestEnv::new();
        let ws = project(&env, out, hidden_by);
        ws.sbx("fork -n 2 --to ../try").ok();
        for (fork, name) in [("try/1", "a"), ("try/2", "b")] {
            edit(&env.dir(fork), name, "forked\n");
            env.dir(fork).sbx("commit").ok();
        }
        let_the_clock_tick();
        ws.sh(&format!("touch {out}"));
        let untouched = ws.metadata("Makefile").modified().unwrap();
        for args in ["merge try/1", "merge try/2", "revert try/1"] {
            ws.sbx(args).ok();
            assert_builds_right(&ws, out, &format!("{args} with {out} hidden by {hidden_by:?}"));
            ws.commit("built");
        }
        assert_eq!(ws.read(out), "a0\nforked\n");
        assert_eq!(ws.metadata("Makefile").modified().unwrap(), untouched);
    }
}

#[test]
fn a_whole_commit_with_its_output_comes_back_exactly() {
    let env = TestEnv::new();
    let ws = project(&env, "out", None);
    let before = ws.snapshot();
    edit(&ws, "a", "edited\n");
    assert_builds_right(&ws, "out", "after the edit");
    ws.sbx("rollback").ok();
    ws.snapshot().assert_eq(&before);
}

#[test]
fn cargo_is_right_wherever_its_target_is() {
    for (target, ignored) in [("target", ""), ("target", "target"), ("../target", "")] {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        ws.write("Cargo.toml", "[package]\nname = 'hello'\nedition = '2021'\n");
        ws.write(".sbxignore", ignored);
        let write =
            |word: &str| edit(&ws, "src/main.rs", &format!("fn main() {{ print!({word:?}) }}"));
        let rustc = std::path::Path::new(env!("CARGO")).with_file_name("rustc");
        let run = || {
            let_the_clock_tick();
            let cargo = ws.call(env!("CARGO")).env("RUSTC", &rustc).env("CARGO_INCREMENTAL", "0");
            cargo.args(["run", "--offline", "--target-dir", target]).ok()
        };
        write("one");
        assert_eq!(run(), "one");
        ws.commit("one");
        write("two");
        ws.commit("two, not built");
        assert_eq!(run(), "two");
        for (args, word) in [
            ("rollback", "two"),
            ("rollback HEAD~1", "one"),
            ("undo", "two"),
            ("restore HEAD~1 src", "one"),
        ] {
            ws.sbx(args).ok();
            assert_eq!(run(), word, "{args} with {target}, ignoring {ignored:?}");
        }
    }
}

#[test]
fn python_drops_bytecode_of_the_same_size_and_second() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo __pycache__ >.sbxignore; echo 'print(1)' >m.py; touch -d 2020-01-01 m.py");
    ws.commit("one");
    let script =
        "echo 'print(2)' >m.py; python3 -c 'import m'; sbx rollback >&2; python3 -c 'import m'";
    assert_eq!(ws.sh(script), "2\n1\n");
}

#[test]
fn an_output_inside_does_not_hide_one_that_the_settings_allow_outside() {
    let make = [("Makefile", "O ?= .\n$(O)/out: a\n\tcat a >$@\n"), ("out", "")];
    let cargo = [("Cargo.toml", ""), (".cargo/config.toml", "build.target-dir = '../t'")];
    for files in [make, cargo] {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        files.iter().for_each(|(name, text)| ws.write(name, text));
        ws.sh("mkdir target; echo old >a; sbx commit");
        edit(&ws, "a", "new");
        ws.sh("sbx commit; touch ../built");
        let_the_clock_tick();
        ws.sh("sbx rollback HEAD~1; test a -nt ../built");
    }
}

#[test]
fn an_input_is_not_taken_for_an_output() {
    for (input, more) in [
        ("main.c", r"printf '%%.c: %%.y\n\tbison -o $@ $<\n' >>Makefile"),
        (".env", r"touch -d 2000-01-01 sample; printf '.env: sample\n\tcp $< $@\n' >>Makefile"),
        ("config.json", "echo config.json >.gitignore"),
    ] {
        let env = TestEnv::new();
        let ws = env.workspace("ws");
        ws.write("Makefile", format!("app: {input}\n\tcp $< $@\n"));
        ws.sh(more);
        for text in ["1", "2"] {
            edit(&ws, input, text);
            ws.sh("make; sbx commit");
        }
        let_the_clock_tick();
        assert_eq!(
            ws.sh(&format!("sbx restore HEAD~1 {input} >&2; make -s; cat app")),
            "1",
            "{input}"
        );
    }
}

#[test]
fn a_rebuild_on_the_other_side_does_not_make_our_output_look_fresh() {
    let env = TestEnv::new();
    let (ws, fork) = (env.workspace("ws"), env.dir("try/1"));
    ws.write("Makefile", "app: a.o b.o\n\tcat $^ >$@\n%.o: %.c\n\tcp $< $@\n");
    ws.sh("echo a1 >a.c; echo b1 >b.c; make; sbx commit; sbx fork --to ../try");
    edit(&ws, "b.c", "b2\n");
    ws.commit("not built");
    edit(&fork, "a.c", "a2\n");
    fork.sh("make -B; sbx commit");
    ws.sbx("merge try/1").ok();
    let_the_clock_tick();
    assert_eq!(ws.sh("make -s; cat app"), "a2\nb2\n");
}

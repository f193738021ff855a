//! Paths that `.gitignore` covers, in merges and in lists of changes.

use crate::common::{assert_contains, assert_lacks, exit};
use crate::{Forked, new_env};

const ROWS: &str =
    r#"python3 -c "import sqlite3; print(*sqlite3.connect('app.db').execute('select x from t'))""#;

/// A command that runs `sql` on `app.db`. An `end` that does not close leaves it in the log alone.
fn sqlite(sql: &str, end: &str) -> String {
    format!(
        r#"python3 -c "import os, sqlite3; db = sqlite3.connect('app.db', isolation_level=None)
db.executescript('pragma journal_mode=wal; create table if not exists t(x); {sql}'); {end}""#
    )
}

#[test]
fn both_sides_may_have_rebuilt() {
    let build = "sleep 0.05; make -s; sleep 0.05";
    let forked = Forked::new(
        &format!(
            r"printf 'app: a.o b.o\n\tcat $^ > $@\n%%.o: %%.c\n\tcat $< stamp > $@\n' > Makefile
              printf 'app\n*.o\nstamp\n' > .gitignore; echo a1 > a.c; echo b1 > b.c; printf '\0' > stamp; {build}"
        ),
        &format!("echo b2 > b.c; {build}"),
        &format!("echo a2 > a.c; {build}"),
    );
    let merged = forked.ours.sbx("merge side/1").ok();
    assert_contains(&merged, "app: both sides changed this ignored file; ours is kept, and theirs");
    assert_eq!(forked.ours.sh(&format!(r"{build}; tr -d '\0' < app")), "a2\nb2\n");
    forked.ours.sbx("fork HEAD --to ../later").ok();
    assert_eq!(forked.env.dir("later/1").sh(r"make -s; tr -d '\0' < app"), "a2\nb2\n");
}

#[test]
fn a_cache_comes_whole_from_one_side_unless_another_is_chosen() {
    let forked = Forked::new(
        "echo target > .gitignore; mkdir target; touch target/CACHEDIR.TAG; echo 0 | tee target/{a,b}",
        "echo ours > target/a",
        "echo theirs > target/b",
    );
    let merged = |flags| {
        forked.ours.sh(&format!("sbx merge side/1 {flags} >&2; cat target/[ab]; sbx undo >&2"))
    };
    assert_eq!((merged(""), merged("--theirs")), ("ours\n0\n".into(), "0\ntheirs\n".into()));
}

#[test]
fn data_and_tracked_files_still_conflict() {
    let change = |side| {
        format!(
            r#"echo {side} | tee .env tracked.o untracked.o pg/{side}
               python3 -c "import sqlite3; sqlite3.connect('state').execute('create table {side}(x)')""#
        )
    };
    let base = "git init -q; echo '*' > .gitignore; mkdir -p pg/global
                touch .env pg/PG_VERSION tracked.o untracked.o state; git add -f tracked.o";
    let forked = Forked::new(base, &change("ours"), &change("theirs"));
    let conflicts = [".env content", "pg binary", "state binary", "tracked.o content"];
    assert_eq!(forked.conflicts("merge side/1"), conflicts);
}

#[test]
fn a_database_and_its_log_come_from_one_side() {
    let forked = Forked::new(
        &sqlite("insert into t values(0)", "db.close()"),
        &sqlite("insert into t values(1)", "db.close()"),
        &sqlite("insert into t values(2)", "os._exit(0)"),
    );
    assert_eq!(forked.conflicts("merge side/1"), ["app.db binary"]);
    assert!(!forked.ours.has("app.db-wal"));
    forked.ours.sbx("merge --continue --theirs").ok();
    assert_eq!(forked.ours.sh(ROWS), "(0,) (2,)\n");
}

#[test]
fn lists_fold_them_into_a_count() {
    const COUNT: &str = "# 1201 generated paths changed (--all lists them)\n";
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh(r"printf 'build/\n.env\n' > .gitignore; sbx commit
            mkdir build; touch build/{1..1200}; echo made > build/7; echo 1 | tee .env main.c");
    assert_eq!(ws.sbx("status -q").ok(), format!("A\t.env\nA\tmain.c\n{COUNT}"));
    assert_eq!(ws.sbx("status -q --all").ok().lines().count(), 1203);
    for form in ["", "--stat", "--name-status"] {
        let diff = ws.sbx(&format!("diff {form}")).ok();
        assert!(diff.contains("main.c") && diff.ends_with(COUNT), "{diff}");
        assert_lacks(&diff, "build");
    }
    for form in ["--all", "-- build", "-- build/7", "--json"] {
        assert_contains(&ws.sbx(&format!("diff {form}")).ok(), "+made");
    }
    let status = ws.sbx("status").json();
    assert_eq!(status["changes"].as_array().unwrap().len(), 1203);
    assert_eq!([0, 1].map(|at| &status["changes"][at]["generated"]), [false, true]);

    ws.commit("built");
    assert!(ws.sbx("show").ok().ends_with(&format!("A\t.env\nA\tmain.c\n{COUNT}")));
    assert_eq!(ws.sh("rm -r build; sbx status -q"), COUNT);
    assert_eq!(
        ws.sh("mkdir .git; touch .git/{HEAD,config}; sbx status -q"),
        format!("A\t.git/\n# .git/: 2 paths changed (--all lists them)\n{COUNT}")
    );
}

#[test]
fn unsaved_ones_go_into_a_merge_and_unsaved_sources_still_stop_it() {
    let forked =
        Forked::new("echo build > .gitignore; echo 0 > a", "echo 1 > a", "echo 2 > a; touch b");
    let ws = &forked.ours;
    ws.sh("mkdir build; echo made > build/out; touch source");
    assert_contains(&ws.sbx("merge side/1").fails(exit::REFUSED), "unsaved");
    ws.sh("rm source");
    let before = ws.snapshot().without_mtimes();
    for args in ["merge side/1 --theirs", "revert HEAD"] {
        ws.sbx(args).ok();
        assert_eq!(ws.sh("sbx status -q; cat build/out"), "made\n");
        assert_ne!(ws.read("a"), "1\n");
        ws.sbx("undo").ok();
        ws.snapshot().without_mtimes().assert_eq(&before);
    }
    assert_eq!(forked.conflicts("merge side/1"), ["a content"]);
    ws.sbx("merge --continue --theirs").ok();
    assert_eq!(ws.sh("sbx status -q; cat a b build/out"), "2\nmade\n");
}

#[test]
fn a_builds_copy_of_a_source_is_not_its_new_name() {
    let forked = Forked::new(
        "mkdir src; seq 50 >src/old.py; echo build >.gitignore",
        "echo fix >>src/old.py",
        "mkdir build; cp src/old.py build/; mv src/old.py src/new.py",
    );
    assert_eq!(forked.ours.sh("sbx merge side/1 >&2; grep -rl fix ."), "./src/new.py\n");
}

#[test]
fn a_database_that_is_named_alone_brings_its_log_and_no_other() {
    let forked = Forked::new(
        &sqlite("insert into t values(0)", "db.close()"),
        "touch other",
        &sqlite("insert into t values(1)", "os._exit(0)"),
    );
    for (steps, expected) in [
        (format!("{}\nsbx restore HEAD app.db", sqlite("delete from t", "os._exit(0)")), "(0,)\n"),
        ("sbx restore side/1 app.db".into(), "(0,) (1,)\n"),
        ("sbx merge side/1 -- app.db".into(), "(0,) (1,)\n"),
        ("sbx restore side/1 app.db --to ../out; cd ../out".into(), "(0,) (1,)\n"),
    ] {
        let script = format!("sbx rollback >&2; {{ {steps}\n}} >&2; {ROWS}");
        assert_eq!(forked.ours.sh(&script), expected, "{steps}");
    }
}

#[test]
fn the_directory_of_any_known_database_is_never_mixed() {
    for marks in ["CURRENT LOCK", "ibdata1", "WiredTiger"] {
        let forked = Forked::new(
            &format!("echo db >.gitignore; mkdir db; cd db; touch {marks} 5.table; cd .."),
            "echo ours >db/log",
            "rm db/5.table",
        );
        assert_eq!(forked.conflicts("merge side/1"), ["db binary"], "{marks}");
    }
}

//! A fork is independent of its source.

use crate::common::{Dir, TestEnv, Workspace, assert_contains, assert_lacks};
use crate::new_env;

const PRINT_OWN_FILE: &str =
    r"mkdir -p src/shop; printf 'def main():\n    print(__file__)\n' > src/shop/__init__.py";

fn uv_project(env: &TestEnv) -> Workspace {
    let ws = env.workspace("shop");
    ws.sh(&format!(
        "uv init -q --package; {PRINT_OWN_FILE}; uv sync -q --offline; .venv/bin/shop
         ln -s $PWD/src link; sbx commit"
    ));
    ws
}

#[track_caller]
fn assert_uses_its_own(dir: &Dir) {
    let path = dir.path().display();
    assert_eq!(
        dir.sh(r#"sbx status -q; .venv/bin/shop; set +u; . .venv/bin/activate; command -v python; readlink link"#),
        format!("{path}/src/shop/__init__.py\n{path}/.venv/bin/python\n{path}/src\n")
    );
}

#[track_caller]
fn assert_never_names(dir: &Dir, fork: &Dir) {
    let search = dir.call("grep").arg("-rlF").arg(fork.path()).arg(".").run();
    assert_eq!(search.expect(1).text(), "");
}

#[test]
fn a_pip_virtualenv_and_its_editable_install_belong_to_the_fork() {
    let env = new_env();
    // The same length as `try/1`, so that no size gives a stale cache away.
    let ws = env.workspace("first");
    ws.write("backend.py", include_str!("build_backend.py"));
    ws.write(
        "pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
    );
    ws.sh(&format!(
        "{PRINT_OWN_FILE}; python3 -m venv .venv; .venv/bin/pip install -q --no-index -e .
         .venv/bin/shop; ln -s $PWD/src link; sbx commit; sbx fork --to ../try"
    ));
    let (fork, before) = (env.dir("try/1"), ws.snapshot());
    assert_uses_its_own(&fork);
    assert_eq!(fork.sbx("status -q").ok(), "");
    assert_contains(&fork.sh(".venv/bin/pip list -e --no-index"), fork.path().to_str().unwrap());
    fork.sh("echo '# edited' >> src/shop/__init__.py; .venv/bin/shop
             .venv/bin/pip install -q --no-index -e .; sbx commit");
    ws.snapshot().assert_eq(&before);
    ws.sbx("merge try/1").ok();
    assert_never_names(&ws, &fork);
    assert_uses_its_own(&ws);
}

#[test]
fn any_path_will_do_and_so_will_any_way_there() {
    let env = new_env();
    let ws = uv_project(&env);
    for to in ["it's a fork", &"long".repeat(60)] {
        ws.sbx("fork --to").arg(env.join(to)).ok();
        assert_uses_its_own(&env.dir(to).dir("1"));
    }
    env.dir("it's a fork/1").sbx("fork --to ../../again").ok();
    assert_uses_its_own(&env.dir("again/1"));
    env.sbx("checkout main --repo shop --to plain").ok();
    assert_uses_its_own(&env.dir("plain"));

    let other = new_env();
    ws.sh("sbx remote add origin $PWD/../remote; sbx push");
    other.sbx("remote add --repo shop origin").arg(env.join("remote")).ok();
    other.sh("sbx pull --repo shop; sbx checkout main --repo shop --to there");
    assert_uses_its_own(&other.dir("there"));
}

#[test]
fn what_a_fork_makes_is_stored_under_the_home() {
    let env = new_env();
    let ws = uv_project(&env);
    ws.sbx("fork --to ../try").ok();
    let fork = env.dir("try/1");
    fork.sh("rm -r .venv; uv sync -q --offline; touch src/shop/__init__.py; .venv/bin/shop; ln -s $PWD/src new");
    assert_lacks(&fork.sbx("diff --all").ok(), fork.path().to_str().unwrap());
    fork.sh("sbx commit; sbx rollback HEAD~1");
    assert_uses_its_own(&fork);
    fork.sh("sbx undo; sbx gc");
    assert_uses_its_own(&fork);

    // The store's caches are disposable.
    fork.call("sh").args(["-c", "rm $SBX_STORE/cache/*"]).ok();
    fork.sh("echo 1 > f; sbx commit; sbx rollback --discard");
    assert_uses_its_own(&fork);
    ws.sh("echo 2 > g; sbx commit; sbx merge try/1");
    assert_never_names(&ws, &fork);
    assert_uses_its_own(&ws);
    assert_eq!(ws.sbx("workspace rm ../try/1 --delete").json()["saved"], "");
    assert!(!env.has("try/1"));
    assert_eq!(ws.sbx("show").json()["commit"]["metadata"], serde_json::json!({}));
}

#[test]
fn histories_with_two_homes_merge_into_one() {
    let env = new_env();
    env.sh("mkdir a b; cd a; sbx init --repo r; ln -s $PWD/x from-a; sbx commit
            cd ../b; sbx init --repo r --branch b; ln -s $PWD/y from-b; sbx commit");
    let a = env.dir("a");
    let path = a.path().display();
    assert_eq!(a.sh("sbx merge b >&2; readlink from-*"), format!("{path}/x\n{path}/y\n"));
}

#[test]
fn cargo_builds_again_what_has_another_directory_compiled_in() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.write("Cargo.toml", "[package]\nname = 'my-app'\nedition = '2021'\n");
    ws.write("src/lib.rs", "pub const WORD: &str = env!(\"WORD\");");
    ws.write(
        "src/main.rs",
        r#"fn main() { print!("{} {}", my_app::WORD, env!("CARGO_MANIFEST_DIR")) }"#,
    );
    ws.write(
        "build.rs",
        r#"fn main() {
            let file = std::env::current_dir().unwrap().join("word");
            println!("cargo:rerun-if-changed={}", file.display());
            println!("cargo:rustc-env=WORD={}", std::fs::read_to_string(file).unwrap());
        }"#,
    );
    let assert_prints = |dir: &Dir, word: &str| {
        let rustc = std::path::Path::new(env!("CARGO")).with_file_name("rustc");
        let cargo = dir.call(env!("CARGO")).env("RUSTC", rustc).env("CARGO_INCREMENTAL", "0");
        assert_eq!(
            cargo.args(["run", "--offline"]).ok(),
            format!("{word} {}", dir.path().display())
        );
    };
    ws.sh("echo target > .gitignore; printf one > word");
    assert_prints(&ws, "one");
    ws.sh("sbx commit; sbx fork -n 2 --to ../try");
    let [one, two] = ["try/1", "try/2"].map(|fork| env.dir(fork));
    assert_eq!(one.sbx("status -q").ok(), "");
    assert_prints(&one, "one");
    two.write("word", "two");
    assert_prints(&two, "two");

    one.sbx("commit").ok();
    assert_eq!(ws.sh("sbx merge try/1 >&2; sbx status -q"), "");
    assert_prints(&ws, "one");
}

const REPOSITORY: &str = "git init -q repo; cd repo; echo 1 > f; git add f; git commit -qm first";

#[test]
fn a_nested_worktree_belongs_to_the_forks_repository() {
    let env = new_env();
    env.sh(&format!(
        "{REPOSITORY}; git worktree add -q trees/one; sbx init; sbx commit; sbx fork --to ../try"
    ));
    let (ws, fork) = (env.dir("repo"), env.dir("try/1"));
    let before = ws.snapshot();
    fork.sh(
        "cd trees/one; echo 2 > f; git commit -qam forked; git worktree add -q ../two; sbx commit",
    );
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sh("sbx merge try/1 >&2; git -C trees/two log -1 --format=%s"), "forked\n");
    assert_never_names(&ws, &fork);
}

#[test]
fn the_fork_of_a_worktree_or_a_submodule_gets_a_repository_of_its_own() {
    for make in [
        "git worktree add -q ../ws; cd ../ws",
        "git clone -q . ../up; git -c protocol.file.allow=always submodule -q add ../up ws; cd ws",
    ] {
        let env = new_env();
        let made = env.sh(&format!(
            "{REPOSITORY}; {make}; echo staged > g; git add g
             (sbx init; sbx commit; sbx fork --to $HOME/../try) >&2; pwd"
        ));
        let (ws, fork) = (env.dir(made.trim()), env.dir("try/1"));
        let refs = "git for-each-ref; git stash list; git status -s";
        let before = ws.sh(refs);
        assert_eq!(fork.sh("sbx status -q; git status -s"), "A  g\n");
        fork.sh("echo 2 > f; git commit -qam forked; git branch new; git gc -q; sbx commit");
        assert_eq!(ws.sh(refs), before);
        for back in ["rollback", "rollback --discard", "fork --to ../../again"] {
            let script = format!("echo 3 > f; sbx {back} >&2; git fsck >&2; git log --format=%s");
            assert_eq!(fork.sh(&script), "forked\nfirst\n");
        }
        assert_eq!(env.dir("again/1").sh("git log --format=%s"), "forked\nfirst\n");
        assert_eq!(ws.sh("sbx merge try/1 >&2; test -f .git; git status -s"), " M f\nA  g\n");

        let removed = env.sbx("workspace rm try/1 --delete").json();
        ws.sbx("checkout --to").arg(env.join("saved")).arg(removed["saved"].as_str().unwrap()).ok();
        assert_eq!(env.dir("saved").sh("git log -1 --format=%s new"), "forked\n");
    }
}

#[test]
fn a_forks_own_repository_is_saved_before_a_rollback_removes_it() {
    let env = new_env();
    env.sh(&format!(
        "{REPOSITORY}; mkdir ../ws; cd ../ws; sbx init; sbx commit --allow-empty
         git -C ../repo worktree add -q ../ws/lib; sbx commit; sbx fork --to ../try"
    ));
    let script =
        "git -C lib commit -q --allow-empty -m mine; sbx rollback HEAD~1 >&2; test ! -e lib
                  sbx undo >&2; sbx status -q; git -C lib log -1 --format=%s";
    assert_eq!(env.dir("try/1").sh(script), "mine\n");
}

#[test]
fn the_locks_of_the_sources_processes_stay_behind() {
    let env = new_env();
    let ws = env.workspace("ws");
    let server = ws.call("sleep").arg("600").spawn();
    ws.write("server.pid", format!("{}\n", server.pid()));
    ws.sh("git init -q; touch .git/index.lock .git/refs/heads/main.lock; mkdir pg
           echo 7 > pg/postmaster.pid; echo 1 > fixture.pid; sbx commit; sbx fork --to ../try");
    let fork = env.dir("try/1");
    assert_eq!(fork.sh("sbx status -q; find -name '*.lock' -o -name '*.pid'"), "./fixture.pid\n");
    fork.sh("touch f; git add f; git commit -qm free; sbx commit");
    ws.sh("sbx merge try/1; test -f server.pid; test -f pg/postmaster.pid");

    ws.sh("rm .git/index.lock .git/refs/heads/main.lock; sbx rollback HEAD~1");
    assert_eq!(ws.sh("sbx status -q; find -name '*.lock'"), "");
    assert_lacks(&ws.sh("touch g; git add g; sbx commit >&2; sbx ls HEAD:.git"), "index.lock");
}

/// A program with the source's path built in.
fn works_in_place_of_the_original(env: &TestEnv) {
    let ws = env.workspace("ws");
    ws.sh(r#"echo "cd $PWD; id -u > ran; grep -q good state" > check; echo good > state; sbx commit
             sbx fork --to ../try; cd ../try/1; sbx fork --to ../../again
             for fork in . ../../again/1; do sbx -C $fork exec -- sh check; test $(cat $fork/ran) = $(id -u); done"#);
    let bad = ws.sh("echo bad > state; sbx commit -q");
    ws.sh("touch later; sbx commit");
    assert_eq!(ws.sbx("bisect -q HEAD~2 HEAD -- sh check").ok(), bad);
    assert!(!ws.has("ran"));
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root, to mount"]
    fn exec_and_bisect_put_the_fork_at_the_originals_path() {
        works_in_place_of_the_original(&new_env());
    }

    #[test]
    #[ignore = "needs root, to become another user"]
    fn they_need_no_privileges_for_that() {
        works_in_place_of_the_original(&TestEnv::unprivileged());
    }

    #[test]
    #[ignore = "needs root, to mount"]
    fn a_lazy_fork_is_relocated_too() {
        let env = new_env();
        let ws = uv_project(&env);
        ws.sbx("fork --lazy --to ../try").ok();
        let fork = env.dir("try/1");
        assert_uses_its_own(&fork);
        fork.sh("ln -s $PWD/src new; sbx commit; sbx rollback HEAD~1; sbx undo");
        assert_uses_its_own(&fork);
        ws.sbx("merge try/1").ok();
        assert_eq!(ws.sh("readlink new"), ws.sh("readlink link"));
    }
}

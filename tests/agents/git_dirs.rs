//! Git repositories inside the merged trees, judged by git.

use crate::Forked;
use crate::common::assert_contains;

const REPOSITORY: &str =
    "git init -q; seq 9 > a; git add .; git commit -qm base; git branch old; git tag -am v0 v0";

/// Merges, and checks that every commit that a ref reached on either side survives `git gc`.
fn merge(forked: &Forked, dir: &str) -> String {
    let commits =
        [&*forked.ours, &forked.theirs].map(|side| side.dir(dir).sh("git rev-list --all")).concat();
    // No git is to be found.
    let bin = forked.env.join("home/bin");
    let output = forked
        .ours
        .call(bin.join("sbx"))
        .args(["merge", "side/1"])
        .env("PATH", forked.env.join("nowhere"))
        .ok();
    assert_eq!(forked.ours.sbx("status -q").ok(), "");
    let repository = forked.ours.dir(dir);
    assert_eq!(repository.sh("git fsck --full --strict --no-dangling 2>&1"), "");
    let reachable =
        repository.sh("git gc -q --prune=now; git fsck --no-dangling; git rev-list --all");
    commits.lines().for_each(|commit| assert_contains(&reachable, commit));
    output
}

#[test]
fn commits_on_the_same_branch_both_keep_a_name() {
    for (our_end, their_end) in
        [("", ""), ("git gc -q", ""), ("", "git gc -q"), ("git gc -q", "git gc -q")]
    {
        let forked = Forked::new(
            REPOSITORY,
            &format!("echo o > o; git add .; git commit -qm ours; git tag v1; git branch x; git config branch.x.k 1; {our_end}"),
            &format!("echo t > t; git add .; git commit -qm theirs; git tag -am v1 v1; git branch x/y; git branch new
                      git branch -qD old; git config branch.new.k 2; {their_end}"),
        );
        let short = &forked.theirs.sh("git rev-parse HEAD")[..8];
        assert_contains(
            &merge(&forked, "."),
            &format!("their refs/heads/main is kept as refs/heads/sbx/main-{short}"),
        );
        assert_eq!(
            forked.ours.sh("git branch --format='%(refname:short)' | xargs; git log -1 --format=%s; git status -s
                            git config branch.x.k; git config branch.new.k"),
            format!("main new sbx/main-{short} sbx/x/y-{short} x\nours\n?? t\n1\n2\n")
        );
    }
}

#[test]
fn the_index_comes_from_the_side_whose_head_moved() {
    let forked = Forked::new(
        &format!("{REPOSITORY}; git gc -q"),
        "touch -d 2001-01-01 a; git status; git branch mine; git tag -d v0",
        "git switch -qc fix; echo t >> a; git commit -qam theirs",
    );
    assert_contains(&merge(&forked, "."), "their HEAD and their index");
    assert_eq!(
        forked.ours.sh("git status -sb; git branch --list mine; git tag"),
        "## fix\n  mine\n"
    );
}

#[test]
fn detached_heads_and_stashes_are_kept() {
    let script = |name: &str| {
        format!(
            "for n in 1 2; do echo {name}$n >> a; git stash -q; done; git switch -q --detach; git commit -q --allow-empty -m {name}"
        )
    };
    let forked = Forked::new(REPOSITORY, &script("ours"), &script("theirs"));
    let older_stash = forked.theirs.sh("git rev-parse stash@{1}");
    assert_contains(&merge(&forked, "."), "their HEAD is kept as refs/heads/sbx/HEAD-");
    assert_contains(&forked.ours.sh("git rev-list --reflog"), &older_stash);
}

#[test]
fn repositories_made_apart_and_those_of_submodules_merge_too() {
    let script = |name: &str| {
        format!("git init -q app; cd app; touch {name}; git add .; git commit -qm {name}")
    };
    merge(&Forked::new("touch x", &script("ours"), &script("theirs")), "app");

    let base = format!(
        "mkdir lib; (cd lib; {REPOSITORY}); {REPOSITORY} 2>&1; git -c protocol.file.allow=always submodule -q add ./lib sub"
    );
    let script = |name: &str| format!("git -C sub commit -q --allow-empty -m {name}");
    assert_contains(
        &merge(&Forked::new(&base, &script("ours"), &script("theirs")), "sub"),
        ".git/modules/sub: their",
    );
}

#[test]
fn a_repository_that_one_side_deleted_stays_or_goes_whole() {
    let forked = Forked::new(REPOSITORY, "rm -rf .git", "git commit -q --allow-empty -m theirs");
    assert_eq!(forked.conflicts("merge side/1"), [".git modify/delete"]);
    assert_eq!(forked.ours.sh("git fsck; git log --format=%s"), "theirs\nbase\n");
}

#[test]
fn reverting_a_step_that_committed_leaves_a_sound_repository() {
    let forked = Forked::new(REPOSITORY, "echo o > o; git add .; git commit -qm first", "");
    forked.ours.sh("echo p > p; git add .; git commit -qm second; sbx commit; sbx revert HEAD~1; git fsck --no-dangling; test ! -e o");
}

#[test]
fn refs_in_tables_merge_as_those_in_files_do() {
    for hash in ["sha1", "sha256"] {
        // Enough refs for a table to have several blocks.
        let init = format!("init --ref-format=reftable --object-format={hash}");
        let repository = REPOSITORY.replace("init", &init);
        let base = format!(
            "{repository}
             seq 400 | sed 's|.*|create refs/tags/many-& HEAD|' | git update-ref --stdin"
        );
        let forked = Forked::new(
            &base,
            "git commit -q --allow-empty -m ours",
            "git commit -q --allow-empty -m theirs; git branch new; git tag -am v1 v1; git tag -d many-400; git branch -qD old",
        );
        let short = &forked.theirs.sh("git rev-parse HEAD")[..8];
        merge(&forked, ".");
        assert_eq!(
            forked.ours.sh("git branch --format='%(refname:short)' | xargs; git tag | wc -l; git log -1 --format=%s v1"),
            format!("main new sbx/main-{short}\n401\ntheirs\n")
        );
    }
}

#[test]
fn history_that_either_side_fetched_stays_whole() {
    let base =
        "git init -q ../up; for n in 1 2 3 4; do git -C ../up commit -q --allow-empty -m $n; done
                git clone -q --depth 1 file://$PWD/../up .";
    for (ours, theirs, commits) in [
        ("git fetch -q --unshallow", "git branch x", "4\n"),
        ("git branch x", "git fetch -q --unshallow", "4\n"),
        ("git fetch -q --deepen 1", "git fetch -q --unshallow", "4\n"),
        ("git branch x", "git fetch -q --deepen 1", "2\n"),
    ] {
        let forked = Forked::new(base, ours, theirs);
        assert_eq!(
            forked.ours.sh("sbx merge side/1 >&2; git fsck >&2; git rev-list --count HEAD"),
            commits
        );
    }
}

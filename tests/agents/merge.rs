//! Merges that need no decision.

use std::os::unix::fs::MetadataExt;

use crate::common::{Dir, assert_contains, exit};
use crate::{Forked, id_of, new_env, parents};

#[test]
fn lines_modes_and_xattrs_combine_and_one_undo_reverses_it() {
    let forked = Forked::new(
        "seq 9 > text; echo old > gone; mkdir dir",
        "sed -i 1s/1/one/ text; setfattr -n user.a -v 1 text; echo o > dir/ours",
        "sed -i 9s/9/nine/ text; chmod 755 text; setfattr -n user.b -v 2 text; rm gone; ln -s x dir/theirs",
    );
    let ws = &forked.ours;
    let (before, ours) = (ws.snapshot(), id_of(ws, "HEAD"));
    assert_contains(&ws.sbx("merge side/1 --dry-run").ok(), "D\tgone");
    ws.snapshot().assert_eq(&before);

    let id = ws.sbx("merge -q side/1").line();
    assert_eq!(id_of(ws, "main"), id);
    assert_eq!(parents(ws), [ours.clone(), id_of(ws, "side/1")]);
    assert_eq!(ws.read("text"), "one\n2\n3\n4\n5\n6\n7\n8\nnine\n");
    assert_eq!(
        ws.sh("stat -c %a text; getfattr -d text | grep -c user; ls dir"),
        "755\n2\nours\ntheirs\n"
    );
    assert!(!ws.has("gone"));
    ws.sbx("checkout main --to ../copy").ok();
    forked.env.dir("copy").snapshot().assert_eq(&ws.snapshot());
    assert_eq!(ws.sbx("merge -q side/1").line(), id);

    ws.sbx("undo").ok();
    ws.snapshot().assert_eq(&before);
    assert_eq!(id_of(ws, "main"), ours);
    ws.sbx("verify").ok();
}

#[test]
fn an_mtime_is_never_a_conflict() {
    let forked = Forked::new(
        "mkdir d e; echo 1 | tee a b d/c e/f; head -c 9 /dev/zero > bin",
        "touch -d 2001-01-01 a b bin d/c d e/f; echo same > new",
        "echo 2 > a; rm -r b d e; echo x >> bin; echo same > new; touch -d 2002-01-01 new; echo file > e",
    );
    forked.ours.sbx("merge side/1").ok();
    forked.ours.snapshot().without_mtimes().assert_eq(&forked.theirs.snapshot().without_mtimes());
    let mtime = |dir: &Dir| dir.metadata("a").modified().unwrap();
    assert!(mtime(&forked.ours) > mtime(&forked.theirs));
}

#[test]
fn edits_follow_renames_from_either_side() {
    let forked = Forked::new(
        "mkdir old; seq 20 > old/a; seq 100 120 > b; seq 200 220 > c; seq 300 320 > d",
        "mv old new; sed -i 1s/.*/ours/ b; mv c both; sed -i 1s/.*/ours/ both d",
        "echo theirs >> old/a; mkdir -m 700 deep; mv b deep/b2; mv c both; mv d x; mkdir d; mv x d/x
         echo theirs | tee -a deep/b2 both",
    );
    let ws = &forked.ours;
    ws.sbx("merge side/1").ok();
    assert_eq!(
        ws.snapshot().paths().join(" ").trim_start_matches(['.', ' ']),
        "both d d/x deep deep/b2 new new/a"
    );
    assert_eq!(
        ws.sh("for f in new/a deep/b2 both d/x; do sed -n '1p;$p' $f; done | xargs"),
        "1 theirs ours theirs ours theirs ours 320\n"
    );
    assert_eq!(ws.metadata("deep").mode() & 0o777, 0o700);
}

#[test]
fn a_criss_cross_history_is_merged_against_both_its_bases() {
    let forked = Forked::new("echo 0 | tee a b", "echo 1 > a", "echo 1 > b");
    let ws = &forked.ours;
    // Against either base alone, one of the two files would conflict.
    ws.sh("old=$(sbx show -q); sbx merge side/1; echo 2 > b; sbx commit
           cd ../side/1; sbx merge $old; echo 2 > a; sbx commit");
    assert_eq!(ws.sbx("merge side/1").json()["bases"].as_array().unwrap().len(), 2);
    assert_eq!([ws.read("a"), ws.read("b")], ["2\n", "2\n"]);
}

#[test]
fn opposite_answers_to_one_conflict_conflict_again() {
    let forked = Forked::new("echo 0 > a", "echo 1 > a", "echo 2 > a");
    forked
        .ours
        .sh("old=$(sbx show -q); sbx merge side/1 --ours; sbx -C ../side/1 merge $old --ours");
    assert_eq!(forked.conflicts("merge side/1"), ["a content"]);
}

#[test]
fn a_branch_that_has_not_moved_is_fast_forwarded_unless_a_commit_is_asked_for() {
    let forked = Forked::new("echo 0 > a", "", "echo 1 > a");
    let ws = &forked.ours;
    assert_eq!(ws.sbx("merge -q side/1").line(), id_of(ws, "side/1"));
    assert_eq!(ws.read("a"), "1\n");
    for flags in ["--no-ff", "-m why", "--meta k=v"] {
        ws.sbx("undo").ok();
        ws.sbx(&format!("merge side/1 {flags}")).ok();
        assert_eq!(parents(ws).len(), 2);
    }
}

#[test]
fn a_partial_merge_leaves_the_rest_for_later() {
    let forked = Forked::new(
        "mkdir src; echo 0 | tee src/a src/b top",
        "echo 1 > ours",
        "echo 1 | tee src/a src/b top",
    );
    let ws = &forked.ours;
    ws.sbx("merge side/1 -- nowhere").fails(exit::NOT_FOUND);
    ws.dir("src").sbx("merge side/1 -- a").ok();
    assert_eq!((ws.sh("cat src/a src/b top"), parents(ws).len()), ("1\n0\n0\n".into(), 1));
    ws.sbx("merge side/1").ok();
    assert_eq!(ws.sh("cat src/a src/b top"), "1\n1\n1\n");
}

#[test]
fn unsaved_and_ignored_files_are_never_overwritten() {
    let forked =
        Forked::new("echo 0 > a", "echo '*.log' > .sbxignore", "echo 1 > a; echo theirs > x.log");
    let ws = &forked.ours;
    ws.write("other.log", "ignored");
    for name in ["a", "x.log"] {
        ws.write(name, "mine");
        assert_contains(&ws.sbx("merge side/1").fails(exit::REFUSED), "unsaved");
        assert_eq!(ws.read(name), "mine");
        let saved = ws.sbx("merge side/1 --save").json()["saved"].clone();
        assert_eq!(ws.sbx(&format!("cat {}:{name}", saved.as_str().unwrap())).ok(), "mine");
        ws.sh("sbx undo; sbx rollback; rm -f x.log");
    }
    assert_eq!(ws.read("other.log"), "ignored");
}

#[test]
fn unsaved_work_that_a_fork_took_along_is_not_in_the_way() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh("echo 0 > a; sbx commit; echo 1 > a; sbx fork -n 1 --to ../side; echo 2 > ../side/1/a; sbx -C ../side/1 commit");
    ws.write("later", "");
    ws.sbx("merge side/1").fails(exit::REFUSED);
    assert_eq!(ws.sh("rm later; sbx merge side/1 >&2; cat a; sbx undo >&2; cat a"), "2\n1\n");
}

#[test]
fn hard_links_stay_made_and_broken() {
    let forked = Forked::new(
        "seq 9 > a; ln a b; echo x > c; ln c d; echo y > e",
        "(echo 0; seq 9) > a; ln e f",
        "echo 10 >> a; rm d; cp -p c d; ln e g",
    );
    forked.ours.sbx("merge side/1").ok();
    assert_eq!(
        forked.ours.sh("stat -c %h a b c d e f g | xargs; wc -l < b; sbx status -q"),
        "2 2 1 1 3 3 3\n11\n"
    );
}

#[test]
fn a_workspace_that_is_behind_or_on_no_branch_is_refused() {
    let forked = Forked::new("echo 0 > a", "echo 1 > b", "echo 1 > c");
    let ws = &forked.ours;
    forked.env.sbx("merge side/1 --repo ws --branch main").ok();
    assert!(!ws.has("c"));
    forked.theirs.sh("echo 2 > c; sbx commit");
    ws.sbx("merge side/1").fails(exit::REFUSED);
    ws.sbx("merge main").ok();
    assert_eq!(ws.read("c"), "1\n");
    ws.sbx("checkout HEAD~1").ok();
    ws.sbx("merge side/1").fails(exit::REFUSED);
    ws.sbx("merge nothing").fails(exit::NOT_FOUND);
}

mod root {
    use crate::common::exit;
    use crate::new_env;

    #[test]
    #[ignore = "needs root, to mount"]
    fn lazy_workspaces_merge_through_their_mounts() {
        let env = new_env();
        let ws = env.workspace("ws");
        ws.sh("seq 9 > a; echo 0 > b; sbx commit; sbx fork -n 2 --lazy --to ../lazy");
        env.dir("lazy/2").sh("sed -i 9s/9/two/ a; echo two > b; sbx commit");
        let one = env.dir("lazy/1");
        one.sh("sed -i 1s/1/one/ a; echo one > b; sbx commit");
        one.sbx("merge lazy/2").fails(exit::REFUSED);
        one.sbx("merge --continue --theirs").ok();
        assert_eq!(one.sh("sed -n '1p;$p' a; cat b; sbx status -q"), "one\ntwo\ntwo\n");
    }
}

#[test]
fn a_fork_can_take_back_the_unsaved_work_that_it_started_with() {
    let env = crate::new_env();
    let ws = env.workspace("ws");
    ws.sh("echo debug=0 >conf; sbx commit
           echo debug=1 >conf; mkdir notes; touch notes/{kept,scratch}; sbx fork --to ../try
           touch later; sbx commit");
    env.dir("try/1").sh("echo debug=0 >conf; rm notes/scratch; sbx commit");
    let merged = ws.sh("sbx merge try/1 >&2; cat conf; ls later notes/*");
    assert_eq!(merged, "debug=0\nlater\nnotes/kept\n");
}

#[test]
fn what_a_fork_has_begun_to_ignore_stays_in_the_workspace() {
    let forked = crate::Forked::new(
        "echo KEY=1 >.env; mkdir -p cache/deep; touch cache/deep/file gone",
        "touch other",
        r"printf '.env\ncache/\n' >.sbxignore; rm gone",
    );
    let files = forked.ours.sh("sbx merge side/1 >&2; sbx status -q; find . -type f | sort");
    assert_eq!(files, "./.env\n./.sbxignore\n./cache/deep/file\n./other\n");
}

#[test]
fn what_a_nearer_ignore_file_lets_in_is_deleted_as_usual() {
    let forked = crate::Forked::new(
        "echo '*.log' >.sbxignore; mkdir sub; echo '!kept.log' >sub/.sbxignore; touch sub/kept.log",
        "touch other",
        "echo more >>.sbxignore; rm sub/kept.log",
    );
    assert_eq!(forked.ours.sh("sbx merge side/1 >&2; sbx status -q; ls sub"), "");
}

#[test]
fn an_abort_removes_what_arrived_even_if_it_is_ignored_again() {
    let forked = crate::Forked::new(
        "echo dist >.sbxignore; echo 0 >f",
        "echo ours >f",
        ": >.sbxignore; mkdir dist; touch dist/file; echo theirs >f",
    );
    assert_eq!(forked.conflicts("merge side/1"), ["f content"]);
    assert_eq!(forked.ours.sh("sbx merge --abort >&2; ls"), "f\n");
}

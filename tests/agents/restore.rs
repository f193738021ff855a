//! `restore` and `revert`.

use crate::common::{assert_contains, exit};
use crate::{id_of, listed, new_env, parents};

#[test]
fn restore_takes_only_its_paths_and_can_be_undone() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh("mkdir -p d/e; echo 0 | tee a b d/e/c; ln d/e/c d/link; chmod 700 d; sbx commit; rm -r d; echo 1 | tee a b; sbx commit");
    let (clean, head) = (ws.snapshot(), id_of(&ws, "HEAD"));
    ws.sh("sbx restore HEAD~1 a; test $(cat a) = 0; sbx undo");
    ws.snapshot().assert_eq(&clean);

    ws.sh("echo unsaved | tee a b");
    let before = ws.snapshot();
    ws.sbx("restore HEAD~1 a typo").fails(exit::NOT_FOUND);
    ws.sbx("restore HEAD~1 ../outside").fails(exit::USAGE);
    ws.snapshot().assert_eq(&before);
    assert_contains(&ws.sbx("restore HEAD~1 a d/e/c d/link").ok(), "Saved unsaved work");
    assert_eq!(ws.sh("cat a b d/e/c; stat -c %a d; stat -c %h d/link"), "0\nunsaved\n0\n700\n2\n");
    assert_eq!(id_of(&ws, "HEAD"), head);
    ws.sbx("undo").ok();
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sh("sbx restore HEAD . >&2; sbx status -q"), "");
}

#[test]
fn restore_follows_no_symlink_out_of_the_workspace() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh("mkdir d ../outside; echo 0 > d/a; sbx commit; rm -r d; ln -s ../outside d");
    assert_contains(&ws.sbx("restore HEAD d/a").fails(exit::REFUSED), "in the way");
    ws.sbx("restore HEAD d").ok();
    assert!(ws.metadata("d").is_dir() && !env.has("outside/a"));
}

#[test]
fn restore_copies_out_or_commits_to_a_branch() {
    let env = new_env();
    env.workspace("ws").sh("mkdir -p d/e; echo 0 | tee a d/a d/e/c; ln d/e/c d/e/l; sbx commit; echo 1 > a; echo 2 > d/a; sbx commit");
    env.sbx("restore main~1 a d/e --repo ws --to out").ok();
    assert_eq!(env.sh("cat out/a; stat -c %h out/e/c"), "0\n2\n");
    env.sbx("restore main a --repo ws --to out").fails(exit::REFUSED);
    env.sbx("restore main a d/a --repo ws --to other").fails(exit::USAGE);
    let id = env.sbx("restore main~1 d/a --repo ws -q").line();
    assert_eq!(env.sh(&format!("sbx cat {id}:a; sbx cat --repo ws main:d/a")), "1\n0\n");
}

#[test]
fn revert_takes_back_one_commit_and_keeps_the_later_ones() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh("seq 20 > a; echo 0 > gone; sbx commit; sed -i 1s/1/bad/ a; rm gone; touch new; sbx commit -m bad
           mv a b; echo later >> b; sbx commit");
    let (bad, head) = (id_of(&ws, "HEAD~1"), id_of(&ws, "HEAD"));
    let id = ws.sbx("revert -q HEAD~1").line();
    assert_eq!((id_of(&ws, "main"), parents(&ws)), (id.clone(), vec![head]));
    assert_eq!(ws.sh("ls | xargs; sed -n '1p;$p' b"), "b gone\n1\nlater\n");
    assert_contains(&ws.sbx("show").ok(), "Revert \"bad\"");
    assert_eq!(ws.sbx("revert -q").arg(&bad).line(), id);
    ws.sbx("revert HEAD --mainline 2").fails(exit::USAGE);
}

#[test]
fn a_revert_may_conflict_and_may_take_back_the_first_commit() {
    let env = new_env();
    let ws = env.workspace("ws");
    ws.sh("touch first; echo 0 > a; sbx commit; echo 1 > a; sbx commit; echo 2 > a; sbx commit");
    assert_eq!(
        listed(&ws.sbx("revert HEAD~1 --json").run().expect(exit::REFUSED).json()),
        ["a content"]
    );
    ws.sbx("merge --continue --theirs").ok();
    assert_eq!((ws.read("a").as_str(), parents(&ws).len()), ("0\n", 1));
    assert_eq!(ws.sh("touch last; sbx commit >&2; sbx revert HEAD~4 >&2; ls"), "last\n");
}

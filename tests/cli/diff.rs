//! `status` and `diff`, with `git apply` as the oracle for patches.

use fastrand::Rng;

use crate::ask::{Ask, history};
use crate::common::{TestEnv, assert_contains, assert_lacks, noise, seeds};
use crate::edits::{PATCHABLE, edit_randomly};

#[test]
fn each_kind_of_change_is_told_apart() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("for f in deleted edited mode retyped same touched xattr; do echo $f >$f; done");
    ws.commit("before");
    assert!(ws.is_clean());
    ws.sh("touch added; rm deleted; echo more >>edited; chmod 600 mode; ln -sf same retyped
           touch -d 2020-01-01 touched; setfattr -n user.k -v v xattr");
    let expected = [
        "added added",
        "deleted deleted",
        "modified edited",
        "metadata mode",
        "type_changed retyped",
        "metadata xattr",
    ];
    assert_eq!(ws.changes("status"), expected);
    assert_eq!(ws.changes("diff"), expected);
    assert_contains(&ws.sbx("status").ok(), "edited");
    ws.commit("after");

    assert_eq!(ws.changes("diff HEAD~1"), expected);
    assert_eq!(ws.changes("diff HEAD~1 HEAD"), expected);
    assert!(ws.changes("diff HEAD~1 HEAD --all").contains(&"touched touched".into()));
    assert_eq!(
        ws.sbx("diff HEAD~1 HEAD --name-status").ok(),
        "A\tadded\nD\tdeleted\nM\tedited\nM\tmode\nT\tretyped\nM\txattr\n"
    );
    assert_contains(&ws.sbx("diff HEAD~1 HEAD -- xattr").ok(), "user.k");
    assert_eq!(ws.sbx("diff").ok(), "");
}

#[test]
fn paths_filter_by_whole_names_relative_to_the_directory() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir src src2; touch src/{a,b} src2/a; sbx commit; echo 1 | tee src/{a,b} src2/a");
    assert_eq!(ws.changes("diff -- src"), ["modified src/a", "modified src/b"]);
    assert_eq!(ws.dir("src").changes("diff -- b ../src2"), ["modified src/b", "modified src2/a"]);
}

#[test]
fn stat_counts_lines_and_binary_content_is_not_printed() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["a\nb\nc\n"]);
    ws.write("f", "a\nB\nc\nd\n");
    ws.write("blob", noise(0, 100_000));
    let changes = &ws.sbx("diff --stat").json()["changes"];
    assert_eq!(changes[0]["binary"], true);
    assert_eq!([&changes[1]["lines_added"], &changes[1]["lines_removed"]], [2, 1]);
    assert_contains(&ws.sbx("diff --stat").ok(), "+2 -1");
    let patch = ws.sbx("diff").ok();
    assert_contains(&patch, "blob");
    assert!(patch.len() < 1000);
}

#[test]
fn a_git_directory_is_one_line_unless_all() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("git init -q; touch f; sbx commit; git add f; git commit -qm one");
    assert_contains(&ws.sbx("diff").line(), ".git");
    assert_lacks(&ws.sbx("diff --name-status").line(), "index");
    assert_contains(&ws.sbx("diff --name-status --all").ok(), ".git/index");
}

#[test]
fn git_applies_the_patches_of_random_edits() {
    // All that a patch carries: no directories, and of the mode only the executable bit.
    let content = r"find . -type l -printf '%p -> %l\n' -o -type f -perm /100 -printf 'x %p\n' | sort
                    find . -type f -exec md5sum {} + | sort";
    for seed in seeds(6) {
        let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
        let ws = env.workspace("ws");
        edit_randomly(ws.path(), &mut rng, PATCHABLE, 30);
        ws.sh("seq 100 >long; sbx commit");
        let copy = ws.fresh("HEAD");
        // git cannot put a file where empty directories are.
        copy.sh("find . -type d -empty -delete");
        edit_randomly(ws.path(), &mut rng, PATCHABLE, 15);
        ws.sh("sed -i '1d; 8s/.*/x/; 15a y' long; printf z >>long");

        let patch = ws.sbx("diff").bytes();
        println!("{}", String::from_utf8_lossy(&patch));
        ws.commit("after");
        assert!(ws.sbx("diff HEAD~1 HEAD").bytes() == patch);
        copy.call("git").arg("apply").stdin(patch).ok();
        assert_eq!(copy.sh(content), ws.sh(content));
    }
}

#[test]
fn git_applies_a_patch_among_changes_that_it_cannot_express() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one\n"]);
    let copy = ws.fresh("HEAD");
    ws.write("blob", noise(0, 1000));
    ws.write("latin1\tname", b"caf\xe9\n");
    ws.sh("echo two >f; chmod 600 f; mkfifo pipe; mkdir empty; git init -q");
    copy.call("git").arg("apply").stdin(ws.sbx("diff").bytes()).ok();
    copy.sh("cmp f ../ws/f; cmp latin1* ../ws/latin1*");
}

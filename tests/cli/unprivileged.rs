//! sbx for a user who is not root.

use crate::ask::{Ask, history};
use crate::common::{TestEnv, assert_contains, exit};

#[test]
fn an_unreadable_file_or_directory_fails_the_commit_by_name() {
    let env = TestEnv::unprivileged();
    let ws = env.workspace("ws");
    ws.sh("mkdir -p a/shut; echo 1 >a/secret; echo 1 >a/shut/f");
    let first = ws.commit("readable");
    for path in ["a/secret", "a/shut"] {
        ws.sh(&format!("echo 2 >>a/secret; chmod 000 {path}"));
        assert_contains(&ws.sbx("commit").fails(exit::FAILED), path);
        assert_contains(&ws.sbx("rollback").fails(exit::FAILED), path);
        assert_eq!(ws.id_of("main"), first);
        ws.sh(&format!("chmod 700 {path}"));
    }
    assert_eq!(ws.read("a/secret"), "1\n2\n2\n");
}

#[test]
fn read_only_directories_check_out_and_switch() {
    let env = TestEnv::unprivileged();
    let ws = env.workspace("ws");
    let versions = ["one", "two"].map(|version| {
        ws.sh(&format!(
            "chmod -R u+w .; rm -rf dir; mkdir -p dir/{version}
             echo {version} | tee dir/both dir/{version}/f; echo same >dir/marked
             setfattr -n user.version -v {version} dir dir/marked; chmod -R a-w ."
        ));
        (ws.commit(version), ws.snapshot())
    });
    let out = ws.fresh("main");
    out.snapshot().assert_eq(&versions[1].1);
    for (id, files) in &versions {
        out.sbx("checkout").arg(id).ok();
        out.snapshot().assert_eq(files);
    }
    env.sbx("workspace rm --delete").arg(out.path()).ok();
    assert!(!out.path().exists());
}

#[test]
fn the_umask_does_not_change_what_comes_back() {
    let env = TestEnv::unprivileged();
    let ws = env.workspace("ws");
    ws.sh(
        "umask 000; mkdir dir; touch dir/f; sbx commit; umask 077; sbx checkout main --to ../out",
    );
    env.dir("out").snapshot().assert_eq(&ws.snapshot());
}

#[test]
fn a_kernel_upper_is_refused_since_its_markers_are_invisible() {
    let env = TestEnv::unprivileged();
    env.sh("mkdir lower upper; touch lower/old upper/new");
    let commit = || env.sbx("commit --repo r --upper upper --lower lower");
    let outcome = commit().run();
    assert!(!outcome.status.success(), "{outcome}");
    assert_contains(&outcome.stderr, "trusted");
    commit().args(["--dialect", "userxattr"]).ok();
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn what_cannot_be_restored_is_one_warning_and_no_change() {
        let as_root = TestEnv::direct();
        let (ws, _) = history(&as_root, ["one"]);
        ws.sh(
            "mkdir dir; touch dir/{a,b}; chown 12:34 dir/a; mknod null c 1 3; mknod dir/zero c 1 5
               cp /bin/true ping; setcap cap_net_raw+ep ping; setfattr -n trusted.k -v v f",
        );
        let id = ws.commit("privileged");

        let env = TestEnv::unprivileged_with_copy_of(as_root.store());
        let checkout = env.sbx("checkout main --repo ws --to out").run().expect(0);
        assert_eq!(checkout.stderr.lines().count(), 1, "{checkout}");
        let out = env.existing_workspace("out");
        assert_eq!(out.changes("status"), [""; 0]);
        assert_eq!(out.commit("nothing"), id);

        out.sh("echo two >f");
        out.commit("edited");
        assert_eq!(out.changes("diff HEAD~1 HEAD"), ["modified f"]);
        let change = &out.sbx("diff HEAD~1 HEAD").json()["changes"][0];
        assert_eq!(change["new"]["uid"], 0);
    }
}

//! An overlay's upper, in each dialect, with the mounted view as the oracle.

use fastrand::Rng;

use crate::ask::{Ask, number, text};
use crate::common::{Dir, MIB, Mount, TestEnv, assert_contains, exit, noise, seeds};
use crate::edits::{ALL, ALL_BUT_HARD_LINKS, Edit, edit_randomly};

/// Commits `upper` on what `args` names, and checks it out.
#[track_caller]
fn merged(env: &TestEnv, args: &str) -> Dir {
    let commit = format!("commit -q --repo r --branch merged --upper upper {args}");
    env.fresh(&format!("{} --repo r", env.sbx(&commit).line()))
}

#[track_caller]
fn assert_no_xattrs(dir: &Dir) {
    for (path, entry) in dir.snapshot().0 {
        assert!(entry.xattrs.is_empty(), "{path:?} has {:?}", entry.xattrs);
    }
}

/// Layers with `gone`, `kept` and `d/old` below, and `d/new` above.
fn layers(env: &TestEnv, markers: &str) {
    env.sh("mkdir -p lower/d upper/d; touch lower/{gone,kept,d/old} upper/d/new");
    env.dir("upper").sh(markers);
}

#[test]
fn each_unprivileged_dialect_hides_what_its_markers_say() {
    for (dialect, markers) in [
        ("userxattr", "mknod gone c 0 0; setfattr -n user.overlay.opaque -v y d"),
        ("fuse-overlayfs", "touch .wh.gone; setfattr -n user.fuseoverlayfs.opaque -v y d"),
        ("fuse-overlayfs", "mknod gone c 0 0; touch d/.wh..wh..opq"),
        ("oci", "touch .wh.gone d/.wh..wh..opq d/.wh.new"),
    ] {
        let env = TestEnv::new();
        layers(&env, markers);
        let out = merged(&env, &format!("--lower lower --dialect {dialect}"));
        assert_eq!(out.snapshot().paths(), ["d", "d/new", "kept"], "{markers}");
        assert_no_xattrs(&out);
    }
}

#[test]
fn the_markers_of_another_dialect_are_plain_data() {
    for (dialect, markers) in [
        ("userxattr", "touch .wh.gone; setfattr -n user.fuseoverlayfs.opaque -v y d"),
        ("oci", "setfattr -n user.overlay.opaque -v y d"),
    ] {
        let env = TestEnv::new();
        layers(&env, markers);
        let out = merged(&env, &format!("--lower lower --dialect {dialect}"));
        assert!(out.has("gone") && out.has("d/old"));
        assert_eq!(out.has(".wh.gone"), env.has("upper/.wh.gone"));
        assert_contains(&out.sh("getfattr -d d"), "opaque");
    }
}

#[test]
fn the_rarer_kernel_markers() {
    let env = TestEnv::new();
    layers(
        &env,
        "setfattr -n user.overlay.opaque -v y .; setfattr -n user.overlay.opaque -v x d
         mknod gone c 0 0; ln gone never-was; touch kept; setfattr -n user.overlay.whiteout kept
         setfattr -n user.overlay.impure -v y d; setfattr -n user.overlay.overlay.opaque -v y d",
    );
    let out = merged(&env, "--lower lower --dialect userxattr");
    assert_eq!(out.snapshot().paths(), ["d", "d/new", "d/old"]);
    assert_eq!(out.sh("getfattr -d d"), "# file: d\nuser.overlay.opaque=\"y\"\n\n");
}

#[test]
fn fuse_overlayfs_keeps_the_real_owner_and_mode_in_an_xattr() {
    let env = TestEnv::new();
    layers(&env, "setfattr -n user.containers.override_stat -v 12:34:0750 d/new");
    merged(&env, "--lower lower --dialect fuse-overlayfs");
    let entry = &env.sbx("ls --repo r merged:d/new").json()["entries"][0];
    assert_eq!([&entry["uid"], &entry["gid"], &entry["mode"]], [12, 34, 0o750]);
    assert_eq!(entry["xattrs"], serde_json::json!([]));
}

#[test]
fn lowers_are_listed_top_first_and_may_hold_whiteouts() {
    let env = TestEnv::new();
    env.sh("mkdir upper top bottom; echo top >top/f; echo bottom | tee bottom/{f,g,h}
            touch top/.wh.g");
    let out = merged(&env, "--lower top --lower bottom --dialect oci");
    assert_eq!(out.snapshot().paths(), ["f", "h"]);
    assert_eq!(out.read("f"), "top\n");
}

#[test]
fn an_upper_applies_to_its_base_and_never_to_the_previous_commit() {
    let env = TestEnv::new();
    layers(&env, "touch brief");
    let base = env.sbx("commit -q --repo r --branch base --dir lower").line();
    env.sh("rm -r lower");
    let args = format!("--base {base} --dialect oci");
    assert!(merged(&env, &args).has("brief"));
    env.sh("rm upper/brief");
    let paths = merged(&env, &args).snapshot().paths();
    assert_eq!(paths, ["d", "d/new", "d/old", "gone", "kept"]);

    let rebased = "commit --repo r --branch merged --upper upper --base merged --dialect oci";
    assert_contains(&env.sbx(rebased).fails(exit::REFUSED), "another base");
}

mod root {
    use super::*;

    const PLAIN: &str = "redirect_dir=off,metacopy=off,index=off";
    const CLEVER: &str = "redirect_dir=on,metacopy=on,index=off";

    #[test]
    #[ignore = "needs root"]
    fn redirects_and_opaque_directories() {
        let env = TestEnv::new();
        env.sh("mkdir -p lower/a/sub; touch lower/a/{f,sub/g}");
        layers(
            &env,
            "mknod a c 0 0; mkdir b d/far; setfattr -n trusted.overlay.redirect -v a b
             mknod b/sub c 0 0; setfattr -n trusted.overlay.redirect -v /a/sub d/far
             setfattr -n trusted.overlay.opaque -v y d; mknod gone c 0 0",
        );
        let out = merged(&env, "--lower lower");
        let expected = ["b", "b/f", "d", "d/far", "d/far/g", "d/new", "kept"];
        assert_eq!(out.snapshot().paths(), expected);
        assert_no_xattrs(&out);
    }

    #[test]
    #[ignore = "needs root"]
    fn a_redirect_cannot_lead_out_of_the_layers() {
        for target in ["../outside", "/../outside", "/link"] {
            let env = TestEnv::new();
            env.write("outside/private", "");
            layers(&env, &format!("setfattr -n trusted.overlay.redirect -v {target} d"));
            env.sh("ln -s ../outside lower/link");
            let outcome = env.sbx("commit --repo r --upper upper --lower lower").run();
            if outcome.status.success() {
                assert_eq!(env.sbx("ls --repo r main:d").ok(), "new\n");
            } else {
                assert_contains(&outcome.stderr, target.trim_start_matches('/'));
            }
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn a_metadata_only_copy_up_keeps_the_lower_bytes() {
        let env = TestEnv::new();
        env.write("lower/big", noise(0, 8 * MIB));
        env.write("lower/other", "same");
        env.sbx("commit --repo r --branch base --dir lower").ok();
        let mount = Mount::overlay(&env, "mnt", &["lower"], "upper", CLEVER);
        mount.sh("chmod 600 big; : >>other");
        env.sh("getfattr -n trusted.overlay.metacopy upper/big");

        let reply = env.sbx("commit --repo r --upper upper --base base").json();
        assert!(number(&reply["stats"]["stored_bytes"]) < 16 << 10, "{reply}");
        assert_eq!(env.changes("diff --repo r base main"), ["metadata big"]);
        env.fresh("main --repo r").snapshot().assert_eq(&mount.snapshot());
    }

    #[test]
    #[ignore = "needs root"]
    fn a_mounted_overlay_is_a_workspace_that_reads_only_its_upper() {
        let env = TestEnv::new();
        env.write("lower/big", noise(0, 8 * MIB));
        env.write("lower/dir/f", "below");
        let mount = Mount::overlay(&env, "mnt", &["lower"], "upper", PLAIN);
        assert_eq!(mount.sbx("init").json()["workspace"]["kind"], "overlay");
        let first = (mount.sbx("commit -q").line(), mount.snapshot());

        mount.sh("rm -r dir; mkdir dir; echo above >dir/g");
        assert_eq!(mount.changes("status"), ["deleted dir/f", "added dir/g"]);
        let reply = mount.sbx("commit").json();
        assert!(number(&reply["stats"]["read_bytes"]) < MIB, "{reply}");
        let second = (text(&reply["id"]), mount.snapshot());

        for (id, files) in [first, second] {
            mount.sbx("rollback").arg(&id).ok();
            mount.snapshot().assert_eq(&files);
            assert!(mount.is_clean());
        }
        assert!(!env.has("upper/big"), "an unchanged file was copied up");
    }

    #[test]
    #[ignore = "needs root"]
    fn with_an_index_all_names_of_a_hard_link_show_the_write() {
        let env = TestEnv::new();
        env.sh("mkdir lower; echo old >lower/a; ln lower/a lower/b");
        let mount = Mount::overlay(&env, "mnt", &["lower"], "upper", "index=on");
        let init = mount.sbx("init").run();
        if !init.status.success() {
            return assert_contains(&init.stderr, "index");
        }
        mount.sh("sbx commit; echo new >a; sbx commit");
        assert_eq!(mount.sbx("cat HEAD:b").ok(), "new\n");
    }

    #[test]
    #[ignore = "needs root"]
    fn an_upper_with_an_index_is_refused_once_a_hard_link_was_touched() {
        let env = TestEnv::new();
        env.sh("mkdir lower; echo old | tee lower/{a,other}; ln lower/a lower/b");
        let mount = Mount::overlay(&env, "mnt", &["lower"], "upper", "index=on");
        mount.sh("echo new >other");
        merged(&env, "--lower lower").snapshot().assert_eq(&mount.snapshot());
        let refused =
            || env.sbx("commit --repo r --upper upper --lower lower").fails(exit::REFUSED);
        mount.sh("echo new >a");
        assert_contains(&refused(), "index=on");
        mount.sh("rm a");
        drop(mount);
        assert_contains(&refused(), "index=on");
    }

    #[test]
    #[ignore = "needs root"]
    fn a_kernel_mount_tells_its_dialect_also_afterwards() {
        for (options, other) in [(PLAIN, "userxattr"), ("userxattr,index=off", "kernel")] {
            let env = TestEnv::new();
            env.sh("mkdir -p lower/d; touch lower/{f,d/old}");
            let mount = Mount::overlay(&env, "mnt", &["lower"], "upper", options);
            mount.sh("echo new >f; rm -r d; mkdir d; touch .wh.f");
            let (expected, mut mount) = (mount.snapshot(), Some(mount));
            for _mounted in [true, false] {
                let wrong =
                    format!("commit --repo r --upper upper --lower lower --dialect {other}");
                assert_contains(&env.sbx(&wrong).fails(exit::REFUSED), "--dialect");
                merged(&env, "--lower lower").snapshot().assert_eq(&expected);
                drop(mount.take());
            }
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn markers_of_a_dialect_that_nobody_named_are_refused() {
        for (dialect, markers) in [
            ("userxattr", "setfattr -n user.overlay.opaque -v y d"),
            ("fuse-overlayfs", "setfattr -n user.fuseoverlayfs.opaque -v y d"),
            ("fuse-overlayfs", "setfattr -n user.containers.override_stat -v 1:2:0700 d/new"),
            ("oci", "touch d/.wh.old"),
            ("oci", "touch ../lower/.wh.deeper"),
        ] {
            let env = TestEnv::new();
            layers(&env, markers);
            let refusal =
                env.sbx("commit --repo r --upper upper --lower lower").fails(exit::REFUSED);
            assert_contains(&refusal, &format!("--dialect {dialect}"));
            assert!(merged(&env, "--lower lower --dialect kernel").has("d/old"));
        }
    }

    /// Edits through real mounts. The first upper then serves as a second lower.
    fn match_the_mount(dialect: &str, edits: &[Edit], mount: fn(&Dir, &[&str], &str) -> Mount) {
        for seed in seeds(3) {
            let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
            edit_randomly(env.mkdir("bottom").path(), &mut rng, edits, 80);
            edit_randomly(mount(&env, &["bottom"], "top").path(), &mut rng, edits, 15);
            let view = mount(&env, &["top", "bottom"], "upper");
            for _ in 0..4 {
                edit_randomly(view.path(), &mut rng, edits, 12);
                let out = merged(&env, &format!("--lower top bottom --dialect {dialect}"));
                out.snapshot().assert_eq(&view.snapshot());
            }
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn random_edits_match_the_kernel() {
        match_the_mount("kernel", ALL, |env, lowers, upper| {
            Mount::overlay(env, "mnt", lowers, upper, PLAIN)
        });
    }

    #[test]
    #[ignore = "needs root"]
    fn random_edits_match_the_kernel_with_redirects_and_metacopy() {
        match_the_mount("kernel", ALL, |env, lowers, upper| {
            Mount::overlay(env, "mnt", lowers, upper, CLEVER)
        });
    }

    #[test]
    #[ignore = "needs root"]
    fn random_edits_match_the_kernel_with_userxattr() {
        match_the_mount("userxattr", ALL, |env, lowers, upper| {
            Mount::overlay(env, "mnt", lowers, upper, "userxattr,index=off")
        });
    }

    #[test]
    #[ignore = "needs root"]
    fn random_edits_match_fuse_overlayfs() {
        // It shows a lower's hard links as joined even after a write has parted them on disk.
        match_the_mount("fuse-overlayfs", ALL_BUT_HARD_LINKS, |env, lowers, upper| {
            Mount::fuse_overlay(env, "mnt", lowers, upper)
        });
    }
}

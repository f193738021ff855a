//! Reading history: revisions, `log`, `show`, `ls`, `cat` and `annotate`.

use serde_json::json;

use crate::ask::{Ask, each, history, text};
use crate::common::{MIB, TestEnv, assert_contains, exit, noise};

#[test]
fn revisions_by_name_prefix_and_ancestry() {
    let env = TestEnv::new();
    let (ws, [one, two, three]) = history(&env, ["one", "two", "three"]);
    ws.sbx("tag v2 HEAD~1").ok();
    for (rev, id) in [
        ("HEAD", &three),
        ("main~0", &three),
        ("main~1~1", &one),
        ("v2", &two),
        ("v2~1", &one),
        (&two, &two),
        (&two[..10], &two),
        (&two[..10].to_uppercase(), &two),
        (&format!("{}~2", &three[..10]), &one),
    ] {
        assert_eq!(&ws.id_of(rev), id, "{rev}");
    }
    ws.sbx("show HEAD~3").fails(exit::NOT_FOUND);
    for malformed in ["main~x", "main~-1", "main@{", "main@{whenever}"] {
        ws.sbx("show").arg(malformed).fails(exit::USAGE);
    }
    assert_eq!(env.workspace("other").id_of(&one), one);
}

#[test]
fn a_time_names_where_the_branch_pointed_then() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    let then = jiff::Timestamp::now();
    ws.sbx("rollback HEAD~1").ok();
    assert_eq!(ws.id_of(&format!("main@{{{then}}}")), two);
    assert_eq!(ws.id_of(&format!("main@{{{then}}}~1")), one);
    for now in ["main@{0s ago}", "main@{2999-12-25 14:00}"] {
        assert_eq!(ws.sbx("show").arg(now).json()["commit"]["id"], one);
    }
    ws.sbx("show").arg("main@{2h ago}").fails(exit::NOT_FOUND);
}

#[test]
fn log_lists_newest_first_and_filters() {
    let env = TestEnv::new();
    let (ws, [one, _]) = history(&env, ["one", "two"]);
    ws.write("src/lib", "code");
    ws.sbx("commit -m three --meta tool=edit --meta ok=yes").ok();
    ws.sbx("commit -m four --meta tool=edit --meta ok=no").ok();
    for (args, expected) in [
        ("", "four three two one"),
        ("-n 2", "four three"),
        ("HEAD~2", "two one"),
        ("--where tool=edit", "four three"),
        ("--where tool=edit --where ok=yes", "three"),
        ("--where tool=none", ""),
        ("-- f", "two one"),
        ("-n 1 -- f", "two"),
        ("-- src", "three"),
    ] {
        assert_eq!(ws.messages(args).join(" "), expected, "log {args}");
    }
    assert_eq!(ws.dir("src").messages("-- lib"), ["three"]);
    for args in ["log", "log --graph"] {
        let listing = ws.sbx(args).ok();
        assert_contains(&listing, &one[..8]);
        assert!(listing.find("four").unwrap() < listing.find("two").unwrap());
    }
}

#[test]
fn show_lists_what_a_commit_changed() {
    let env = TestEnv::new();
    let (ws, _) = history(&env, ["one", "two"]);
    assert_eq!(ws.changes("show"), ["modified f"]);
    assert_eq!(ws.changes("show HEAD~1"), ["added f"]);
    assert_eq!(ws.sbx("show").json()["commit"]["branches"], json!(["main"]));
    assert_contains(&ws.sbx("show").ok(), "two");
}

#[test]
fn ls_and_cat_read_a_commit_without_checking_it_out() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("dir/big", noise(0, 5 * MIB));
    ws.sh("touch empty; ln -s big dir/link; chmod 640 dir/big");
    ws.commit("files");
    ws.sh("rm -r dir");

    assert_eq!(ws.sbx("ls HEAD").ok(), "dir/\nempty\n");
    for dir in ["dir", "dir/", "/dir", "./dir"] {
        assert_eq!(ws.sbx(&format!("ls HEAD:{dir}")).ok(), "big\nlink\n");
    }
    let entries = &env.sbx("ls --repo ws main:dir").json()["entries"];
    assert_eq!(each(entries, "kind"), ["file", "symlink"]);
    assert_eq!(entries[0]["mode"], 0o640);
    assert_eq!(entries[0]["size"], 5 * MIB);
    assert_eq!(entries[1]["link_target"], "big");

    assert!(ws.sbx("cat HEAD:dir/big").bytes() == noise(0, 5 * MIB));
    assert_eq!(ws.sbx("cat HEAD:empty").ok(), "");
    ws.sbx("cat HEAD:empty/below").fails(exit::NOT_FOUND);
    for not_a_file in ["HEAD:dir", "HEAD:../ws/empty"] {
        let outcome = ws.sbx("cat").arg(not_a_file).run();
        assert!(!outcome.status.success() && outcome.stdout.is_empty(), "{outcome}");
    }
}

#[test]
fn annotations_are_searchable_and_leave_the_id_alone() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    ws.sbx("annotate HEAD~1 reward=0.5 verdict=pass").ok();
    ws.sbx("annotate HEAD~1 reward=1").ok();
    let commit = &ws.sbx("show HEAD~1").json()["commit"];
    assert_eq!(commit["annotations"], json!({"reward": "1", "verdict": "pass"}));
    assert_eq!((text(&commit["id"]), ws.id_of("main")), (one, two));
    assert_eq!(ws.messages("--where reward=1"), ["one"]);
    assert_eq!(ws.messages("--where reward=0.5"), [""; 0]);
}

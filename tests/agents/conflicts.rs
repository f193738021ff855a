//! Conflicts in a workspace, and the ways out of them.

use crate::common::{assert_contains, exit};
use crate::{Forked, id_of, listed, parents};

fn every_kind() -> Forked {
    Forked::new(
        "seq 9 > text; printf 'a\\0' > bin; echo m > mode; seq 50 60 > kept; seq 70 80 > moved; seq 90 99 > lost; ln -s 0 link",
        "sed -i '1s/1/clean/; 5s/5/ours/' text; printf 'o\\0' > bin; echo ours | tee added both >> kept
         chmod 600 mode; mv moved ours-name; rm lost; ln -sf o link",
        "sed -i '5s/5/theirs/; 9s/9/also/' text; printf 't\\0' > bin; echo theirs > added; rm kept; mkdir both; touch both/x
         chmod 755 mode; mv moved theirs-name; mv lost found; ln -sf t link",
    )
}

const KINDS: [&str; 9] = [
    "added add/add",
    "bin binary",
    "both file/directory",
    "kept modify/delete",
    "link content",
    "lost rename",
    "mode metadata",
    "moved rename",
    "text content",
];

#[test]
fn every_kind_is_reported_and_an_abort_leaves_no_trace() {
    let forked = every_kind();
    let (ws, before) = (&forked.ours, forked.ours.snapshot());
    assert_eq!(forked.conflicts("merge side/1 --dry-run"), KINDS);
    ws.snapshot().assert_eq(&before);
    assert_eq!(forked.conflicts("merge side/1"), KINDS);
    let status = ws.sbx("status").json();
    assert_eq!(listed(&status), KINDS);
    assert_eq!(status["merging"], id_of(ws, "side/1"));
    assert_eq!(
        ws.read("text"),
        "clean\n2\n3\n4\n<<<<<<< HEAD\nours\n=======\ntheirs\n>>>>>>> side/1\n6\n7\n8\nalso\n"
    );
    assert!(
        ["both/x", "both~ours", "kept", "found", "ours-name", "theirs-name"]
            .iter()
            .all(|name| ws.has(name))
    );
    for refused in ["commit", "merge side/1", "merge --continue", "revert HEAD"] {
        ws.sbx(refused).fails(exit::REFUSED);
    }
    ws.write("text", "half-way");
    let saved = ws.sbx("merge --abort").json()["saved"].clone();
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sbx(&format!("cat {}:text", saved.as_str().unwrap())).ok(), "half-way");
    assert_contains(&ws.sbx("merge --abort").fails(exit::REFUSED), "no merge is in progress");
}

#[test]
fn a_side_settles_only_the_conflicts_whether_chosen_before_or_after() {
    for side in ["ours", "theirs"] {
        let forked = every_kind();
        let ws = &forked.ours;
        let winner = if side == "ours" { ws.snapshot() } else { forked.theirs.snapshot() };
        let winner = winner.without("text").without_mtimes();
        for merge in ["merge side/1", "merge --continue"] {
            if merge.ends_with("--continue") {
                ws.sbx("merge side/1").fails(exit::REFUSED);
            }
            ws.sbx(&format!("{merge} --{side}")).ok();
            assert_eq!(ws.read("text"), format!("clean\n2\n3\n4\n{side}\n6\n7\n8\nalso\n"));
            ws.snapshot().without("text").without_mtimes().assert_eq(&winner);
            assert_eq!((parents(ws).len(), ws.sbx("status -q").ok()), (2, String::new()));
            ws.sbx("rollback HEAD~1").ok();
        }
    }
}

#[test]
fn globs_settle_some_and_edits_by_hand_are_kept() {
    let forked = every_kind();
    let ws = &forked.ours;
    ws.sbx("merge side/1 --ours --theirs").fails(exit::USAGE);
    ws.sbx("merge side/1 --ours=[").fails(exit::USAGE);
    assert_eq!(
        forked.conflicts("merge side/1 -m both --meta k=v --theirs=[klm]* --ours=both"),
        ["added add/add", "bin binary", "text content"]
    );
    ws.sh("echo by hand > text; printf 'h\\0' > bin");
    assert_eq!(listed(&ws.sbx("status").json()), ["added add/add"]);
    ws.sbx("merge --continue --theirs").ok();
    assert_eq!(ws.sh("cat text bin added both; ls kept || true"), "by hand\nh\0theirs\nours\n");
    let commit = &ws.sbx("show").json()["commit"];
    assert_eq!(
        (&commit["message"], &commit["metadata"]),
        (&"both".into(), &serde_json::json!({ "k": "v" }))
    );
}

#[test]
fn undo_walks_back_through_a_merge() {
    let forked = Forked::new("echo 0 > a", "echo 1 > a", "echo 2 > a; echo new > b");
    let (ws, before) = (&forked.ours, forked.ours.snapshot());
    ws.sbx("merge side/1").fails(exit::REFUSED);
    ws.sh("echo 3 > a; sbx merge --continue; sbx undo");
    assert_eq!(ws.sbx("status").json()["merging"], id_of(ws, "side/1"));
    ws.sbx("undo").ok();
    ws.snapshot().assert_eq(&before);
    assert_eq!(ws.sbx("status").json()["merging"], "");
}

#[test]
fn a_file_may_hold_lines_like_markers_of_its_own() {
    let forked = Forked::new("(echo '<<<<<<< HEAD'; seq 5) > a", "echo 1 >> a", "echo 2 >> a");
    forked.ours.sbx("merge side/1").fails(exit::REFUSED);
    forked.ours.sbx("merge --continue").fails(exit::REFUSED);
    forked.ours.sh("sed -i '7,$d' a; sbx merge --continue");
}

#[test]
fn a_conflict_without_markers_that_is_left_alone_is_named() {
    let forked = Forked::new("echo 0 > a", "rm a", "echo 1 > a");
    assert_contains(
        &forked.ours.sbx("merge side/1").run().expect(exit::REFUSED).text(),
        "a; deleted in ours",
    );
    assert_contains(
        &forked.ours.sbx("merge --continue").run().expect(0).stderr,
        "modify/delete conflict at \"a\"",
    );
    assert_eq!(forked.ours.sbx("cat HEAD:a").ok(), "1\n");
}

//! The commands of a VM's workspace.

use std::fs;

use serde_json::json;

use crate::common::{assert_contains, exit, mounts_under, wait_until};
use crate::guest::{FREE_PAGE, Model, PAGE, pattern};
use crate::lab::{Lab, has_ended};

scenarios! {
    anywhere: [
        a_commit_holds_the_files_of_one_instant,
        forks_diverge_without_affecting_each_other,
        rollback_saves_what_it_replaces_and_undo_brings_it_back,
        checkout_switches_the_branch_and_the_process,
        suspend_ends_the_process_and_resume_goes_on,
        suspend_works_when_the_branch_has_moved_on,
        stop_saves_off_the_branch,
        commit_every_checkpoints_by_itself,
        a_refused_or_repeated_commit_costs_no_dirty_pages,
        a_restore_that_fails_leaves_the_vm_as_it_was,
        gc_keeps_what_a_running_vm_stands_on,
        concurrent_commands_on_one_vm_take_turns,
        files_beside_a_vm_stay_in_its_commits,
        removing_a_workspace_ends_its_vm_and_leaves_nothing,
    ],
    as_root: [],
}

/// Where such a user has no FUSE or userfaultfd, memory and disks are plain files.
#[test]
fn a_plain_user_runs_vms_with_whatever_the_host_allows() {
    let lab = Lab::unprivileged();
    let mut guest = lab.boot("");
    guest.work(1);
    let saved = guest.commit();
    guest.sbx("fork -n 1 --to ../forks").ok();
    lab.guest("forks/1", &saved.model).work(2);
    guest.work(3);
    guest.sbx("rollback").ok();
    guest.assert_back_at(&saved);
}

fn a_commit_holds_the_files_of_one_instant(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(5);
    let reply = guest.sbx("commit -m first").json();
    assert!(reply["paused_micros"].as_u64().unwrap() > 0);
    let saved = guest.saved_as(reply["id"].as_str().unwrap());
    guest.work(10);

    let memory = guest.sbx("cat HEAD:memory").bytes();
    assert_eq!(memory.len(), 64 << 20);
    assert!(memory[(FREE_PAGE * PAGE) as usize..].starts_with(&pattern(FREE_PAGE, 5)));
    assert!(guest.sbx("cat HEAD:disks/data").bytes() == saved.model.disk());
    let record = lab.machine_record(&saved.id);
    assert_eq!(record["drives"][0]["path"], "disks/data");
    assert_eq!(record["cpu"]["arch"], "x86_64");
    assert!(fs::read(lab.join("disk.img")).unwrap() == Model::default().disk());

    guest.assert_intact();
    assert_eq!(guest.sbx("status").json()["vm_state"], "running");
    lab.restore(&saved, "again", "");
}

fn forks_diverge_without_affecting_each_other(lab: &Lab) {
    let mut source = lab.boot("");
    source.work(1);
    let committed = source.commit();
    source.work(2);
    source.sbx("fork -n 4 --to ../try").ok();
    assert_eq!(lab.tip("main"), committed.id);

    let mut forks = [1, 2, 3, 4].map(|n| lab.guest(&format!("try/{n}"), &source.model));
    for (seed, fork) in (10..).zip(&mut forks) {
        fork.assert_intact();
        fork.work(seed);
    }
    source.assert_intact();
    for (n, fork) in (1..).zip(&forks) {
        fork.assert_intact();
        let saved = fork.commit();
        assert_eq!(lab.tip(&format!("try/{n}")), saved.id);
        lab.restore(&saved, &format!("check-{n}"), "");
    }
    // The fork's snapshot reset the source's dirty pages; its next commit must have them still.
    lab.restore(&source.commit(), "source-again", "");

    source.sbx(&format!("fork {} -n 1 --to ../old", committed.id)).ok();
    lab.guest("old/1", &committed.model).assert_intact();
}

fn rollback_saves_what_it_replaces_and_undo_brings_it_back(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    let first = guest.commit();
    guest.work(2);
    let second = guest.commit();
    guest.work(3);

    let process = lab.pid(&guest);
    guest.sbx("rollback HEAD~1 --dry-run").ok();
    assert_eq!(lab.pid(&guest), process);

    let reply = guest.sbx("rollback HEAD~1").json();
    let unsaved = guest.saved_as(reply["saved"].as_str().unwrap());
    guest.assert_back_at(&first);
    assert_eq!(lab.tip("main"), first.id);
    assert_contains(&guest.sbx("log --saved --json").ok(), &unsaved.id);
    wait_until("the old process to end", || has_ended(process));

    guest.sbx("undo").ok();
    guest.assert_back_at(&unsaved);
    assert_eq!(lab.tip("main"), second.id);

    assert_eq!(guest.sbx("rollback --discard").json()["saved"], "");
    guest.assert_back_at(&second);
}

fn checkout_switches_the_branch_and_the_process(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    let first = guest.commit();
    guest.work(2);
    let side = guest.saved_as(guest.sbx("commit -q -b side").line());
    guest.work(3);

    let reply = guest.sbx("checkout main").json();
    let unsaved = guest.saved_as(reply["saved"].as_str().unwrap());
    guest.assert_back_at(&first);
    guest.work(4);
    assert_eq!(guest.commit().id, lab.tip("main"));
    assert_eq!(lab.tip("side"), side.id);
    lab.restore(&unsaved, "unsaved", "");

    lab.write("plain/file", "text");
    lab.sbx("commit --repo vm --branch plain --dir plain").ok();
    assert_contains(&guest.sbx("checkout plain").fails(exit::USAGE), "not a VM");
    guest.assert_intact();
}

fn suspend_ends_the_process_and_resume_goes_on(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    let process = lab.pid(&guest);
    let id = guest.sbx("vm suspend -q").line();
    assert!(has_ended(process));
    assert_eq!(lab.tip("main"), id);
    assert_eq!(lab.listed(&guest)["state"], "suspended");
    assert_contains(&guest.sbx("commit").fails(exit::REFUSED), "sbx vm resume");

    // As after a reboot: no server, no mount, nothing in memory.
    lab.sbx("serve --stop --all").ok();
    wait_until("the holder to leave", || mounts_under(lab.path()).is_empty());

    guest.sbx("vm resume").ok();
    guest.assert_intact();
    guest.work(2);
    lab.restore(&guest.commit(), "again", "");
}

fn suspend_works_when_the_branch_has_moved_on(lab: &Lab) {
    let mut behind = lab.boot("");
    let first = behind.commit();
    lab.sbx("vm start main --repo vm --to ahead").ok();
    let tip = lab.guest("ahead", &first.model).commit();

    behind.work(1);
    behind.sbx("vm suspend").ok();
    behind.sbx("vm resume").ok();
    behind.assert_intact();
    assert_eq!(lab.tip("main"), tip.id);
}

fn stop_saves_off_the_branch(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    let committed = guest.commit();
    guest.work(2);
    let process = lab.pid(&guest);
    let reply = guest.sbx("vm stop").json();
    assert!(has_ended(process));
    assert_eq!(lab.listed(&guest)["state"], "stopped");
    assert_eq!(lab.tip("main"), committed.id);
    lab.restore(&guest.saved_as(reply["saved"].as_str().unwrap()), "saved", "");

    guest.sbx("vm resume").ok();
    guest.assert_back_at(&committed);
}

fn commit_every_checkpoints_by_itself(lab: &Lab) {
    let mut guest = lab.boot("--commit-every 200ms");
    guest.commit();
    guest.work(1);
    let commits = || guest.sbx("log").json()["commits"].as_array().unwrap().len();
    // One commit may have been under way while the guest worked.
    let enough = commits() + 2;
    wait_until("two checkpoints", || commits() >= enough);
    guest.sbx("vm stop --discard").ok();
    lab.restore(&guest.saved_as(lab.tip("main")), "again", "");
}

fn a_refused_or_repeated_commit_costs_no_dirty_pages(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    let first = guest.sbx("commit -q --request-id step-1").line();
    guest.commit();
    guest.work(2);
    guest.sbx(&format!("commit --expect {first}")).fails(exit::REFUSED);
    let repeated = guest.sbx("commit --request-id step-1").json();
    assert_eq!((&repeated["id"], &repeated["replayed"]), (&json!(first), &json!(true)));

    let reply = guest.sbx("commit").json();
    assert_eq!(reply["warnings"], json!([]), "it should still be a Diff");
    lab.restore(&guest.saved_as(reply["id"].as_str().unwrap()), "again", "");
}

fn a_restore_that_fails_leaves_the_vm_as_it_was(lab: &Lab) {
    let mut guest = lab.boot("");
    let good = guest.commit();
    let broken = lab.recommit(&good, "broken", |files, _| files.write("vmstate", "not a vmstate"));
    guest.work(1);

    let message = guest.sbx(&format!("rollback {}", broken.id)).fails(exit::FAILED);
    assert_contains(&message, "Firecracker");
    guest.assert_intact();
    assert_eq!(lab.tip("main"), good.id);
    lab.restore(&guest.commit(), "again", "");

    lab.sbx("vm start broken --repo vm --to never -b never").fails(exit::FAILED);
    assert!(!lab.has("never"));
    lab.sbx("show never --repo vm").fails(exit::NOT_FOUND);
}

fn gc_keeps_what_a_running_vm_stands_on(lab: &Lab) {
    // The imported disk is in no commit of a branch yet.
    let mut guest = lab.boot("");
    lab.sbx("gc --now").ok();
    guest.assert_intact();
    guest.commit();

    // After the undo it runs on a safety commit, and after the fork its Diffs build on another
    // commit that no branch leads to.
    guest.work(1);
    guest.sbx("rollback").ok();
    guest.sbx("undo").ok();
    guest.work(2);
    guest.sbx("fork -n 1 --to ../forks").ok();
    lab.sbx("workspace rm forks/1 --discard --with-branch").ok();
    lab.sbx("gc --now").ok();

    guest.assert_intact();
    guest.work(3);
    lab.restore(&guest.commit(), "again", "");
    lab.sbx("verify").ok();
}

fn concurrent_commands_on_one_vm_take_turns(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    guest.commit();
    let commands =
        ["commit", "rollback", "commit", "fork -n 1 --to ../forks", "status", "rollback"];
    for running in commands.map(|command| guest.sbx(command).spawn()) {
        running.wait().expect(0);
    }
    guest.assert_intact();
    lab.restore(&guest.commit(), "again", "");
}

fn files_beside_a_vm_stay_in_its_commits(lab: &Lab) {
    let first = lab.boot("").commit();
    lab.sbx(&format!("checkout {} --repo vm --to out", first.id)).ok();
    lab.write("notes/plan", "step one");
    let commit = "commit -q --repo vm --branch both --memory out/memory --vmstate out/vmstate \
        --disk data=out/disks/data --dir notes";
    lab.sbx(commit).ok();

    lab.sbx("vm start both --repo vm --to both").ok();
    let mut guest = lab.guest("both", &first.model);
    guest.work(1);
    guest.commit();
    assert_eq!(guest.sbx("cat HEAD:files/plan").ok(), "step one");
}

fn removing_a_workspace_ends_its_vm_and_leaves_nothing(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    let process = lab.pid(&guest);
    let reply = lab.sbx("workspace rm vm --delete").json();
    assert!(has_ended(process) && !lab.has("vm"));
    assert_eq!(lab.sbx("vm list").json()["vms"], json!([]));
    assert_eq!(fs::read_dir(lab.store().join("vms/runs")).unwrap().count(), 0);
    lab.restore(&guest.saved_as(reply["saved"].as_str().unwrap()), "saved", "");
}

//! `commit --firecracker`: VMs that an orchestrator launched.

use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use crate::common::{Mount, assert_contains, exit, seeds};
use crate::guest::Model;
use crate::lab::{Foreign, Lab};

scenarios! {
    anywhere: [
        a_full_is_taken_unless_a_diff_is_asked_for,
        a_diff_follows_the_process_and_not_the_branch,
        a_paused_vm_stays_paused,
        a_vm_without_dirty_tracking_gets_fulls,
        a_replaced_drive_file_is_refused,
        a_killed_capture_leaves_the_vm_running_and_the_next_one_right,
        what_is_no_running_firecracker_is_named,
        a_vm_of_sbx_is_not_captured_behind_its_back,
    ],
    as_root: [drives_are_reflinked_where_the_filesystem_can, absolute_drive_paths_restore_without_touching_the_original],
}

/// A running guest whose drive has a path relative to Firecracker's directory.
pub fn launch(lab: &Lab, edit: impl FnOnce(&mut Value)) -> Foreign {
    let mut config = lab.config(64);
    lab.write("theirs/images/root.img", Model::default().disk());
    config["drives"][0]["path_on_host"] = json!("images/root.img");
    edit(&mut config);
    let vm = lab.launch("theirs", Some(&config));
    assert_eq!(vm.guest.ask("n"), 0);
    vm
}

fn a_full_is_taken_unless_a_diff_is_asked_for(lab: &Lab) {
    let mut vm = launch(lab, |_| {});
    vm.guest.work(1);
    vm.commit("");
    vm.guest.work(2);
    // The orchestrator's own snapshot takes the dirty pages with it.
    vm.api("PATCH /vm", json!({ "state": "Paused" }));
    let theirs = json!({ "snapshot_type": "Diff", "snapshot_path": "s", "mem_file_path": "m" });
    assert_eq!(vm.api("PUT /snapshot/create", theirs), Value::Null);
    vm.api("PATCH /vm", json!({ "state": "Resumed" }));

    lab.restore(&vm.commit(""), "restored", "");
    assert_eq!(vm.state(), "Running");
}

fn a_diff_follows_the_process_and_not_the_branch(lab: &Lab) {
    let mut vm = launch(lab, |_| {});
    vm.guest.work(1);
    let first = vm.capture("--diff").json();
    assert_contains(&first["warnings"].to_string(), "Full");
    vm.guest.work(2);
    vm.commit("--diff");
    lab.sbx("rollback main~1 --repo vm --branch main").ok();

    vm.guest.work(3);
    let third = vm.capture("--diff").json();
    assert_eq!(third["warnings"], json!([]));
    lab.restore(&vm.guest.saved_as(third["id"].as_str().unwrap()), "restored", "");
}

fn a_paused_vm_stays_paused(lab: &Lab) {
    let mut vm = launch(lab, |_| {});
    vm.guest.work(1);
    vm.api("PATCH /vm", json!({ "state": "Paused" }));
    lab.restore(&vm.commit(""), "restored", "");
    assert_eq!(vm.state(), "Paused");
}

fn a_vm_without_dirty_tracking_gets_fulls(lab: &Lab) {
    let mut vm = launch(lab, |config| config["machine-config"]["track_dirty_pages"] = json!(false));
    vm.commit("--diff");
    vm.guest.work(1);
    let reply = vm.capture("--diff").json();
    assert_contains(&reply["warnings"].to_string(), "track_dirty_pages");
    lab.restore(&vm.guest.saved_as(reply["id"].as_str().unwrap()), "restored", "");
}

fn a_replaced_drive_file_is_refused(lab: &Lab) {
    let vm = launch(lab, |_| {});
    lab.sh("cp disk.img theirs/new; mv theirs/new theirs/images/root.img");
    assert_contains(&vm.capture("").fails(exit::FAILED), "no longer the file");
    assert_eq!(vm.state(), "Running");
}

fn a_killed_capture_leaves_the_vm_running_and_the_next_one_right(lab: &Lab) {
    let mut vm = launch(lab, |_| {});
    vm.commit("--diff");
    let started = Instant::now();
    vm.commit("--diff");
    let usual = started.elapsed();

    for seed in seeds(10) {
        vm.guest.work(2 * seed + 1);
        let capture = vm.capture("--diff").spawn();
        std::thread::sleep(usual.mul_f32(fastrand::Rng::with_seed(seed).f32()));
        capture.kill();

        lab.sbx("repo list").ok();
        assert_eq!(vm.state(), "Running");
        vm.guest.work(2 * seed + 2);
        let saved = vm.commit("--diff");
        let memory = lab.sbx(&format!("cat {}:memory --repo vm", saved.id)).bytes();
        for (page, content) in &saved.model.pages {
            assert!(memory[*page as usize * 4096..].starts_with(content), "page {page:x}");
        }
    }
    lab.restore(&vm.commit("--diff"), "restored", "");
}

fn what_is_no_running_firecracker_is_named(lab: &Lab) {
    let commit = "commit --repo vm --branch main --firecracker nothing.sock";
    assert_contains(&lab.sbx(commit).fails(exit::NOT_FOUND), "nothing.sock");
    let idle = lab.launch("idle", None);
    assert_contains(&idle.capture("").fails(exit::FAILED), "has not started a VM");
}

fn a_vm_of_sbx_is_not_captured_behind_its_back(lab: &Lab) {
    let guest = lab.boot("");
    let socket = lab.listed(&guest)["api_socket"].clone();
    let commit = lab.sbx("commit --repo vm --branch other --firecracker");
    let message = commit.arg(socket.as_str().unwrap()).fails(exit::REFUSED);
    assert_contains(&message, guest.path().to_str().unwrap());
}

/// The store is elsewhere and too small for a copy of the drive, so only a reflink can succeed.
fn drives_are_reflinked_where_the_filesystem_can(lab: &Lab) {
    let _store = Mount::new(lab, "store", "mount -t tmpfs -o size=24m,mode=700 tmpfs");
    lab.sh("truncate -s 400M xfs.img; mkfs.xfs -q -m reflink=1 xfs.img");
    let xfs = Mount::new(lab, "xfs", "mount -o loop xfs.img");
    xfs.sh("cp ../disk.img .; head -c 48M /dev/zero >> disk.img");
    let mut config = lab.config(64);
    config["drives"][0]["path_on_host"] = json!(xfs.join("disk.img"));
    let mut vm = lab.launch("theirs", Some(&config));
    vm.guest.work(1);

    let saved = vm.commit("");
    let disk = lab.sbx("cat main:disks/data --repo vm").bytes();
    assert!(disk.starts_with(&saved.model.disk()));
    assert_eq!(xfs.sh("ls -A"), "disk.img\n");
}

fn absolute_drive_paths_restore_without_touching_the_original(lab: &Lab) {
    let mut vm = lab.launch("theirs", Some(&lab.config(64)));
    vm.guest.work(1);
    let saved = vm.commit("");

    lab.sbx("fork main --repo vm -n 1 --to plain").ok();
    let mut one = lab.restore(&saved, "one", "-b one");
    one.sbx("fork -n 1 --to ../more").ok();
    let mut two = lab.guest("more/1", &saved.model);
    one.work(2);
    two.work(3);
    for guest in [&one, &two, &vm.guest] {
        guest.assert_intact();
    }

    // With no record of the path, the load opens the original; it must never run on it.
    let unrecorded = lab.recommit(&saved, "bare", |_, record| *record = Value::Null);
    lab.restore(&unrecorded, "bare", "").work(4);
    vm.guest.assert_intact();

    drop(vm);
    fs::remove_file(lab.join("disk.img")).unwrap();
    lab.restore(&two.commit(), "three", "--memory uffd");
    assert!(!lab.has("disk.img"));
}

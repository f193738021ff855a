//! Failures that only the stand-in can be told to have, and snapshots that do not fit.

use std::fs;

use serde_json::json;

use crate::common::{assert_contains, exit, wait_until};
use crate::external::launch;
use crate::lab::{Lab, double_of};

scenarios! {
    anywhere: [another_cpu_is_refused_unless_forced, bad_requests_change_nothing],
    as_root: [],
}

fn another_cpu_is_refused_unless_forced(lab: &Lab) {
    let guest = lab.boot("");
    let saved = guest.commit();
    let here = lab.machine_record(&saved.id)["cpu"]["vendor"].clone();
    let moved = lab.recommit(&saved, "moved", |_, record| record["cpu"]["vendor"] = json!("Other"));

    let message = lab.sbx("vm start moved --repo vm --to new").fails(exit::REFUSED);
    for part in ["Other", here.as_str().unwrap(), "--force"] {
        assert_contains(&message, part);
    }
    let process = lab.pid(&guest);
    guest.sbx("checkout moved").fails(exit::REFUSED);
    assert_eq!(lab.pid(&guest), process);
    lab.restore(&moved, "new", "--force");
}

fn bad_requests_change_nothing(lab: &Lab) {
    let start = |flags: &str| lab.sbx(&format!("vm start --config vm.json --to vm {flags}"));
    let mut config = lab.config(64);
    lab.write("vm.json", config.to_string());
    assert_contains(&start("--firecracker-bin ./nope").fails(exit::NOT_FOUND), "SBX_FIRECRACKER");
    assert_contains(&start("--commit-every 1ms").fails(exit::USAGE), "shortest");
    assert_contains(&start("--net eth9=tap0").fails(exit::USAGE), "eth9");

    config["boot-source"]["kernel_image_path"] = json!("disk.img");
    lab.write("vm.json", config.to_string());
    assert_contains(&start("").fails(exit::FAILED).to_lowercase(), "kernel");
    assert!(!lab.has("vm"));
    assert_eq!(lab.sbx("vm list").json()["vms"], json!([]));

    lab.write("vm/mine", "keep");
    start("").fails(exit::REFUSED);
    assert_eq!(lab.read("vm/mine"), "keep");
    assert_contains(&lab.workspace("plain").sbx("vm suspend").fails(exit::USAGE), "of a sandbox");
}

#[test]
fn another_snapshot_format_is_refused_with_both_sides_named() {
    let lab = Lab::with_double();
    lab.boot("").commit();
    let start = |flags| {
        let call = lab.sbx(&format!("vm start main --repo vm --to old {flags}"));
        call.env("SBX_FIRECRACKER", double_of("1.15.0"))
    };
    let message = start("").fails(exit::REFUSED);
    for part in ["10.0.0", "1.16.1", "9.0.0", "1.15.0"] {
        assert_contains(&message, part);
    }
    assert_contains(&start("--force").fails(exit::FAILED), "Invalid data version");
}

#[test]
fn after_a_failed_capture_the_vm_runs_and_the_next_commit_is_a_full() {
    let lab = Lab::with_double();
    let mut guest = lab.boot("");
    for (seed, fault) in [(1, "fsync"), (2, "refuse")] {
        let before = guest.commit();
        guest.work(seed);
        guest.ask(&format!("!{fault}"));
        assert_contains(&guest.sbx("commit").fails(exit::FAILED), "/snapshot/create");
        assert_eq!(lab.tip("main"), before.id);

        guest.work(seed + 10);
        let reply = guest.sbx("commit").json();
        assert_contains(&reply["warnings"].to_string(), "Full");
        lab.restore(&guest.saved_as(reply["id"].as_str().unwrap()), fault, "");
    }
}

#[test]
fn a_custom_cpu_template_is_recorded_by_every_restore() {
    let lab = Lab::with_double();
    let mut config = lab.config(64);
    config["cpu-config"] = json!({ "msr_modifiers": [] });
    let fork = lab.restore(&lab.boot_with(&config, "").commit(), "fork", "-b fork");
    assert_eq!(lab.machine_record(&fork.commit().id)["cpu_template"], "custom");
}

#[test]
fn a_failed_safety_commit_stops_a_rollback_and_a_suspend() {
    let lab = Lab::with_double();
    let mut guest = lab.boot("");
    guest.commit();
    guest.work(1);
    for command in ["rollback", "vm suspend", "vm stop"] {
        guest.ask("!fsync");
        guest.sbx(command).fails(exit::FAILED);
        guest.assert_intact();
    }
}

#[test]
fn a_firecracker_that_dies_in_a_capture_is_reported_and_its_disks_are_kept() {
    let lab = Lab::with_double();
    let mut guest = lab.boot("");
    let committed = guest.commit();
    guest.work(1);
    guest.ask("!crash");
    assert_contains(&guest.sbx("commit").fails(exit::FAILED), "panicked");
    wait_until("sbx to notice", || lab.listed(&guest)["state"] == "crashed");
    let saved = lab.listed(&guest)["saved"].clone();
    let disk = guest.sbx(&format!("cat {}:disks/data", saved.as_str().unwrap()));
    assert!(disk.bytes() == guest.model.disk());
    guest.sbx("vm resume").ok();
    guest.assert_back_at(&committed);
}

#[test]
fn a_guest_that_shuts_down_has_exited_and_not_crashed() {
    let lab = Lab::with_double();
    let guest = lab.boot("");
    guest.write("console.in", "x\n");
    wait_until("sbx to notice", || lab.listed(&guest)["state"] != "running");
    let listed = lab.listed(&guest);
    assert_eq!((&listed["state"], &listed["saved"]), (&json!("exited"), &json!("")));
}

#[test]
fn a_failed_capture_of_a_foreign_vm_forces_a_full_and_leaves_vsock_working() {
    let lab = Lab::with_double();
    let mut vm = launch(&lab, |config| config["vsock"] = json!({"guest_cid": 3, "uds_path": "v"}));
    for (seed, fault) in [(1, "fsync"), (2, "refuse")] {
        vm.commit("--diff");
        vm.guest.work(seed);
        vm.guest.ask(&format!("!{fault}"));
        vm.capture("--diff").fails(exit::FAILED);
        assert_eq!(vm.guest.ask("v"), 0, "vsock hangs");
        lab.restore(&vm.commit("--diff"), fault, "");
    }
}

#[test]
fn the_next_run_resumes_a_vm_that_a_killed_sbx_had_paused() {
    let lab = Lab::with_double();
    let mut vm = launch(&lab, |_| {});
    vm.commit("--diff");
    vm.guest.work(1);
    vm.guest.ask("!stall");
    let tmpfs = tempfile::tempdir_in("/dev/shm").unwrap();
    let capture = vm.capture("--diff").env("SBX_STAGING_DIR", tmpfs.path()).spawn();
    wait_until("the pause", || vm.guest.read("console.log").ends_with("stalled\n"));
    capture.kill();
    vm.guest.write("go-on", "");
    assert_eq!(vm.state(), "Paused");
    assert_eq!(fs::read_dir(tmpfs.path()).unwrap().count(), 1);

    lab.sbx("log --repo vm").ok();
    assert_eq!(vm.state(), "Running");
    assert_eq!(fs::read_dir(tmpfs.path()).unwrap().count(), 0);
    lab.restore(&vm.commit("--diff"), "restored", "");
}

#[test]
fn an_interrupt_during_the_pause_waits_for_the_resume() {
    let lab = Lab::with_double();
    let vm = launch(&lab, |_| {});
    vm.guest.ask("!stall");
    let mut capture = vm.capture("").spawn();
    wait_until("the pause", || vm.guest.read("console.log").ends_with("stalled\n"));
    capture.signal(rustix::process::Signal::TERM);
    vm.guest.write("go-on", "");
    assert!(!capture.wait().status.success());
    assert_eq!(vm.state(), "Running");
    lab.sbx("repo list").ok();
}

#[test]
fn releases_with_corrupt_diffs_get_fulls() {
    let lab = Lab::with(double_of("1.14.1"));
    let mut config = lab.config(64);
    config["memory-hotplug"] = json!({ "total_size_mib": 0 });
    let reply = lab.boot_with(&config, "").sbx("commit").json();
    assert_contains(&reply["warnings"].to_string(), "corrupt Diffs");
}

mod root {
    use super::*;
    use crate::common::Mount;
    use crate::guest::FREE_PAGE;

    /// There a Diff of one page shows 2 MiB of data, which would zero its 511 neighbours.
    #[test]
    #[ignore = "needs root"]
    fn a_tmpfs_with_huge_pages_is_not_used_for_diffs() {
        let lab = Lab::with_double();
        let huge = Mount::new(&lab, "huge", "mount -t tmpfs -o huge=always,size=1g tmpfs");
        let serve = lab.sbx("serve").env("SBX_STAGING_DIR", huge.path());
        let _server = crate::common::Server::start(serve, lab.store());
        let mut guest = lab.boot("");
        guest.work(5);
        guest.commit();
        guest.write_memory(FREE_PAGE + 9..FREE_PAGE + 10, 7);
        lab.restore(&guest.commit(), "again", "");
        assert_contains(&lab.sbx("doctor").run().text(), "does not report holes");
    }
}

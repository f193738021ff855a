//! What is left when the holder or Firecracker is killed.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{assert_contains, exit, seeds, wait_until};
use crate::guest::Guest;
use crate::lab::{Lab, has_ended};

scenarios! {
    anywhere: [
        a_kill_during_a_commit_loses_nothing_acknowledged,
        newer_disks_are_saved_alone_after_a_kill_of_the_holder,
        newer_plain_disks_are_saved_alone_after_a_kill_of_the_holder,
        newer_disks_are_saved_alone_after_a_kill_of_firecracker,
        disks_that_only_a_fork_has_stored_are_saved_after_a_kill,
        a_host_that_shuts_down_suspends_its_vms,
    ],
    as_root: [],
}

/// As a power cut would, but for the page cache.
fn kill_all(lab: &Lab, firecracker: u64) {
    let holder = lab.holder();
    let all = [Some(holder), lab.server()];
    for signal in [Signal::STOP, Signal::KILL] {
        all.iter().flatten().for_each(|process| kill_process(*process, signal).unwrap());
    }
    wait_until("all to end", || all.iter().flatten().all(has_ended) && has_ended(firecracker));
}

fn a_kill_during_a_commit_loses_nothing_acknowledged(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.commit();
    guest.work(1);
    let started = Instant::now();
    let mut acknowledged = guest.commit();
    let usual = started.elapsed();

    for seed in seeds(16) {
        guest.work(seed + 2);
        let firecracker = lab.pid(&guest);
        let commit = guest.sbx("commit -q").spawn();
        let share = fastrand::Rng::with_seed(seed).f32() * 1.3;
        std::thread::sleep(usual.mul_f32(share).min(Duration::from_secs(1)));
        kill_all(lab, firecracker);
        let outcome = commit.wait();

        // A commit that was not acknowledged may have been made, but then it is whole.
        let tip = lab.tip("main");
        if outcome.status.success() {
            assert_eq!(tip, outcome.text().trim());
        }
        if tip != acknowledged.id {
            acknowledged = guest.saved_as(tip);
        }
        assert_eq!(lab.listed(&guest)["state"], "crashed");
        guest.sbx("vm resume").ok();
        guest.assert_back_at(&acknowledged);
    }
    lab.sbx("verify").ok();
}

fn newer_disks_are_saved_alone_after_a_kill_of_the_holder(lab: &Lab) {
    assert_disks_survive(lab, "", |guest| kill_all(lab, lab.pid(guest)));
}

fn newer_plain_disks_are_saved_alone_after_a_kill_of_the_holder(lab: &Lab) {
    let kill = |guest: &Guest| kill_all(lab, lab.pid(guest));
    assert_disks_survive(lab, "--copy-disks", kill);
}

fn newer_disks_are_saved_alone_after_a_kill_of_firecracker(lab: &Lab) {
    assert_disks_survive(lab, "", |guest| {
        kill_process(Pid::from_raw(lab.pid(guest) as i32).unwrap(), Signal::KILL).unwrap();
        wait_until("sbx to notice", || lab.listed(guest)["state"] != "running");
    });
}

/// The fork's capture leaves the disk with no dirty block, and yet newer than `HEAD`.
fn disks_that_only_a_fork_has_stored_are_saved_after_a_kill(lab: &Lab) {
    assert_disks_survive(lab, "", |guest| {
        guest.sbx("fork --to ../forks").ok();
        guest.sbx("vm stop ../forks/1 --discard").ok();
        kill_all(lab, lab.pid(guest));
    });
}

fn assert_disks_survive(lab: &Lab, flags: &str, crash: impl FnOnce(&Guest)) {
    let mut guest = lab.boot(flags);
    guest.work(1);
    let committed = guest.commit();
    guest.work(2);
    crash(&guest);

    let listed = lab.listed(&guest);
    assert_eq!(listed["state"], "crashed");
    let saved = listed["saved"].as_str().unwrap();
    assert!(guest.sbx(&format!("cat {saved}:disks/data")).bytes() == guest.model.disk());
    guest.sbx(&format!("cat {saved}:memory")).fails(exit::NOT_FOUND);
    assert_contains(&guest.sbx("log --saved --json").ok(), saved);

    guest.sbx("vm resume").ok();
    guest.assert_back_at(&committed);
}

fn a_host_that_shuts_down_suspends_its_vms(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.work(1);
    guest.sbx("fork -n 2 --to ../forks").ok();
    let mut fork = lab.guest("forks/2", &guest.model);
    fork.work(2);
    let all = [lab.server().unwrap(), lab.holder()];
    all.iter().for_each(|process| kill_process(*process, Signal::TERM).unwrap());
    wait_until("both to end", || all.iter().all(has_ended));

    for guest in [&guest, &fork] {
        assert_eq!(lab.listed(guest)["state"], "suspended");
        guest.sbx("vm resume").ok();
        guest.assert_intact();
    }
}

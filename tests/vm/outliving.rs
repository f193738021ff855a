//! VMs while their server is stopped or killed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::common::{assert_lacks, seeds, wait_until};
use crate::guest::{FREE_PAGE, Guest, Saved};
use crate::lab::{Lab, has_ended};

scenarios! {
    anywhere: [
        a_guest_runs_on_and_its_next_commit_is_a_diff,
        a_vm_that_ends_while_no_server_runs_has_its_disks_saved,
        a_hundred_kills_lose_nothing,
    ],
    as_root: [a_restored_guest_keeps_its_memory_and_disks_with_every_backend],
}

fn kill_server(lab: &Lab) {
    if let Some(server) = lab.server().filter(|server| kill_process(*server, Signal::KILL).is_ok())
    {
        wait_until("the server to end", || has_ended(server));
    }
}

#[track_caller]
fn commit_a_diff(guest: &Guest) -> Saved {
    let reply = guest.sbx("commit").json();
    assert_lacks(&reply["warnings"].to_string(), "Full");
    guest.saved_as(reply["id"].as_str().unwrap())
}

fn a_guest_runs_on_and_its_next_commit_is_a_diff(lab: &Lab) {
    let mut guest = lab.boot("");
    let process = lab.pid(&guest);
    let stop = |lab: &Lab| drop(lab.sbx("serve --stop").ok());
    for (seed, end) in [(1, kill_server as fn(&Lab)), (3, stop)] {
        guest.work(seed);
        end(lab);
        guest.work(seed + 1);
        lab.restore(&commit_a_diff(&guest), &format!("copy{seed}"), "");
        assert_eq!(lab.pid(&guest), process);
    }
}

fn a_restored_guest_keeps_its_memory_and_disks_with_every_backend(lab: &Lab) {
    let (mut first, far) = (lab.boot(""), FREE_PAGE + 0x1000..FREE_PAGE + 0x1004);
    first.write_memory(far.clone(), 9);
    let saved = first.commit();
    for (name, flags) in [("fuse", ""), ("uffd", ""), ("copy", "--copy-disks")] {
        let mut guest = lab.restore(&saved, name, &format!("-b {name} --memory {name} {flags}"));
        guest.work(1);
        kill_server(lab);
        // These pages were never touched, so the guest may be waiting for them when a server comes.
        thread::scope(|scope| {
            scope.spawn(|| guest.assert_memory(far.clone()));
            assert_eq!(lab.listed(&guest)["memory"], name);
        });
        guest.work(2);
        lab.restore(&commit_a_diff(&guest), &format!("{name}-copy"), "").assert_memory(far.clone());
    }
}

fn a_vm_that_ends_while_no_server_runs_has_its_disks_saved(lab: &Lab) {
    let mut guest = lab.boot("");
    let (committed, process) = (guest.commit(), lab.pid(&guest));
    guest.work(1);
    kill_server(lab);
    kill_process(Pid::from_raw(process as i32).unwrap(), Signal::KILL).unwrap();
    wait_until("Firecracker to end", || has_ended(process));

    let listed = lab.listed(&guest);
    assert_eq!(listed["state"], "crashed");
    let disk = guest.sbx(&format!("cat {}:disks/data", listed["saved"].as_str().unwrap()));
    assert!(disk.bytes() == guest.model.disk());
    guest.sbx("vm resume").ok();
    guest.assert_back_at(&committed);
}

/// Each kill comes at a random moment of a commit, while gc runs and a fork checks itself.
fn a_hundred_kills_lose_nothing(lab: &Lab) {
    let first = lab.boot("").commit();
    let [mut guest, mut busy] =
        ["one", "busy"].map(|name| lab.restore(&first, name, &format!("-b {name}")));
    let (processes, is_over) = ([lab.pid(&guest), lab.pid(&busy)], AtomicBool::new(false));
    let started = Instant::now();
    let mut acknowledged = vec![guest.commit()];
    let usual = started.elapsed().min(Duration::from_secs(1));

    thread::scope(|scope| {
        let _over = SetOnDrop(&is_over);
        scope.spawn(|| {
            for seed in (1..).take_while(|_| !is_over.load(SeqCst)) {
                busy.work(seed);
                busy.assert_intact();
                thread::sleep(Duration::from_millis(50));
            }
        });
        for seed in seeds(100) {
            guest.work(seed + 1);
            let (commit, gc) = (guest.sbx("commit").arg("--json").spawn(), lab.sbx("gc").spawn());
            thread::sleep(usual.mul_f32(fastrand::Rng::with_seed(seed).f32() * 2.0));
            kill_server(lab);
            let (commit, _) = (commit.wait(), gc.wait());
            if commit.status.success() {
                assert_lacks(&commit.json()["warnings"].to_string(), "Full");
                acknowledged.push(guest.saved_as(commit.json()["id"].as_str().unwrap()));
            }
            assert_eq!(lab.api(&guest, "GET /", json!(null))["state"], "Running");
        }
    });

    assert_eq!([lab.pid(&guest), lab.pid(&busy)], processes);
    guest.assert_intact();
    acknowledged.extend([commit_a_diff(&guest), commit_a_diff(&busy)]);
    lab.sbx("verify").ok();
    for saved in &acknowledged {
        guest.sbx(&format!("checkout {}", saved.id)).ok();
        guest.assert_back_at(saved);
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

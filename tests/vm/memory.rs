//! Where a restored guest's memory comes from.

use std::fs;
use std::ops::Range;

use serde_json::{Value, json};

use crate::common::{assert_contains, exit, noise, wait_until, write_at};
use crate::guest::{FREE_PAGE, PAGE, Saved};
use crate::lab::{Foreign, Lab, has_ended};

scenarios! {
    anywhere: [],
    as_root: [
        forks_share_the_pages_that_they_only_read,
        damaged_memory_ends_the_vm_and_is_never_served,
        touched_pages_are_prefetched_next_time,
        serve_memory_feeds_vms_that_others_launch,
        a_vm_of_another_size_is_ended_and_not_left_frozen,
    ],
}

pub const DATA_PAGES: u64 = 2048;

/// A commit of a guest with 8 MiB of noise after its own pages.
pub fn filled(lab: &Lab) -> Saved {
    let guest = lab.boot("");
    let mut saved = guest.commit();
    guest.sbx("vm stop --discard").ok();
    let pages = FREE_PAGE..FREE_PAGE + DATA_PAGES;
    saved.model.pages = pages.map(|page| (page, noise(page, PAGE))).collect();
    lab.recommit(&saved, "filled", |files, _| {
        let data: Vec<u8> = saved.model.pages.values().flatten().copied().collect();
        write_at(&files.join("memory"), FREE_PAGE * PAGE, &data);
    })
}

/// Restores a guest that touches `pages`. Only its first two seconds count, so on a busy machine
/// this takes several restores, each of which starts from what the last one recorded.
pub fn record_working_set(lab: &Lab, saved: &Saved, pages: Range<u64>) {
    let is_recorded = || {
        let files = fs::read_dir(lab.store().join("cache")).unwrap().flatten();
        let hints = files.filter(|file| file.path().extension() == Some("working-set".as_ref()));
        let parse = |hint: fs::DirEntry| serde_json::from_slice(&fs::read(hint.path()).ok()?).ok();
        let covers = |(start, end)| start <= pages.start * PAGE && pages.end * PAGE <= end;
        hints.filter_map(parse).any(|ranges: Vec<(u64, u64)>| ranges.into_iter().any(covers))
    };
    let is_done = (0..20).any(|attempt| {
        let guest = lab.restore(saved, &format!("touching-{attempt}"), "--memory uffd");
        guest.ask(&format!("t {:x} {:x}", pages.start, pages.end - pages.start));
        guest.sbx("vm stop --discard").ok();
        is_recorded()
    });
    assert!(is_done, "the pages never got into the working set");
}

/// A figure, in KiB, of the 64 MiB mapping that is the guest's memory.
fn guest_kib(pid: u64, field: &str) -> u64 {
    let smaps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let value = |line: &str| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
    let lines = smaps.lines();
    let mut lines = lines.skip_while(|line| !(line.starts_with("Size:") && value(line) == 65536));
    value(lines.find(|line| line.starts_with(field)).unwrap())
}

fn forks_share_the_pages_that_they_only_read(lab: &Lab) {
    let saved = filled(lab);
    lab.restore(&saved, "source", "").sbx("fork HEAD -n 4 --to ../forks").ok();
    let forks = [1, 2, 3, 4].map(|n| lab.guest(&format!("forks/{n}"), &saved.model));
    for fork in &forks {
        fork.ask(&format!("t {FREE_PAGE:x} {DATA_PAGES:x}"));
    }
    let total = |field| forks.iter().map(|fork| guest_kib(lab.pid(fork), field)).sum::<u64>();
    assert!(total("Rss:") >= 4 * DATA_PAGES * 4);
    assert!(total("Pss:") < 2 * DATA_PAGES * 4, "{} KiB", total("Pss:"));
}

fn touched_pages_are_prefetched_next_time(lab: &Lab) {
    let saved = filled(lab);
    let first = lab.restore(&saved, "first", "--memory uffd");
    assert!(guest_kib(lab.pid(&first), "Rss:") < DATA_PAGES * 4);
    first.sbx("vm stop --discard").ok();
    record_working_set(lab, &saved, FREE_PAGE..FREE_PAGE + DATA_PAGES);

    // This guest is not asked to touch them.
    let second = lab.restore(&saved, "second", "--memory uffd");
    let pid = lab.pid(&second);
    wait_until("the prefetch", || guest_kib(pid, "Rss:") >= DATA_PAGES * 4);
    second.assert_memory(FREE_PAGE + DATA_PAGES - 8..FREE_PAGE + DATA_PAGES + 8);
}

fn damaged_memory_ends_the_vm_and_is_never_served(lab: &Lab) {
    let saved = filled(lab);
    let packs = fs::read_dir(lab.store().join("packs")).unwrap().flatten();
    let size = |pack: &fs::DirEntry| pack.metadata().unwrap().len();
    let noisy = packs.max_by_key(size).unwrap();
    write_at(&noisy.path(), size(&noisy) / 2, b"damage");

    for backend in ["uffd", "fuse"] {
        lab.sbx(&format!("vm start filled --repo vm --to {backend} --memory {backend}")).ok();
        let guest = lab.guest(backend, &saved.model);
        guest.write("console.in", format!("t {FREE_PAGE:x} {DATA_PAGES:x}\n"));
        wait_until("the VM to end", || {
            assert_eq!(guest.read("console.log"), "", "the guest read every page");
            lab.listed(&guest)["state"] == "crashed"
        });
    }
}

/// Loads the files that [`filled`] checked out, with memory from `pages.sock`.
fn load(lab: &Lab, dir: &str, saved: &Saved) -> Foreign {
    let mut vm = lab.launch(dir, None);
    vm.guest.sh("cp -r ../filled-files/disks .");
    let request = json!({
        "snapshot_path": "../filled-files/vmstate",
        "mem_backend": { "backend_type": "Uffd", "backend_path": "../pages.sock" },
        "resume_vm": true,
    });
    vm.guest.model = saved.model.clone();
    vm.api("PUT /snapshot/load", request);
    vm
}

fn serve_memory_feeds_vms_that_others_launch(lab: &Lab) {
    let saved = filled(lab);
    let serve = "vm serve-memory filled --repo vm --socket pages.sock";
    lab.sbx(serve).ok();
    assert_contains(&lab.sbx(serve).fails(exit::REFUSED), "pages.sock");
    let (mut one, two) = (load(lab, "one", &saved), load(lab, "two", &saved));
    one.guest.work(1);
    one.guest.assert_intact();
    two.guest.assert_intact();

    // Stopping fills what is missing, so pages that were never touched are right afterwards.
    lab.sbx("vm serve-memory --stop --socket pages.sock").ok();
    assert!(!lab.has("pages.sock"));
    one.guest.assert_memory(FREE_PAGE + DATA_PAGES - 8..FREE_PAGE + DATA_PAGES + 8);
    assert_eq!(one.api("PATCH /vm", json!({ "state": "Paused" })), Value::Null);
}

fn a_vm_of_another_size_is_ended_and_not_left_frozen(lab: &Lab) {
    let saved = filled(lab);
    lab.recommit(&saved, "short", |files, _| drop(files.sh("truncate -s 32M memory")));
    lab.sbx("vm serve-memory short --repo vm --socket pages.sock").ok();
    let vm = load(lab, "theirs", &saved);
    wait_until("Firecracker to be killed", || has_ended(vm.child.id()));
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn pages_given_back_read_as_zeros_and_not_as_the_snapshot() {
        let lab = Lab::with_double();
        let mut guest = lab.restore(&filled(&lab), "paged", "--memory uffd");
        // One that was read already, and some that were not.
        for (first, count) in [(FREE_PAGE + 1, 1), (FREE_PAGE + 1000, 3)] {
            guest.ask(&format!("r {first:x} {count:x}"));
            guest.model.pages.retain(|page, _| !(first..first + count).contains(page));
            guest.assert_memory(first - 1..first + 5);
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn huge_page_guests_are_restored_through_userfaultfd() {
        let lab = Lab::with_double();
        let mut config = lab.config(64);
        config["machine-config"]["huge_pages"] = json!("2M");
        let mut guest = lab.boot_with(&config, "");
        guest.work(1);
        let restored = lab.restore(&guest.commit(), "again", "");
        assert_eq!(lab.listed(&restored)["memory"], "uffd");
        let forced = lab.sbx("vm start main --repo vm --to file --memory fuse");
        assert_contains(&forced.fails(exit::USAGE), "huge pages");
    }
}

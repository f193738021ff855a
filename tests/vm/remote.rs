//! A VM that resumes on another host before its data has arrived.

use std::fs;

use crate::common::{MIB, disk_usage, wait_until};
use crate::guest::{FREE_PAGE, PAGE};
use crate::lab::Lab;
use crate::memory::{DATA_PAGES, filled, record_working_set};

scenarios! {
    anywhere: [],
    as_root: [a_lazy_pull_resumes_with_its_working_set_and_is_pushed_back],
}

/// The pages that the guest reads after its first restore, in the middle of its data.
const TOUCHED: std::ops::Range<u64> = FREE_PAGE + 1024..FREE_PAGE + 1536;

/// What the store has of the remote's packs, pulled or fetched on demand.
fn arrived_bytes(lab: &Lab) -> u64 {
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let fetched = entries(lab.store().join("remotes")).map(|remote| remote.join("frames"));
    let files = fetched.chain([lab.store().join("packs")]).flat_map(entries);
    files.map(|file| disk_usage(&file)).sum()
}

fn a_lazy_pull_resumes_with_its_working_set_and_is_pushed_back(lab: &Lab) {
    let saved = filled(lab);
    record_working_set(lab, &saved, TOUCHED);
    // Both before any other restore, which would record a working set of its own.
    let remotes = ["fuse", "uffd"].map(|backend| {
        let url = format!("file://{}", lab.join(format!("remote-{backend}")).display());
        lab.sbx(&format!("remote add {backend} {url} --repo vm")).ok();
        lab.sbx(&format!("push {backend} filled --repo vm")).ok();
        (backend, url)
    });

    for (backend, url) in remotes {
        let other = Lab::with(lab.firecracker.clone());
        other.sbx(&format!("remote add {backend} {url} --repo vm")).ok();
        other.sbx(&format!("pull {backend} filled --repo vm --lazy")).ok();
        assert!(arrived_bytes(&other) < MIB / 8);

        other.sbx(&format!("branch {backend} filled --repo vm")).ok();
        other.sbx(&format!("vm start {backend} --repo vm --to moved --memory {backend}")).ok();
        let mut guest = other.guest("moved", &saved.model);
        // This guest is not asked to touch them.
        let touched_bytes = (TOUCHED.end - TOUCHED.start) * PAGE;
        wait_until("the working set", || arrived_bytes(&other) >= touched_bytes);
        guest.assert_intact();
        guest.assert_memory(TOUCHED);
        let arrived = arrived_bytes(&other);
        assert!(arrived < 2 * touched_bytes, "{arrived} bytes early on with {backend}");
        guest.assert_memory(FREE_PAGE + DATA_PAGES - 8..FREE_PAGE + DATA_PAGES + 8);
        guest.work(1);
        let moved = guest.commit();
        let arrived = arrived_bytes(&other);
        assert!(arrived < DATA_PAGES * PAGE * 3 / 4, "{arrived} bytes with {backend}");

        guest.sbx("push").ok();
        lab.sbx(&format!("pull {backend} {backend} --repo vm")).ok();
        let back = lab.restore(&moved, &format!("back-{backend}"), "");
        back.assert_memory(TOUCHED.end - 8..TOUCHED.end + 8);
    }
}

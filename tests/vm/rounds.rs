//! Random histories, checked against a model after every step.

use std::ops::Range;

use crate::common::{noise, seeds, write_at};
use crate::guest::{DISK_BLOCKS, FREE_PAGE, Guest, PAGE};
use crate::lab::Lab;

scenarios! {
    anywhere: [fifty_rounds, fifty_rounds_of_4_gib, fifty_rounds_on_plain_files],
    as_root: [fifty_rounds_through_userfaultfd, fifty_rounds_of_4_gib_through_userfaultfd],
}

const WINDOW: u64 = 16;

fn fifty_rounds(lab: &Lab) {
    rounds(lab, 64, "");
}

fn fifty_rounds_of_4_gib(lab: &Lab) {
    rounds(lab, 4096, "");
}

fn fifty_rounds_on_plain_files(lab: &Lab) {
    rounds(lab, 64, "--memory copy");
}

fn fifty_rounds_through_userfaultfd(lab: &Lab) {
    rounds(lab, 64, "--memory uffd");
}

fn fifty_rounds_of_4_gib_through_userfaultfd(lab: &Lab) {
    rounds(lab, 4096, "--memory uffd");
}

/// The pages in play: the first free ones, the last, and those on both sides of the gap at 3 GiB.
fn windows(mib: u64) -> Vec<Range<u64>> {
    let pages = mib << 8;
    let starts = [FREE_PAGE, (3 << 18) - WINDOW / 2, pages - WINDOW];
    let starts = starts.into_iter().filter(|start| *start < pages);
    starts.map(|start| start..start + WINDOW).collect()
}

fn assert_all(guest: &Guest, windows: &[Range<u64>]) {
    // This covers the first window.
    guest.assert_intact();
    windows[1..].iter().for_each(|pages| guest.assert_memory(pages.clone()));
}

fn rounds(lab: &Lab, mib: u64, flags: &str) {
    let windows = windows(mib);
    let booted = lab.boot_with(&lab.config(mib), flags);
    let mut first = booted.commit();
    booted.sbx("vm stop --discard").ok();

    // Data that the guest never wrote, so that every restore has to fetch it from the store.
    let pages = windows.iter().cloned().flatten();
    first.model.pages = pages.map(|page| (page, noise(page, PAGE))).collect();
    let first = lab.recommit(&first, "filled", |files, _| {
        for (page, content) in &first.model.pages {
            write_at(&files.join("memory"), page * PAGE, content);
        }
    });
    let mut guests =
        ["a", "b", "c"].map(|name| lab.restore(&first, name, &format!("-b {name} {flags}")));
    let mut history = vec![first];

    for seed in seeds(1) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for round in 0..50 {
            let guest = &mut guests[rng.usize(..3)];
            // More than one commit of a process makes a Diff on a Diff.
            for _ in 0..rng.u8(1..3) {
                for window in &windows {
                    let page = rng.u64(window.clone());
                    let zeros = rng.u8(..4) == 0;
                    let value = if zeros { 0 } else { rng.u64(1..) };
                    guest.write_memory(page..rng.u64(page..window.end) + 1, value);
                }
                let block = rng.u64(..DISK_BLOCKS - 4);
                guest.write_disk(block..block + rng.u64(1..5), rng.u64(..3));
                history.push(guest.commit());
            }
            assert_all(guest, &windows);

            let guest = &mut guests[rng.usize(..3)];
            let target = match rng.bool() {
                true => history.last().unwrap(),
                false => &history[rng.usize(..history.len())],
            };
            let command = match rng.bool() {
                true => format!("rollback {}", target.id),
                false => format!("checkout {} -b round-{seed}-{round}", target.id),
            };
            guest.sbx(&command).ok();
            guest.model = target.model.clone();
            assert_all(guest, &windows);
        }
    }
    lab.sbx("verify").ok();
}

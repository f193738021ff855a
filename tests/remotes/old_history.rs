//! Resuming a sandbox takes an index in proportion to its present state, whatever its age.

use crate::common::{MIB, PAGE, TestEnv, noise};
use crate::place::{Host, Place, bytes_under, received};

const PAGES: u64 = 2048;

/// Pages that are all different, and compress to almost nothing. Each step changes a few bytes of
/// the first half, which become deltas, and all of the second.
fn memory(step: u64) -> Vec<u8> {
    let page = |page: u64| {
        let is_rewritten = page >= PAGES / 2;
        let mut bytes =
            noise(page + u64::from(is_rewritten) * step * PAGES, 16).repeat(PAGE as usize / 16);
        bytes[..8].copy_from_slice(&step.to_le_bytes());
        bytes
    };
    (0..PAGES).map(page).collect::<Vec<_>>().concat()
}

fn push_step(host: &Host, step: u64) {
    host.env.write("memory", memory(step));
    host.env.sh("echo state > vmstate; sbx commit --repo ws --memory memory --vmstate vmstate; sbx push --repo ws");
}

#[test]
fn the_index_of_old_commits_is_fetched_only_when_one_is_read() {
    for place in [Place::directory(), Place::directory().shared().encrypted()] {
        let a = place.host_in(TestEnv::direct());
        (0..12).for_each(|step| push_step(&a, step));
        let all_bytes = 12 * PAGES * 20;
        for round in 0..2 {
            let b = place.host_in(TestEnv::direct());
            let fetched = || {
                let folders = std::fs::read_dir(b.env.store().join("remotes")).unwrap();
                folders
                    .map(|folder| bytes_under(&folder.unwrap().path().join("indexes")))
                    .sum::<u64>()
            };
            assert!(received(b.sbx("pull --lazy")) < MIB / 2);
            assert!(b.sbx("cat main:memory").bytes() == memory(11 + round));
            push_step(&b, 12 + round);
            assert!(fetched() < all_bytes * 2 / 3, "{} bytes in round {round}", fetched());
            assert!(b.sbx(&format!("cat main~{}:memory", 11 + round)).bytes() == memory(1));
            assert!(fetched() > all_bytes);
            b.sh("sbx verify; sbx gc --remote --now");
        }
        a.sh("sbx pull; sbx verify");
    }
}

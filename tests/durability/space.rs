//! Where the space goes.

use crate::common::{MIB, TestEnv, noise};
use crate::number;

#[track_caller]
fn assert_near(found: u64, wanted: u64) {
    assert!(found.abs_diff(wanted) <= wanted / 50 + 4096, "{found} is not about {wanted}");
}

#[test]
fn du_agrees_with_the_filesystem_and_with_what_deleting_frees() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("noise", noise(0, MIB));
    ws.sh("cp noise twin; truncate -s 8M hole; sbx commit; sbx checkout main -b side");
    ws.write("own", noise(1, MIB / 2));
    ws.write("text", Vec::from_iter(noise(2, MIB).iter().map(|byte| b'a' + byte % 16)));
    ws.sh("sbx commit; sbx checkout main");
    let other = env.workspace("other");
    other.write("noise", noise(0, MIB));
    other.commit("the same data");

    let usage = env.sbx("du").json();
    let total = |name: &str| number(&usage["totals"][name]);
    assert_eq!(format!("{}\tstore\n", total("disk_bytes")), env.sh("du -sxB1 store"));
    let parts = ["data", "structure", "garbage", "log", "index", "other"];
    assert_eq!(
        parts.map(|part| total(&format!("{part}_bytes"))).iter().sum::<u64>(),
        total("disk_bytes")
    );
    assert_eq!(total("logical_bytes"), 22 * MIB + MIB / 2);
    assert_eq!(total("saved_by_zeros"), 16 * MIB);
    assert_eq!(total("saved_by_dedup"), 4 * MIB);
    assert_eq!(total("saved_by_compression") + total("data_bytes"), 2 * MIB + MIB / 2);
    assert!(total("saved_by_compression") > MIB / 4);

    let [other, repo] = [0, 1].map(|at| &usage["repos"][at]);
    assert_near(number(&other["stored_bytes"]), MIB);
    assert_near(number(&other["exclusive_bytes"]), 0);
    let [main, side] = [0, 1].map(|at| &repo["branches"][at]);
    assert_eq!([number(&main["exclusive_bytes"]), number(&main["tip_bytes"])], [0, 10 * MIB]);
    assert_eq!(side["stored_bytes"], repo["stored_bytes"]);
    ws.sbx("branch -d side").ok();
    assert_near(
        number(&env.sbx("gc --now").json()["freed_bytes"]),
        number(&side["exclusive_bytes"]),
    );
}

#[test]
fn packs_that_are_full_of_small_objects_are_written_once_and_then_left_alone() {
    let env = TestEnv::direct();
    // Pages that compress to almost nothing, of which the second commit keeps two in three.
    let image = |is_kept: fn(u64) -> bool| {
        let mut image = vec![0; 15_000 * 4096];
        for (number, page) in (1..).zip(image.chunks_mut(4096)).filter(|(at, _)| is_kept(*at)) {
            page[..8].copy_from_slice(&number.to_le_bytes());
        }
        image
    };
    let images = [image(|_| true), image(|number| number % 3 > 0)];
    env.write("vmstate", "state");
    for image in &images {
        env.write("memory", image);
        env.sbx("commit --repo vm --branch main --memory memory --vmstate vmstate").ok();
    }
    env.sbx("prune --repo vm --keep-last 1").ok();
    assert!(number(&env.sbx("gc --now").json()["written_packs"]) > 1);
    // This one merges what the first left over with the second commit's own small pack.
    env.sbx("gc --now").ok();
    assert_eq!(number(&env.sbx("gc --now").json()["removed_packs"]), 0);
    let usage = env.sbx("du").json();
    assert_eq!(number(&usage["repos"][0]["unique_bytes"]), 10_000 * 4096 + 5);
    assert_eq!(number(&usage["totals"]["garbage_bytes"]), 0);
    assert!(env.sbx("cat --repo vm main:memory").bytes() == images[1]);
}

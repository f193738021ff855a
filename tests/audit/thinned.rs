//! Histories in which `prune` has dropped the contents of some commits.

use crate::common::{TestEnv, assert_contains, assert_lacks, exit};
use crate::guest::Guest;

#[test]
fn changes_in_a_gap_go_to_the_next_whole_commit() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let steps = ["echo 0 > f; touch g", "echo 1 >> f", "touch h", "touch i", "echo 4 >> f"];
    let ids = steps.map(|step| {
        ws.sh(step);
        ws.commit(step)
    });
    ws.sbx(&format!("tag start {}", ids[0])).ok();
    ws.sh("sbx prune --keep-last 2; sbx gc --now");
    ws.sbx(&format!("ls {}", ids[2])).fails(exit::NOT_FOUND);

    let log = ws.sbx("log -q -- f").run().expect(0);
    assert_eq!(Vec::from_iter(log.text().lines()), [&ids[4], &ids[3], &ids[0]]);
    assert_contains(&log.stderr, "thinned");
    assert_eq!(ws.sbx("log -q -- g").line(), ids[0]);

    let blame = ws.sbx("blame f").json();
    for (line, (step, approximate)) in [(0, false), (3, true), (4, false)].into_iter().enumerate() {
        assert_eq!(blame["lines"][line]["commit"], ids[step]);
        assert_eq!(blame["lines"][line]["approximate"], approximate);
    }

    let unsure = ws.sbx("bisect start HEAD -- test ! -e h").run().expect(exit::FAILED);
    assert_contains(&unsure.text(), &format!("  {}\n  {}\n  {}\n", ids[1], ids[2], ids[3]));
}

#[test]
fn disks_still_tell_once_memory_is_dropped() {
    let env = TestEnv::new();
    let guest = Guest::new(&env, "-t ext4", "echo old > f");
    let first = guest.commit();
    guest.edit("zap_block -f f -l 1 -p 99 0");
    let second = guest.commit();
    let third = guest.commit();
    guest.sbx("prune --keep-last 1 --memory-only").ok();
    guest.sbx("gc --now").ok();
    let log = guest.sbx("log -q -- disks/root/f").run().expect(0);
    assert_eq!(log.text(), format!("{second}\n{first}\n"));
    assert_lacks(&log.stderr, "thinned");
    assert_eq!(guest.sbx("log -q -- memory").line(), third);
}

//! `prune --remote` and `purge --remote`.

use crate::common::{MIB, TestEnv, assert_contains, exit, noise};
use crate::place::{Host, Place, any_file_holds, bytes_under};

/// Five versions of one file of a MiB, each pushed. The second has a tag.
fn versions(place: &Place) -> Host {
    let host = place.host_in(TestEnv::direct());
    for seed in 0..5 {
        host.commit_noise("file", seed, MIB);
        host.sh(if seed == 1 { "sbx tag golden; sbx push" } else { "sbx push" });
    }
    host
}

fn mebibytes(place: &Place) -> u64 {
    bytes_under(&place.path()) / MIB
}

#[test]
fn a_remote_is_thinned_as_a_store_would_be_and_the_store_is_left_alone() {
    for place in [Place::directory(), Place::directory().shared().encrypted()] {
        let (a, janitor) = (versions(&place), place.host());
        janitor.sbx("prune --remote").fails(exit::USAGE);
        let expected = a.sbx("prune --keep-last 2 --dry-run -q").ok();
        assert_eq!(expected.lines().count(), 2);
        assert_eq!(janitor.sbx("prune --remote --keep-last 2 --dry-run -q").ok(), expected);
        assert_eq!(janitor.sbx("prune --remote origin --keep-last 2 -q").ok(), expected);
        assert_eq!(janitor.sbx("prune --remote --keep-last 2 -q").ok(), "");
        janitor.sbx("gc --remote --now").ok();
        assert_eq!(mebibytes(&place), 3);
        a.sh("echo more > more; sbx commit; sbx push; sbx pull; sbx verify");
        assert!(a.sbx("cat main~5:file").bytes() == noise(0, MIB));
        let b = place.cloned();
        assert_eq!(b.sbx("log -q").ok(), a.sbx("log -q").ok());
        assert!(b.sbx("cat golden:file").bytes() == noise(1, MIB));
        assert_contains(&b.sbx("cat main~3:file").fails(exit::NOT_FOUND), "thinned");
        b.sbx("verify").ok();

        a.sh("sbx rollback main~3; sbx push --force-with-lease; sbx gc --remote --now");
        assert!(place.cloned().sbx("cat main:file").bytes() == noise(2, MIB));
        b.sh("sbx checkout golden; sbx branch -d main; sbx pull origin main");
        assert!(b.sbx("cat main:file").bytes() == noise(2, MIB));
    }
}

#[test]
fn what_a_lazy_reader_or_an_evicted_store_relies_on_stays_until_it_prunes_too() {
    let place = Place::directory();
    let (a, reader, janitor) = (versions(&place), place.host_in(TestEnv::direct()), place.host());
    reader.sbx("pull --lazy").ok();
    a.sbx("remote evict").ok();
    assert_contains(
        &janitor.sbx("prune --remote --keep-last 1").run().expect(0).stderr,
        "keep their space",
    );
    for host in [&reader, &a] {
        janitor.sbx("gc --remote --now").ok();
        assert_eq!(mebibytes(&place), 5);
        assert!(host.sbx("cat main~4:file").bytes() == noise(0, MIB));
        host.sh("sbx verify; sbx prune --keep-last 1; sbx gc --remote --now; sbx verify");
    }
    assert_eq!(mebibytes(&place), 2);
}

#[test]
fn what_an_unpushed_commit_took_from_a_pruned_one_is_fetched_first() {
    let place = Place::directory();
    let (a, reader) = (versions(&place), place.host_in(TestEnv::direct()));
    reader.sh("sbx pull --lazy; sbx checkout main~2 -b own; echo own > own; sbx commit");
    reader.sh("sbx prune --keep-last 1 --branch own; sbx branch -d main; sbx prune --keep-last 1");
    a.sbx("prune --remote --keep-last 1").ok();
    reader
        .sh("rm -rf $SBX_STORE/remotes/*/frames; sbx gc --now; sbx gc --remote --now; sbx verify");
    assert_eq!(mebibytes(&place), 2);
    assert!(reader.sbx("cat own:file").bytes() == noise(2, MIB));
}

#[test]
fn memory_alone_can_go() {
    let place = Place::directory();
    let (a, janitor, b) = (place.host(), place.host(), place.host());
    for seed in 0..3 {
        a.env.write("memory", noise(seed, MIB));
        a.env.write("disk", noise(10 + seed, 8192));
        a.env.sh("echo state > vmstate; sbx commit --repo ws --memory memory --vmstate vmstate --disk root=disk");
        a.sbx("push").ok();
    }
    janitor.sh("sbx prune --remote --keep-last 1 --memory-only; sbx gc --remote --now");
    assert_eq!(mebibytes(&place), 1);
    b.sh("sbx pull; sbx verify");
    assert!(b.sbx("cat main~2:disks/root").bytes() == noise(10, 8192));
    b.sbx("cat main~2:memory").fails(exit::NOT_FOUND);
    assert!(b.sbx("cat main:memory").bytes() == noise(2, MIB));
}

#[test]
fn a_purge_takes_every_copy_off_the_remote_even_under_a_lease_or_a_delta() {
    let place = Place::directory();
    let (a, reader, janitor) = (place.host(), place.host_in(TestEnv::direct()), place.host());
    let mut bytes = noise(1, 6000);
    let secret = bytes[3000..3032].to_vec();
    a.write("dir/config", &bytes);
    a.write("copy", &bytes);
    a.commit_noise("other", 2, 5000);
    a.sbx("push").ok();
    bytes[3000..3032].fill(7);
    a.write("dir/config", &bytes);
    a.sh("rm copy; sbx commit; sbx push");
    reader.sbx("pull --lazy").ok();

    janitor.sbx("purge absent --remote --yes").fails(exit::NOT_FOUND);
    assert_contains(
        &janitor.sbx("purge copy --remote").run().expect(exit::REFUSED).text(),
        "dir/config",
    );
    assert!(any_file_holds(&place.path(), &secret));
    janitor.sbx("purge copy --remote origin --yes").ok();
    assert!(!any_file_holds(&place.path(), &secret));
    a.sh("echo more > more; sbx commit; sbx push; sbx gc --remote --now");
    assert!(!any_file_holds(&place.path(), &secret));
    let b = place.cloned();
    b.sbx("verify").ok();
    assert_eq!(b.sbx("ls main~2 -q").ok().split_whitespace().count(), 2);
    assert!(b.sbx("cat main:dir/config").bytes() == bytes);
    assert!(reader.sbx("cat main~1:other").bytes() == noise(2, 5000));
    assert!(reader.sbx("cat main:dir/config").bytes() == bytes);
}

//! What holds for every kind of remote. Each case runs on a directory and on an S3 server, and on
//! a directory that is shared and encrypted.

use std::thread;

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, exit, noise, seeds, wait_until};
use crate::place::{Host, Place, files_under, fill, flip_byte, number, received, sent};

macro_rules! on_each {
    ($($case:ident),* $(,)?) => {
        mod file {$(
            #[test]
            fn $case() {
                super::$case(&super::Place::directory());
            }
        )*}
        mod fleet {$(
            #[test]
            fn $case() {
                super::$case(&super::Place::directory().shared().encrypted());
            }
        )*}
        mod s3 {$(
            #[test]
            #[ignore = "needs SeaweedFS"]
            fn $case() {
                super::$case(&super::Place::bucket());
            }
        )*}
    };
}

on_each! {
    history_arrives_exactly,
    only_what_is_missing_travels,
    deltas_travel_as_deltas,
    a_delta_on_another_repos_data_travels_whole,
    of_racing_hosts_one_wins,
    a_diverged_branch_is_merged_and_pushed,
    a_rollback_needs_a_fresh_lease,
    a_lazy_pull_fetches_what_is_read,
    work_on_a_lazy_pull_is_pushed_back,
    a_full_pull_ends_the_need_for_the_remote,
    eviction_keeps_what_is_not_pushed,
    gc_frees_what_nothing_reaches,
    gc_keeps_what_a_lazy_reader_has_leased,
    gc_keeps_the_bases_of_deltas,
    repair_fetches_damaged_data_again,
    thinned_history_travels,
    the_server_pushes_and_evicts_by_itself,
    a_long_run_of_pushes_stays_cheap_to_pull,
    random_work_on_two_hosts_matches_a_model,
}

fn history_arrives_exactly(place: &Place) {
    let (a, b) = (place.host(), place.host());
    assert_contains(&b.keyed("pull").fails(exit::NOT_FOUND), "no branch");
    fill(&a);
    a.commit("first");
    a.sbx("tag golden").ok();
    let first = a.snapshot();
    let tip = a.commit_noise("more", 2, 5000);
    assert_contains(&a.sbx("status").ok(), "2 commits not pushed to origin");
    assert_eq!(a.keyed("push -q").line(), tip);
    assert_lacks(&a.sbx("status").ok(), "not pushed");
    assert_eq!(a.keyed("remote show -q").ok(), "main\ngolden\n");

    assert_contains(&b.keyed("pull").ok(), "sbx checkout");
    assert_eq!(b.sbx("log main -q").ok(), a.sbx("log -q").ok());
    b.checked_out("main").snapshot().assert_eq(&a.snapshot());
    b.checked_out("golden").snapshot().assert_eq(&first);
    b.sbx("verify").ok();
    b.sbx("undo").ok();
    assert_eq!(b.sbx("branch -q").ok(), "");
}

fn only_what_is_missing_travels(place: &Place) {
    let (a, b) = (place.host(), place.host());
    a.commit_noise("big", 1, 3 * MIB);
    a.write("side", noise(2, 2 * MIB));
    a.sbx("commit -b side").ok();
    a.sbx("checkout main").ok();
    assert!((3 * MIB..4 * MIB).contains(&sent(a.keyed("push"))));
    assert_eq!(sent(a.keyed("push")), 0);
    assert!((2 * MIB..3 * MIB).contains(&sent(a.keyed("push origin side"))));
    assert!((3 * MIB..4 * MIB).contains(&received(b.keyed("pull"))));

    a.commit_noise("small", 3, 1000);
    assert!(sent(a.keyed("push")) < 4000);
    assert!(received(b.keyed("pull")) < if place.is_shared() { 20_000 } else { 4000 });
    assert!((2 * MIB..3 * MIB).contains(&received(b.keyed("pull --all"))));
    b.sbx("verify").ok();
}

fn deltas_travel_as_deltas(place: &Place) {
    let (a, b, lazy) = (place.host(), place.host(), place.host());
    a.commit_vm(0);
    a.keyed("push origin vm").ok();
    b.keyed("pull origin vm").ok();
    let memory = a.commit_vm(1);
    let bytes = sent(a.keyed("push origin vm"));
    assert!(bytes < 200 * 4096 / 10, "{bytes}");
    let pulled = received(b.keyed("pull origin vm"));
    assert!(pulled < 200 * 4096 / 10, "{pulled}");
    lazy.keyed("pull origin vm --lazy").ok();
    for host in [&b, &lazy] {
        assert!(host.keyed("cat vm:memory").bytes() == memory);
        host.keyed("verify").ok();
    }
}

fn a_delta_on_another_repos_data_travels_whole(place: &Place) {
    let (a, b) = (place.host(), place.host());
    let other = a.env.workspace("other");
    let mut bytes = noise(1, 6000);
    other.write("file", &bytes);
    other.write("neighbour", noise(2, 6000));
    other.commit("private");
    let secret = bytes[3000..3032].to_vec();
    bytes[3000..3032].fill(7);
    other.write("file", &bytes);
    other.commit("stored as a delta on the secret");
    a.write("file", &bytes);
    a.commit("shares that delta");
    assert!((6000..9000).contains(&sent(a.keyed("push"))));
    b.keyed("pull").ok();
    assert!(b.sbx("cat main:file").bytes() == bytes);
    assert!(crate::place::any_file_holds(b.env.store(), &bytes[..32]), "noise is stored as it is");
    assert!(!crate::place::any_file_holds(b.env.store(), &secret));
}

fn of_racing_hosts_one_wins(place: &Place) {
    let hosts: Vec<_> = (0..4).map(|_| place.host()).collect();
    for (seed, host) in (0..).zip(&hosts) {
        host.commit_noise("file", seed, 50_000);
        host.sbx(&format!("branch own-{seed}")).ok();
    }
    let race = |args: &dyn Fn(usize) -> String| {
        let running: Vec<_> =
            hosts.iter().enumerate().map(|(at, host)| host.keyed(&args(at)).spawn()).collect();
        running.into_iter().map(|running| running.wait()).collect::<Vec<_>>()
    };
    let (won, lost): (Vec<_>, Vec<_>) = race(&|_| "push -q".into())
        .into_iter()
        .partition(|outcome| outcome.status.code() == Some(0));
    assert_eq!(won.len(), 1);
    for outcome in lost {
        assert_contains(&outcome.expect(exit::REFUSED).stderr, "sbx pull origin main");
    }
    race(&|at| format!("push origin own-{at}"))
        .into_iter()
        .for_each(|outcome| drop(outcome.expect(0)));
    let witness = place.host();
    witness.keyed("pull --all").ok();
    assert_eq!(witness.tip("main"), won[0].text().trim());
    assert_eq!(witness.sbx("branch -q").ok().lines().count(), 5);
    witness.sbx("verify").ok();
}

fn a_diverged_branch_is_merged_and_pushed(place: &Place) {
    let a = place.host();
    a.commit_noise("base", 1, 100);
    a.keyed("push").ok();
    let b = place.cloned();
    let theirs = a.commit_noise("theirs", 2, 100);
    a.keyed("push").ok();
    let ours = b.commit_noise("ours", 3, 100);
    b.keyed("push").fails(exit::REFUSED);
    assert_contains(&b.keyed("pull").fails(exit::REFUSED), "sbx merge origin/main");
    assert_eq!((b.tip("main"), b.tip("origin/main")), (ours, theirs));
    b.sbx("merge origin/main").ok();
    assert_contains(&b.sbx("status").ok(), "2 commits not pushed");
    b.keyed("push").ok();
    a.keyed("pull").ok();
    a.checked_out("main").snapshot().without_mtimes().assert_eq(&b.snapshot().without_mtimes());
}

fn a_rollback_needs_a_fresh_lease(place: &Place) {
    let a = place.host();
    let first = a.commit_noise("file", 1, 100);
    a.commit_noise("file", 2, 100);
    a.keyed("push").ok();
    let b = place.cloned();
    a.sbx("rollback HEAD~1").ok();
    assert_contains(&a.keyed("push").fails(exit::REFUSED), "--force-with-lease");
    a.keyed("push --force-with-lease").ok();
    b.commit_noise("file", 3, 100);
    b.sbx("rollback main~2").ok();
    b.commit_noise("file", 4, 100);
    b.keyed("push").ok();
    assert_contains(&a.keyed("push --force-with-lease").fails(exit::REFUSED), "has moved");
    a.keyed("push origin --delete main").fails(exit::REFUSED);
    assert_eq!(place.cloned().tip("main~1"), first);
}

/// Forty files of 256 KiB, pushed.
fn big_tree(place: &Place) -> Host {
    let host = place.host();
    (0..40).for_each(|at| host.write(format!("dir{}/file{at}", at % 5), noise(at, 256 << 10)));
    host.commit("big");
    host.keyed("push").ok();
    host
}

fn a_lazy_pull_fetches_what_is_read(place: &Place) {
    let (a, b) = (big_tree(place), place.host());
    assert!(received(b.keyed("pull --lazy")) < 30_000);
    assert_eq!(b.sbx("log main -q").ok(), a.sbx("log -q").ok());
    assert!(b.keyed("cat main:dir2/file7").bytes() == noise(7, 256 << 10));
    let fetched = files_under(&b.env.store().join("remotes"));
    let fetched: u64 = fetched.iter().map(|file| crate::common::disk_usage(file)).sum();
    assert!(fetched + b.pack_bytes() < 2 * MIB, "{fetched}");
    b.keyed("verify").ok();
    b.sbx("gc --now").ok();
    b.checked_out("main").snapshot().assert_eq(&a.snapshot());
}

fn work_on_a_lazy_pull_is_pushed_back(place: &Place) {
    let (a, b, elsewhere) = (big_tree(place), place.host(), Place::directory());
    b.keyed("pull --lazy").ok();
    b.keyed("checkout main").ok();
    b.write("dir1/new", noise(99, 1000));
    b.keyed("commit").ok();
    b.sbx("gc --now").ok();
    assert!(sent(b.keyed("push")) < 20_000);
    a.keyed("pull").ok();
    a.checked_out("main").snapshot().assert_eq(&b.snapshot());

    b.sbx(&format!("remote add second {}", elsewhere.address())).ok();
    b.keyed("push second").ok();
    elsewhere.cloned().snapshot().assert_eq(&b.snapshot());
}

fn a_full_pull_ends_the_need_for_the_remote(place: &Place) {
    let (a, b) = (big_tree(place), place.host());
    b.keyed("pull --lazy").ok();
    b.keyed("pull").ok();
    assert!(b.pack_bytes() > 10 * MIB);
    assert_eq!(b.sbx("remote rm origin").run().expect(0).stderr, "");
    assert_eq!(files_under(&b.env.store().join("remotes")), [] as [std::path::PathBuf; 0]);
    b.sbx("checkout main").ok();
    b.snapshot().assert_eq(&a.snapshot());
}

fn eviction_keeps_what_is_not_pushed(place: &Place) {
    let a = big_tree(place);
    let other = a.env.workspace("other");
    other.write("shared", noise(3, 256 << 10));
    other.commit("the same bytes as a pushed file, in a repo with no remote");
    a.commit_noise("unpushed", 100, MIB);
    a.keyed("remote evict --to 6M").ok();
    assert!((4 * MIB..7 * MIB).contains(&a.pack_bytes()), "{}", a.pack_bytes());
    a.keyed("remote evict").ok();
    assert!((MIB + (256 << 10)..2 * MIB).contains(&a.pack_bytes()), "{}", a.pack_bytes());
    assert!(a.sbx("cat main:unpushed").bytes() == noise(100, MIB));
    assert!(other.sbx("cat main:shared").bytes() == noise(3, 256 << 10));
    assert!(
        !files_under(a.env.store()).iter().any(|file| file.parent().unwrap().ends_with("frames")),
        "nothing was fetched"
    );
    a.keyed("verify").ok();
    a.checked_out("main").snapshot().assert_eq(&a.snapshot());
}

/// Pushes `main`, and 2 MiB more on the branch `side`.
fn with_side_branch(place: &Place) -> Host {
    let host = place.host();
    host.commit_noise("kept", 1, MIB);
    host.write("side", noise(2, 2 * MIB));
    host.sbx("commit -b side").ok();
    host.keyed("push --all").ok();
    host
}

fn gc_frees_what_nothing_reaches(place: &Place) {
    let a = with_side_branch(place);
    a.keyed("push origin --delete side").ok();
    let foreseen = a.keyed("gc --remote --now --dry-run").json();
    let waiting = a.keyed("gc --remote").json();
    assert!(number(&foreseen["deleted_bytes"]) > 2 * MIB, "{foreseen}");
    assert!(number(&waiting["retired_bytes"]) > 2 * MIB, "{waiting}");
    assert_eq!(number(&waiting["deleted_bytes"]), 0);
    assert!(number(&waiting["live_bytes"]) < 3 * MIB / 2, "{waiting}");
    assert!(number(&a.keyed("gc --remote --now").json()["deleted_bytes"]) > 2 * MIB);
    assert_eq!(number(&a.keyed("gc --remote --now").json()["deleted_bytes"]), 0);
    assert!(place.cloned().sbx("cat main:kept").bytes() == noise(1, MIB));

    assert!(sent(a.keyed("push origin side")) > 2 * MIB);
    let b = place.host();
    b.keyed("pull origin side").ok();
    b.checked_out("side").snapshot().assert_eq(&a.snapshot());
}

fn gc_keeps_what_a_lazy_reader_has_leased(place: &Place) {
    let (a, reader) = (with_side_branch(place), place.host());
    a.write("waste", noise(3, MIB));
    a.sbx("commit -b waste").ok();
    a.keyed("push").ok();
    // In one pack with what is leased, which therefore moves.
    a.keyed("gc --remote --now").ok();
    reader.keyed("pull origin side --lazy").ok();
    a.keyed("push origin --delete side waste").ok();
    let collected = a.keyed("gc --remote --now").json();
    assert!((3 * MIB..7 * MIB / 2).contains(&number(&collected["live_bytes"])), "{collected}");
    assert!(reader.keyed("cat side:side").bytes() == noise(2, 2 * MIB));
}

fn gc_keeps_the_bases_of_deltas(place: &Place) {
    let (a, lazy) = (place.host(), place.host());
    let first = a.commit_vm(0);
    let second = a.commit_vm(1);
    a.env.sbx("commit --repo ws --branch alone --memory memory --vmstate vmstate").ok();
    a.keyed("push origin vm alone").ok();
    lazy.keyed("pull origin alone --lazy").ok();
    a.keyed("push origin --delete vm").ok();
    assert_eq!(number(&a.keyed("gc --remote --now").json()["commits"]), 1);
    assert!(lazy.keyed("cat alone:memory").bytes() == second);
    // The first state's nodes stayed as bases only, which must not pass for having that state.
    a.keyed("push origin vm").ok();
    let b = place.host();
    b.keyed("pull --all").ok();
    assert!(b.sbx("cat vm~1:memory").bytes() == first);
    b.sbx("verify").ok();
}

fn repair_fetches_damaged_data_again(place: &Place) {
    let a = place.host_in(TestEnv::direct());
    a.commit_noise("file", 1, MIB);
    a.commit_vm(0);
    let memory = a.commit_vm(1);
    a.keyed("push --all").ok();
    let packs = files_under(&a.env.store().join("packs"));
    flip_byte(&packs[0], MIB / 2);
    std::fs::remove_file(&packs[1]).unwrap();
    a.sbx("verify").fails(exit::DAMAGED);
    a.keyed("repair").ok();
    a.sbx("remote rm origin").ok();
    a.sbx("verify").ok();
    assert!(a.sbx("cat main:file").bytes() == noise(1, MIB));
    assert!(a.sbx("cat vm:memory").bytes() == memory);
}

fn thinned_history_travels(place: &Place) {
    let (a, b) = (place.host(), place.host());
    (0..4).for_each(|seed| drop(a.commit_noise("file", seed, MIB)));
    a.sbx("prune --keep-last 1").ok();
    a.sbx("gc --now").ok();
    assert!(sent(a.keyed("push")) < 2 * MIB);
    a.keyed("gc --remote --now").ok();
    b.keyed("pull").ok();
    assert_eq!(b.sbx("log main -q").ok().lines().count(), 4);
    assert!(b.sbx("cat main:file").bytes() == noise(3, MIB));
    assert_contains(&b.sbx("cat main~2:file").fails(exit::NOT_FOUND), "thinned");
    b.sbx("verify").ok();
}

fn the_server_pushes_and_evicts_by_itself(place: &Place) {
    let (a, b) = (place.host_in(TestEnv::direct()), place.host());
    a.commit_noise("before", 1, 3 * MIB);
    a.sbx("config set auto-push origin").ok();
    let _server = crate::common::Server::start(a.keyed("serve"), a.env.store());
    let is_pushed = || !a.sbx("status").ok().contains("not pushed");
    wait_until("what was there is pushed", is_pushed);
    let tip = a.commit_noise("after", 2, MIB);
    wait_until("the new commit is pushed", is_pushed);
    assert_eq!(b.keyed("pull -q").line(), tip);

    a.env.sbx("config set cache-size 2M").ok();
    wait_until("the store shrinks", || a.pack_bytes() < 2 * MIB);
    assert!(a.sbx("cat main:before").bytes() == noise(1, 3 * MIB));
}

fn a_long_run_of_pushes_stays_cheap_to_pull(place: &Place) {
    let a = place.host();
    for step in 0..36 {
        a.commit_noise(&format!("file{step}"), step, 300);
        assert!(sent(a.keyed("push")) < 12_000);
    }
    let requests = || number(&place.host().keyed("pull --lazy").json()["traffic"]["requests"]);
    assert!(requests() < 36 + 24);
    a.keyed("gc --remote --now").ok();
    assert!(requests() < 14);
    place.cloned().snapshot().assert_eq(&a.snapshot());
    if place.is_plain_directory() {
        assert!(files_under(&place.path().join("manifests")).len() < 32);
    }
}

/// One host pushes and deletes branches while another collects. Whatever was pushed must be whole.
fn random_work_on_two_hosts_matches_a_model(place: &Place) {
    let (a, collector) = (place.host(), place.host());
    let mut model = std::collections::BTreeMap::new();
    thread::scope(|scope| {
        let pusher = scope.spawn(|| {
            for seed in seeds(16) {
                let mut random = fastrand::Rng::with_seed(seed);
                let (branch, content) = (format!("b{}", random.u8(..3)), random.u64(..4));
                if model.remove(&branch).is_some() {
                    a.keyed(&format!("push origin --delete {branch}")).ok();
                    a.sbx(&format!("branch -d {branch}")).ok();
                }
                a.env.write("source/file", noise(content, 100_000));
                a.env.sbx(&format!("commit --repo ws --branch {branch} --dir source")).ok();
                a.keyed(&format!("push origin {branch}")).ok();
                model.insert(branch, content);
            }
        });
        while !pusher.is_finished() {
            let outcome = collector.keyed("gc --remote --now").run();
            assert!(matches!(outcome.status.code(), Some(0 | exit::REFUSED)), "{outcome}");
            thread::sleep(std::time::Duration::from_millis(100));
        }
    });
    collector.keyed("pull --all").ok();
    collector.sbx("verify").ok();
    for (branch, content) in model {
        assert!(collector.sbx(&format!("cat {branch}:file")).bytes() == noise(content, 100_000));
    }
}

//! A network that fails, through the proxy.

mod s3 {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::{Mutex, mpsc};
    use std::time::Duration;

    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    use crate::common::{
        MIB, Server, TestEnv, assert_contains, assert_lacks, exit, noise, wait_until,
    };
    use crate::place::{Place, any_file_holds, received, sent};
    use crate::proxy::{Fault, hold_first};
    use crate::seaweed::{KEY_ID, SECRET};

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn every_kind_of_passing_fault_is_retried() {
        let place = Place::bucket();
        let random = Mutex::new(fastrand::Rng::with_seed(4));
        let faults = [Fault::Unavailable, Fault::Cut, Fault::LoseReply, Fault::CutReply];
        place.proxy().set(move |_| {
            let delay = random.lock().unwrap().u64(..20);
            let choice = random.lock().unwrap().usize(..12);
            std::thread::sleep(Duration::from_millis(delay));
            faults.get(choice).copied().unwrap_or(Fault::None)
        });
        let (a, lazy) = (place.host(), place.host());
        for seed in 0..3 {
            a.commit_noise(&format!("file{seed}"), seed, 2 * MIB);
            a.keyed("push").ok();
        }
        lazy.keyed("pull --lazy").ok();
        a.keyed("gc --remote --now").ok();
        place.cloned().snapshot().assert_eq(&a.snapshot());
        lazy.checked_out("main").snapshot().assert_eq(&a.snapshot());
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_lost_reply_to_the_manifest_is_not_a_lost_race() {
        let (place, count) = (Place::bucket(), AtomicU64::new(0));
        place.proxy().set(move |seen| {
            match seen.is("PUT", "manifests") && count.fetch_add(1, SeqCst) == 0 {
                true => Fault::LoseReply,
                false => Fault::None,
            }
        });
        let a = place.host();
        let tip = a.commit_noise("file", 1, 100);
        assert_eq!(a.keyed("push -q").line(), tip);
        let mut written: Vec<_> = place
            .proxy()
            .take_log()
            .into_iter()
            .filter(|seen| seen.is("PUT", "manifests"))
            .map(|seen| seen.line)
            .collect();
        assert_eq!(written.len(), 2);
        written.dedup();
        assert_eq!(written.len(), 1, "the same manifest twice, and no second one");
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn killed_transfers_go_on_where_they_stopped() {
        let place = Place::bucket();
        let (a, b) = (place.host_in(TestEnv::direct()), place.host_in(TestEnv::direct()));
        a.commit_noise("file", 1, 28 * MIB);
        let (arrived, release) = hold_first(place.proxy(), |seen| seen.is("PUT", "indexes"));
        let push = a.keyed("push").spawn();
        arrived.recv().unwrap();
        push.kill();
        drop(release);
        assert_eq!(b.keyed("remote show -q").ok(), "", "refs move last");
        assert!(sent(a.keyed("push")) < MIB);

        let count = AtomicU64::new(0);
        place.proxy().set(move |seen| {
            match seen.is("GET", "packs") && count.fetch_add(1, SeqCst) >= 7 {
                true => Fault::Forbidden,
                false => Fault::None,
            }
        });
        b.keyed("pull").fails(exit::FAILED);
        assert_eq!(b.sbx("branch -q").ok(), "");
        place.proxy().heal();
        // Which requests got through is up to chance.
        let kept = b.pack_bytes();
        assert!(kept > MIB / 10, "{kept}");
        assert!((MIB..28 * MIB + MIB / 10 - kept).contains(&received(b.keyed("pull"))));
        assert!(b.sbx("cat main:file").bytes() == noise(1, 28 * MIB));
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_server_that_ignores_conditions_is_refused() {
        let place = Place::bucket();
        let a = place.host();
        a.commit_noise("file", 1, 100);
        for is_new in [true, false] {
            place.proxy().set(|_| Fault::IgnoreCondition);
            assert_contains(&a.keyed("push").fails(exit::FAILED), "create-only");
            assert!(
                !place.proxy().take_log().iter().any(|seen| seen.is("PUT", "manifests")),
                "new: {is_new}"
            );
            // Right one after another, and wrong in a race.
            place.proxy().set(|seen| {
                if seen.is("PUT", "probes") { Fault::IgnoreCondition } else { Fault::None }
            });
            assert_contains(&a.keyed("push").fails(exit::FAILED), "create-only");
            place.proxy().heal();
            a.keyed("push").ok();
            place.proxy().take_log();
            a.commit_noise("file", 2, 100);
        }
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_push_survives_a_gc_that_takes_what_it_relied_on_and_what_it_uploaded() {
        let place = Place::bucket();
        let (a, collector) = (place.host(), place.host());
        a.env.write("source/old", noise(1, MIB));
        a.env.sbx("commit --repo ws --branch old --dir source").ok();
        a.keyed("push origin old").ok();
        a.keyed("push origin --delete old").ok();
        a.write("old", noise(1, MIB));
        a.commit_noise("new", 2, MIB);
        let (arrived, release) = hold_first(place.proxy(), |seen| seen.is("PUT", "manifests"));
        let push = a.keyed("push").spawn();
        arrived.recv().unwrap();
        assert!(
            crate::place::number(&collector.keyed("gc --remote --now").json()["deleted_bytes"])
                > 2 * MIB
        );
        drop(release);
        push.wait().expect(0);
        place.cloned().snapshot().assert_eq(&a.snapshot());
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_gc_spares_what_a_push_revives_meanwhile() {
        let place = Place::bucket();
        let (a, collector) = (place.host(), place.host());
        a.commit_noise("file", 1, MIB);
        a.keyed("push").ok();
        a.keyed("push origin --delete main").ok();
        let (arrived, release) = hold_first(place.proxy(), |seen| seen.is("PUT", "manifests"));
        let gc = collector.keyed("gc --remote --now").spawn();
        arrived.recv().unwrap();
        assert!(sent(a.keyed("push")) < 2000);
        drop(release);
        gc.wait().expect(0);
        place.cloned().snapshot().assert_eq(&a.snapshot());
    }

    /// Several threads would store a small image's parts in whatever order they got to them.
    fn on_one_core<T>(work: impl FnOnce() -> T) -> T {
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        let result = work();
        sched_setaffinity(None, &allowed).unwrap();
        result
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_lazy_checkout_takes_few_requests() {
        let place = Place::bucket();
        let (a, b) = (place.host(), place.host());
        (0..600)
            .for_each(|at| a.write(format!("d{}/e{}/f{at}", at % 7, at % 11), noise(at, 10_000)));
        a.commit("many");
        let memory = on_one_core(|| a.commit_vm(0));
        a.keyed("push --all").ok();
        b.keyed("pull --all --lazy").ok();
        place.proxy().take_log();
        b.checked_out("main").snapshot().assert_eq(&a.snapshot());
        let log = place.proxy().take_log();
        assert!(
            log.len() < 15 && log.iter().map(|seen| seen.received).sum::<u64>() < 7 * MIB,
            "{log:#?}"
        );
        assert!(b.keyed("cat vm:memory").bytes() == memory);
        let log = place.proxy().take_log();
        assert!(log.len() < 15, "reading in order fetches ahead: {log:#?}");
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_callers_keys_reach_the_server_and_nothing_else() {
        let place = Place::bucket();
        let a = place.host_in(TestEnv::direct());
        a.commit_noise("file", 1, 100_000);
        assert_contains(&a.sbx("push").fails(exit::FAILED), "AWS_ACCESS_KEY_ID");
        let server = Server::start(a.sbx("serve"), a.env.store());
        assert_contains(&a.sbx("push").fails(exit::FAILED), "AWS_ACCESS_KEY_ID");
        assert!(place.proxy().take_log().is_empty(), "with no keys, nothing is asked");
        let refusal =
            a.keyed("push").env("AWS_SECRET_ACCESS_KEY", "the-wrong-secret").fails(exit::FAILED);
        assert_contains(&refusal, "refused the keys");
        a.keyed("push").ok();
        a.keyed("remote evict").ok();
        assert!(a.sbx("cat main:file").bytes() == noise(1, 100_000));
        let log = server.stop().to_string();
        for secret in [KEY_ID, SECRET, "the-wrong-secret"] {
            assert_lacks(&format!("{log}{refusal}"), secret);
            assert!(!any_file_holds(a.env.store(), secret.as_bytes()));
        }
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn auto_push_tries_again_after_an_outage() {
        let place = Place::bucket();
        let a = place.host_in(TestEnv::direct());
        let (refuse, refused) = mpsc::channel();
        place.proxy().set(move |_| {
            let _ = refuse.send(());
            Fault::Forbidden
        });
        a.sbx("config set auto-push origin").ok();
        let _server = Server::start(a.keyed("serve"), a.env.store());
        a.commit_noise("file", 1, 100);
        refused.recv().unwrap();
        assert_contains(&a.sbx("status").ok(), "1 commit not pushed");
        place.proxy().heal();
        wait_until("it is pushed", || !a.sbx("status").ok().contains("not pushed"));
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn keys_that_may_only_read_can_pull_lazily() {
        let place = Place::bucket();
        let (a, b) = (place.host(), place.host());
        a.commit_noise("file", 1, 1000);
        a.keyed("push").ok();
        place
            .proxy()
            .set(|seen| if seen.line.starts_with("GET") { Fault::None } else { Fault::Forbidden });
        assert_contains(&b.keyed("pull --lazy").run().expect(0).stderr, "no lease");
        assert!(b.keyed("cat main:file").bytes() == noise(1, 1000));
        let before = a.pack_bytes();
        assert_contains(&a.keyed("remote evict").run().expect(0).stderr, "stays");
        assert_eq!(a.pack_bytes(), before);
    }
}

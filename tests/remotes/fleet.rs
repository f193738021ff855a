//! Three stores on one shared, encrypted remote, with races and kills.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::common::{MIB, TestEnv, exit, noise, seeds};
use crate::place::{Host, Place, bytes_under};
use crate::sharing::{assert_whole_there, sandbox};

/// Losing every race to a busy rival is no fault.
fn maintain(host: &Host, command: &str) {
    let outcome = host.keyed(command).run();
    assert!(matches!(outcome.status.code(), Some(0 | exit::REFUSED)), "{outcome}");
}

/// Two repos come and go, and so join and leave their base, while a third store prunes and collects both.
#[test]
fn racing_pushes_prunes_and_collections_lose_nothing() {
    for seed in seeds(1) {
        let (place, janitor) = (Place::directory().shared().encrypted(), TestEnv::direct());
        let hosts = [0, 1].map(|number| sandbox(&place, number, 100));
        for repo in ["box0", "box1"] {
            janitor.sbx(&format!("remote add origin {} --repo {repo}", place.address())).ok();
        }
        // A push gives up after 50 lost races, so the janitor has fewer turns than that for each.
        let turns = [0, 1].map(|_| AtomicI32::new(0));
        let work = |number: u64| {
            let (host, mut random) = (&hosts[number as usize], Rng::with_seed(2 * seed + number));
            for _ in 0..5 {
                host.commit_noise("own", random.u64(..), random.u64(..MIB / 4));
                turns[number as usize].store(20, Relaxed);
                host.sbx("push").ok();
                assert_whole_there(&place, host);
                if random.bool() {
                    host.sbx("push origin --delete main").ok();
                    maintain(host, "gc --remote --now");
                }
            }
        };
        thread::scope(|scope| {
            let workers = [0, 1].map(|number| scope.spawn(move || work(number)));
            let mut random = Rng::with_seed(seed);
            while !workers.iter().all(|worker| worker.is_finished()) {
                let command =
                    ["gc --remote --now", "prune --remote --keep-last 1"][random.usize(..2)];
                let number = random.usize(..2);
                if turns[number].fetch_sub(1, Relaxed) <= 0 {
                    thread::sleep(Duration::from_millis(1));
                    continue;
                }
                let outcome = janitor.sbx(&format!("{command} --repo box{number}")).run();
                assert!(matches!(outcome.status.code(), Some(0 | exit::REFUSED)), "{outcome}");
            }
        });
        hosts.iter().for_each(|host| {
            drop(host.sh("sbx push; sbx push origin --delete main; sbx gc --remote --now"))
        });
        let left = janitor.call("find").arg(place.path()).args(["-type", "f", "-ls"]).ok();
        assert!(bytes_under(&place.path()) < MIB / 10, "{left}");
    }
}

mod s3 {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::{Mutex, mpsc};
    use std::time::Duration;

    use super::*;
    use crate::place::sent;
    use crate::proxy::{Fault, hold_first};
    use crate::sharing::IMAGE_BYTES;

    /// Kills the command at its write numbered `write`, which never arrives. False if it made fewer.
    fn kill_at(place: &Place, host: &Host, command: &str, write: u64) -> bool {
        let (count, (reach, reached)) = (AtomicU64::new(0), mpsc::channel());
        let reach = Mutex::new(reach);
        place.proxy().set(move |seen| {
            let is_write = !seen.line.starts_with("GET") && !seen.line.starts_with("HEAD");
            if count.fetch_add(is_write.into(), SeqCst) + u64::from(is_write) <= write {
                return Fault::None;
            }
            let _ = reach.lock().unwrap().send(());
            Fault::Unavailable
        });
        let mut running = host.keyed(command).spawn();
        let was_reached = loop {
            match reached.recv_timeout(Duration::from_millis(5)) {
                Err(_) if !running.has_exited() => {}
                outcome => break outcome.is_ok(),
            }
        };
        let outcome = running.kill();
        assert!(was_reached || outcome.status.success(), "{outcome}");
        place.proxy().heal();
        was_reached
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn each_command_can_be_killed_at_any_write() {
        for seed in seeds(1) {
            let (place, mut random) = (Place::bucket().shared().encrypted(), Rng::with_seed(seed));
            let hosts = [0, 1].map(|number| sandbox(&place, number, 1000));
            let reader = place.host_of(TestEnv::direct(), "box1");
            let mut survive = |host: &Host, command: &str, whole: &[&Host]| {
                let mut write = 0;
                while kill_at(&place, host, command, write) {
                    write += random.u64(1..4);
                    whole
                        .iter()
                        .filter(|_| random.u8(..3) == 0)
                        .for_each(|it| assert_whole_there(&place, it));
                }
                assert!(write > 0, "{command} wrote nothing");
                whole.iter().for_each(|host| assert_whole_there(&place, host));
            };
            survive(&hosts[0], "push", &[]);
            survive(&hosts[1], "push", &[&hosts[0]]);
            survive(&reader, "pull --lazy", &[]);
            hosts[1].commit_noise("own", 7, 1000);
            survive(&hosts[1], "push", &[]);
            hosts[1].commit_noise("own", 8, 1000);
            hosts[1].keyed("push").ok();
            survive(&hosts[1], "prune --remote --keep-last 1", &[&hosts[1]]);
            hosts[0].keyed("push origin --delete main").ok();
            survive(&hosts[0], "gc --remote --now", &[&hosts[1]]);
            survive(&hosts[1], "gc --remote --now", &[&hosts[1]]);
            assert!(reader.keyed("cat main:own").bytes() == noise(1001, 1000));
            reader.keyed("verify").ok();
        }
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_base_that_gc_takes_from_under_a_push_leaves_nothing_behind() {
        let place = Place::bucket().shared();
        let (host, janitor) = (sandbox(&place, 0, 100), place.host_of(TestEnv::direct(), "box0"));
        for command in ["push", "push origin --delete main", "gc --remote --now"] {
            host.keyed(command).ok();
        }
        let (arrived, release) = hold_first(place.proxy(), |seen| seen.is("PUT", "packs"));
        let push = host.keyed("push").spawn();
        arrived.recv().unwrap();
        janitor.keyed("gc --remote --now").ok();
        drop(release);
        push.wait().expect(0);
        assert_whole_there(&place, &host);
        host.keyed("push origin --delete main").ok();
        host.keyed("gc --remote --now").ok();
        let keys = place.keys();
        assert!(keys.contains("/manifests/") && !keys.contains("/bases/"), "{keys}");
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_killed_first_push_goes_on_in_its_base() {
        let place = Place::bucket().shared().encrypted();
        let hosts = [0, 1].map(|number| sandbox(&place, number, 100));
        let (arrived, release) = hold_first(place.proxy(), |seen| seen.is("PUT", "indexes"));
        let push = hosts[0].keyed("push").spawn();
        arrived.recv().unwrap();
        push.kill();
        drop(release);
        for host in &hosts {
            assert!(sent(host.keyed("push")) < IMAGE_BYTES / 100);
            assert_whole_there(&place, host);
        }
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn of_a_joiner_and_the_last_leaver_one_sees_the_other() {
        for holds_joiner in [true, false] {
            let place = Place::bucket().shared().encrypted();
            let [leaver, joiner] = [0, 1].map(|number| sandbox(&place, number, 100));
            leaver.keyed("push").ok();
            leaver.keyed("push origin --delete main").ok();
            let (push, gc) = (joiner.keyed("push"), leaver.keyed("gc --remote --now"));
            let (held, other) = if holds_joiner { (push, gc) } else { (gc, push) };
            let (arrived, release) = match holds_joiner {
                true => hold_first(place.proxy(), |seen| {
                    seen.is("PUT", "bases") && seen.is("PUT", "pins")
                }),
                false => hold_first(place.proxy(), |seen| {
                    seen.is("GET", "bases") && seen.line.contains("/open ")
                }),
            };
            let held = held.spawn();
            arrived.recv().unwrap();
            other.ok();
            drop(release);
            held.wait().expect(0);
            assert_whole_there(&place, &joiner);
        }
    }
}

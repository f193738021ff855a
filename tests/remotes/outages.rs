//! Throttling, outages, and servers that say no.

use crate::common::{TestEnv, assert_contains, exit};
use crate::place::keyed;
use crate::proxy::{Fault, Proxy};

/// A store whose remote is a server that treats each request as `fault` says.
fn facing(fault: fn(&str) -> Fault) -> TestEnv {
    let (env, server) = (TestEnv::new(), Proxy::start(0));
    server.set(move |seen| fault(&seen.line));
    env.sh("mkdir d; echo text > d/file; sbx commit --repo r --dir d");
    env.sbx(&format!(
        "remote add origin s3://b/r --endpoint http://127.0.0.1:{} --repo r",
        server.port
    ))
    .ok();
    env
}

#[test]
fn a_wrong_regions_error_names_the_right_one() {
    let env = facing(|_| {
        let body =
            "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-north-1</Region></Error>";
        Fault::Answer("400 Bad Request", body)
    });
    assert_contains(&keyed(env.sbx("push --repo r")).fails(exit::FAILED), "region eu-north-1");
    let env =
        facing(|_| Fault::Answer("301 Moved Permanently\r\nx-amz-bucket-region: eu-west-3", ""));
    assert_contains(&keyed(env.sbx("push --repo r")).fails(exit::FAILED), "region eu-west-3");
}

#[test]
fn a_server_without_conditional_writes_is_named_as_unfit() {
    let env = facing(|line| {
        Fault::Answer(
            if line.starts_with("PUT") { "501 Not Implemented" } else { "404 Not Found" },
            "",
        )
    });
    assert_contains(&keyed(env.sbx("push --repo r")).fails(exit::FAILED), "create-only");
}

#[test]
fn an_outage_is_an_error_that_clients_try_again() {
    let env = facing(|_| Fault::Cut);
    let report = keyed(env.sbx("pull --repo r --json")).fails(exit::FAILED);
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!(
        [&report["error"]["kind"], &report["error"]["reason"]],
        ["unavailable", "REMOTE_UNAVAILABLE"]
    );
}

mod s3 {
    use std::sync::Mutex;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::common::{MIB, Server, noise};
    use crate::place::Place;

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_request_that_timed_out_is_made_again() {
        let (place, count) = (Place::bucket(), AtomicU64::new(0));
        place.proxy().set(move |seen| {
            match seen.is("PUT", "packs") && count.fetch_add(1, SeqCst) == 0 {
                true => {
                    Fault::Answer("400 Bad Request", "<Error><Code>RequestTimeout</Code></Error>")
                }
                false => Fault::None,
            }
        });
        let a = place.host();
        a.commit_noise("file", 1, 1000);
        a.keyed("push").ok();
        place.cloned().snapshot().assert_eq(&a.snapshot());
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_read_turns_to_another_remote_while_one_is_throttled() {
        let (places, env) = ([Place::bucket(), Place::bucket()], TestEnv::direct());
        let a = places[0].host_in(env);
        a.sbx(&format!("remote add second {}", places[1].address())).ok();
        a.commit_noise("file", 1, MIB);
        for command in ["push origin", "push second", "remote evict"] {
            a.keyed(command).ok();
        }
        for throttled in &places {
            throttled.proxy().set(|_| Fault::Unavailable);
            a.sh("rm -rf $SBX_STORE/remotes/*/frames");
            assert!(a.keyed("cat main:file").bytes() == noise(1, MIB));
            throttled.proxy().heal();
        }
    }

    /// `SBX_TEST_OUTAGE` gives other seconds than 15, such as 600.
    #[test]
    #[ignore = "needs SeaweedFS, and root for FUSE"]
    fn a_read_through_a_mount_waits_out_throttling_and_an_outage() {
        let seconds =
            std::env::var("SBX_TEST_OUTAGE").map_or(15, |seconds| seconds.parse().unwrap());
        let (place, env, length) =
            (Place::bucket(), TestEnv::direct(), Duration::from_secs(seconds));
        let a = place.host();
        a.commit_noise("file", 1, 4 * MIB);
        a.keyed("push").ok();
        let _server = Server::start(keyed(env.sbx("serve")), env.store());
        env.sbx(&format!("clone {} dir --lazy", place.address())).ok();
        let start = Mutex::new(None);
        place.proxy().set(move |_| {
            match start.lock().unwrap().get_or_insert_with(Instant::now).elapsed() {
                time if time < length / 2 => Fault::Unavailable,
                time if time < length => Fault::Cut,
                _ => Fault::None,
            }
        });
        let start = Instant::now();
        assert!(std::fs::read(env.join("dir/file")).unwrap() == noise(1, 4 * MIB));
        assert!(start.elapsed() >= length);
    }
}

//! Where keys come from, and their renewal. Every service is a mock on loopback.

mod s3 {
    use std::sync::Arc;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;

    use crate::common::{Server, TestEnv, assert_contains, assert_lacks, exit, noise, wait_until};
    use crate::place::{Host, Place};
    use crate::proxy::{Fault, Proxy};
    use crate::seaweed::{KEY_ID, LATER_KEY_ID, SECRET};

    const EXPIRED: Fault =
        Fault::Answer("400 Bad Request", "<Error><Code>ExpiredToken</Code></Error>");

    fn committed(place: &Place) -> Host {
        let host = place.host_in(TestEnv::direct());
        host.commit_noise("file", 1, 1000);
        host
    }

    fn expire_the_first_key(place: &Place) {
        place.proxy().set(|seen| if seen.key == KEY_ID { EXPIRED } else { Fault::None });
    }

    /// A service that answers as `reply` says, and a count of its requests.
    fn service(reply: impl Fn(&str) -> String + Send + Sync + 'static) -> (String, Arc<AtomicU64>) {
        let (proxy, count) = (Proxy::start(0), Arc::new(AtomicU64::new(0)));
        let counted = Arc::clone(&count);
        proxy.set(move |seen| {
            counted.fetch_add(1, SeqCst);
            Fault::Answer("200 OK", reply(&seen.line).leak())
        });
        (format!("http://127.0.0.1:{}", proxy.port), count)
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_callers_profile_serves_a_server_and_is_read_again_when_its_keys_expire() {
        let place = Place::bucket();
        let a = committed(&place);
        let _server = a.env.serve("");
        let write = |id| {
            let text = format!(
                "[default]\r\n\r\n[work]\r\naws_access_key_id = {id}\r\nAWS_SECRET_ACCESS_KEY={SECRET}\r\n"
            );
            a.env.write("home/.aws/credentials", text);
        };
        write(KEY_ID);
        assert_contains(&a.sbx("push").fails(exit::FAILED), "no keys");
        assert_contains(&a.sbx("push").env("AWS_PROFILE", "play").fails(exit::USAGE), "play");
        a.sh("export AWS_PROFILE=work; sbx push; sbx remote evict");
        expire_the_first_key(&place);
        assert_contains(&a.sbx("cat main:file").fails(exit::FAILED), "ExpiredToken");
        write(LATER_KEY_ID);
        assert!(a.sbx("cat main:file").bytes() == noise(1, 1000));
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_process_is_run_again_only_when_its_keys_run_out() {
        let place = Place::bucket();
        let a = committed(&place);
        let script = a.env.join("keys.sh");
        a.env.write(
            "home/.aws/config",
            format!("[default]\ncredential_process = sh {}\n", script.display()),
        );
        a.env.write("keys.sh", format!("echo '{SECRET}'; echo the vault is shut >&2; exit 7"));
        let failure = a.sbx("push").fails(exit::FAILED);
        assert_contains(&failure, "the vault is shut");
        assert_lacks(&failure, SECRET);
        let gives = |id: &str, lifetime: &str| {
            let json = format!(
                r#"{{"Version": 1, "AccessKeyId": "{id}", "SecretAccessKey": "{SECRET}", "Expiration": "%s"}}"#
            );
            let runs = a.env.join("runs");
            a.env.write(
                "keys.sh",
                format!(
                    "echo >> {}; printf '{json}' $(date -u -d '{lifetime}' +%FT%TZ)",
                    runs.display()
                ),
            );
        };
        let (_server, runs) = (a.env.serve(""), || a.env.read("runs").len());
        gives(KEY_ID, "1 hour");
        a.sh("sbx push; sbx pull");
        assert_eq!(runs(), 1);
        gives(LATER_KEY_ID, "2 seconds");
        expire_the_first_key(&place);
        a.sbx("pull").ok();
        let before = runs();
        gives(LATER_KEY_ID, "1 hour");
        wait_until("the keys to be renewed unasked", || {
            a.sbx("pull").ok();
            runs() > before
        });
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn remembered_keys_that_have_expired_give_way_to_the_servers() {
        let place = Place::bucket();
        let a = committed(&place);
        let _server =
            Server::start(a.keyed("serve").env("AWS_ACCESS_KEY_ID", LATER_KEY_ID), a.env.store());
        a.keyed("push").ok();
        a.keyed("remote evict").ok();
        expire_the_first_key(&place);
        assert!(a.sbx("cat main:file").bytes() == noise(1, 1000));
        assert_contains(&a.keyed("pull").fails(exit::FAILED), "ExpiredToken");
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn a_web_identity_is_exchanged_for_keys() {
        let place = Place::bucket();
        let a = committed(&place);
        let (sts, requests) = service(|line| {
            let id = if line.contains("WebIdentityToken=first") { KEY_ID } else { LATER_KEY_ID };
            format!(
                "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
                 <AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>\
                 <SessionToken></SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>\
                 </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
            )
        });
        a.env.write("token", "first");
        let serve = a
            .sbx("serve")
            .env("AWS_ENDPOINT_URL_STS", sts)
            .env("AWS_ROLE_ARN", "arn:aws:iam::1:role/test");
        let _server = Server::start(
            serve.env("AWS_WEB_IDENTITY_TOKEN_FILE", a.env.join("token")),
            a.env.store(),
        );
        a.sh("sbx push; sbx pull");
        assert_eq!(requests.load(SeqCst), 1);
        a.env.write("token", "second");
        expire_the_first_key(&place);
        a.sbx("pull").ok();
        assert_eq!(requests.load(SeqCst), 2);
    }

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn an_instances_role_is_used_only_when_a_setting_asks() {
        let place = Place::bucket();
        let a = committed(&place);
        let (metadata, requests) = service(|line| {
            match line.contains("/security-credentials/role ") {
                true => format!(
                    r#"{{"AccessKeyId": "{KEY_ID}", "SecretAccessKey": "{SECRET}", "Token": "", "Expiration": "2999-01-01T00:00:00Z"}}"#
                ),
                false => "role".into(),
            }
        });
        let push = || a.sbx("push").env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata);
        assert_contains(&push().fails(exit::FAILED), "no keys");
        assert_eq!(requests.load(SeqCst), 0);
        a.env.sbx("config set instance-role true").ok();
        push().ok();
        assert_eq!(requests.load(SeqCst), 3);
    }
}

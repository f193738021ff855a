//! An `https://` endpoint: the test's S3 server behind `socat`, with a certificate of its own.

mod s3 {
    use std::net::{TcpListener, TcpStream};

    use crate::common::{MIB, TestEnv, assert_contains, exit, wait_until};
    use crate::place::Place;
    use crate::seaweed::BUCKET;

    #[test]
    #[ignore = "needs SeaweedFS"]
    fn an_https_endpoint_is_used_once_its_certificate_is_trusted() {
        let (place, front) = (Place::bucket(), TestEnv::direct());
        front.sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                  -keyout key.pem -out cert.pem -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1 \
                  -addext basicConstraints=critical,CA:FALSE");
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let listen = "bind=127.0.0.1,fork,reuseaddr,verify=0,cert=cert.pem,key=key.pem";
        let ends = [
            format!("OPENSSL-LISTEN:{port},{listen}"),
            format!("TCP:127.0.0.1:{}", place.proxy().port),
        ];
        let _socat = front.call("socat").args(ends).spawn();
        wait_until("socat to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());

        let (a, b) = (place.host(), place.host());
        let url = format!("s3://{BUCKET}/tls/{:016x}", fastrand::u64(..));
        for host in [&a, &b] {
            host.sbx(&format!("remote add tls {url} --endpoint https://127.0.0.1:{port}")).ok();
        }
        a.commit_noise("file", 1, MIB);
        assert_contains(&a.keyed("push tls").fails(exit::FAILED), "certificate");
        assert!(place.proxy().take_log().is_empty());

        a.keyed("push tls").env("SSL_CERT_FILE", front.join("cert.pem")).ok();
        b.keyed("pull tls").env("SSL_CERT_FILE", front.join("cert.pem")).ok();
        b.checked_out("main").snapshot().assert_eq(&a.snapshot());
    }
}

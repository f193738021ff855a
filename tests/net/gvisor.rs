//! A sandbox that is linked by pipes, and goes out through the proxy.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};

use crate::common::{MIB, Workspace, assert_contains, noise};
use crate::world::{World, exchange};

fn fetch(sandbox: &Workspace, host: &str) -> String {
    let outcome = sandbox.sbx(&format!("exec --no-commit -- wget -qO- http://{host}/")).run();
    outcome.text() + &outcome.stderr
}

/// All that comes back from a tunnel in which `words` are then said.
fn tunnel(sandbox: &Workspace, to: &str, words: &str) -> String {
    let request = format!("CONNECT {to} HTTP/1.1\r\n\r\n{words}");
    sandbox.exec("-i --no-commit", "nc 127.0.0.1 ${https_proxy##*:}").stdin(request).ok()
}

#[test]
#[ignore = "needs root and runsc"]
fn the_proxy_keeps_to_the_policy() {
    let world = World::new();
    let [open, narrow, closed] =
        [("open", "--net public"), ("narrow", "--allow one.example"), ("closed", "")]
            .map(|(name, options)| world.env.sandbox(name, &format!("--kind gvisor {options}")));
    for host in
        ["11.0.1.2", "192.168.5.5", "169.254.7.7", "own.example", "private.example", "loop.example"]
    {
        assert_contains(&fetch(&open, host), "server returned error");
        assert!(!tunnel(&open, &format!("{host}:7"), "").contains("200"), "{host}");
    }
    for (sandbox, host) in
        [(&narrow, "neighbour.example"), (&narrow, "11.0.0.1"), (&closed, "one.example")]
    {
        assert_contains(&fetch(sandbox, host), "403");
    }
    assert_eq!(world.reached(), [""; 0]);

    open.sbx("fork --to ../try").ok();
    let fork = world.env.existing_workspace("try/1");
    assert_eq!(
        [fetch(&open, "two.example"), fetch(&fork, "11.0.0.3")],
        ["two.example", "11.0.0.3"]
    );
    assert_eq!(fetch(&narrow, "one.example"), "one.example");
    assert_eq!(tunnel(&narrow, "one.example:7", "hello"), "HTTP/1.1 200 Connected\r\n\r\nhello");
    let other_site = "GET / HTTP/1.0\r\nHost: neighbour.example\r\n\r\n";
    assert!(!tunnel(&narrow, "one.example:80", other_site).contains("neighbour"));
}

#[test]
#[ignore = "needs root and runsc"]
fn a_connection_outlasts_a_commit_and_a_new_one_wakes_the_sandbox() {
    let world = World::new();
    let (sandbox, bytes) =
        (world.env.sandbox("box", "--kind gvisor -p 8080:80"), noise(1, 4 * MIB));
    sandbox.write("work/file", &bytes);
    sandbox.exec("", "httpd -h /work").ok();
    let connect = || TcpStream::connect(SocketAddr::from(([127, 0, 0, 1], 8080))).unwrap();
    let mut stream = connect();
    stream.write_all(b"GET /file HTTP/1.0\r\n").unwrap();
    sandbox.commit("with a client");
    assert!(exchange(&stream, b"\r\n").ends_with(&bytes));

    for command in ["rollback", "sandbox suspend"] {
        sandbox.sbx(command).ok();
        assert!(exchange(&connect(), b"GET /file HTTP/1.0\r\n\r\n").ends_with(&bytes));
    }
    sandbox.sbx("sandbox stop").ok();
    assert_eq!(world.env.sh("ss -Hltn sport 8080"), "");
}

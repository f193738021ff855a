//! `sbx ui`: who gets in, and the views in a real browser.

#[path = "../common/mod.rs"]
mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use common::{TestEnv, assert_contains, assert_lacks, exit};

struct Ui {
    child: Child,
    url: String,
}

impl Ui {
    fn start(env: &TestEnv, options: &str) -> Self {
        let mut child = env.sbx(&format!("ui {options}")).into_command().spawn().unwrap();
        let url = BufReader::new(child.stdout.take().unwrap()).lines().next();
        Self { child, url: url.unwrap().unwrap() }
    }

    fn host(&self) -> &str {
        self.url.split('/').nth(2).unwrap()
    }

    fn secret(&self) -> &str {
        self.url.split_once("#token=").unwrap().1
    }

    /// The status, and the whole reply.
    fn request(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let (mut stream, mut reply) = (TcpStream::connect(self.host()).unwrap(), String::new());
        let head =
            format!("{line} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply)
    }

    fn call(&self, secret: &str, name: &str, body: &str) -> (u16, String) {
        let headers = format!("Host: {}\r\nAuthorization: Bearer {secret}", self.host());
        self.request(&format!("POST /api/{name}"), &headers, body)
    }
}

impl Drop for Ui {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_call_needs_the_secret_and_this_site() {
    let env = TestEnv::new();
    env.workspace("private").commit("first");
    env.sbx("ui --listen 0.0.0.0:0").fails(exit::USAGE);
    let ui = Ui::start(&env, "");
    let (host, bearer) = (ui.host(), format!("Authorization: Bearer {}", ui.secret()));
    for (headers, status) in [
        (format!("Host: {host}\r\n{bearer}\r\nOrigin: http://{host}"), 200),
        (format!("Host: localhost:9\r\n{bearer}"), 200),
        (format!("Host: {host}"), 401),
        (format!("Host: {host}\r\n{bearer}0"), 401),
        (format!("Host: {host}\r\nAuthorization: Bearer sbx_unknown"), 401),
        (format!("Host: localhost.example.com\r\n{bearer}"), 403),
        (format!("Host: {host}\r\n{bearer}\r\nOrigin: http://127.0.0.1:9"), 403),
        (format!("Host: {host}\r\n{bearer}\r\nOrigin: null"), 403),
    ] {
        let reply = ui.request("POST /api/repos", &headers, "{}");
        assert_eq!((reply.0, reply.1.contains("private")), (status, status == 200), "{headers}");
    }
    assert_eq!(ui.call(ui.secret(), "repos", "[").0, 400);
    assert_eq!(ui.call(ui.secret(), "purge", "{}").0, 404);
    let page = ui.request("GET /r/private/files", &format!("Host: {host}"), "").1;
    assert_contains(&page, "content-security-policy: default-src 'none'");
    assert_lacks(&page, ui.secret());
}

#[test]
fn a_token_has_only_its_rights() {
    let env = TestEnv::new();
    for name in ["shown", "hidden"] {
        env.workspace(name).commit("first");
    }
    let token = env.sbx("token create viewer --repos shown --access read -q").line();
    env.sbx("ui --token sbx_unknown").fails(exit::FAILED);
    let ui = Ui::start(&env, &format!("--token {token}"));
    let call = |name, body| ui.call(ui.secret(), name, body);
    let repos = call("repos", "{}").1;
    assert!(repos.contains("shown") && !repos.contains("hidden"));
    assert_eq!(call("timeline", r#"{"repo": "shown"}"#).0, 200);
    assert_eq!(call("timeline", r#"{"repo": "hidden"}"#).0, 403);
    assert_eq!(call("growth", r#"{"repo": "shown"}"#).0, 403);
    assert_eq!(call("tag", r#"{"repo": "shown", "name": "v1"}"#).0, 403);
    env.sbx("token revoke viewer").ok();
    assert_eq!(call("repos", "{}").0, 401);
}

mod chromium {
    use super::*;
    use crate::common::tool;

    #[test]
    #[ignore = "needs Chromium and Node.js"]
    fn the_views_work_in_a_browser() {
        let (env, source) = (TestEnv::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/ui"));
        // It runs hooks, which are tried only without a network.
        let offline = env.call("unshare").args(["--net", "--map-current-user", "bash"]);
        offline.arg(format!("{source}/test/sample.sh")).ok();
        let ui = Ui::start(&env, "");
        let mut playwright = env.call(format!("{source}/node_modules/.bin/playwright"));
        playwright = playwright.args(["test", "--config", &format!("{source}/test")]);
        playwright
            .env("SBX_UI", &ui.url)
            .env("SCRATCH", env.path())
            .env("CHROMIUM", tool("chromium"))
            .ok();
    }
}

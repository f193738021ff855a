//! Registries that ask who is there.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use serde_json::json;

use crate::common::{TestEnv, assert_contains, assert_lacks, exit};
use crate::server::{Registry, with_images};

/// `ann:secret` in base 64, and as bcrypt has it.
const LOGIN: &str = "YW5uOnNlY3JldA==";
const HTPASSWD: &str = "ann:$2b$04$CaZoLYR81MX3q28C09H55.VEj0Mc0elMHV6koAaFOaOmZq6YrU7xG\n";

#[test]
fn a_password_comes_from_dockers_file_or_its_helper() {
    let env = TestEnv::new();
    with_images(&env);
    env.write("htpasswd", HTPASSWD);
    let auth = json!({"auth": {"htpasswd": {"realm": "test", "path": env.join("htpasswd")}}});
    let registry = Registry::start(&env, auth);
    let host = format!("127.0.0.1:{}", registry.port);
    let pull = || env.sbx(&format!("import {host}/app:v1 --repo r"));
    assert_contains(&pull().fails(exit::REFUSED), &format!("docker login {host}"));

    env.write(
        "home/.docker/config.json",
        json!({"auths": {"elsewhere:1": {"auth": LOGIN}}}).to_string(),
    );
    pull().fails(exit::REFUSED);
    env.write("home/.docker/config.json", json!({"auths": {&host: {"auth": LOGIN}}}).to_string());
    pull().ok();

    let helper = format!(
        r#"#!/bin/sh
           [ "$1 $(cat)" = "get {host}" ] && echo '{{"Username": "ann", "Secret": "secret"}}'"#
    );
    env.write("home/bin/docker-credential-test", helper);
    env.sh("chmod +x home/bin/docker-credential-test; rm -r home/.docker");
    for config in [json!({"credsStore": "test"}), json!({"credHelpers": {&host: "test"}})] {
        env.write("other/config.json", config.to_string());
        pull().env("DOCKER_CONFIG", "other").ok();
    }
    assert_lacks(&env.sbx("op log --all --json").ok(), "secret");
}

#[test]
fn a_token_is_fetched_for_a_registry_behind_tls() {
    let env = TestEnv::direct();
    with_images(&env);
    let token = env.sh(r#"
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2>/dev/null
        encode() { basenc --base64url -w0 | tr -d =; }
        head=$(printf '{"alg":"RS256","x5c":["%s"]}' "$(grep -v CERT cert.pem | tr -d '\n')" | encode)
        body=$(printf '{"iss":"test","aud":"test","exp":%s,"access":[%s]}' $(($(date +%s) + 3600)) \
            '{"type":"repository","name":"app","actions":["pull"]}' | encode)
        printf %s $head.$body.$(printf %s $head.$body | openssl dgst -sha256 -sign key.pem | encode)"#);
    let issuer = TcpListener::bind("127.0.0.1:0").unwrap();
    let realm = format!("http://{}/token", issuer.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in issuer.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
            let (status, body) = match head.contains(LOGIN) {
                true => ("200 OK", json!({"token": token})),
                false => ("401 Unauthorized", json!({})),
            };
            let _ = write!(client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}");
        }
    });
    let (cert, key) = (env.join("cert.pem"), env.join("key.pem"));
    let registry = Registry::start(
        &env,
        json!({
            "http": {"tls": {"certificate": cert, "key": key}},
            "auth": {"token": {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": cert}},
        }),
    );
    let host = format!("127.0.0.1:{}", registry.port);
    let pull = || env.sbx(&format!("import {host}/app:v2 --repo r"));
    pull().env("SSL_CERT_FILE", &cert).fails(exit::REFUSED);
    env.write("home/.docker/config.json", json!({"auths": {&host: {"auth": LOGIN}}}).to_string());
    assert_contains(&pull().fails(exit::FAILED), "certificate");
    pull().env("SSL_CERT_FILE", &cert).ok();
    assert_eq!(env.sbx("cat main:version --repo r").line(), "2");
}

//! The name of the site that a client asks for in its first words.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Spec;
use crate::policy::{Greeting, HostName, Verdict};

pub const MAX_GREETING_BYTES: usize = 64 << 10;
pub const MAX_HEADERS: usize = 256;

#[derive(Debug, PartialEq)]
enum Named {
    Host(HostName),
    NotYet,
    Nothing,
}

/// Fails unless the client names an allowed site, if `verdict` asks for that. Returns what it read.
pub async fn check(
    spec: &Spec,
    verdict: Verdict,
    port: u16,
    client: &mut (impl AsyncRead + Unpin),
) -> io::Result<Vec<u8>> {
    let Verdict::PassIfNamed(kind) = verdict else { return Ok(Vec::new()) };
    let mut bytes = Vec::with_capacity(4096);
    while bytes.len() < MAX_GREETING_BYTES && client.read_buf(&mut bytes).await? > 0 {
        match if kind == Greeting::Tls { in_tls(&bytes) } else { in_http(&bytes) } {
            Named::Host(name) if spec.allows_name(&name, port) => return Ok(bytes),
            Named::NotYet => {}
            _ => break,
        }
    }
    Err(io::ErrorKind::PermissionDenied.into())
}

fn named(text: Option<&str>) -> Named {
    text.and_then(HostName::new).map_or(Named::Nothing, Named::Host)
}

fn in_tls(mut bytes: &[u8]) -> Named {
    let mut acceptor = rustls::server::Acceptor::default();
    while !bytes.is_empty() {
        if !acceptor.read_tls(&mut bytes).is_ok_and(|length| length > 0) {
            return Named::Nothing;
        }
        match acceptor.accept() {
            Ok(Some(accepted)) => return named(accepted.client_hello().server_name()),
            Ok(None) => {}
            Err(_) => return Named::Nothing,
        }
    }
    Named::NotYet
}

fn in_http(bytes: &[u8]) -> Named {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => return Named::NotYet,
        // A whole URL as the target would overrule the header.
        Ok(_) if request.path.is_some_and(|path| path.starts_with('/')) => {}
        _ => return Named::Nothing,
    }
    let mut hosts = request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case("host"));
    let only = hosts.next().filter(|_| hosts.next().is_none());
    named(only.and_then(|host| str::from_utf8(host.value).ok()?.split(':').next()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn client_hello(server: &'static str) -> Vec<u8> {
        #[expect(deprecated, reason = "no key is exchanged")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        let client = rustls::ClientConnection::new(config.into(), server.try_into().unwrap());
        let mut bytes = Vec::new();
        client.unwrap().write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_name_is_found_once_the_greeting_is_whole() {
        let http = b"GET / HTTP/1.1\r\nhOsT: A.example:80\r\n\r\n".to_vec();
        let tls = client_hello("a.example");
        for (bytes, find) in [(http, in_http as fn(&[u8]) -> Named), (tls, in_tls)] {
            assert_eq!(find(&bytes), named(Some("a.example")));
            assert!((0..bytes.len()).all(|length| find(&bytes[..length]) == Named::NotYet));
        }
    }

    #[test]
    fn a_greeting_with_no_name_or_two_has_none() {
        for request in [
            "GET / HTTP/1.0\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.example\r\nHost: b.example\r\n\r\n",
            "GET http://b.example/ HTTP/1.1\r\nHost: a.example\r\n\r\n",
            "SSH-2.0-x\r\n",
        ] {
            assert_eq!(in_http(request.as_bytes()), Named::Nothing, "{request}");
            assert_eq!(in_tls(request.as_bytes()), Named::Nothing, "{request}");
        }
        assert_eq!(in_tls(&client_hello("11.0.0.1")), Named::Nothing);
    }
}

//! An HTTP proxy under the same policy as packets, for a sandbox that has no network card.

use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::greeting::{self, MAX_GREETING_BYTES, MAX_HEADERS};
use super::names::Names;
use super::outbound::{PATIENCE, reach};
use crate::policy::{HostName, Verdict};

#[derive(Debug, PartialEq)]
struct Request {
    host: String,
    port: u16,
    /// What the server gets in place of the client's head. `None` for a tunnel.
    head: Option<Vec<u8>>,
    /// Of the client's head.
    length: usize,
}

pub async fn serve(mut client: UnixStream, names: &Names) -> io::Result<()> {
    let mut bytes = Vec::with_capacity(4096);
    let reached = async {
        let request = timeout(PATIENCE, read_request(&mut client, &mut bytes)).await??;
        connect(&request, names).await.map(|reached| (request, reached))
    };
    let (request, (mut server, verdict)) = match reached.await {
        Ok(reached) => reached,
        Err(error) => return client.write_all(refusal(&error).as_bytes()).await,
    };
    let mut early = &bytes[request.length..];
    if let Some(head) = request.head {
        server.write_all(&head).await?;
    } else {
        client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").await?;
        let mut words = AsyncReadExt::chain(&mut early, &mut client);
        let checked = greeting::check(&names.spec, verdict, request.port, &mut words);
        server.write_all(&timeout(PATIENCE, checked).await??).await?;
    }
    server.write_all(early).await?;
    server.set_nodelay(true)?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

async fn read_request(client: &mut UnixStream, bytes: &mut Vec<u8>) -> io::Result<Request> {
    while bytes.len() < MAX_GREETING_BYTES && client.read_buf(bytes).await? > 0 {
        if let Some(request) = parse(bytes).ok_or(ErrorKind::InvalidData)? {
            return Ok(request);
        }
    }
    Err(ErrorKind::InvalidData.into())
}

/// `Some(None)` until the head is whole.
fn parse(bytes: &[u8]) -> Option<Option<Request>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(length) = request.parse(bytes).ok()? else { return Some(None) };
    let (method, target) = (request.method?, request.path?);
    let (authority, head) = if method == "CONNECT" {
        (target, None)
    } else {
        let url = target.strip_prefix("http://")?;
        let (authority, path) = url.split_at(url.find(['/', '?']).unwrap_or(url.len()));
        let (path, version) = (path.strip_prefix('/').unwrap_or(path), request.version?);
        // The client's next request may be for another host, so each gets a connection of its own.
        let start = format!(
            "{method} /{path} HTTP/1.{version}\r\nHost: {authority}\r\nConnection: close\r\n"
        );
        let mut head = start.into_bytes();
        let replaced =
            ["host", "connection", "keep-alive", "proxy-connection", "proxy-authorization"];
        for header in request.headers {
            if !replaced.iter().any(|name| name.eq_ignore_ascii_case(header.name)) {
                head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
        }
        head.extend(b"\r\n");
        (authority, Some(head))
    };
    let (host, port) = authority.split_once(':').unwrap_or((authority, "80"));
    Some(Some(Request { host: host.into(), port: port.parse().ok()?, head, length }))
}

async fn connect(request: &Request, names: &Names) -> io::Result<(TcpStream, Verdict)> {
    let name = HostName::new(&request.host);
    let addresses = match (request.host.parse(), &name) {
        (Ok(address), _) => vec![address],
        (_, Some(name)) if names.spec.may_look_up(name) => {
            let found = names.resolve(name.clone()).await;
            found.map_err(|_| io::Error::other("that name has no address in reach"))?
        }
        _ => Vec::new(),
    };
    let mut failure = ErrorKind::PermissionDenied.into();
    for address in addresses {
        let to = SocketAddrV4::new(address, request.port);
        let verdict = names.spec.judge(to, name.as_slice());
        match timeout(PATIENCE, reach(to, verdict)).await {
            Ok(Ok(server)) => return Ok((server, verdict)),
            Ok(Err(error)) => failure = error,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(failure)
}

fn refusal(error: &io::Error) -> String {
    let status = match error.kind() {
        ErrorKind::PermissionDenied => "403 Out of this sandbox's reach".into(),
        ErrorKind::InvalidData => "400 Not a request for a proxy".into(),
        _ => format!("502 Cannot connect: {error}"),
    };
    let length = status.len() + 1;
    format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{status}\n")
}

#[test]
fn the_url_alone_decides_which_site_is_asked() {
    let head = "POST http://a.example:81?q HTTP/1.1\r\nHOST: b.example\r\nProxy-Connection: x\r\nA: b\r\n\r\n";
    let sent = "POST /?q HTTP/1.1\r\nHost: a.example:81\r\nConnection: close\r\nA: b\r\n\r\n";
    let request =
        Request { host: "a.example".into(), port: 81, head: Some(sent.into()), length: head.len() };
    assert_eq!(parse(format!("{head}body").as_bytes()), Some(Some(request)));
    assert!((0..head.len()).all(|length| parse(&head.as_bytes()[..length]) == Some(None)));
    for target in ["GET /", "GET https://a.example/", "CONNECT a.example:x", "CONNECT [::1]:1"] {
        assert_eq!(parse(format!("{target} HTTP/1.1\r\n\r\n").as_bytes()), None, "{target}");
    }
}

//! The little of HTTP/1.1 that Firecracker speaks. It never closes a connection, so a message ends
//! where its `Content-Length` says.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

const MAX_HEAD_BYTES: u64 = 64 << 10;
const MAX_BODY_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

pub(super) fn exchange(
    mut stream: &UnixStream,
    request_line: &str,
    body: Option<&str>,
) -> io::Result<Reply> {
    let request = match body {
        None => format!("{request_line} HTTP/1.1\r\n\r\n"),
        Some(body) => format!(
            "{request_line} HTTP/1.1\r\nContent-Type: application/json\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        ),
    };
    stream.write_all(request.as_bytes())?;
    read_reply(&mut BufReader::new(stream))
}

impl Reply {
    pub fn send(&self, mut stream: &UnixStream) -> io::Result<()> {
        let Self { status, body } = self;
        let head = match body.len() {
            0 if *status == 204 => String::new(),
            length => format!("Content-Type: application/json\r\nContent-Length: {length}\r\n"),
        };
        stream.write_all(&[format!("HTTP/1.1 {status} \r\n{head}\r\n").as_bytes(), body].concat())
    }
}

fn not_http() -> io::Error {
    io::Error::other("the message is not Firecracker's HTTP")
}

fn read_reply(input: &mut impl BufRead) -> io::Result<Reply> {
    let (line, body) = read_message(input)?;
    let status = line.strip_prefix("HTTP/1.").and_then(|rest| rest.split(' ').nth(1)?.parse().ok());
    Ok(Reply { status: status.ok_or_else(not_http)?, body })
}

/// The first line and the body of a request or a reply.
pub(crate) fn read_message(input: &mut impl BufRead) -> io::Result<(String, Vec<u8>)> {
    let mut head = input.take(MAX_HEAD_BYTES);
    let mut next_line = || {
        let mut line = String::new();
        match head.read_line(&mut line)? {
            0 => Err(io::Error::other("the connection was closed")),
            _ => Ok(line.trim_end().to_owned()),
        }
    };
    let (first, mut length) = (next_line()?, 0);
    if !first.contains("HTTP/1.") {
        return Err(not_http());
    }
    while let Some((name, value)) = next_line()?.split_once(':') {
        if name.eq_ignore_ascii_case("content-length") {
            length = value.trim().parse().map_err(|_| not_http())?;
        }
    }
    if length > MAX_BODY_BYTES {
        return Err(not_http());
    }
    let mut body = vec![0; length];
    input.read_exact(&mut body)?;
    Ok((first, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_ends_at_its_length_and_not_at_the_end_of_input() {
        let mut input: &[u8] = b"HTTP/1.1 204 \r\nServer: Firecracker API\r\n\r\n\
            HTTP/1.1 400 \r\ncontent-length: 2\r\n\r\n{}more";
        let empty = read_reply(&mut input).unwrap();
        assert_eq!((empty.status, empty.body.len()), (204, 0));
        let fault = read_reply(&mut input).unwrap();
        assert_eq!((fault.status, &fault.body[..]), (400, &b"{}"[..]));
        assert_eq!(input, b"more");
    }

    #[test]
    fn other_protocols_and_cut_replies_are_errors() {
        for mut input in [
            &b""[..],
            b"SSH-2.0\r\n",
            b"HTTP/1.1 200 \r\n",
            b"HTTP/1.1 200 \r\nContent-Length: 5\r\n\r\n{}",
            b"HTTP/1.1 200 \r\nContent-Length: 99999999999\r\n\r\n",
        ] {
            assert!(read_reply(&mut input).is_err());
        }
    }
}

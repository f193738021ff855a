//! An HTTP proxy in front of the test's S3 server, which fails as it is told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    /// Answers 503, and forwards nothing.
    Unavailable,
    /// Answers 403, and forwards nothing.
    Forbidden,
    /// Answers with this status and this body, and forwards nothing.
    Answer(&'static str, &'static str),
    /// Hangs up, and forwards nothing.
    Cut,
    /// Forwards the request, and hangs up with no reply.
    LoseReply,
    /// Hangs up halfway through the reply.
    CutReply,
    /// Reports success for a write whose condition failed.
    IgnoreCondition,
}

/// One request, as it was seen.
#[derive(Clone, Debug)]
pub struct Seen {
    /// Such as `PUT /bucket/key HTTP/1.1`.
    pub line: String,
    /// The id of the key that signed it.
    pub key: String,
    pub received: u64,
}

impl Seen {
    pub fn is(&self, method: &str, folder: &str) -> bool {
        self.line.starts_with(method) && self.line.contains(&format!("/{folder}/"))
    }
}

type Rule = Arc<dyn Fn(&Seen) -> Fault + Send + Sync>;

pub struct Proxy {
    pub port: u16,
    rule: Arc<Mutex<Rule>>,
    log: Arc<Mutex<Vec<Seen>>>,
}

impl Proxy {
    pub fn start(upstream: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self {
            port,
            rule: Arc::new(Mutex::new(Arc::new(|_| Fault::None))),
            log: Arc::default(),
        };
        let (rule, log) = (Arc::clone(&proxy.rule), Arc::clone(&proxy.log));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (rule, log) = (Arc::clone(&rule.lock().unwrap()), Arc::clone(&log));
                thread::spawn(move || drop(relay(client, upstream, &rule, &log)));
            }
        });
        proxy
    }

    /// The rule may block, which delays the request.
    pub fn set(&self, rule: impl Fn(&Seen) -> Fault + Send + Sync + 'static) {
        *self.rule.lock().unwrap() = Arc::new(rule);
    }

    pub fn heal(&self) {
        self.set(|_| Fault::None);
    }

    /// The requests that reached the server since the last call.
    pub fn take_log(&self) -> Vec<Seen> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

/// Holds up the first request that `matches`. The first channel says when it has come, and
/// dropping the second lets it go.
pub fn hold_first(
    proxy: &Proxy,
    matches: fn(&Seen) -> bool,
) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
    let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = Mutex::new(Some((arrive, released)));
    proxy.set(move |seen| {
        let gate = gate.lock().unwrap().take_if(|_| matches(seen));
        if let Some((arrive, released)) = gate {
            arrive.send(()).unwrap();
            let _ = released.recv();
        }
        Fault::None
    });
    (arrived, release)
}

/// The server does not always hang up after a reply, so its head has to say where it ends.
fn read_reply(server: TcpStream, is_bodiless: bool) -> io::Result<Vec<u8>> {
    let (mut input, mut reply) = (BufReader::new(server), Vec::new());
    let mut read_through = |reply: &mut Vec<u8>, end: &[u8]| {
        while !reply.ends_with(end) && input.read_until(b'\n', reply)? > 0 {}
        io::Result::Ok(())
    };
    read_through(&mut reply, b"\r\n\r\n")?;
    let head = String::from_utf8_lossy(&reply).to_lowercase();
    if head.contains("transfer-encoding: chunked") && !is_bodiless {
        read_through(&mut reply, b"\r\n0\r\n\r\n")?;
    } else if !is_bodiless {
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        input.take(length.unwrap_or(0)).read_to_end(&mut reply)?;
    }
    Ok(reply)
}

/// One request for each connection.
fn relay(
    mut client: TcpStream,
    upstream: u16,
    rule: &Rule,
    log: &Mutex<Vec<Seen>>,
) -> io::Result<()> {
    let mut input = BufReader::new(client.try_clone()?);
    let head: Vec<_> =
        (&mut input).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    input.read_exact(&mut body)?;
    let Some(line) = head.first().cloned() else {
        return Ok(());
    };
    let key = head.iter().find_map(|line| line.split_once("Credential=")?.1.split('/').next());
    let seen = Seen { line, key: key.unwrap_or_default().into(), received: 0 };
    let answer = |status| {
        format!(
            "HTTP/1.1 {status}\r\nETag: \"0\"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        )
    };
    let fault = rule(&seen);
    match fault {
        Fault::Unavailable => return client.write_all(answer("503 Slow Down").as_bytes()),
        Fault::Forbidden => return client.write_all(answer("403 Forbidden").as_bytes()),
        Fault::Answer(status, body) => {
            let length = body.len();
            return write!(
                client,
                "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
            );
        }
        Fault::Cut => return Ok(()),
        _ => {}
    }
    let mut server = TcpStream::connect(("127.0.0.1", upstream))?;
    server.write_all(
        &[format!("{}\r\nConnection: close\r\n\r\n", head.join("\r\n")).as_bytes(), &body].concat(),
    )?;
    let reply = read_reply(server, seen.line.starts_with("HEAD"))?;
    log.lock().unwrap().push(Seen { received: reply.len() as u64, ..seen });
    match fault {
        Fault::LoseReply => Ok(()),
        Fault::CutReply => client.write_all(&reply[..reply.len() / 2]),
        Fault::IgnoreCondition if reply.starts_with(b"HTTP/1.1 412") => {
            client.write_all(answer("200 OK").as_bytes())
        }
        _ => client.write_all(&reply),
    }
}

//! The host's side. Nothing that the agent sends is trusted: sizes, numbers and waits are bounded.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::protocol::{Chunk, Exit, Job, MAX_CHUNK_BYTES, Reply, Request, Size, VSOCK_PORT};
use crate::{machine, wire};

/// A guest may stand still this long, as in the first commit of a large VM, before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(120);
/// A silent connection is given up after this long, since a snapshot can leave one half closed.
const REDIAL_AFTER: Duration = Duration::from_secs(5);
/// How often a wait looks whether it is still wanted.
const TICK: Duration = Duration::from_millis(200);
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Debug)]
pub enum Error {
    /// Nothing listens: the sandbox has ended.
    Gone,
    /// It does not know the process, or not as the host does: it was restored or started again.
    Lost,
    Silent(Duration),
    Cancelled,
    /// It broke the protocol.
    Malformed,
    /// The message is the guest's, made printable.
    Failed {
        errno: i32,
        message: String,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Gone => write!(f, "the sandbox has ended"),
            Self::Lost => write!(f, "the sandbox was rolled back or restarted meanwhile"),
            Self::Silent(time) => write!(f, "the sandbox's agent has not answered for {time:?}"),
            Self::Cancelled => write!(f, "cancelled"),
            Self::Malformed => write!(f, "the sandbox's agent sent something that makes no sense"),
            Self::Failed { message, .. } => write!(f, "in the sandbox: {message}"),
        }
    }
}

impl std::error::Error for Error {}

type Result<T> = std::result::Result<T, Error>;

/// The way to one sandbox's agent.
#[derive(Clone)]
pub struct Agent {
    dial: Arc<dyn Fn() -> io::Result<UnixStream> + Send + Sync>,
    is_cancelled: Arc<dyn Fn() -> bool + Send + Sync>,
    patience: Duration,
}

impl Agent {
    /// `NotFound` and `ConnectionRefused` from `dial` mean that the sandbox has ended. After any
    /// other failure it is called again.
    pub fn new(dial: impl Fn() -> io::Result<UnixStream> + Send + Sync + 'static) -> Self {
        Self { dial: Arc::new(dial), is_cancelled: Arc::new(|| false), patience: PATIENCE }
    }

    /// The path may have any length.
    pub fn unix(socket: PathBuf) -> Self {
        Self::new(move || connect(&socket))
    }

    /// Through the host's socket of a Firecracker vsock device.
    pub fn firecracker(socket: PathBuf) -> Self {
        Self::new(move || {
            let mut stream = connect(&socket)?;
            stream.set_read_timeout(Some(REDIAL_AFTER))?;
            stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes())?;
            let mut byte = [0];
            for _ in 0..32 {
                stream.read_exact(&mut byte)?;
                if byte == *b"\n" {
                    return Ok(stream);
                }
            }
            Err(ErrorKind::InvalidData.into())
        })
    }

    pub fn cancelled_by(self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_cancelled: Arc::new(is_cancelled), ..self }
    }

    /// Keeps `guard` for as long as anything can still reach the agent this way.
    pub fn holding(self, guard: impl Send + Sync + 'static) -> Self {
        let dial = self.dial;
        let dial = move || {
            let _ = &guard;
            dial()
        };
        Self { dial: Arc::new(dial), ..self }
    }

    /// How long a request may go unanswered.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    fn line(&self) -> Line {
        Line { agent: self.clone(), stream: None }
    }

    fn tell(&self, request: &Request) -> Result<()> {
        self.line().tell(request)
    }

    /// Fails with `Gone` if nothing listens on the host's side.
    pub fn wait_ready(&self, timeout: Duration) -> Result<()> {
        self.clone().with_patience(timeout).tell(&Request::Ping)
    }

    /// To be called after every restore, before any command runs.
    pub fn restored(&self) -> Result<()> {
        self.tell(&Request::Restored)
    }

    pub fn machine(&self, request: machine::Request, timeout: Duration) -> Result<()> {
        self.clone().with_patience(timeout).tell(&Request::Machine { request })
    }

    /// A stream to a TCP port of the guest's loopback.
    pub fn connect(&self, port: u16) -> Result<UnixStream> {
        let mut line = self.line();
        line.tell(&Request::Connect { port })?;
        let stream = line.stream.ok_or(Error::Gone)?;
        let unbounded = stream.set_read_timeout(None).and(stream.set_write_timeout(None));
        unbounded.map(|()| stream).map_err(|_| Error::Gone)
    }

    pub fn start(&self, job: Job, detach: bool) -> Result<(Process, Output)> {
        self.start_as(random(), job, detach)
    }

    /// Starts nothing if the agent knows `id`.
    pub fn start_as(&self, id: u64, job: Job, detach: bool) -> Result<(Process, Output)> {
        let (process, mut line) = (self.process(id), self.line());
        line.tell(&Request::Start { id: process.id, job, detach })?;
        let output = Output { line, id: process.id, next: 0 };
        Ok((process, output))
    }

    pub fn process(&self, id: u64) -> Process {
        Process { agent: self.clone(), id }
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(Instant::now())
}

/// It fails rather than wait for a listener whose queue is full.
fn connect(socket: &Path) -> io::Result<UnixStream> {
    let dir = File::open(socket.parent().ok_or(ErrorKind::NotFound)?)?;
    let short = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string());
    let address = SocketAddrUnix::new(short.join(socket.file_name().unwrap_or_default()))?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let stream = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&stream, &address)?;
    rustix::io::ioctl_fionbio(&stream, false)?;
    Ok(stream.into())
}

/// A connection that is dialled again whenever it breaks.
struct Line {
    agent: Agent,
    stream: Option<UnixStream>,
}

impl Line {
    fn ask(&mut self, request: &Request) -> Result<Reply> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(1));
        let deadline = started + self.agent.patience;
        // The machine's requests, such as a flush, are the only ones that may take long.
        let longest = match request {
            Request::Machine { .. } => self.agent.patience,
            _ => REDIAL_AFTER,
        };
        loop {
            let error = match self.ask_once(request, deadline.min(Instant::now() + longest)) {
                Ok(Reply::Failed { errno: libc::ESRCH, .. }) => return Err(Error::Lost),
                Ok(Reply::Failed { errno, message }) => {
                    return Err(Error::Failed { errno, message: printable(&message) });
                }
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => return Err(Error::Gone),
                ErrorKind::InvalidData => return Err(Error::Malformed),
                ErrorKind::InvalidInput => {
                    return Err(Error::Failed { errno: libc::E2BIG, message: error.to_string() });
                }
                _ if (self.agent.is_cancelled)() => return Err(Error::Cancelled),
                _ if Instant::now() >= deadline => return Err(Error::Silent(self.agent.patience)),
                _ => thread::sleep(pause),
            }
            pause = (pause * 2).min(Duration::from_millis(25));
        }
    }

    fn ask_once(&mut self, request: &Request, deadline: Instant) -> io::Result<Reply> {
        let stream = match self.stream.take() {
            Some(stream) => stream,
            None => {
                let stream = (self.agent.dial)()?;
                stream.set_read_timeout(Some(TICK)).and(stream.set_write_timeout(Some(TICK)))?;
                stream
            }
        };
        let mut bounded = Bounded { stream: &stream, deadline, agent: &self.agent };
        wire::send(&mut bounded, request)?;
        let reply = wire::receive(&mut bounded)?;
        self.stream = Some(stream);
        Ok(reply)
    }

    fn tell(&mut self, request: &Request) -> Result<()> {
        (self.ask(request)? == Reply::Done).then_some(()).ok_or(Error::Malformed)
    }
}

/// The guest's words, short and with no control character.
pub fn printable(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// A stream with one deadline for all its reads and writes, however slowly the bytes drip.
struct Bounded<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
    agent: &'a Agent,
}

impl Bounded<'_> {
    fn run(&self, mut call: impl FnMut(&UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        while Instant::now() < self.deadline {
            match call(self.stream) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if (self.agent.is_cancelled)() => break,
                Err(_) => {}
                done => return done,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.run(|mut stream| stream.read(buffer))
    }
}

impl Write for Bounded<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.run(|mut stream| stream.write(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A job in the sandbox.
#[derive(Clone)]
pub struct Process {
    agent: Agent,
    pub id: u64,
}

impl Process {
    /// Its output from byte number `next`.
    pub fn output(&self, next: u64) -> Output {
        Output { line: self.agent.line(), id: self.id, next }
    }

    /// Its input from byte number `at`. It has one writer at a time.
    pub fn input(&self, at: u64) -> Input {
        Input { line: self.agent.line(), id: self.id, total: at }
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        self.agent.tell(&Request::Signal { id: self.id, signal, nonce: random() })
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        self.agent.tell(&Request::Resize { id: self.id, size })
    }

    /// Ends it for a reader that has given up, with no long wait for an agent that hangs.
    pub fn abandon(&self) {
        let agent = self.agent.clone().cancelled_by(|| false).with_patience(REDIAL_AFTER);
        let _ = (agent.process(self.id).signal(libc::SIGKILL))
            .and_then(|()| agent.tell(&Request::Forget { id: self.id }));
    }
}

pub struct Output {
    line: Line,
    id: u64,
    pub next: u64,
}

impl Output {
    /// The next output, which may be none, and the exit once all has been read.
    pub fn read(&mut self) -> Result<(Vec<Chunk>, Option<Exit>)> {
        if (self.line.agent.is_cancelled)() {
            return Err(Error::Cancelled);
        }
        let reply = self.line.ask(&Request::Read { id: self.id, from: self.next })?;
        let Reply::Output { from, chunks, exit, is_detached } = reply else {
            return Err(Error::Malformed);
        };
        let bytes: usize = chunks.iter().map(|chunk| chunk.data.0.len()).sum();
        if bytes > MAX_CHUNK_BYTES || chunks.len() > bytes {
            return Err(Error::Malformed);
        } else if from < self.next || (from > self.next && !is_detached) {
            return Err(Error::Lost);
        }
        self.next = from.saturating_add(bytes as u64);
        if exit.is_some() && !is_detached {
            // The result stands even if the sandbox ends now.
            let _ = self.line.tell(&Request::Forget { id: self.id });
        }
        Ok((chunks, exit))
    }
}

pub struct Input {
    line: Line,
    id: u64,
    total: u64,
}

impl Input {
    /// Waits until the job has taken all of `data`. Returns whether it takes more.
    pub fn send(&mut self, mut data: &[u8], close: bool) -> Result<bool> {
        loop {
            let part = &data[..data.len().min(MAX_CHUNK_BYTES)];
            let (id, at, close) = (self.id, self.total, close && part.len() == data.len());
            let total = match self.line.ask(&Request::Write { id, at, data: part.into(), close })? {
                Reply::Written { total: u64::MAX } => return Ok(false),
                Reply::Written { total } if total >= at => total,
                _ => return Err(Error::Malformed),
            };
            // It has more than was sent if the caller is repeating itself.
            let taken = (total - at).min(part.len() as u64);
            (data, self.total) = (&data[taken as usize..], at.saturating_add(taken));
            if data.is_empty() {
                return Ok(true);
            } else if (self.line.agent.is_cancelled)() {
                return Err(Error::Cancelled);
            }
        }
    }
}

//! Many streams over one pair of pipes, for a sandbox that has no network card. A checkpoint can
//! hold a pipe but no socket of the host. The guest agent is the other end, and includes this file.
//!
//! ```text
//! frame     kind: u8, stream: u32, length: u16, payload, END
//! greeting  zeros for the longest frame, then HELLO, whose payload the sandbox sends back
//! ```
//!
//! A restored sandbox may be in the middle of a frame in either direction. The zeros finish the one
//! that it reads, with a wrong ending, and the host skips all before the answer.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::{self, Timeout};
use rustix::net::{Shutdown, shutdown};

/// A stream from the host to this port reaches the agent. Every one from the sandbox reaches the proxy.
pub const OWN_PORT: u16 = 0;
pub const MAX_STREAMS: usize = 1024;

const HELLO: u8 = 1;
const OPEN: u8 = 2;
const DATA: u8 = 3;
/// Room for more data. The first one accepts the stream.
const CREDIT: u8 = 4;
const CLOSE: u8 = 5;
const RESET: u8 = 6;
const END: u8 = 0xa5;

const HEADER_BYTES: usize = 7;
const MAX_PAYLOAD_BYTES: usize = 32 << 10;
const WINDOW_BYTES: usize = 256 << 10;
const STACK_BYTES: usize = 128 << 10;
/// How often a write to a full socket looks whether its stream was reset.
const WRITE_CHECK: Duration = Duration::from_secs(1);

pub type Nonce = [u8; 16];

pub struct Mux {
    out: Mutex<File>,
    /// `None` once the other end is gone.
    streams: Mutex<Option<HashMap<u32, Arc<Stream>>>>,
    /// Even for the host, odd for the sandbox.
    next_id: AtomicU32,
}

struct Stream {
    id: u32,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    socket: Option<Arc<File>>,
    credit: usize,
    received: VecDeque<u8>,
    /// The socket's peer has spoken since it was last sent anything.
    has_answered: bool,
    /// It has said all that it will.
    has_finished: bool,
    is_closed: bool,
    is_reset: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn thread() -> thread::Builder {
    thread::Builder::new().stack_size(STACK_BYTES)
}

fn frame(kind: u8, id: u32, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &id.to_be_bytes(), &(payload.len() as u16).to_be_bytes(), payload, &[END]]
        .concat()
}

/// Reads up to the end of the sandbox's answer to the greeting.
pub fn skip_to_answer(input: &mut impl BufRead, nonce: &Nonce) -> io::Result<()> {
    let answer = frame(HELLO, 0, nonce);
    let mut last = VecDeque::from(vec![0; answer.len()]);
    for byte in input.bytes() {
        last.pop_front();
        last.push_back(byte?);
        if last == answer {
            return Ok(());
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

impl Stream {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        if let Some(socket) = state.socket.as_ref().filter(|_| state.is_reset) {
            // It wakes the reader, and tells the socket's peer nothing.
            let _ = shutdown(socket, Shutdown::Read);
        }
        self.changed.notify_all();
    }

    fn wait(&self, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(lock(&self.state), |it| !it.is_reset && !until(it));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    fn reset(&self) {
        self.change(|state| state.is_reset = true);
    }
}

impl Mux {
    pub fn for_sandbox(out: File) -> Arc<Self> {
        Self::new(out, 1)
    }

    /// The sandbox drops every stream that it had.
    pub fn for_host(mut out: File, nonce: &Nonce) -> io::Result<Arc<Self>> {
        out.write_all(
            &[vec![0; HEADER_BYTES + MAX_PAYLOAD_BYTES], frame(HELLO, 0, nonce)].concat(),
        )?;
        Ok(Self::new(out, 2))
    }

    fn new(out: File, first_id: u32) -> Arc<Self> {
        let streams = Some(HashMap::new()).into();
        Arc::new(Self { out: out.into(), streams, next_id: first_id.into() })
    }

    /// Reads frames until `input` ends. `accept` gives the socket for a stream to a port.
    pub fn serve(
        self: &Arc<Self>,
        mut input: impl BufRead,
        accept: impl Fn(u16) -> io::Result<OwnedFd> + Clone + Send + 'static,
    ) -> io::Result<()> {
        let mut buffer = Vec::new();
        loop {
            let mut header = [0; HEADER_BYTES];
            while header[0] == 0 {
                input.read_exact(&mut header[..1])?;
            }
            input.read_exact(&mut header[1..])?;
            let [kind, id @ .., high, low] = header;
            buffer.resize(usize::from(u16::from_be_bytes([high, low])) + 1, 0);
            input.read_exact(&mut buffer)?;
            let id = u32::from_be_bytes(id);
            match (kind, &buffer[..]) {
                (HELLO, [nonce @ .., END]) if self.is_sandbox() => {
                    self.replace_streams(Some(HashMap::new()));
                    let _ = lock(&self.out).write_all(&frame(HELLO, 0, nonce));
                }
                (OPEN, &[high, low, END]) => {
                    self.accept(id, u16::from_be_bytes([high, low]), accept.clone());
                }
                (_, [payload @ .., END]) => self.deliver(kind, id, payload),
                _ => {}
            }
        }
    }

    /// Fails every stream, since the other end is gone.
    pub fn shut_down(&self) {
        self.replace_streams(None);
    }

    /// Joins `socket` to a port at the other end, and returns when the stream is over.
    /// `NotConnected` means that the other end went away before it had answered.
    pub fn carry(&self, port: u16, socket: OwnedFd) -> io::Result<()> {
        let stream = self.add(self.next_id.fetch_add(2, Relaxed), 0)?;
        let is_accepted = self.send(&stream, OPEN, &port.to_be_bytes()).is_ok()
            && stream.wait(|state| state.credit > 0).credit > 0;
        let failure = match is_accepted {
            true => return self.run(&stream, Ok(socket)),
            false if lock(&stream.state).is_closed => ErrorKind::ConnectionRefused,
            false => ErrorKind::NotConnected,
        };
        self.remove(&stream);
        Err(failure.into())
    }

    fn is_sandbox(&self) -> bool {
        self.next_id.load(Relaxed) % 2 == 1
    }

    fn replace_streams(&self, new: Option<HashMap<u32, Arc<Stream>>>) {
        let old = std::mem::replace(&mut *lock(&self.streams), new);
        old.iter().flatten().for_each(|(_, stream)| stream.reset());
    }

    fn add(&self, id: u32, credit: usize) -> io::Result<Arc<Stream>> {
        let mut streams = lock(&self.streams);
        let streams = streams.as_mut().ok_or(ErrorKind::NotConnected)?;
        // Each side has a share, so that the sandbox's streams cannot shut the host out.
        let same_side = streams.keys().filter(|other| *other % 2 == id % 2).count();
        if same_side >= MAX_STREAMS || streams.contains_key(&id) {
            return Err(ErrorKind::QuotaExceeded.into());
        }
        let state = State { credit, ..State::default() }.into();
        let stream = Arc::new(Stream { id, state, changed: Condvar::new() });
        streams.insert(id, stream.clone());
        Ok(stream)
    }

    fn remove(&self, stream: &Arc<Stream>) {
        if let Some(streams) = &mut *lock(&self.streams) {
            streams.retain(|_, other| !Arc::ptr_eq(other, stream));
        }
    }

    fn accept(
        self: &Arc<Self>,
        id: u32,
        port: u16,
        accept: impl Fn(u16) -> io::Result<OwnedFd> + Send + 'static,
    ) {
        let is_theirs = id % 2 != self.next_id.load(Relaxed) % 2;
        let started = is_theirs.then(|| self.add(id, WINDOW_BYTES)).and_then(|stream| {
            let (mux, stream) = (self.clone(), stream.ok()?);
            let theirs = stream.clone();
            let spawned = thread().spawn(move || mux.run(&theirs, accept(port)));
            spawned.inspect_err(|_| self.remove(&stream)).ok()
        });
        if started.is_none() {
            let _ =
                lock(&self.out).write_all(&[frame(CLOSE, id, &[]), frame(RESET, id, &[])].concat());
        }
    }

    fn deliver(&self, kind: u8, id: u32, payload: &[u8]) {
        let stream = lock(&self.streams).as_ref().and_then(|streams| streams.get(&id).cloned());
        let Some(stream) = stream else { return };
        stream.change(|state| match (kind, payload.try_into()) {
            (DATA, _) if state.received.len() + payload.len() <= WINDOW_BYTES => {
                state.received.extend(payload);
            }
            (CREDIT, Ok(bytes)) => {
                state.credit = state.credit.saturating_add(u32::from_be_bytes(bytes) as usize);
            }
            (CLOSE, _) => state.is_closed = true,
            _ => state.is_reset = true,
        });
    }

    fn send(&self, stream: &Stream, kind: u8, payload: &[u8]) -> io::Result<()> {
        // Looked at under the lock, so that nothing of an old stream follows a greeting's answer.
        let mut out = lock(&self.out);
        if lock(&stream.state).is_reset {
            return Err(ErrorKind::ConnectionReset.into());
        }
        out.write_all(&frame(kind, stream.id, payload))
    }

    fn grant(&self, stream: &Stream, bytes: usize) -> io::Result<()> {
        self.send(stream, CREDIT, &(bytes as u32).to_be_bytes())
    }

    fn run(&self, stream: &Arc<Stream>, socket: io::Result<OwnedFd>) -> io::Result<()> {
        let give_up = |_: &io::Error| {
            let _ = self.send(stream, RESET, &[]);
            stream.reset();
        };
        let refuse = |_: &io::Error| drop(self.send(stream, CLOSE, &[]));
        let result = socket.inspect_err(refuse).and_then(|socket| {
            let socket = &Arc::new(File::from(socket));
            stream.change(|state| state.socket = Some(socket.clone()));
            // A socket that is not TCP has no such option, and no need of it.
            let _ = sockopt::set_tcp_nodelay(socket, true);
            sockopt::set_socket_timeout(socket, Timeout::Send, Some(WRITE_CHECK))?;
            if stream.id % 2 != self.next_id.load(Relaxed) % 2 {
                self.grant(stream, WINDOW_BYTES)?;
            }
            thread::scope(|scope| {
                let sending = || self.pass_on(stream, socket).inspect_err(give_up);
                thread().spawn_scoped(scope, sending)?;
                self.hand_over(stream, socket).inspect_err(give_up).inspect_err(|_| {
                    // The peer gets a reset, and does not take half of a stream for the whole.
                    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
                })
            })
        });
        let result = result.inspect_err(give_up);
        self.remove(stream);
        result
    }

    /// From the socket to the other end.
    fn pass_on(&self, stream: &Stream, mut socket: &File) -> io::Result<()> {
        let mut buffer = vec![0; MAX_PAYLOAD_BYTES];
        loop {
            let room = stream.wait(|state| state.credit > 0).credit.min(buffer.len());
            match socket.read(&mut buffer[..room]) {
                Ok(0) => {
                    lock(&stream.state).has_finished = true;
                    return self.send(stream, CLOSE, &[]);
                }
                Ok(length) => {
                    stream.change(|it| (it.credit, it.has_answered) = (it.credit - length, true));
                    self.send(stream, DATA, &buffer[..length])?;
                }
                Err(error)
                    if [ErrorKind::Interrupted, ErrorKind::WouldBlock].contains(&error.kind()) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// From the other end to the socket. What came before a reset is still handed over.
    fn hand_over(&self, stream: &Stream, mut socket: &File) -> io::Result<()> {
        let mut owed = 0;
        loop {
            let mut state = stream.wait(|state| state.is_closed || !state.received.is_empty());
            let bytes = Vec::from(std::mem::take(&mut state.received));
            state.has_answered &= bytes.is_empty();
            match (bytes.is_empty(), state.is_closed) {
                // An orderly end would leave the server's socket in TIME_WAIT, and so in every
                // checkpoint of the next minute, at several milliseconds each.
                (true, true) if self.is_sandbox() && state.has_answered && state.has_finished => {
                    return Ok(sockopt::set_socket_linger(socket, Some(Duration::ZERO))?);
                }
                (true, true) => {
                    let _ = shutdown(socket, Shutdown::Write);
                    return Ok(());
                }
                (true, false) => return Err(ErrorKind::ConnectionReset.into()),
                _ => drop(state),
            }
            let mut left = &bytes[..];
            while !left.is_empty() {
                match socket.write(left) {
                    Ok(length) => left = &left[length..],
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error)
                        if error.kind() == ErrorKind::WouldBlock
                            && !lock(&stream.state).is_reset => {}
                    Err(error) => return Err(error),
                }
            }
            owed += bytes.len();
            if owed >= WINDOW_BYTES / 4 {
                let _ = self.grant(stream, std::mem::take(&mut owed));
            }
        }
    }
}

//! The service as commands see it: in this process, or through the server that owns the store.

mod forward;
mod launch;
mod remote;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{iter, thread};

use bytes::Bytes;
use nix::unistd::Uid;
use sbx_proto::{InfoRequest, Progress};

use self::forward::Connection;
use self::launch::Launched;
use self::remote::Remote;
use crate::call::{self, Call};
use crate::grant::Need;
use crate::grpc::token_call;
use crate::rpc::{self, Sink};
use crate::service::{Host, NEEDS_SERVER, SHUTTING_DOWN, Service};
use crate::{Error, ErrorKind, Result, StreamOut, Unary, socket};

/// A call that is done sooner reports no progress.
const QUIET_PERIOD: Duration = Duration::from_millis(300);
pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// The most that a call in this process keeps for its reader. A longer answer comes from a server.
const MAX_HELD_BYTES: usize = 16 << 20;
/// How many replies a stream is ahead of its reader.
const REPLIES_AHEAD: usize = 4;

type Observer = dyn Fn(&Progress) + Send + Sync;

/// Holds neither the store nor its server between calls, so it may sit idle for any time.
///
/// Its methods block. In async code, call them from a thread that may.
pub struct Client {
    store_dir: PathBuf,
    remote: Option<Arc<Remote>>,
    observer: Option<Box<Observer>>,
    token: Option<String>,
}

impl Client {
    pub fn new(store_dir: PathBuf) -> Self {
        Self { store_dir, remote: None, observer: None, token: None }
    }

    /// Of the server at `address`. `scratch` takes the store's place for this host's own locks.
    pub fn remote(address: String, tls_ca: Option<PathBuf>, scratch: PathBuf) -> Self {
        let remote = Remote { address, tls_ca, connection: Default::default() };
        Self { remote: Some(Arc::new(remote)), ..Self::new(scratch) }
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Another of the same server, which reports no progress.
    pub fn unobserved(&self) -> Self {
        Self {
            remote: self.remote.clone(),
            token: self.token.clone(),
            ..Self::new(self.store_dir.clone())
        }
    }

    /// Starts a server on demand unless one is running, and returns its socket.
    pub fn start_server(&self) -> Result<PathBuf> {
        self.call(InfoRequest {})?;
        let mut launched: Option<Launched> = None;
        while Connection::open(&self.store_dir)?.is_none() {
            if launched.as_mut().map_or(Ok(true), Launched::has_left)? {
                launched = Some(Launched::start(&self.store_dir)?);
            }
            thread::sleep(LONGEST_PAUSE);
        }
        Ok(socket::of_store(&self.store_dir))
    }

    /// With a token's secret, its calls have only that token's rights.
    pub fn with_token(self, token: Option<String>) -> Self {
        Self { token, ..self }
    }

    pub fn store_dir(&self) -> &Path {
        &self.store_dir
    }

    /// Has `observer` told, several times a second, how far each long call has come.
    pub fn on_progress(&mut self, observer: impl Fn(&Progress) + Send + Sync + 'static) {
        self.observer = Some(Box::new(observer));
    }

    /// The instant that `text` names in this process's zone, if the zone can matter.
    pub fn pin_time(text: &str) -> Option<String> {
        let is_relative = text.trim_end().to_lowercase().ends_with("ago") || text.trim() == "now";
        let time = sbx_store::history::parse_time(text).ok().filter(|_| !is_relative)?;
        Some(jiff::Timestamp::new(time.seconds, time.nanos as i32).ok()?.to_string())
    }

    pub fn call<R: Unary>(&self, request: R) -> Result<R::Reply> {
        let mut reply = None;
        self.exchange(R::PATH, rpc::encode(&request), self.observer.as_deref(), &mut |bytes| {
            reply = Some(bytes);
            Ok(())
        })?;
        rpc::decode(reply.ok_or_else(|| Error::failed("the server sent no reply"))?)
    }

    /// Hands each reply to `each`, which may block for as long as it likes: the call waits for it,
    /// and the store stays free for others.
    pub fn stream<R: StreamOut, E: From<Error>>(
        &self,
        request: R,
        mut each: impl FnMut(R::Reply) -> Result<(), E>,
    ) -> Result<(), E> {
        let request = rpc::encode(&request);
        let (sender, replies) = mpsc::sync_channel(REPLIES_AHEAD);
        thread::scope(|scope| {
            // A bar would be drawn over the replies that are being printed.
            let call = scope.spawn(move || {
                let unread = |_| Error::new(ErrorKind::Cancelled, "nobody reads the output");
                self.exchange(R::PATH, request, None, &mut |bytes| {
                    sender.send(bytes).map_err(unread)
                })
            });
            for bytes in replies {
                each(rpc::decode(bytes)?)?;
            }
            Ok(call.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    }

    /// Waits until either the server's socket answers or the store's lock is free, and makes the call.
    fn exchange(
        &self,
        path: &'static str,
        request: Bytes,
        observer: Option<&Observer>,
        sink: Sink<Bytes>,
    ) -> Result<()> {
        if let Some(remote) = &self.remote {
            let token = self.token.as_deref();
            return remote.connection(token)?.exchange(path, token, request, observer, sink);
        }
        let started = Instant::now();
        let mut pause = Duration::from_micros(500);
        let mut launched: Option<Launched> = None;
        let (mut replied, token) = (false, self.token.as_deref());
        loop {
            let sink: Sink<Bytes> = &mut |bytes| {
                replied = true;
                sink(bytes)
            };
            let outcome = if let Some(connection) = Connection::open(&self.store_dir)? {
                Some(connection.exchange(path, token, request.clone(), observer, sink))
            } else if let Some(server) = &mut launched {
                if server.has_left()? {
                    launched = None;
                }
                None
            } else {
                let service = Service::try_open(&self.store_dir, Host::Command)?;
                service.map(|service| {
                    in_process(service, path, token, request.clone(), observer, sink)
                })
            };
            match outcome {
                Some(Err(error)) if !replied && error.reason() == NEEDS_SERVER => {
                    launched = Some(Launched::start(&self.store_dir)?);
                }
                Some(Err(error)) if !replied && error.reason() == SHUTTING_DOWN => {}
                Some(outcome) => return outcome,
                None => {}
            }
            if let Some(observer) = observer.filter(|_| started.elapsed() > QUIET_PERIOD) {
                observer(&Progress {
                    phase: "waiting for the store".to_owned(),
                    ..Progress::default()
                });
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }
}

/// No other command can use the store meanwhile, so a call that only reads never waits for `sink`:
/// its replies are handed over once the store is closed. If they are too many to hold, none is, and
/// the call is left to a server, which can wait for one reader while it serves others.
fn in_process(
    service: Arc<Service>,
    path: &str,
    token: Option<&str>,
    request: Bytes,
    observer: Option<&Observer>,
    sink: Sink<Bytes>,
) -> Result<()> {
    if service.wants_server()? {
        service.require_server()?;
    }
    let method = rpc::find(path)
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("no method {path}")))?;
    let call = &match token {
        Some(secret) => token_call(&service, secret)?,
        None => Call::owner(&call::user_name(Uid::effective())),
    };
    thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        if let Some(observer) = observer {
            scope.spawn(move || {
                let mut wait = QUIET_PERIOD;
                while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    observer(&call.progress());
                    wait = PROGRESS_INTERVAL;
                }
            });
        }
        let (mut held, mut held_bytes, mut is_too_long) = (Vec::new(), 0, false);
        let result = service.run(method, call, &mut iter::once(Ok(request)), &mut |bytes| {
            if method.need != Need::Read {
                return sink(bytes);
            }
            is_too_long = held_bytes > MAX_HELD_BYTES;
            if is_too_long {
                return service.require_server();
            }
            held_bytes += bytes.len();
            held.push(bytes);
            Ok(())
        });
        if is_too_long {
            service.require_server()?;
        }
        // The observer may be blocked on a stopped terminal, and must not keep the store.
        drop((service, running));
        held.into_iter().try_for_each(sink).and(result)
    })
}

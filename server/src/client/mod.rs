//! The service as commands see it: in this process, or through the server that owns the store.

mod forward;
mod launch;
mod spool;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{iter, thread};

use bytes::Bytes;
use nix::unistd::Uid;
use sbx_proto::Progress;

use self::forward::Connection;
use self::launch::Launched;
use crate::call::{self, Call};
use crate::rpc::{self, Sink};
use crate::service::{Host, NEEDS_SERVER, SHUTTING_DOWN, Service};
use crate::{Error, ErrorKind, Result, StreamOut, Unary};

/// A call that is done sooner reports no progress.
const QUIET_PERIOD: Duration = Duration::from_millis(300);
pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

type Observer = dyn Fn(&Progress) + Send + Sync;

/// Holds neither the store nor a connection between calls, so it may sit idle for any time.
///
/// Its methods block. In async code, call them from a thread that may.
pub struct Client {
    store_dir: PathBuf,
    observer: Option<Box<Observer>>,
}

impl Client {
    pub fn new(store_dir: PathBuf) -> Self {
        Self { store_dir, observer: None }
    }

    pub fn store_dir(&self) -> &Path {
        &self.store_dir
    }

    /// Has `observer` told, several times a second, how far each long call has come.
    pub fn on_progress(&mut self, observer: impl Fn(&Progress) + Send + Sync + 'static) {
        self.observer = Some(Box::new(observer));
    }

    pub fn call<R: Unary>(&self, request: R) -> Result<R::Reply> {
        let mut reply = None;
        self.exchange(R::PATH, rpc::encode(&request), self.observer.as_deref(), &mut |bytes| {
            reply = Some(bytes);
            Ok(())
        })?;
        rpc::decode(reply.ok_or_else(|| Error::failed("the server sent no reply"))?)
    }

    /// Hands each reply to `each`, which may block for as long as it likes: what it is not ready
    /// for is put aside, so that the call ends and the store is free for others.
    pub fn stream<R: StreamOut, E: From<Error>>(
        &self,
        request: R,
        mut each: impl FnMut(R::Reply) -> Result<(), E>,
    ) -> Result<(), E> {
        let request = rpc::encode(&request);
        let (mut writer, reader) = spool::new();
        thread::scope(|scope| {
            // A bar would be drawn over the replies that are being printed.
            let call = scope.spawn(move || {
                self.exchange(R::PATH, request, None, &mut |bytes| writer.push(bytes))
            });
            for bytes in reader {
                each(rpc::decode(bytes?)?)?;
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
        let started = Instant::now();
        let mut pause = Duration::from_micros(500);
        let mut launched: Option<Launched> = None;
        let mut replied = false;
        loop {
            let sink: Sink<Bytes> = &mut |bytes| {
                replied = true;
                sink(bytes)
            };
            let outcome = if let Some(connection) = Connection::open(&self.store_dir)? {
                Some(connection.exchange(path, request.clone(), observer, sink))
            } else if let Some(server) = &mut launched {
                if server.has_left()? {
                    launched = None;
                }
                None
            } else {
                let service = Service::try_open(&self.store_dir, Host::Command)?;
                service.map(|service| in_process(service, path, request.clone(), observer, sink))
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

fn in_process(
    service: Arc<Service>,
    path: &str,
    request: Bytes,
    observer: Option<&Observer>,
    sink: Sink<Bytes>,
) -> Result<()> {
    if service.wants_server()? {
        service.require_server()?;
    }
    let method = rpc::find(path)
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("no method {path}")))?;
    let call = &Call::owner(&call::user_name(Uid::effective()));
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        if let Some(observer) = observer {
            scope.spawn(move || {
                let mut wait = QUIET_PERIOD;
                while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    observer(&call.progress());
                    wait = PROGRESS_INTERVAL;
                }
            });
        }
        let result = service.run(method, call, &mut iter::once(Ok(request)), sink);
        // The observer may be blocked on a stopped terminal, and must not keep the store.
        drop(service);
        result
    })
}

//! The gateway process. It has one thread, apart from those that wait for the resolver or on pipes.

mod activity;
mod frames;
mod greeting;
mod names;
mod outbound;
mod pipes;
mod proxy;
mod published;
mod route;
mod stack;
mod stream;

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::future::pending;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::Receiver;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinHandle, LocalSet, spawn_blocking, spawn_local};
use tokio::time::sleep;

use self::activity::Activity;
use self::names::Names;
use self::published::Ports;
use self::stack::Stack;
use crate::control::{Reply, Request, SOCKET, Status, encode};
use crate::error::cannot;
use crate::mux::{Mux, OWN_PORT};
use crate::{Error, Link, Result, Spec, link};

/// How often it looks whether its directory is gone.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// For whoever started it to connect a sandbox.
const PATIENCE: Duration = Duration::from_secs(30);
/// The wait after `accept` fails, as it does while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const MAX_REQUEST_BYTES: u32 = 1 << 20;

/// Serves the sandbox whose directory is `dir`, until it ends. Stdin is the listening socket.
pub fn run(dir: &Path) -> Result<()> {
    let serve = || -> io::Result<()> {
        let listener =
            std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        listener.set_nonblocking(true)?;
        rustix::process::setsid()?;
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(names::MAX_LOOKUPS + 1).build()?;
        let gateway = Rc::new(Gateway { dir: dir.to_owned(), ..Gateway::default() });
        let result = LocalSet::new().block_on(&runtime, gateway.serve(listener));
        runtime.shutdown_background();
        result
    };
    serve().map_err(cannot("run the network gateway"))
}

/// The way into a running sandbox.
#[derive(Clone)]
enum Inside {
    Packets(Rc<Stack>),
    Pipes(Arc<Mux>),
}

#[derive(Default)]
struct Gateway {
    dir: PathBuf,
    /// `None` while the sandbox does not run.
    inside: watch::Sender<Option<Inside>>,
    /// Locked while the link is replaced.
    carrier: Mutex<Option<JoinHandle<()>>>,
    /// Set if the sandbox's end is expected, to the command that wakes it.
    wake: RefCell<Option<Vec<OsString>>>,
    /// Locked while that command runs.
    waking: Mutex<()>,
    ports: Ports,
    activity: Rc<Activity>,
    was_connected: Cell<bool>,
    is_ending: watch::Sender<bool>,
}

impl Gateway {
    async fn serve(self: Rc<Self>, listener: std::os::unix::net::UnixListener) -> io::Result<()> {
        let listener = UnixListener::from_std(listener)?;
        let socket = self.dir.join(SOCKET);
        let identity = || fs::metadata(&socket).ok().map(|socket| socket.ino());
        let ours = identity();
        let abandoned = async {
            let start = std::time::Instant::now();
            while ours.is_some()
                && identity() == ours
                && (self.was_connected.get() || start.elapsed() < PATIENCE)
            {
                sleep(CHECK_INTERVAL).await;
            }
        };
        let requests = async {
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(spawn_local(self.clone().answer(client))),
                    Err(_) => sleep(ACCEPT_PAUSE).await,
                }
            }
        };
        let mut is_ending = self.is_ending.subscribe();
        tokio::select! {
            _ = is_ending.wait_for(|&is_ending| is_ending) => {}
            () = abandoned => {}
            _ = requests => {}
        }
        // A successor starts as soon as the socket is gone, and wants the same ports and link.
        let mut carrier = self.carrier.lock().await;
        self.ports.close().await;
        self.unplug(&mut carrier).await;
        if identity() == ours { fs::remove_file(&socket) } else { Ok(()) }
    }

    async fn answer(self: Rc<Self>, mut client: UnixStream) -> io::Result<()> {
        let mut request = vec![0; client.read_u32().await?.min(MAX_REQUEST_BYTES) as usize];
        client.read_exact(&mut request).await?;
        let mut agent = None;
        let result = match serde_json::from_slice(&request)? {
            // The client learns of the end by losing its connection.
            _ if *self.is_ending.borrow() => pending().await,
            Request::Connect { spec, pid, link } => {
                self.was_connected.set(true);
                self.connect(spec, pid, link).await
            }
            Request::Hold { wake } => {
                self.wake.replace(Some(wake));
                Ok(())
            }
            Request::Status => Ok(()),
            Request::Agent => {
                let Some(Inside::Pipes(mux)) = self.inside.borrow().clone() else { return Ok(()) };
                agent = Some(mux);
                Ok(())
            }
            Request::Close => {
                self.is_ending.send_replace(true);
                pending().await
            }
        };
        let reply = match result {
            Ok(()) => {
                Reply::Done(Status { published: self.ports.list(), idle: self.activity.idle() })
            }
            Err(Error::PortInUse(address)) => Reply::PortInUse(address),
            Err(error) => Reply::Failed(error.to_string()),
        };
        let sent = client.write_all(&encode(&reply)?).await;
        self.end_if_useless();
        match agent {
            Some(mux) => pipes::carry(mux, OWN_PORT, client.into_std()?.into()).await,
            None => sent,
        }
    }

    async fn connect(self: &Rc<Self>, spec: Spec, pid: u32, link: Link) -> Result<()> {
        let mut carrier = self.carrier.lock().await;
        self.unplug(&mut carrier).await;
        self.ports.open(self, &spec.publish).await?;
        let process = watch_process(pid).map_err(cannot("find the sandbox's process"))?;
        let (inside, outbound) = self.plug_in(Names::new(spec), pid, link).await?;
        let gateway = self.clone();
        *carrier = Some(spawn_local(async move {
            tokio::select! {
                _ = process.readable() => {}
                () = outbound => {}
            }
            gateway.drop_inside();
            gateway.end_if_useless();
        }));
        self.wake.take();
        drop(self.activity.begin());
        self.inside.send_replace(Some(inside));
        Ok(())
    }

    /// The way in, and what serves the way out until the link fails.
    async fn plug_in(
        &self,
        names: Names,
        pid: u32,
        link: Link,
    ) -> Result<(Inside, Pin<Box<dyn Future<Output = ()>>>)> {
        let (dir, activity) = (self.dir.clone(), self.activity.clone());
        let failed = cannot::<io::Error>("link the sandbox to its gateway");
        if link == Link::Pipes {
            let opened = spawn_blocking(move || pipes::open(&dir)).await;
            let (mux, clients) =
                opened.unwrap_or_else(|error| Err(error.into())).map_err(failed)?;
            return Ok((
                Inside::Pipes(mux),
                Box::pin(pipes::serve_proxy(clients, names, activity)),
            ));
        }
        let frames = spawn_blocking(move || link::plug_in(pid, link == Link::Tap)).await;
        let (frames, stack) = (frames.map_err(|error| failed(error.into()))??, Stack::new());
        let carrying = outbound::carry(frames, stack.clone(), names, activity);
        Ok((Inside::Packets(stack), Box::pin(async { drop(carrying.await) })))
    }

    async fn unplug(&self, carrier: &mut Option<JoinHandle<()>>) {
        if let Some(carrier) = carrier.take() {
            carrier.abort();
            let _ = carrier.await;
        }
        self.drop_inside();
    }

    fn drop_inside(&self) {
        match self.inside.send_replace(None) {
            Some(Inside::Packets(stack)) => stack.shut_down(),
            Some(Inside::Pipes(mux)) => mux.shut_down(),
            None => {}
        }
    }

    fn end_if_useless(&self) {
        let keeps_ports = self.wake.borrow().is_some() && !self.ports.list().is_empty();
        let is_connecting = !self.was_connected.get() || self.carrier.try_lock().is_err();
        if self.inside.borrow().is_none() && !keeps_ports && !is_connecting {
            self.is_ending.send_replace(true);
        }
    }
}

/// Readable once the process has ended.
fn watch_process(pid: u32) -> io::Result<Receiver> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
    Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty())?)
}

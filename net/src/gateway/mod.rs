//! The gateway process. It has one thread, apart from those that wait for the host's resolver.

mod activity;
mod frames;
mod greeting;
mod names;
mod outbound;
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
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::unix::pipe::Receiver;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinHandle, LocalSet, spawn_blocking, spawn_local};
use tokio::time::sleep;

use self::activity::Activity;
use self::published::Ports;
use self::stack::Stack;
use self::stream::Stream;
use crate::control::{Reply, Request, SOCKET, Status, encode};
use crate::error::cannot;
use crate::{Error, Link, Result, Spec, link};

/// How often it looks whether its directory is gone.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// For whoever started it to connect a sandbox, and for that to answer.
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

#[derive(Default)]
struct Gateway {
    dir: PathBuf,
    /// `None` while the sandbox does not run.
    stack: watch::Sender<Option<Rc<Stack>>>,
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
        let result = match serde_json::from_slice(&request)? {
            // The client learns of the end by losing its connection.
            _ if *self.is_ending.borrow() => return pending().await,
            Request::Connect { spec, pid, link } => {
                self.was_connected.set(true);
                self.connect(spec, pid, link).await.map(|()| None)
            }
            Request::Hold { wake } => {
                self.wake.replace(Some(wake));
                Ok(None)
            }
            Request::Status => Ok(None),
            Request::Dial { port } => self.dial(port).await.map(Some),
            Request::Close => {
                self.is_ending.send_replace(true);
                return pending().await;
            }
        };
        let reply = match &result {
            Ok(_) => {
                Reply::Done(Status { published: self.ports.list(), idle: self.activity.idle() })
            }
            Err(Error::PortInUse(address)) => Reply::PortInUse(*address),
            Err(error) => Reply::Failed(error.to_string()),
        };
        let sent = client.write_all(&encode(&reply)?).await;
        self.end_if_useless();
        if let (Ok(()), Ok(Some(mut inside))) = (sent, result) {
            copy_bidirectional(&mut client, &mut inside).await?;
        }
        Ok(())
    }

    async fn connect(self: &Rc<Self>, spec: Spec, pid: u32, link: Link) -> Result<()> {
        let mut carrier = self.carrier.lock().await;
        self.unplug(&mut carrier).await;
        self.ports.open(self, &spec.publish).await?;
        let process = watch_process(pid).map_err(cannot("find the sandbox's process"))?;
        let frames = spawn_blocking(move || link::plug_in(pid, link)).await;
        let frames = frames.map_err(cannot("make the sandbox's network interface"))??;
        let stack = Stack::new();
        let (gateway, carried) = (self.clone(), stack.clone());
        *carrier = Some(spawn_local(async move {
            tokio::select! {
                _ = process.readable() => {}
                _ = outbound::carry(frames, carried, spec, gateway.activity.clone()) => {}
            }
            gateway.drop_stack();
            gateway.end_if_useless();
        }));
        self.wake.take();
        drop(self.activity.begin());
        self.stack.send_replace(Some(stack));
        Ok(())
    }

    async fn unplug(&self, carrier: &mut Option<JoinHandle<()>>) {
        if let Some(carrier) = carrier.take() {
            carrier.abort();
            let _ = carrier.await;
        }
        self.drop_stack();
    }

    fn drop_stack(&self) {
        if let Some(stack) = self.stack.send_replace(None) {
            stack.shut_down();
        }
    }

    fn end_if_useless(&self) {
        let keeps_ports = self.wake.borrow().is_some() && !self.ports.list().is_empty();
        let is_connecting = !self.was_connected.get() || self.carrier.try_lock().is_err();
        if self.stack.borrow().is_none() && !keeps_ports && !is_connecting {
            self.is_ending.send_replace(true);
        }
    }

    async fn dial(&self, port: u16) -> Result<Stream> {
        let stack = self.stack.borrow().clone();
        let stack = stack.ok_or_else(|| Error::Gateway("the sandbox is not running".into()))?;
        let dialed = Stream::dial(&stack, crate::inside::SANDBOX_ADDRESS, port, PATIENCE);
        dialed.await.map_err(cannot("connect to the sandbox"))
    }
}

/// Readable once the process has ended.
fn watch_process(pid: u32) -> io::Result<Receiver> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
    Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty())?)
}

//! The host's ports that lead into the sandbox. They stay while it is suspended, and wake it.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, iter};

use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::stack::Stack;
use super::stream::{MAX_CONNECTIONS, Stream};
use super::{ACCEPT_PAUSE, Gateway, Inside, pipes};
use crate::error::cannot;
use crate::inside::SANDBOX_ADDRESS;
use crate::{Error, Publish, Result};

/// The ports that were chosen last, so that the sandbox's next gateway can choose the same.
const CHOSEN: &str = "ports.json";
/// For a sandbox to wake, or to answer.
const PATIENCE: Duration = Duration::from_secs(120);
/// A sandbox that takes no packets for its loopback address says nothing.
const LOOPBACK_PATIENCE: Duration = Duration::from_secs(2);

/// Clients beyond these wait in the kernel's queue. The rest is for the sandbox's own connections.
static CLIENTS: Semaphore = Semaphore::const_new(MAX_CONNECTIONS * 3 / 4);

#[derive(Default)]
pub struct Ports {
    wanted: RefCell<Vec<Publish>>,
    chosen: RefCell<Vec<Publish>>,
    listeners: RefCell<JoinSet<()>>,
}

impl Ports {
    pub fn list(&self) -> Vec<Publish> {
        self.chosen.borrow().clone()
    }

    pub(super) async fn open(&self, gateway: &Rc<Gateway>, wanted: &[Publish]) -> Result<()> {
        if *self.wanted.borrow() == wanted {
            return Ok(());
        }
        self.close().await;
        let file = gateway.dir.join(CHOSEN);
        let earlier = fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let earlier: Vec<Publish> = earlier.unwrap_or_default();
        let (mut chosen, mut listeners) = (Vec::new(), JoinSet::new());
        for (at, port) in wanted.iter().enumerate() {
            let again = earlier.get(at).filter(|_| port.host.port() == 0);
            let again = again.map(|old| SocketAddr::new(port.host.ip(), old.host.port()));
            let addresses = Vec::from_iter(again.into_iter().chain(iter::once(port.host)));
            let listener = TcpListener::bind(&addresses[..]).await;
            let listener = listener.map_err(|error| match error.kind() {
                ErrorKind::AddrInUse => Error::PortInUse(port.host),
                _ => Error::Gateway(format!("cannot publish on {}: {error}", port.host)),
            })?;
            let host = listener.local_addr().map_err(cannot("publish a port"))?;
            chosen.push(Publish { host, ..*port });
            listeners.spawn_local(gateway.clone().listen(listener, port.inside));
        }
        // Without the file, the next gateway merely chooses anew.
        let _ = serde_json::to_vec(&chosen).map(|json| fs::write(file, json));
        self.wanted.replace(wanted.to_vec());
        self.chosen.replace(chosen);
        self.listeners.replace(listeners);
        Ok(())
    }

    pub async fn close(&self) {
        self.wanted.take();
        self.chosen.take();
        self.listeners.take().shutdown().await;
    }
}

impl Gateway {
    async fn listen(self: Rc<Self>, listener: TcpListener, port: u16) {
        loop {
            let Ok((client, _)) = listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (gateway, turn) = (self.clone(), CLIENTS.acquire().await);
            spawn_local(async move {
                let _ = gateway.lead_in(client, port).await;
                drop(turn);
            });
        }
    }

    async fn lead_in(&self, client: TcpStream, port: u16) -> io::Result<()> {
        let _in_use = self.activity.begin();
        loop {
            // Either may fail because it was being suspended or rolled back.
            match timeout(PATIENCE, self.awake()).await?? {
                Inside::Packets(stack) => match dial(&stack, port).await {
                    Err(_) if stack.is_down() => {}
                    inside => return inside?.relay(client).await,
                },
                Inside::Pipes(mux) => {
                    match pipes::carry(mux, port, client.as_fd().try_clone_to_owned()?).await {
                        Err(error) if error.kind() == ErrorKind::NotConnected => {}
                        result => return result,
                    }
                }
            }
        }
    }

    async fn awake(&self) -> io::Result<Inside> {
        let _first = self.waking.lock().await;
        let wake = self.wake.borrow().clone().filter(|_| self.inside.borrow().is_none());
        if let Some([program, arguments @ ..]) = wake.as_deref() {
            let mut command = Command::new(program);
            let status = command.args(arguments).stdin(Stdio::null()).status().await?;
            if !status.success() {
                return Err(io::Error::other("the sandbox did not wake"));
            }
        }
        let mut insides = self.inside.subscribe();
        let running = insides.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        running.ok_or_else(|| ErrorKind::NotConnected.into())
    }
}

/// Many servers for development listen on loopback alone.
async fn dial(stack: &Rc<Stack>, port: u16) -> io::Result<Stream> {
    match Stream::dial(stack, SANDBOX_ADDRESS, port, PATIENCE).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            Stream::dial(stack, Ipv4Addr::LOCALHOST, port, LOOPBACK_PATIENCE).await
        }
        result => result,
    }
}

//! Carrying a link's frames, and deciding on what the sandbox asks for in them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::io::{ioctl_fionbio, read, write};
use rustix::net::sockopt::set_socket_keepalive;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Receiver;
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;

use super::activity::Activity;
use super::frames::{self, Flow, Frame, MAX_DATAGRAM_BYTES};
use super::names::Names;
use super::stack::Stack;
use super::stream::{MAX_CONNECTIONS, Stream};
use super::{greeting, route};
use crate::inside::GATEWAY_ADDRESS;
use crate::policy::Verdict;

const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY_ADDRESS, 53);
/// A guest may hand its card a whole IP packet of the largest size.
const MAX_FRAME_BYTES: usize = 66 << 10;
const FRAMES_AT_ONCE: usize = 64;
const MAX_UDP_FLOWS: usize = 256;
/// Connections, flows and queries together.
const MAX_TASKS: usize = 4096;
/// For a handshake, a greeting, or the next datagram of a flow.
pub const PATIENCE: Duration = Duration::from_secs(60);

struct Outbound {
    stack: Rc<Stack>,
    names: Names,
    activity: Rc<Activity>,
    connections: RefCell<HashSet<Flow>>,
    udp_flows: RefCell<HashMap<Flow, Rc<UdpSocket>>>,
}

/// Runs until the link fails. Dropping it closes every socket that it opened on the host.
pub async fn carry(
    link: OwnedFd,
    stack: Rc<Stack>,
    names: Names,
    activity: Rc<Activity>,
) -> io::Result<()> {
    ioctl_fionbio(&link, true)?;
    let link = Receiver::from_owned_fd_unchecked(link)?;
    let (connections, udp_flows) = Default::default();
    let outbound = Rc::new(Outbound { stack, names, activity, connections, udp_flows });
    tokio::select! {
        failure = outbound.receive_all(&link) => failure,
        _ = outbound.send_all(&link) => Ok(()),
    }
}

/// Every TCP connection out is made here.
pub async fn reach(to: SocketAddrV4, verdict: Verdict) -> io::Result<TcpStream> {
    if verdict == Verdict::Refuse || !route::leaves_host(*to.ip()) {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let host = TcpStream::connect(to).await?;
    set_socket_keepalive(&host, true)?;
    Ok(host)
}

impl Outbound {
    async fn send_all(&self, link: &Receiver) {
        loop {
            let (frames, timer) = self.stack.take_frames();
            for frame in frames {
                // As on any link, a frame is lost if the other end is down or full.
                let _ = write(link, &frame);
            }
            let _ = timeout(timer.unwrap_or(Duration::MAX), self.stack.changed.notified()).await;
        }
    }

    async fn receive_all(self: &Rc<Self>, link: &Receiver) -> io::Result<()> {
        let (mut buffer, mut tasks) = (vec![0; MAX_FRAME_BYTES], JoinSet::new());
        loop {
            link.readable().await?;
            while tasks.try_join_next().is_some() {}
            for _ in 0..FRAMES_AT_ONCE {
                match link.try_io(|| Ok(read(link, &mut buffer[..])?)) {
                    Ok(length) => self.receive(&buffer[..length], &mut tasks),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => return Err(error),
                }
            }
            yield_now().await;
        }
    }

    fn receive(self: &Rc<Self>, frame: &[u8], tasks: &mut JoinSet<()>) {
        let this = self.clone();
        match frames::parse(frame) {
            Some(Frame::WhoIsGateway) => self.stack.send(frames::gateway_is_here()),
            Some(Frame::Segment { packet }) => self.stack.receive(packet),
            // It is being decided, or its answer was lost, which a timer will make up for.
            Some(Frame::Opening { flow, .. }) if self.connections.borrow().contains(&flow) => {}
            Some(Frame::Opening { packet, .. })
                if self.connections.borrow().len() >= MAX_CONNECTIONS =>
            {
                self.stack.receive(packet);
            }
            _ if tasks.len() >= MAX_TASKS => {}
            Some(Frame::Opening { flow, packet }) => {
                self.connections.borrow_mut().insert(flow);
                let opening = packet.to_vec();
                tasks.spawn_local(async move {
                    let _ = this.connect(flow.outside, &opening).await;
                    this.connections.borrow_mut().remove(&flow);
                });
            }
            Some(Frame::Datagram { flow, payload }) if flow.outside == NAME_SERVER => {
                let query = payload[..payload.len().min(512)].to_vec();
                tasks.spawn_local(async move {
                    if let Some(reply) = this.names.answer(&query).await {
                        this.stack.send(frames::datagram(flow, &reply));
                    }
                });
            }
            Some(Frame::Datagram { flow, payload }) => {
                let _ = self.send_datagram(flow, payload, tasks);
            }
            None => {}
        }
    }

    /// The sandbox gets its answer only once the other end has given one.
    async fn connect(&self, to: SocketAddrV4, opening: &[u8]) -> io::Result<()> {
        let verdict = self.names.judge(to).await;
        let mut host = reach(to, verdict).await.inspect_err(|_| self.stack.receive(opening))?;
        let _in_use = self.activity.begin();
        let mut inside = timeout(PATIENCE, Stream::accept(&self.stack, to, opening)).await??;
        let checked = greeting::check(&self.names.spec, verdict, to.port(), &mut inside);
        host.write_all(&timeout(PATIENCE, checked).await??).await?;
        inside.relay(host).await
    }

    fn send_datagram(
        self: &Rc<Self>,
        flow: Flow,
        payload: &[u8],
        tasks: &mut JoinSet<()>,
    ) -> io::Result<()> {
        let mut flows = self.udp_flows.borrow_mut();
        if !flows.contains_key(&flow) {
            // A datagram names no site, so names allow none.
            let verdict = self.names.spec.judge(flow.outside, &[]);
            if verdict != Verdict::Pass
                || flows.len() >= MAX_UDP_FLOWS
                || !route::leaves_host(*flow.outside.ip())
            {
                return Err(ErrorKind::PermissionDenied.into());
            }
            let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.connect(flow.outside)?;
            socket.set_nonblocking(true)?;
            let socket = Rc::new(UdpSocket::from_std(socket)?);
            flows.insert(flow, socket.clone());
            tasks.spawn_local(self.clone().pass_replies(flow, socket));
        }
        write(&*flows[&flow], payload)?;
        Ok(())
    }

    async fn pass_replies(self: Rc<Self>, flow: Flow, socket: Rc<UdpSocket>) {
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES + 1];
        while let Ok(Ok(length)) = timeout(PATIENCE, socket.recv(&mut buffer)).await {
            if length <= MAX_DATAGRAM_BYTES {
                self.stack.send(frames::datagram(flow, &buffer[..length]));
            }
        }
        self.udp_flows.borrow_mut().remove(&flow);
    }
}

//! One TCP connection between the gateway and the sandbox.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::stack::Stack;
use crate::inside::GATEWAY_ADDRESS;

/// In each direction.
const WINDOW_BYTES: usize = 128 << 10;
const COPY_BYTES: usize = 64 << 10;
/// In and out together. It bounds the gateway's memory and descriptors.
pub const MAX_CONNECTIONS: usize = 1024;

pub struct Stream {
    stack: Rc<Stack>,
    handle: SocketHandle,
    is_shut: bool,
}

impl Stream {
    /// Answers `opening`, a packet in which the sandbox asks for a connection to `outside`.
    pub async fn accept(
        stack: &Rc<Stack>,
        outside: SocketAddrV4,
        opening: &[u8],
    ) -> io::Result<Self> {
        let stream = Self::new(stack, |socket| socket.listen(outside).map_err(io::Error::other));
        stack.receive(opening);
        stream?.established().await
    }

    pub async fn dial(
        stack: &Rc<Stack>,
        address: Ipv4Addr,
        port: u16,
        patience: Duration,
    ) -> io::Result<Self> {
        let own = (GATEWAY_ADDRESS, stack.free_port());
        let stream = Self::new(stack, |socket| {
            let mut interface = stack.interface.borrow_mut();
            socket.connect(interface.context(), (address, port), own).map_err(io::Error::other)
        })?;
        timeout(patience, stream.established()).await?
    }

    /// Copies both ways to the end. A reset on one side is a reset on the other, so that nobody
    /// takes half of a stream for the whole.
    pub async fn relay(mut self, mut host: TcpStream) -> io::Result<()> {
        host.set_nodelay(true)?;
        set_socket_linger(&host, Some(Duration::ZERO))?;
        copy_bidirectional_with_sizes(&mut self, &mut host, COPY_BYTES, COPY_BYTES).await?;
        Ok(set_socket_linger(&host, None)?)
    }

    fn new(
        stack: &Rc<Stack>,
        open: impl FnOnce(&mut Socket) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut sockets = stack.sockets.borrow_mut();
        if stack.is_down() || sockets.iter().count() >= MAX_CONNECTIONS {
            return Err(io::Error::other("the link is down, or has too many connections"));
        }
        let buffer = || SocketBuffer::new(vec![0; WINDOW_BYTES]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        open(&mut socket)?;
        stack.changed.notify_one();
        Ok(Self { stack: stack.clone(), handle: sockets.add(socket), is_shut: false })
    }

    async fn established(self) -> io::Result<Self> {
        let handshake = poll_fn(|cx| {
            self.poll(|socket| match socket.state() {
                State::SynSent | State::SynReceived => {
                    socket.register_send_waker(cx.waker());
                    Poll::Pending
                }
                State::Closed | State::Listen => Poll::Ready(Err(ErrorKind::ConnectionRefused)),
                _ => Poll::Ready(Ok(())),
            })
        });
        handshake.await?;
        Ok(self)
    }

    fn poll<T>(
        &self,
        act: impl FnOnce(&mut Socket) -> Poll<Result<T, ErrorKind>>,
    ) -> Poll<io::Result<T>> {
        let result = act(self.stack.sockets.borrow_mut().get_mut(self.handle));
        if result.is_ready() {
            self.stack.changed.notify_one();
        }
        result.map_err(io::Error::from)
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.poll(|socket| match socket.recv_slice(to.initialize_unfilled()) {
            Ok(0) => {
                socket.register_recv_waker(cx.waker());
                Poll::Pending
            }
            Ok(length) => {
                to.advance(length);
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ErrorKind::ConnectionReset)),
        })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(|socket| match socket.send_slice(bytes) {
            Ok(0) => {
                socket.register_send_waker(cx.waker());
                Poll::Pending
            }
            sent => Poll::Ready(sent.map_err(|_| ErrorKind::BrokenPipe)),
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.is_shut = true;
        self.poll(|socket| {
            socket.close();
            Poll::Ready(Ok(()))
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut sockets = self.stack.sockets.borrow_mut();
        let socket = sockets.get_mut::<Socket>(self.handle);
        if !self.is_shut || socket.may_recv() {
            socket.abort();
        }
        self.stack.closing.borrow_mut().push(self.handle);
        self.stack.changed.notify_one();
    }
}

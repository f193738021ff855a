//! The gateway's side of TCP. It answers for any address, and its frames wait in a queue.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::AnySocket;
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetProtocol, HardwareAddress, IpCidr};
use tokio::sync::Notify;

use super::frames;
use crate::inside::{GATEWAY_ADDRESS, MTU};

pub struct Stack {
    pub interface: RefCell<Interface>,
    pub sockets: RefCell<SocketSet<'static>>,
    /// Sockets with no owner, which may still have their last words to say.
    pub closing: RefCell<Vec<SocketHandle>>,
    /// There may be something to send.
    pub changed: Notify,
    outbox: RefCell<Vec<Vec<u8>>>,
    /// Timers must not jump with the wall clock.
    start: std::time::Instant,
    last_port: Cell<u16>,
    is_down: Cell<bool>,
}

impl Stack {
    pub fn new() -> Rc<Self> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = fastrand::u64(..);
        let outbox = RefCell::default();
        let mut queue = Queue { received: None, outbox: &outbox };
        let mut interface = Interface::new(config, &mut queue, Instant::ZERO);
        // With no bits of prefix, every address is on the link.
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(GATEWAY_ADDRESS.into(), 0)]));
        interface.set_any_ip(true);
        Rc::new(Self {
            interface: interface.into(),
            sockets: SocketSet::new(Vec::new()).into(),
            closing: RefCell::default(),
            changed: Notify::new(),
            outbox,
            start: std::time::Instant::now(),
            // A restored sandbox may remember the ports of an earlier gateway.
            last_port: fastrand::u16(..).into(),
            is_down: false.into(),
        })
    }

    /// Takes in one TCP packet. If no socket wants it, the answer is a reset.
    pub fn receive(&self, packet: &[u8]) {
        let mut queue = Queue { received: Some(packet), outbox: &self.outbox };
        let sockets = &mut self.sockets.borrow_mut();
        self.interface.borrow_mut().poll_ingress_single(self.now(), &mut queue, sockets);
        self.changed.notify_one();
    }

    pub fn send(&self, frame: Vec<u8>) {
        self.outbox.borrow_mut().push(frame);
        self.changed.notify_one();
    }

    /// The frames to send now, and how long it is until a timer makes more.
    pub fn take_frames(&self) -> (Vec<Vec<u8>>, Option<Duration>) {
        let (mut interface, mut sockets) = (self.interface.borrow_mut(), self.sockets.borrow_mut());
        let mut queue = Queue { received: None, outbox: &self.outbox };
        interface.poll(self.now(), &mut queue, &mut sockets);
        self.closing.borrow_mut().retain(|&handle| {
            let state = sockets.get::<Socket>(handle).state();
            let is_over = matches!(state, State::Closed | State::TimeWait);
            if is_over {
                sockets.remove(handle);
            }
            !is_over
        });
        (self.outbox.take(), interface.poll_delay(self.now(), &sockets).map(Duration::from))
    }

    /// A port for the gateway's end of a new connection into the sandbox.
    pub fn free_port(&self) -> u16 {
        let sockets = self.sockets.borrow();
        let ends = || sockets.iter().filter_map(|(_, it)| Socket::downcast(it)?.local_endpoint());
        loop {
            let port = self.last_port.get().wrapping_add(1).max(1024);
            self.last_port.set(port);
            if !ends().any(|end| end.port == port) {
                return port;
            }
        }
    }

    /// Fails every connection, since the link is gone.
    pub fn shut_down(&self) {
        self.is_down.set(true);
        for (_, socket) in self.sockets.borrow_mut().iter_mut() {
            Socket::downcast_mut(socket).map(Socket::abort);
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.get()
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.start.elapsed().into()
    }
}

#[derive(Clone, Copy)]
struct Queue<'a> {
    received: Option<&'a [u8]>,
    outbox: &'a RefCell<Vec<Vec<u8>>>,
}

impl phy::Device for Queue<'_> {
    type RxToken<'a>
        = Self
    where
        Self: 'a;
    type TxToken<'a>
        = Self
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Self, Self)> {
        let full = *self;
        self.received.take().map(|_| (full, full))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self> {
        Some(*self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Queue<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.received.unwrap_or_default())
    }
}

impl phy::TxToken for Queue<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut frame = frames::blank(EthernetProtocol::Ipv4, length);
        let result = fill(frame.payload_mut());
        self.outbox.borrow_mut().push(frame.into_inner());
        result
    }
}

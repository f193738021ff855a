//! The network as every sandbox sees it. The guest agent uses this too, so it needs only libc.
#![allow(unsafe_code)]

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::{fs, io, mem};

pub const INTERFACE: &str = "eth0";
pub const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const SANDBOX_MAC: [u8; 6] = [0x02, 0x73, 0x62, 0x78, 0x00, 0x0f];
/// The router and the name server.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// No frame goes further than the gateway, and larger ones cost less.
pub const MTU: usize = 16384;

/// Gives the interface its address and the default route.
pub fn configure() -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    bring_up(INTERFACE)?;
    let mask = Ipv4Addr::new(255, 255, 255, 0);
    for (call, address) in [(libc::SIOCSIFADDR, SANDBOX_ADDRESS), (libc::SIOCSIFNETMASK, mask)] {
        interface_call(&socket, call as _, INTERFACE, |it| it.ifru_addr = socket_address(address))?;
    }
    // SAFETY: it is made of integers, and of a pointer that may be null.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = route.rt_dst;
    route.rt_gateway = socket_address(GATEWAY_ADDRESS);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the call reads an `rtentry`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT as _, &route) })?;
    // This lets a published port reach a server that listens on loopback alone. Inside another
    // container the setting is read-only, and all else works without it.
    let _ = fs::write(format!("/proc/sys/net/ipv4/conf/{INTERFACE}/route_localnet"), "1");
    Ok(())
}

pub fn bring_up(name: &str) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    interface_call(&socket, libc::SIOCSIFMTU as _, name, |it| it.ifru_mtu = MTU as _)?;
    interface_call(&socket, libc::SIOCSIFFLAGS as _, name, |it| it.ifru_flags = libc::IFF_UP as _)
}

/// Makes one of the `ioctl` calls that take an `ifreq`.
pub(crate) fn interface_call(
    file: impl AsFd,
    call: libc::Ioctl,
    name: &str,
    fill: impl FnOnce(&mut libc::__c_anonymous_ifr_ifru),
) -> io::Result<()> {
    // SAFETY: it is made of integers, and of a pointer that may be null.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    fill(&mut request.ifr_ifru);
    // SAFETY: the call reads and writes an `ifreq`.
    checked(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), call, &mut request) }).map(drop)
}

/// A `sockaddr` whose data begins with `bytes`.
pub(crate) fn address_of_family(family: u16, bytes: [u8; 6]) -> libc::sockaddr {
    let sa_data = std::array::from_fn(|at| bytes.get(at).map_or(0, |&byte| byte as _));
    libc::sockaddr { sa_family: family, sa_data }
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    address_of_family(libc::AF_INET as _, [0, 0, a, b, c, d])
}

pub(crate) fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

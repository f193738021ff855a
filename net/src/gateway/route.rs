//! Asking the kernel whether an address is the host's own. That covers every interface, ranges
//! that are routed to the host, and addresses that were added a moment ago.

use std::io;
use std::net::Ipv4Addr;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

/// Whether a packet for `address` would go to one other machine.
pub fn leaves_host(address: Ipv4Addr) -> bool {
    route_type(address).is_ok_and(|kind| kind == libc::RTN_UNICAST)
}

fn route_type(address: Ipv4Addr) -> io::Result<u8> {
    let request = [
        // nlmsghdr: length, type, flags, then sequence and port
        &36u32.to_ne_bytes()[..],
        &libc::RTM_GETROUTE.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // rtmsg: family, bits of the destination, then fields for the reply
        &[libc::AF_INET as u8, 32],
        &[0; 10],
        // rtattr: length, type, value
        &8u16.to_ne_bytes(),
        &libc::RTA_DST.to_ne_bytes(),
        &address.octets(),
    ];
    let kernel = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    send(&kernel, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 24];
    recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;
    if reply[4..6] != libc::RTM_NEWROUTE.to_ne_bytes() {
        return Err(io::ErrorKind::NetworkUnreachable.into());
    }
    Ok(reply[23])
}

#[test]
fn all_of_loopback_is_the_hosts_own() {
    assert_eq!(route_type(Ipv4Addr::new(127, 1, 2, 3)).unwrap(), libc::RTN_LOCAL);
    assert!(!leaves_host(Ipv4Addr::LOCALHOST));
}

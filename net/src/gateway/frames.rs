//! Reading the sandbox's Ethernet frames, and making the gateway's.

use std::net::SocketAddrV4;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr, IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use crate::inside::{GATEWAY_ADDRESS, MTU, SANDBOX_ADDRESS, SANDBOX_MAC};

const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x02, 0x73, 0x62, 0x78, 0x00, 0x02]);
pub const MAX_DATAGRAM_BYTES: usize = MTU - IPV4_HEADER_LEN - UDP_HEADER_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub inside: SocketAddrV4,
    pub outside: SocketAddrV4,
}

#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    WhoIsGateway,
    /// Asks for a TCP connection.
    Opening {
        flow: Flow,
        packet: &'a [u8],
    },
    Segment {
        packet: &'a [u8],
    },
    Datagram {
        flow: Flow,
        payload: &'a [u8],
    },
}

/// `None` for all that the gateway does not carry. Checksums are not read: the link loses no bits,
/// and a guest leaves them to its network card.
pub fn parse(bytes: &[u8]) -> Option<Frame<'_>> {
    let frame = EthernetFrame::new_checked(bytes).ok()?;
    match frame.ethertype() {
        EthernetProtocol::Arp => {
            let asked = ArpRepr::parse(&ArpPacket::new_checked(frame.payload()).ok()?).ok()?;
            let ArpRepr::EthernetIpv4 { operation, target_protocol_addr, .. } = asked else {
                return None;
            };
            (operation == ArpOperation::Request && target_protocol_addr == GATEWAY_ADDRESS)
                .then_some(Frame::WhoIsGateway)
        }
        EthernetProtocol::Ipv4 => parse_ip(frame.payload()),
        _ => None,
    }
}

fn parse_ip(packet: &[u8]) -> Option<Frame<'_>> {
    let ip = Ipv4Packet::new_checked(packet).ok()?;
    let header = Ipv4Repr::parse(&ip, &ChecksumCapabilities::ignored()).ok()?;
    let flow = |from, to| {
        (header.src_addr == SANDBOX_ADDRESS).then_some(Flow {
            inside: SocketAddrV4::new(header.src_addr, from),
            outside: SocketAddrV4::new(header.dst_addr, to),
        })
    };
    match header.next_header {
        IpProtocol::Tcp => match TcpPacket::new_checked(ip.payload()).ok()? {
            tcp if tcp.syn() && !tcp.ack() => {
                Some(Frame::Opening { flow: flow(tcp.src_port(), tcp.dst_port())?, packet })
            }
            _ => Some(Frame::Segment { packet }),
        },
        IpProtocol::Udp => {
            let udp = UdpPacket::new_checked(ip.payload()).ok()?;
            let flow = flow(udp.src_port(), udp.dst_port())?;
            Some(Frame::Datagram { flow, payload: udp.payload() })
        }
        _ => None,
    }
}

/// A frame for the sandbox, with `length` bytes to fill in after its header.
pub fn blank(ethertype: EthernetProtocol, length: usize) -> EthernetFrame<Vec<u8>> {
    let mut frame = EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER_LEN + length]);
    EthernetRepr { src_addr: GATEWAY_MAC, dst_addr: EthernetAddress(SANDBOX_MAC), ethertype }
        .emit(&mut frame);
    frame
}

pub fn gateway_is_here() -> Vec<u8> {
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: GATEWAY_MAC,
        source_protocol_addr: GATEWAY_ADDRESS,
        target_hardware_addr: EthernetAddress(SANDBOX_MAC),
        target_protocol_addr: SANDBOX_ADDRESS,
    };
    let mut frame = blank(EthernetProtocol::Arp, reply.buffer_len());
    reply.emit(&mut ArpPacket::new_unchecked(frame.payload_mut()));
    frame.into_inner()
}

/// From the flow's outside to its inside.
pub fn datagram(flow: Flow, payload: &[u8]) -> Vec<u8> {
    let checksums = ChecksumCapabilities::default();
    let header = Ipv4Repr {
        src_addr: *flow.outside.ip(),
        dst_addr: *flow.inside.ip(),
        next_header: IpProtocol::Udp,
        payload_len: UDP_HEADER_LEN + payload.len(),
        hop_limit: 64,
    };
    let mut frame = blank(EthernetProtocol::Ipv4, IPV4_HEADER_LEN + header.payload_len);
    let mut ip = Ipv4Packet::new_unchecked(frame.payload_mut());
    header.emit(&mut ip, &checksums);
    UdpRepr { src_port: flow.outside.port(), dst_port: flow.inside.port() }.emit(
        &mut UdpPacket::new_unchecked(ip.payload_mut()),
        &header.src_addr.into(),
        &header.dst_addr.into(),
        payload.len(),
        |room| room.copy_from_slice(payload),
        &checksums,
    );
    frame.into_inner()
}

#[cfg(test)]
mod tests {
    use super::super::stack::Stack;
    use super::*;

    #[test]
    fn damaged_frames_are_read_or_dropped_without_a_panic() {
        let inside = SocketAddrV4::new(SANDBOX_ADDRESS, 1234);
        let flow = Flow { inside, outside: "11.0.0.1:53".parse().unwrap() };
        let udp = datagram(Flow { inside: flow.outside, outside: inside }, &[0x50; 40]);
        assert_eq!(parse(&udp), Some(Frame::Datagram { flow, payload: &[0x50; 40] }));
        let mut tcp = udp.clone();
        tcp[ETHERNET_HEADER_LEN + 9] = IpProtocol::Tcp.into();

        let (stack, mut segments) = (Stack::new(), 0);
        let mut random = fastrand::Rng::with_seed(1);
        for seed in [udp, tcp, gateway_is_here()].iter().cycle().take(30_000) {
            let mut bytes = seed.clone();
            for _ in 0..random.usize(1..6) {
                bytes[random.usize(12..seed.len())] = random.u8(..) >> random.u8(..8);
            }
            bytes.truncate(random.usize(..4 * seed.len()));
            if let Some(Frame::Segment { packet } | Frame::Opening { packet, .. }) = parse(&bytes) {
                stack.receive(packet);
                segments += 1;
            }
        }
        assert!(segments > 1000, "{segments}");
    }
}

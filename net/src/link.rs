//! The link between a sandbox's network namespace and its gateway: a descriptor that carries
//! Ethernet frames. No process can leave a user namespace, so a short-lived one goes in to make it.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketType, netdevice, recvmsg, sendmsg, socket, sockopt,
};
use rustix::thread::move_into_link_name_space;
use serde::{Deserialize, Serialize};

use crate::error::cannot;
use crate::inside::{self, INTERFACE, SANDBOX_MAC, address_of_family, checked, interface_call};
use crate::{Error, Result};

/// The device for a VMM to open.
pub const TAP: &str = "tap0";

/// Into the sandbox, and out of it.
pub(crate) const PIPES: [&str; 2] = ["in.pipe", "out.pipe"];

/// Room for the bursts of many connections, if the host's limit lets a socket have it.
const PACKET_BUFFER_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// A configured `eth0`, for what runs in the namespace itself.
    Interface,
    /// [`TAP`], whose guest configures its own side.
    Tap,
    /// Streams over the pipes that [`Network::make_pipes`](crate::Network::make_pipes) made last.
    /// One gateway connects to them once.
    Pipes,
}

/// Whether this user can give sandboxes a network.
pub fn check_host() -> Result<()> {
    open_tun().map(drop)
}

pub(crate) fn make_pipes(dir: &Path) -> io::Result<[File; 2]> {
    let paths = PIPES.map(|name| dir.join(name));
    for path in &paths {
        let _ = fs::remove_file(path);
        mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
    }
    // Stdin is its own writer, so that it never ends. Stdout must not be its own reader, since a
    // checkpoint empties every pipe that it can read.
    let both_ways = |path| File::options().read(true).write(true).open(path);
    let _reader = both_ways(&paths[1])?;
    Ok([both_ways(&paths[0])?, File::options().write(true).open(&paths[1])?])
}

/// Makes the link in the network namespace of `pid`.
pub(crate) fn plug_in(pid: u32, is_tap: bool) -> Result<OwnedFd> {
    let failed = cannot::<io::Error>("make the sandbox's network interface");
    let (ours, theirs) = UnixStream::pair().map_err(&failed)?;
    let mut helper = Command::new("/proc/self/exe");
    helper.args(["gateway", "--store", "/", "--enter", &pid.to_string()]);
    helper.args(is_tap.then_some("--tap")).stdin(OwnedFd::from(theirs));
    let output = helper.output().map_err(&failed)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    // With no descriptor, the helper's own words say why.
    let _ = recvmsg(ours, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags);
    let received = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    received.ok_or_else(|| {
        let words = String::from_utf8_lossy(&output.stderr);
        Error::Gateway(words.trim().trim_start_matches("error: ").into())
    })
}

/// The helper's side of [`plug_in`]. The process must have one thread, and a socket as stdin.
pub fn make_and_send(pid: u32, is_tap: bool) -> Result<()> {
    enter(pid).map_err(cannot("enter the sandbox's network namespace"))?;
    let tun = open_tun()?;
    let made = if is_tap { make_tap(tun, pid) } else { make_interface(tun) };
    let frames = made.map_err(cannot("make the sandbox's network interface"))?;
    let descriptors = [frames.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    let sent = sendmsg(io::stdin(), &[IoSlice::new(&[0])], &mut ancillary, SendFlags::empty());
    sent.map(drop).map_err(cannot("hand over the sandbox's network interface"))
}

fn enter(pid: u32) -> io::Result<()> {
    let is_ours = |namespace: &File, kind: &str| -> io::Result<bool> {
        Ok(namespace.metadata()?.ino() == fs::metadata(format!("/proc/self/ns/{kind}"))?.ino())
    };
    let network = File::open(format!("/proc/{pid}/ns/net"))?;
    if is_ours(&network, "net")? {
        return Err(io::Error::other("it is the host's"));
    }
    // The process itself may have gone on into a nested user namespace, with no power here.
    // SAFETY: the call takes no argument, and gives a new descriptor.
    let owner = unsafe {
        File::from_raw_fd(checked(libc::ioctl(network.as_raw_fd(), libc::NS_GET_USERNS))?)
    };
    if !is_ours(&owner, "user")? {
        move_into_link_name_space(owner.as_fd(), None)?;
    }
    Ok(move_into_link_name_space(network.as_fd(), None)?)
}

fn open_tun() -> Result<File> {
    File::options().read(true).write(true).open("/dev/net/tun").map_err(Error::NoTun)
}

fn name_device(tun: &File, name: &str) -> io::Result<()> {
    let flags = libc::IFF_TAP | libc::IFF_NO_PI;
    interface_call(tun, libc::TUNSETIFF, name, |it| it.ifru_flags = flags as _)
}

fn make_interface(tun: File) -> io::Result<OwnedFd> {
    name_device(&tun, INTERFACE)?;
    let mac = address_of_family(libc::ARPHRD_ETHER, SANDBOX_MAC);
    interface_call(&tun, libc::SIOCSIFHWADDR as _, INTERFACE, |it| it.ifru_hwaddr = mac)?;
    inside::configure()?;
    Ok(tun.into())
}

/// The VMM takes the device's own descriptor, so the gateway gets a packet socket on its other end.
fn make_tap(tun: File, vmm: u32) -> io::Result<OwnedFd> {
    let packets = socket(AddressFamily::PACKET, SocketType::RAW, None)?;
    if netdevice::name_to_index(&packets, TAP).is_err() {
        name_device(&tun, TAP)?;
        // The VMM has no capabilities, and some kernels then refuse it a device with no owner.
        let owner = fs::metadata(format!("/proc/{vmm}"))?.uid();
        for (call, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
            // SAFETY: both calls take an integer.
            checked(unsafe { libc::ioctl(tun.as_raw_fd(), call, libc::c_ulong::from(value)) })?;
        }
        inside::bring_up(TAP)?;
    }
    sockopt::set_socket_recv_buffer_size(&packets, PACKET_BUFFER_BYTES)?;
    // SAFETY: it is made of integers.
    let mut address: libc::sockaddr_ll = unsafe { mem::zeroed() };
    address.sll_family = libc::AF_PACKET as _;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = netdevice::name_to_index(&packets, TAP)? as _;
    let (pointer, length) = ((&raw const address).cast(), size_of_val(&address) as _);
    // SAFETY: the pointer and the length are those of `address`.
    checked(unsafe { libc::bind(packets.as_raw_fd(), pointer, length) })?;
    Ok(packets)
}

//! The machine's system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::process::Pid;

use super::network::checked;

const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;
const RNDADDENTROPY: u32 = 0x4008_5203;
const RNDRESEEDCRNG: u32 = 0x5207;

/// `None` in the child. The process must have one thread.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with no other thread, the child has no lock that it could not release.
    checked(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// A filesystem that is in that state already is no error.
pub(super) fn set_frozen(filesystem: &File, frozen: bool) -> io::Result<()> {
    let (call, already) = if frozen { (FIFREEZE, libc::EBUSY) } else { (FITHAW, libc::EINVAL) };
    // SAFETY: neither call looks at its argument.
    match checked(unsafe { libc::ioctl(filesystem.as_raw_fd(), call as _, 0) }) {
        Err(error) if error.raw_os_error() != Some(already) => Err(error),
        _ => Ok(()),
    }
}

/// Mixes `seed` into the kernel's pool, and has the generator start again from that.
pub(super) fn reseed(seed: &[u8]) -> io::Result<()> {
    let device = File::open("/dev/urandom")?;
    let length = seed.len() as i32;
    let entropy = [&(8 * length).to_ne_bytes(), &length.to_ne_bytes(), seed].concat();
    // SAFETY: the first call reads a count of bits, a length and that many bytes; the second, nothing.
    unsafe {
        checked(libc::ioctl(device.as_raw_fd(), RNDADDENTROPY as _, entropy.as_ptr()))?;
        checked(libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG as _, 0)).map(drop)
    }
}

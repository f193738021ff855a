//! The handler's side of userfaultfd, from `linux/userfaultfd.h`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;

const MAGIC: u8 = 0xaa;
const EVENT_BYTES: usize = 32;
const EVENT_PAGEFAULT: u8 = 0x12;
const EVENT_REMOVE: u8 = 0x15;

// Each argument is a C struct of 64-bit fields, named in the methods below.
nix::ioctl_read!(uffdio_unregister, MAGIC, 0x01, [u64; 2]);
nix::ioctl_read!(uffdio_wake, MAGIC, 0x02, [u64; 2]);
nix::ioctl_readwrite!(uffdio_copy, MAGIC, 0x03, [u64; 5]);
nix::ioctl_readwrite!(uffdio_zeropage, MAGIC, 0x04, [u64; 4]);

/// Addresses are those of the VM's process.
pub(super) enum Event {
    Fault(u64),
    /// The range was given back to the host, by a balloon for instance.
    Removed(Range<u64>),
}

/// A userfaultfd that another process made and registered its memory with.
pub(super) struct Uffd(pub OwnedFd);

impl Uffd {
    /// All the events that are waiting.
    pub fn events(&self) -> Result<Vec<Event>, Errno> {
        let mut events = Vec::new();
        let mut buffer = [0; 64 * EVENT_BYTES];
        loop {
            let read = match nix::unistd::read(&self.0, &mut buffer) {
                Err(Errno::EAGAIN) | Ok(0) => return Ok(events),
                Err(Errno::EINTR) => continue,
                read => read?,
            };
            for message in buffer[..read].chunks_exact(EVENT_BYTES) {
                let (words, _) = message.as_chunks();
                let word = |index: usize| u64::from_ne_bytes(words[index]);
                match message[0] {
                    EVENT_PAGEFAULT => events.push(Event::Fault(word(2))),
                    EVENT_REMOVE => events.push(Event::Removed(word(1)..word(2))),
                    _ => {}
                }
            }
        }
    }

    /// Fills missing pages and wakes their waiters. Returns how many bytes were filled.
    pub fn copy(&self, address: u64, pages: &[u8]) -> Result<u64, Errno> {
        // Destination, source, length, mode, result.
        let mut request = [address, pages.as_ptr() as u64, pages.len() as u64, 0, 0];
        // SAFETY: the kernel reads `pages` and writes `request`, and both outlive the call. The
        // destination is in the other process.
        let result = unsafe { uffdio_copy(self.0.as_raw_fd(), &mut request) };
        progress(result, request[4])
    }

    /// As [`Self::copy`], with the shared zero page. Huge pages have none.
    pub fn zero(&self, address: u64, length: u64) -> Result<u64, Errno> {
        // Start, length, mode, result.
        let mut request = [address, length, 0, 0];
        // SAFETY: the kernel writes only `request`, which outlives the call.
        let result = unsafe { uffdio_zeropage(self.0.as_raw_fd(), &mut request) };
        progress(result, request[3])
    }

    /// Has all who wait in a range fault again.
    pub fn wake(&self, address: u64, length: u64) -> Result<(), Errno> {
        // SAFETY: the kernel reads only the start and length that it is given.
        unsafe { uffdio_wake(self.0.as_raw_fd(), &mut [address, length]) }.map(drop)
    }

    /// Makes a range ordinary memory.
    pub fn unregister(&self, address: u64, length: u64) -> Result<(), Errno> {
        // SAFETY: the kernel reads only the start and length that it is given.
        unsafe { uffdio_unregister(self.0.as_raw_fd(), &mut [address, length]) }.map(drop)
    }
}

/// A call that stops partway fails, and leaves the count of bytes done in its result field.
fn progress(result: nix::Result<libc::c_int>, done: u64) -> Result<u64, Errno> {
    match result {
        Err(errno) if done.cast_signed() <= 0 => Err(errno),
        _ => Ok(done),
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Firecracker's one message to a page server: its memory layout, with the userfaultfd attached.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::{Deserialize, Serialize};

use super::ioctl::Uffd;
use crate::PAGE_SIZE;
use crate::error::{Context, Error, Result};

const WHAT: &str = "userfaultfd handshake";
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const HUGE_PAGE_SIZE: u64 = 2 << 20;

/// A run of the memory file and where the VM's process has it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Region {
    #[serde(rename = "base_host_virt_addr")]
    pub address: u64,
    pub size: u64,
    pub offset: u64,
    /// In bytes, as the deprecated `page_size_kib` beside it also is.
    pub page_size: u64,
}

pub(super) fn receive(stream: &UnixStream) -> Result<(Uffd, Vec<Region>)> {
    let timeout = stream.set_read_timeout(Some(Duration::from_secs(30)));
    timeout.doing("receive the userfaultfd")?;
    let mut message = Vec::new();
    let mut uffd = None;
    // The message has no framing: it is complete when it parses.
    let regions = loop {
        let mut bytes = [0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let received = recvmsg(stream, buffers, &mut attached, RecvFlags::CMSG_CLOEXEC);
        let count = received.doing("receive the userfaultfd")?.bytes;
        for item in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(mut descriptors) = item {
                uffd = uffd.or(descriptors.next());
            }
        }
        message.extend(&bytes[..count]);
        match serde_json::from_slice::<Vec<Region>>(&message) {
            Err(error) if error.is_eof() && count > 0 && message.len() < MAX_MESSAGE_BYTES => {}
            parsed => break parsed.map_err(|error| Error::invalid(WHAT, error))?,
        }
    };
    let uffd = uffd.ok_or_else(|| Error::invalid(WHAT, "no descriptor came with it"))?;
    rustix::io::ioctl_fionbio(&uffd, true).doing("set up the userfaultfd")?;
    Ok((Uffd(uffd), regions))
}

/// Refuses a layout that is not of a memory file with this length.
pub(super) fn check(regions: &[Region], memory_bytes: u64) -> Result<()> {
    for region in regions {
        let aligned = matches!(region.page_size, PAGE_SIZE | HUGE_PAGE_SIZE)
            && (region.address | region.size | region.offset).is_multiple_of(region.page_size);
        if !aligned || region.address.checked_add(region.size).is_none() {
            return Err(Error::invalid(WHAT, format!("{region:?} is not in pages")));
        }
    }
    let ends = regions.iter().map(|r| r.offset.saturating_add(r.size));
    match ends.max().unwrap_or(0) {
        wanted if wanted == memory_bytes => Ok(()),
        wanted => Err(Error::invalid(
            WHAT,
            format!("the VM has {wanted} bytes of memory, and the commit has {memory_bytes}"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_must_match_the_commit() {
        let region = Region { address: 1 << 30, size: 8192, offset: 0, page_size: 4096 };
        assert!(check(&[region], 8192).is_ok());
        assert!(check(&[region], 4096).is_err());
        for page_size in [0, 4, HUGE_PAGE_SIZE] {
            let region = Region { page_size, ..region };
            assert!(check(&[region], 8192).is_err());
        }
    }
}

//! The double's guest memory, mapped the ways that Firecracker maps it.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags, UserfaultfdFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::json;

use crate::guest::PAGE;

/// Where x86 guests have their gap.
const SPLIT: u64 = 3 << 30;

nix::ioctl_readwrite!(uffdio_api, 0xaa, 0x3f, [u64; 3]);
nix::ioctl_readwrite!(uffdio_register, 0xaa, 0x00, [u64; 4]);

struct Region {
    address: u64,
    offset: u64,
    size: u64,
}

pub struct Memory {
    regions: Vec<Region>,
    /// Firecracker keeps both, so a page server that leaves freezes it.
    _page_server: Option<(OwnedFd, UnixStream)>,
}

impl Memory {
    pub fn anonymous(bytes: u64) -> Self {
        Self::map(bytes, None).unwrap()
    }

    pub fn from_file(path: &str, bytes: u64) -> io::Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.len() < bytes {
            return Err(io::Error::other("the memory file is too short"));
        }
        Self::map(bytes, Some(&file))
    }

    fn map(bytes: u64, file: Option<&File>) -> io::Result<Self> {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        let mut regions = Vec::new();
        for (offset, size) in [(0, bytes.min(SPLIT)), (SPLIT, bytes.saturating_sub(SPLIT))] {
            // SAFETY: a new mapping, at an address that the kernel picks, overlaps nothing.
            let address = unsafe {
                match file {
                    _ if size == 0 => continue,
                    Some(file) => mm::mmap(null_mut(), size as usize, access, flags, file, offset),
                    None => mm::mmap_anonymous(null_mut(), size as usize, access, flags),
                }
            }? as u64;
            regions.push(Region { address, offset, size });
        }
        Ok(Self { regions, _page_server: None })
    }

    pub fn from_page_server(socket: &str, bytes: u64) -> io::Result<Self> {
        const API_VERSION: u64 = 0xaa;
        const EVENT_REMOVE: u64 = 1 << 3;
        const MODE_MISSING: u64 = 1;
        let mut memory = Self::anonymous(bytes);
        // SAFETY: the descriptor governs only the regions, which nothing has touched yet, and each
        // call gets a live array of the size that it expects.
        let uffd = unsafe {
            let uffd = mm::userfaultfd(UserfaultfdFlags::NONBLOCK)?;
            uffdio_api(uffd.as_raw_fd(), &mut [API_VERSION, EVENT_REMOVE, 0])?;
            for region in &memory.regions {
                let mut request = [region.address, region.size, MODE_MISSING, 0];
                uffdio_register(uffd.as_raw_fd(), &mut request)?;
            }
            uffd
        };
        let layout = memory.regions.iter().map(|region| {
            json!({
                "base_host_virt_addr": region.address,
                "size": region.size,
                "offset": region.offset,
                "page_size": PAGE,
                "page_size_kib": PAGE,
            })
        });
        let message = json!(layout.collect::<Vec<_>>()).to_string();
        let stream = UnixStream::connect(socket)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let descriptors = [uffd.as_fd()];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&stream, &[IoSlice::new(message.as_bytes())], &mut attached, SendFlags::empty())?;
        memory._page_server = Some((uffd, stream));
        Ok(memory)
    }

    pub fn page(&mut self, page: u64) -> &mut [u8] {
        let offset = page * PAGE;
        let holds =
            |region: &&Region| (region.offset..region.offset + region.size).contains(&offset);
        let region = self.regions.iter().find(holds).unwrap();
        let address = region.address + (offset - region.offset);
        // SAFETY: the page is in a mapping that is never unmapped, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, PAGE as usize) }
    }

    pub fn release(&mut self, page: u64) {
        let address = self.page(page).as_mut_ptr().cast();
        // SAFETY: this only zeroes a page that nothing refers to.
        unsafe { mm::madvise(address, PAGE as usize, Advice::LinuxDontNeed) }.unwrap();
    }
}

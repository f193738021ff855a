//! The names in a directory.

use std::os::fd::BorrowedFd;

use bstr::ByteSlice;
use bytes::Bytes;
use rustix::io::Errno;

use super::stat::Stamp;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Listing {
    /// Of the directory itself. While that is the same, so are its names.
    pub stamp: Stamp,
    /// Sorted, each ended by a zero.
    pub packed: Bytes,
}

impl Listing {
    pub const UNKNOWN: Self = Self { stamp: Stamp::UNTRUSTED, packed: Bytes::new() };

    pub fn read(dir: BorrowedFd, stamp: Stamp) -> rustix::io::Result<Self> {
        let mut buffer = Vec::with_capacity(32 << 10);
        let mut entries = rustix::fs::RawDir::new(dir, buffer.spare_capacity_mut());
        let mut unsorted = Vec::new();
        while let Some(entry) = entries.next() {
            match entry {
                Ok(entry) if matches!(entry.file_name().to_bytes(), b"." | b"..") => {}
                Ok(entry) => unsorted.extend_from_slice(entry.file_name().to_bytes_with_nul()),
                // It was removed while it was open.
                Err(Errno::NOENT) => break,
                Err(error) => return Err(error),
            }
        }
        let mut names: Vec<_> = unsorted.split_inclusive(|byte| *byte == 0).collect();
        names.sort_unstable();
        names.dedup();
        Ok(Self { stamp, packed: names.concat().into() })
    }

    pub fn names(&self) -> Vec<&[u8]> {
        let mut start = 0;
        let name = |end| &self.packed[std::mem::replace(&mut start, end + 1)..end];
        self.packed.find_iter(b"\0").map(name).collect()
    }
}

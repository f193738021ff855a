//! Answers that all our filesystems give alike.

use std::path::Path;
use std::time::Duration;

use fuser::{Errno, ReplyLseek, ReplyStatfs, ReplyXattr};
use sbx_store::content::PAGE_BYTES;

/// How long the kernel may cache what cannot change.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The 512-byte blocks that a file claims. Counting its holes would take a walk over it, but `cp`
/// and `tar` only look for holes in a file that claims less than its size.
pub(crate) fn blocks(size: u64, may_have_holes: bool) -> u64 {
    if may_have_holes { size.saturating_sub(1) / 512 } else { size.div_ceil(512) }
}

/// `find` is given an offset within the file, and whether data is wanted rather than a hole.
pub(crate) fn reply_seek(
    reply: ReplyLseek,
    offset: i64,
    whence: i32,
    len: u64,
    find: impl FnOnce(u64, bool) -> Result<Option<u64>, Errno>,
) {
    let found = match (u64::try_from(offset).ok().filter(|offset| *offset < len), whence) {
        (Some(offset), libc::SEEK_DATA | libc::SEEK_HOLE) => {
            find(offset, whence == libc::SEEK_DATA)
        }
        (Some(_), _) => Err(Errno::EINVAL),
        (None, _) => Ok(None),
    };
    match found {
        Ok(Some(offset)) => reply.offset(offset as i64),
        Ok(None) => reply.error(Errno::ENXIO),
        Err(errno) => reply.error(errno),
    }
}

/// Reports the space of the filesystem where writes end up, if they do.
pub(crate) fn reply_statfs(reply: ReplyStatfs, backing: Option<&Path>) {
    const PAGE: u32 = PAGE_BYTES as u32;
    let space = backing.and_then(|dir| rustix::fs::statvfs(dir).ok());
    let [all, free, available] = space.map_or([0; 3], |space| {
        [space.f_blocks, space.f_bfree, space.f_bavail]
            .map(|blocks| blocks.saturating_mul(space.f_frsize) / u64::from(PAGE))
    });
    reply.statfs(all, free, available, 0, 0, PAGE, 255, PAGE);
}

/// With no `room`, the kernel asks for the length.
pub(crate) fn reply_xattr(reply: ReplyXattr, room: u32, value: Result<Vec<u8>, Errno>) {
    match value {
        Ok(value) if room == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() <= room as usize => reply.data(&value),
        Ok(_) => reply.error(Errno::ERANGE),
        Err(errno) => reply.error(errno),
    }
}

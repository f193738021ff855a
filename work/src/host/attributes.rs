//! Reading xattrs, and giving a file its stored owner, mode, xattrs and mtime.

use std::os::fd::{AsRawFd, BorrowedFd};

use bstr::BString;
use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};
use sbx_store::objects::Meta;

use super::stat::Stat;

/// The kernel's limit on a value, and on a list of names.
const XATTR_BYTES: usize = 64 << 10;
pub(super) const SET_ID_BITS: u32 = 0o6000;
pub(super) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// Symlinks, FIFOs and devices are never opened, and so go by name.
#[derive(Clone, Copy)]
pub(super) enum Handle<'a> {
    Open(BorrowedFd<'a>),
    Named(BorrowedFd<'a>, &'a [u8]),
}

/// xattr calls take no directory descriptor.
fn through_proc(dir: BorrowedFd, name: &[u8]) -> Vec<u8> {
    [format!("/proc/self/fd/{}/", dir.as_raw_fd()).as_bytes(), name].concat()
}

/// Runs `call` with a small buffer, then if need be with the largest.
fn sized(call: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut small = [0; 256];
    match call(&mut small) {
        Err(Errno::RANGE) => {
            let mut large = vec![0; XATTR_BYTES];
            call(&mut large).map(|len| large[..len].to_vec())
        }
        len => Ok(small[..len?].to_vec()),
    }
}

/// Whether a failure means that this user, or this filesystem, cannot do such a thing.
pub(super) fn is_beyond_us(error: Errno) -> bool {
    matches!(error, Errno::PERM | Errno::ACCESS | Errno::INVAL | Errno::OPNOTSUPP | Errno::OVERFLOW)
}

impl Handle<'_> {
    pub fn stat(self) -> Result<Stat> {
        match self {
            Self::Open(file) => Stat::of(file),
            Self::Named(dir, name) => Stat::at(dir, name),
        }
    }

    /// Sorted by name.
    pub fn xattrs(self) -> Result<Vec<(BString, BString)>> {
        let names = sized(|buffer| match self {
            Self::Open(file) => fs::flistxattr(file, buffer),
            Self::Named(dir, name) => fs::llistxattr(through_proc(dir, name), buffer),
        });
        let names = if names == Err(Errno::OPNOTSUPP) { Vec::new() } else { names? };
        let mut xattrs = Vec::new();
        for key in names.split(|byte| *byte == 0).filter(|key| !key.is_empty()) {
            let value = sized(|buffer| match self {
                Self::Open(file) => fs::fgetxattr(file, key, buffer),
                Self::Named(dir, name) => fs::lgetxattr(through_proc(dir, name), key, buffer),
            });
            if value != Err(Errno::NODATA) {
                xattrs.push((key.into(), value?.into()));
            }
        }
        xattrs.sort();
        Ok(xattrs)
    }

    pub fn set_mode(self, mode: u32) -> Result<()> {
        let mode = Mode::from_raw_mode(mode);
        match self {
            Self::Open(file) => fs::fchmod(file, mode),
            // `chmod` follows a symlink, so hold the inode and look at it first.
            Self::Named(dir, name) => {
                let flags = fs::OFlags::PATH | fs::OFlags::NOFOLLOW | fs::OFlags::CLOEXEC;
                let held = fs::openat(dir, name, flags, Mode::empty())?;
                if Stat::of(&held)?.kind == fs::FileType::Symlink {
                    return Ok(());
                }
                fs::chmod(format!("/proc/self/fd/{}", held.as_raw_fd()), mode)
            }
        }
    }

    fn set_owner(self, uid: Option<u32>, gid: u32) -> Result<()> {
        if uid == Some(u32::MAX) || gid == u32::MAX {
            return Err(Errno::INVAL);
        }
        let (uid, gid) = (uid.map(Uid::from_raw), Some(Gid::from_raw(gid)));
        match self {
            Self::Open(file) => fs::fchown(file, uid, gid),
            Self::Named(dir, name) => fs::chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW),
        }
    }

    fn set_xattr(self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        match (self, value) {
            (Self::Open(file), Some(value)) => fs::fsetxattr(file, key, value, XattrFlags::empty()),
            (Self::Open(file), None) => fs::fremovexattr(file, key),
            (Self::Named(dir, name), Some(value)) => {
                fs::lsetxattr(through_proc(dir, name), key, value, XattrFlags::empty())
            }
            (Self::Named(dir, name), None) => fs::lremovexattr(through_proc(dir, name), key),
        }
    }

    fn set_mtime(self, meta: &Meta) -> Result<()> {
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            last_modification: Timespec {
                tv_sec: meta.mtime.seconds,
                tv_nsec: meta.mtime.nanos.into(),
            },
        };
        match self {
            Self::Open(file) => fs::futimens(file, &times),
            Self::Named(dir, name) => fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW),
        }
    }

    /// Returns whether all of `meta` could be set. The order matters: a change of owner clears
    /// set-id bits and capabilities, and a read-only mode bars setting xattrs.
    pub fn restore(self, meta: &Meta, present: Present, with_mtime: bool) -> Result<bool> {
        let mut complete = true;
        let mut attempt = |result: Result<()>| match result {
            Err(error) if is_beyond_us(error) => {
                complete = false;
                Ok(false)
            }
            result => result.map(|()| true),
        };
        let mut mode = meta.mode;
        if present.owner != Some((meta.uid, meta.gid))
            && !attempt(self.set_owner(Some(meta.uid), meta.gid))?
        {
            attempt(self.set_owner(None, meta.gid))?;
            // These would hand out this user's rights in place of the stored owner's.
            mode &= !SET_ID_BITS;
        }
        let found = if present.may_have_xattrs { self.xattrs()? } else { Vec::new() };
        if found != meta.xattrs {
            attempt(self.set_mode(mode & 0o777 | 0o200))?;
            for (key, _) in found
                .iter()
                .filter(|(key, _)| meta.xattr(key).is_none() && key != "security.selinux")
            {
                attempt(self.set_xattr(key, None))?;
            }
            // ACLs come first in the list and set the mode, so they are set last.
            for (key, value) in meta.xattrs.iter().rev().filter(|xattr| !found.contains(xattr)) {
                attempt(self.set_xattr(key, Some(value)))?;
            }
        }
        attempt(self.set_mode(mode))?;
        if with_mtime {
            attempt(self.set_mtime(meta))?;
        }
        Ok(complete)
    }
}

/// What is known of a file before its attributes are restored, to save calls.
#[derive(Clone, Copy)]
pub(super) struct Present {
    pub owner: Option<(u32, u32)>,
    pub may_have_xattrs: bool,
}

impl Present {
    pub fn existing(stat: &Stat) -> Self {
        Self { owner: Some((stat.uid, stat.gid)), may_have_xattrs: true }
    }
}

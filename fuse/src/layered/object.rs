//! One inode of the upper.
//!
//! What this user could not set, or could not work with, is noted in xattrs as the dialect has it:
//! other owners, modes that bar the owner, set-id bits and privileged xattrs.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bstr::BString;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use sbx_store::content::Dialect;
use sbx_store::objects::{Meta, Timestamp};

pub(super) const DIALECT: Dialect = Dialect::FuseOverlayfs;
pub(super) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(super) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
const NOTED_STAT: &[u8] = b"user.containers.override_stat";
const NOTED_XATTR: &[u8] = b"user.containers.override_";
/// The kernel's limit on a value, and on a list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;
const FLAGS: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Not opened, so it may be of any type.
pub(super) struct Object(File);

pub(super) struct Status {
    pub real: Metadata,
    /// As it lies on disk, with all markers and notes.
    pub stored: Meta,
}

impl Status {
    pub fn shown(&self) -> Meta {
        DIALECT.visible(&self.stored)
    }
}

/// Only these can have a user's xattrs.
fn takes_notes(real: &Metadata) -> bool {
    real.is_file() || real.is_dir()
}

/// Runs `call` with ever larger buffers, until one is large enough.
fn sized(call: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 256];
    loop {
        match call(&mut bytes) {
            Err(Errno::RANGE) if bytes.len() < MAX_XATTR_BYTES => bytes.resize(16 * bytes.len(), 0),
            len => return Ok(bytes[..len?].to_vec()),
        }
    }
}

impl AsFd for Object {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Object {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, FLAGS, Mode::empty())?.into()))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn at(&self, path: &[u8]) -> io::Result<Self> {
        let resolve = ResolveFlags::NO_SYMLINKS;
        Ok(Self(rustix::fs::openat2(self, path, FLAGS, Mode::empty(), resolve)?.into()))
    }

    pub fn child(&self, name: &[u8]) -> io::Result<Option<Self>> {
        match self.at(name) {
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::NOENT | Errno::NAMETOOLONG)
                ) =>
            {
                Ok(None)
            }
            found => found.map(Some),
        }
    }

    /// For calls that take no such descriptor. It leads to a symlink itself, and no further.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub fn file(&self, write: bool) -> io::Result<File> {
        File::options().read(true).write(write).open(self.path())
    }

    pub fn names(&self) -> io::Result<Vec<BString>> {
        fs::read_dir(self.path())?.map(|entry| Ok(entry?.file_name().into_vec().into())).collect()
    }

    pub fn real(&self) -> io::Result<Metadata> {
        self.0.metadata()
    }

    pub fn status(&self) -> io::Result<Status> {
        let (real, path) = (self.real()?, self.path());
        let names = sized(|buffer| rustix::fs::listxattr(&path, buffer))?;
        let mut stored = Meta {
            mode: real.mode() & 0o7777,
            uid: real.uid(),
            gid: real.gid(),
            mtime: Timestamp { seconds: real.mtime(), nanos: real.mtime_nsec() as u32 },
            xattrs: Vec::new(),
        };
        for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
            let value = sized(|buffer| rustix::fs::getxattr(&path, name, buffer))?;
            stored.xattrs.push((name.into(), value.into()));
        }
        Ok(Status { real, stored })
    }

    /// Sets an xattr under the very name given.
    pub fn mark(&self, name: &[u8], value: &[u8]) -> io::Result<()> {
        Ok(rustix::fs::setxattr(self.path(), name, value, XattrFlags::empty())?)
    }

    /// Makes it show this owner and mode. A special file keeps its owner if that cannot be changed.
    pub fn dress(&self, (uid, gid): (u32, u32), mode: u32) -> io::Result<()> {
        let (real, path) = (self.real()?, self.path());
        let has_owner = (real.uid(), real.gid()) == (uid, gid)
            || std::os::unix::fs::chown(&path, Some(uid), Some(gid)).is_ok();
        let set_mode = |mode| fs::set_permissions(&path, Permissions::from_mode(mode));
        if !takes_notes(&real) {
            return if real.is_symlink() { Ok(()) } else { set_mode(mode) };
        }
        let needed = if real.is_dir() { 0o700 } else { 0o600 };
        let real_mode =
            mode & 0o1777 | if rustix::process::geteuid().is_root() { 0 } else { needed };
        set_mode(real_mode)?;
        if !has_owner || real_mode != mode {
            return self.mark(NOTED_STAT, format!("{uid}:{gid}:{mode:o}").as_bytes());
        }
        match rustix::fs::removexattr(&path, NOTED_STAT) {
            Err(Errno::NODATA) => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// Makes it show this xattr, or none of that name.
    pub fn set_xattr(&self, name: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        let status = self.status()?;
        let shows_as_name = |key: &[u8]| {
            let alone = Meta { xattrs: vec![(key.into(), BString::default())], ..Meta::default() };
            DIALECT.visible(&alone).xattr(name).is_some()
        };
        let is_plain =
            (name.starts_with(b"user.") || name.starts_with(b"system.")) && shows_as_name(name);
        let key = match (is_plain, takes_notes(&status.real)) {
            (false, true) => [NOTED_XATTR, name].concat(),
            _ if shows_as_name(name) => name.to_vec(),
            _ => return Err(Errno::PERM.into()),
        };
        value.iter().try_for_each(|value| self.mark(&key, value))?;
        for (old, _) in &status.stored.xattrs {
            if shows_as_name(old) && (value.is_none() || *old != key) {
                rustix::fs::removexattr(self.path(), old.as_slice())?;
            }
        }
        if name == ACCESS_ACL && value.is_some() {
            let Meta { uid, gid, mode, .. } = status.shown();
            self.dress((uid, gid), mode & 0o7000 | self.real()?.mode() & 0o777)?;
        }
        Ok(())
    }

    pub fn set_times(&self, last_access: Timespec, last_modification: Timespec) -> io::Result<()> {
        let times = Timestamps { last_access, last_modification };
        Ok(rustix::fs::utimensat(CWD, self.path(), &times, rustix::fs::AtFlags::empty())?)
    }

    pub fn set_mtime(&self, seconds: i64, nanos: i64) -> io::Result<()> {
        let time = Timespec { tv_sec: seconds, tv_nsec: nanos };
        self.set_times(time, time)
    }

    /// Gives a new one all of `meta`.
    pub fn adopt(&self, meta: &Meta) -> io::Result<()> {
        let takes_notes = takes_notes(&self.real()?);
        for (name, value) in &meta.xattrs {
            // As in a checkout, what this user cannot set is left out.
            self.set_xattr(name, Some(value))
                .or_else(|error| if takes_notes { Err(error) } else { Ok(()) })?;
        }
        self.dress((meta.uid, meta.gid), meta.mode)?;
        self.set_mtime(meta.mtime.seconds, meta.mtime.nanos.into())
    }
}

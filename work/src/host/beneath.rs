//! Opening things by directory descriptor, never through a symlink and with no limit on a path.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, openat};
use sbx_store::content::path;
use sbx_store::{Error, IoContext, Result, Task};

const COMMON: OFlags = OFlags::CLOEXEC.union(OFlags::NOFOLLOW);

/// The top of a tree, which the user named and which may be a symlink.
pub(crate) fn open_root(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::CLOEXEC | OFlags::DIRECTORY;
    rustix::fs::open(path, flags, Mode::empty()).context("open", path)
}

/// [`open_root`], if `task` may reach where `path` really leads.
pub(crate) fn open_reachable(task: &Task, path: &Path) -> Result<OwnedFd> {
    let dir = open_root(path)?;
    // Asked of the open directory, since a symlink may have been put on the way meanwhile.
    let real = || std::fs::read_link(format!("/proc/self/fd/{}", dir.as_raw_fd()));
    if task.reaches(real) { Ok(dir) } else { Err(Error::OutOfReach(path.into())) }
}

pub(super) fn open_dir(dir: BorrowedFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    openat(dir, name, COMMON | OFlags::DIRECTORY, Mode::empty())
}

/// Does not block if `name` has become a FIFO.
pub(super) fn open_file(dir: BorrowedFd, name: &[u8], access: OFlags) -> rustix::io::Result<File> {
    openat(dir, name, COMMON | OFlags::NONBLOCK | OFlags::NOCTTY | access, Mode::RUSR | Mode::WUSR)
        .map(File::from)
}

/// A handle on the directory that holds `path`, and the last name.
pub(super) fn open_parent<'a>(root: BorrowedFd, path: &'a [u8]) -> io::Result<(OwnedFd, &'a [u8])> {
    let (parent, name) = path::split(path);
    let step = |dir: OwnedFd, name: &[u8]| {
        openat(dir, name, COMMON | OFlags::DIRECTORY | OFlags::PATH, Mode::empty())
    };
    Ok((path::names(parent).try_fold(root.try_clone_to_owned()?, step)?, name))
}

pub(crate) fn open_path(root: BorrowedFd, path: &[u8]) -> io::Result<File> {
    let (dir, name) = open_parent(root, path)?;
    Ok(open_file(dir.as_fd(), name, OFlags::RDONLY)?)
}

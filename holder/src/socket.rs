//! Unix sockets at paths of any length, for their owner alone.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use nix::sys::socket::{getsockopt, sockopt};
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

/// `sun_path` holds 108 bytes, its terminator included.
const MAX_ADDRESS_BYTES: usize = 107;

pub fn connect(path: &Path) -> io::Result<UnixStream> {
    by_short_name(path, |path| UnixStream::connect(path))
}

/// Takes the place of a socket that nobody listens on any more.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    if is_socket
        && connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let listener = by_short_name(path, |path| UnixListener::bind(path))?;
    // Whoever connects before this is still turned away by their user id.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// The process at the other end, unless this one cannot see it.
pub fn peer(stream: &UnixStream) -> Option<Pid> {
    Pid::from_raw(getsockopt(stream, sockopt::PeerCredentials).ok()?.pid())
}

fn by_short_name<T>(path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if path.as_os_str().len() > MAX_ADDRESS_BYTES => {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let dir: OwnedFd = rustix::fs::open(parent, flags, Mode::empty())?;
            action(&Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name))
        }
        _ => action(path),
    }
}

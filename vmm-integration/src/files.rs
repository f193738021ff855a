//! Small file and socket helpers.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use crate::error::{Context, Error, Result};

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .doing("get random bytes")?;
    Ok(bytes)
}

/// Sixteen random hex digits.
pub(crate) fn random_name() -> Result<String> {
    Ok(format!("{:016x}", u64::from_le_bytes(random_bytes()?)))
}

/// Makes a directory, and any missing parents, for its owner alone.
pub(crate) fn make_private_dir(path: &Path) -> Result<()> {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700);
    builder.create(path).at("create", path)
}

/// As [`make_private_dir`], for a place where others can write: what is there already is refused.
pub(crate) fn make_new_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().mode(0o700).create(path).at("create", path)
}

/// Opens a directory, and never a link that was put in its place.
pub(crate) fn open_dir(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).at("open", path)
}

/// Removes a file or a tree of scratch files. What cannot go now goes at the next recovery.
pub(crate) fn discard(path: &Path) {
    let removed = match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) => Err(error),
    };
    match removed {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!(?path, %error, "cannot remove scratch files");
        }
        _ => {}
    }
}

/// Reads a file that must be no longer than `limit` bytes.
pub(crate) fn read_limited(file: File, limit: u64, what: &'static str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = file.take(limit + 1).read_to_end(&mut bytes);
    read.map_err(|error| Error::invalid(what, error))?;
    if bytes.len() as u64 > limit {
        return Err(Error::invalid(what, format!("longer than {limit} bytes")));
    }
    Ok(bytes)
}

/// Parses JSON as editors save it, with or without a byte-order mark.
pub(crate) fn parse_json<T>(bytes: &[u8], what: &'static str) -> Result<T>
where
    T: serde::de::DeserializeOwned,
{
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    serde_json::from_slice(bytes).map_err(|error| Error::invalid(what, error))
}

/// A short name for whatever `fd` is open on.
pub(crate) fn fd_path(fd: &impl AsRawFd) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", fd.as_raw_fd()))
}

pub(crate) fn open_path(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

/// Connects through a descriptor, since a socket address holds only 107 bytes of path.
pub(crate) fn connect(socket: &Path) -> io::Result<UnixStream> {
    let handle = open_path(socket)?;
    UnixStream::connect(fd_path(&handle))
}

/// Listens at a path of any length.
pub(crate) fn listen(socket: &Path) -> io::Result<UnixListener> {
    let (Some(dir), Some(name)) = (socket.parent(), socket.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let dir = open_path(dir)?;
    UnixListener::bind(fd_path(&dir).join(name))
}

/// Removes a socket that nobody listens on any more. Returns whether the path is now free.
pub(crate) fn clear_stale_socket(path: &Path) -> bool {
    let Ok(found) = fs::symlink_metadata(path) else {
        return true;
    };
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    found.file_type().is_socket()
        && connect(path).is_err_and(refused)
        && fs::remove_file(path).is_ok()
}

/// The process at the other end, unless it is hidden in another pid namespace.
pub(crate) fn peer(stream: &UnixStream) -> Option<Pid> {
    use nix::sys::socket::getsockopt;
    use nix::sys::socket::sockopt::PeerCredentials;
    Pid::from_raw(getsockopt(stream, PeerCredentials).ok()?.pid())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sockets_work_beyond_the_address_limit() {
        let dir = tempfile::tempdir().unwrap();
        let deep = dir.path().join("d".repeat(200));
        fs::create_dir(&deep).unwrap();
        let _listener = listen(&deep.join("api.sock")).unwrap();
        let stream = connect(&deep.join("api.sock")).unwrap();
        assert_eq!(peer(&stream), Some(rustix::process::getpid()));
    }
}

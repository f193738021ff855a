//! The files in a VM's workspace through which people talk to it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode};
use rustix::io::Errno;
use sbx_store::objects::DISKS;

use super::boot_config::{VSOCK_DIR, VSOCK_NAME};
use crate::error::{Context, Error, Result};
use crate::files;

const INPUT: &str = "console.in";
pub(super) const OUTPUT: &str = "console.log";
pub(super) const FIRECRACKER_LOG: &str = "firecracker.log";
const OLDER_OUTPUT: &str = "console.log.1";
const OLDER_FIRECRACKER_LOG: &str = "firecracker.log.1";

/// A guest can print without end, so a log past this is moved to `NAME.1` and starts again.
const MAX_LOG_BYTES: u64 = 64 << 20;

/// A FIFO that Firecracker holds for writing too, so that writers may come and go.
pub(super) fn open_input(workspace: &Path) -> Result<File> {
    let path = workspace.join(INPUT);
    match rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno).at("create", &path),
    }
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
    let fifo = options.open(&path).at("open", &path)?;
    if !fifo.metadata().at("inspect", &path)?.file_type().is_fifo() {
        let why = format!("{path:?} is not a FIFO; move it away");
        return Err(Error::invalid("console input", why));
    }
    Ok(fifo)
}

pub(super) fn open_log(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(true).custom_flags(libc::O_NOFOLLOW);
    options.open(path).at("open", path)
}

/// Firecracker writes its log from the start of the file, so each process gets a new one.
pub(super) fn start_firecracker_log(workspace: &Path) -> Result<PathBuf> {
    let path = workspace.join(FIRECRACKER_LOG);
    // For the first process there is none to keep.
    let _ = fs::rename(&path, workspace.join(OLDER_FIRECRACKER_LOG));
    open_log(&path).map(|_| path)
}

/// Makes `disks/` hold a link to each live disk, and no others.
pub(super) fn link_disks<'a>(
    workspace: &Path,
    disks: impl Iterator<Item = (&'a str, &'a Path)>,
) -> Result<()> {
    let dir = workspace.join(DISKS);
    unlink_disks(&dir);
    for (id, path) in disks {
        fs::create_dir_all(&dir).at("create", &dir)?;
        symlink(path, dir.join(id)).at("create", dir.join(id))?;
    }
    Ok(())
}

fn unlink_disks(dir: &Path) {
    if !dir.is_symlink() {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        links.for_each(|link| files::discard(&link.path()));
    }
}

/// Removes what is of use only while the VM runs. Anything that others put there stays.
pub(super) fn remove_devices(workspace: &Path) {
    unlink_disks(&workspace.join(DISKS));
    files::clear_stale_socket(&workspace.join(VSOCK_DIR).join(VSOCK_NAME));
}

/// Removes all of sbx's files, and says whether the directory is then empty.
pub(super) fn remove_all(workspace: &Path) -> bool {
    remove_devices(workspace);
    for file in [INPUT, OUTPUT, OLDER_OUTPUT, FIRECRACKER_LOG, OLDER_FIRECRACKER_LOG] {
        let _ = fs::remove_file(workspace.join(file));
    }
    for dir in [DISKS, VSOCK_DIR] {
        let _ = fs::remove_dir(workspace.join(dir));
    }
    fs::read_dir(workspace).is_ok_and(|mut entries| entries.next().is_none())
}

pub(super) fn rotate_long_log(workspace: &Path) -> Result<()> {
    let (path, older) = (workspace.join(OUTPUT), workspace.join(OLDER_OUTPUT));
    if fs::symlink_metadata(&path).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        // Firecracker holds the file open, so it is emptied where it is.
        files::discard(&older);
        // Others may write in the workspace, so neither name is followed if it has become a link.
        let mut log = open_log(&path)?;
        let mut copy = File::create_new(&older).at("create", &older)?;
        io::copy(&mut log, &mut copy).at("copy", &path)?;
        log.set_len(0).at("truncate", &path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_long_log_starts_again_under_its_writer() {
        let dir = tempfile::tempdir().unwrap();
        let mut log = open_log(&dir.path().join(OUTPUT)).unwrap();
        log.set_len(MAX_LOG_BYTES + 1).unwrap();
        rotate_long_log(dir.path()).unwrap();
        log.write_all(b"next").unwrap();
        assert_eq!(fs::read(dir.path().join(OUTPUT)).unwrap(), b"next");
        let older = fs::metadata(dir.path().join("console.log.1")).unwrap();
        assert_eq!(older.len(), MAX_LOG_BYTES + 1);
    }
}

//! Files in and out, as tar archives.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{Archive, Builder, Entry, EntryType};

use super::users::User;

const BUFFER_BYTES: usize = 64 << 10;
const WHITEOUT_PREFIX: &[u8] = b".wh.";

pub enum How {
    /// As `cp` run by this user: directories that exist stay as they are.
    Copy(User),
    /// With deletions and owners. All gets this one time, so that build tools see a change.
    Layer(Timespec),
}

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Writes `path` as a tar archive whose top entry is `name`, or `.`.
pub fn pack(path: &Path, name: Option<&OsStr>, output: impl Write) -> io::Result<()> {
    let mut archive = Builder::new(BufWriter::with_capacity(BUFFER_BYTES, output));
    archive.follow_symlinks(false);
    archive.sparse(false);
    let name = name.map_or(Path::new("."), Path::new);
    let mut left = vec![(path.to_owned(), name.to_owned())];
    while let Some((path, name)) = left.pop() {
        let mut add = || {
            let kind = path.symlink_metadata()?.file_type();
            if kind.is_dir() {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    left.push((entry.path(), name.join(entry.file_name())));
                }
            }
            if kind.is_socket() { Ok(()) } else { archive.append_path_with_name(&path, &name) }
        };
        add().map_err(about(&path))?;
    }
    archive.into_inner()?.flush()
}

/// What an entry says of itself, besides its contents.
struct Attributes {
    owner: (u32, u32),
    mode: u32,
    mtime: Timespec,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    fn of(entry: &mut Entry<impl Read>, how: &How) -> io::Result<Self> {
        let header = entry.header();
        let (owner, mtime) = match how {
            How::Copy(user) => {
                ((user.uid, user.gid), Timespec { tv_sec: header.mtime()? as i64, tv_nsec: 0 })
            }
            How::Layer(now) => ((header.uid()? as u32, header.gid()? as u32), *now),
        };
        let (mode, mut xattrs) = (header.mode()? & 0o7777, Vec::new());
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            if let Some(name) = record.key_bytes().strip_prefix(b"SCHILY.xattr.") {
                xattrs.push((name.to_vec(), record.value_bytes().to_vec()));
            }
        }
        Ok(Self { owner, mode, mtime, xattrs })
    }

    fn set(&self, path: &Path) -> io::Result<()> {
        match lchown(path, Some(self.owner.0), Some(self.owner.1)) {
            // A container with a single id knows no other owner.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            owned => owned?,
        }
        if !path.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(self.mode))?;
        }
        for (name, value) in &self.xattrs {
            match rustix::fs::lsetxattr(path, name.as_slice(), value, XattrFlags::empty()) {
                Err(rustix::io::Errno::NOTSUP) => {}
                set => set?,
            }
        }
        let times = Timestamps { last_access: self.mtime, last_modification: self.mtime };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

pub fn unpack(input: File, to: &Path, how: &How) -> io::Result<()> {
    let is_layer = matches!(how, How::Layer(_));
    let skipped = usize::from(!to.is_dir() && !to.as_os_str().as_bytes().ends_with(b"/"));
    let place = |name: &Path| {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(about(name)(io::Error::other("an entry's name may not hold `..`")));
        }
        let parts = name.components().skip(skipped);
        let parts = parts.filter(|part| matches!(part, Component::Normal(_)));
        Ok(to.components().chain(parts).collect::<PathBuf>())
    };
    let mut dirs = Vec::new();
    for entry in Archive::new(BufReader::with_capacity(BUFFER_BYTES, input)).entries()? {
        let mut entry = entry?;
        let path = place(&entry.path()?)?;
        let mut write = || {
            let kind = entry.header().entry_type();
            let name = path.file_name().unwrap_or_default().as_bytes();
            if let Some(gone) = name.strip_prefix(WHITEOUT_PREFIX).filter(|_| is_layer) {
                return remove(&path.with_file_name(OsStr::from_bytes(gone)));
            } else if kind.is_pax_global_extensions() {
                return Ok(());
            }
            let attributes = Attributes::of(&mut entry, how)?;
            if is_layer && path.symlink_metadata().is_ok_and(|old| old.is_dir() != kind.is_dir()) {
                remove(&path)?;
            }
            if kind.is_dir() {
                if is_layer || !path.is_dir() {
                    fs::create_dir_all(&path)?;
                    dirs.push((path.clone(), attributes));
                }
                return Ok(());
            }
            // Programs see the old file or the new one, and one that is running can be replaced.
            let partial = path.with_file_name(format!(".sbx-{:?}", std::thread::current().id()));
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let made = make(&mut entry, &partial, &place)
                .and_then(|()| attributes.set(&partial))
                .and_then(|()| fs::rename(&partial, &path));
            let _ = fs::remove_file(&partial);
            made
        };
        write().map_err(about(&path))?;
    }
    dirs.iter().rev().try_for_each(|(path, attributes)| attributes.set(path).map_err(about(path)))
}

fn make(
    entry: &mut Entry<impl Read>,
    path: &Path,
    place: &impl Fn(&Path) -> io::Result<PathBuf>,
) -> io::Result<()> {
    let (header, link) = (entry.header(), entry.link_name_bytes().unwrap_or_default().into_owned());
    let link = Path::new(OsStr::from_bytes(&link));
    let node = |kind, device| Ok(rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?);
    let device = || -> io::Result<_> {
        let (major, minor) = (header.device_major()?, header.device_minor()?);
        Ok(rustix::fs::makedev(major.unwrap_or(0), minor.unwrap_or(0)))
    };
    match header.entry_type() {
        EntryType::Symlink => symlink(link, path),
        EntryType::Link => fs::hard_link(place(link)?, path),
        EntryType::Fifo => node(FileType::Fifo, 0),
        EntryType::Char => node(FileType::CharacterDevice, device()?),
        EntryType::Block => node(FileType::BlockDevice, device()?),
        _ => {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            let is_whole = io::copy(entry, &mut file)? == entry.size();
            if is_whole { Ok(()) } else { Err(io::Error::other("the archive ends too early")) }
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

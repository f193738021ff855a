//! Who has a file open or stands in a directory. Files go by inode, since a process in another
//! mount namespace has other paths for them.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use rayon::prelude::*;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags, makedev, statx};
use rustix::process::Pid;
use sbx_store::content::path;

use super::{Process, all, entry, parse_pid};

type Inode = (u64, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Reading,
    Appending,
    Writing,
    /// It holds a lock on the file, as a database's reader does.
    Locking,
}

pub(crate) struct Use<'a> {
    pub process: Process,
    pub path: &'a BString,
    pub access: Access,
}

/// Asks no filesystem's server, which may hang.
fn identify(dir: BorrowedFd, path: &Path, flags: AtFlags) -> Option<(Inode, FileType)> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let stat = statx(dir, path, flags, StatxFlags::INO | StatxFlags::TYPE).ok()?;
    let device = makedev(stat.stx_dev_major, stat.stx_dev_minor);
    Some(((device, stat.stx_ino), FileType::from_raw_mode(stat.stx_mode.into())))
}

fn inode(path: &Path) -> Option<Inode> {
    identify(CWD, path, AtFlags::empty()).map(|(inode, _)| inode)
}

/// One of a process's descriptors, as its link in `/proc`.
struct Descriptor {
    link: PathBuf,
    inode: Inode,
}

impl Descriptor {
    /// None for a filesystem's server: its files are its users', and whoever pauses it hangs.
    fn all(pid: Pid) -> Option<Vec<Self>> {
        let mut files = Vec::new();
        for link in fs::read_dir(entry(pid, "fd")).ok()?.flatten().map(|entry| entry.path()) {
            match identify(CWD, &link, AtFlags::empty()) {
                Some((inode, FileType::RegularFile)) => files.push(Self { link, inode }),
                Some((_, FileType::CharacterDevice))
                    if fs::read_link(&link).is_ok_and(|to| to == Path::new("/dev/fuse")) =>
                {
                    return None;
                }
                _ => {}
            }
        }
        Some(files)
    }

    fn access(&self, pid: Pid) -> Option<Access> {
        let info = fs::read(entry(pid, "fdinfo").join(self.link.file_name()?)).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix(b"flags:"))?;
        let flags = u32::from_str_radix(flags.trim().to_str().ok()?, 8).ok()?;
        Some(match OFlags::from_bits_retain(flags) {
            flags if !flags.intersects(OFlags::WRONLY | OFlags::RDWR) => Access::Reading,
            flags if flags.contains(OFlags::APPEND) => Access::Appending,
            _ => Access::Writing,
        })
    }
}

pub(super) fn serves_a_filesystem(pid: Pid) -> bool {
    fs::read_dir(entry(pid, "fd")).is_ok() && Descriptor::all(pid).is_none()
}

/// Some of the entries under one directory.
pub(crate) struct Files(HashMap<Inode, BString>);

impl Files {
    pub fn under<'a>(dir: &Path, paths: impl IntoIterator<Item = &'a BString>) -> Self {
        let found = |path: &BString| {
            let host = dir.join(path::as_host(path));
            Some((identify(CWD, &host, AtFlags::SYMLINK_NOFOLLOW)?.0, path.clone()))
        };
        Self(paths.into_iter().filter_map(found).collect())
    }

    /// What the processes `pids` have open or mapped.
    pub fn uses(&self, pids: &[Pid]) -> Vec<Use<'_>> {
        let by_number: HashMap<_, _> = self.0.iter().map(|(inode, path)| (inode.1, path)).collect();
        let of_process = |&pid: &Pid| {
            let open = Descriptor::all(pid)?.into_iter();
            let mut found: Vec<_> =
                open.filter_map(|it| Some((self.0.get(&it.inode)?, it.access(pid)?))).collect();
            let maps = fs::read(entry(pid, "maps")).unwrap_or_default();
            found.extend(maps.lines().filter_map(|line| mapped(line, &by_number)));
            let process = found.first().and_then(|_| Process::of(pid))?;
            let uses = found.into_iter();
            Some(uses.map(move |(path, access)| Use { process: process.clone(), path, access }))
        };
        pids.par_iter().filter_map(of_process).flatten_iter().collect()
    }

    /// Locks show to every user, so this also finds processes that cannot be inspected.
    pub fn locks(&self) -> Vec<Use<'_>> {
        let lock = |line: &str| {
            let [_, _, _, _, pid, file, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let [major, minor, number] = file.split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            let hex = |text| u32::from_str_radix(text, 16).ok();
            let path = self.0.get(&(makedev(hex(major)?, hex(minor)?), number.parse().ok()?))?;
            Some(Use { process: Process::of(parse_pid(pid)?)?, path, access: Access::Locking })
        };
        fs::read_to_string("/proc/locks").unwrap_or_default().lines().filter_map(lock).collect()
    }
}

/// A line of `maps`, whose device is not always the one that `stat` gives: the name stands in.
fn mapped<'a>(line: &[u8], files: &HashMap<u64, &'a BString>) -> Option<(&'a BString, Access)> {
    let mut fields = line.fields();
    let (modes, number) = (fields.nth(1)?, fields.nth(2)?.to_str().ok()?.parse().ok()?);
    let path = *files.get(&number).filter(|path| path::split(line).1 == path::split(path).1)?;
    Some((
        path,
        if matches!(modes, [_, b'w', _, b's']) { Access::Writing } else { Access::Reading },
    ))
}

/// Each process whose current directory is one of `dirs`.
pub(crate) fn standing_in(dirs: &Files) -> Vec<(Process, &BString)> {
    let stands = |pid| {
        let dir = dirs.0.get(&inode(&entry(pid, "cwd"))?)?;
        Some((Process::of(pid)?, dir))
    };
    all().into_iter().filter_map(stands).collect()
}

fn stands_beneath(pid: Pid, root: Inode) -> bool {
    let open = |dir: BorrowedFd, name: &Path| {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::openat(dir, name, flags, Mode::empty()).ok()?;
        Some((identify(dir.as_fd(), Path::new(""), AtFlags::EMPTY_PATH)?.0, dir))
    };
    let mut ancestors = std::iter::successors(open(CWD, &entry(pid, "cwd")), |(inode, dir)| {
        open(dir.as_fd(), Path::new("..")).filter(|(above, _)| above != inode)
    });
    ancestors.any(|(inode, _)| inode == root)
}

fn is_written_beneath(pid: Pid, file: &Descriptor, dir: &Path) -> bool {
    fs::read_link(&file.link)
        .is_ok_and(|path| path.starts_with(dir) && inode(&path) == Some(file.inode))
        && file.access(pid).is_some_and(|access| access != Access::Reading)
}

/// Those of `pids` that stand in the canonical `dir`, or have a file in it open for writing.
pub(crate) fn works_in(dir: &Path, pids: &[Pid]) -> Vec<Process> {
    let Some(root) = inode(dir) else { return Vec::new() };
    let works = |pid: &Pid| {
        Descriptor::all(*pid).is_some_and(|files| {
            files.iter().any(|file| is_written_beneath(*pid, file, dir))
                || stands_beneath(*pid, root)
        })
    };
    pids.par_iter().copied().filter(works).filter_map(Process::of).collect()
}

/// The processes that have a file in the canonical `dir` open for writing.
pub fn writers_of_dir(dir: &Path) -> Vec<Process> {
    let writes = |pid: &Pid| {
        Descriptor::all(*pid).into_iter().flatten().any(|file| is_written_beneath(*pid, &file, dir))
    };
    all().into_par_iter().filter(writes).filter_map(Process::of).collect()
}

/// The processes that may write to `files`, by whichever name they opened them.
pub(super) fn writers_of_files(files: &[(PathBuf, BString)]) -> Vec<(BString, Process)> {
    let files =
        Files(files.iter().filter_map(|(file, name)| Some((inode(file)?, name.clone()))).collect());
    let writes = files.uses(&all()).into_iter().filter(|it| it.access != Access::Reading);
    writes.map(|it| (it.path.clone(), it.process)).collect()
}

/// The other processes that stand in the canonical `dir`, or have a file in it open for writing.
pub fn users_of_dir(dir: &Path) -> Vec<Process> {
    let mut users = works_in(dir, &all());
    users.retain(|process| !process.is_this_one());
    users
}

//! The kernel's requests about memory files and disks.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenAccMode, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite,
    Request, TimeOrNow, WriteFlags,
};
use parking_lot::{Mutex, RwLock};
use sbx_holder::launch::is_ready;
use sbx_store::content::{PAGE_BYTES, read};
use sbx_store::objects::Content;

use crate::cow::Disk;
use crate::error::errno;
use crate::kernel::{FOREVER, reply_seek, reply_statfs};
use crate::reader::Reader;

#[derive(Clone)]
pub(super) enum ImageFile {
    ReadOnly(Content),
    Disk(Arc<Disk>),
}

impl ImageFile {
    fn name(&self, inode: u64) -> String {
        match self {
            Self::ReadOnly(_) => format!("memory-{inode:x}"),
            Self::Disk(_) => format!("disk-{inode:x}"),
        }
    }

    fn len(&self) -> u64 {
        match self {
            Self::ReadOnly(content) => content.size(),
            Self::Disk(disk) => disk.len(),
        }
    }
}

/// The files of the mount by inode, each with its number of users.
pub(super) struct Listed {
    files: RwLock<HashMap<u64, (ImageFile, usize)>>,
    added: AtomicU64,
    alarms: Mutex<Vec<(u64, OwnedFd)>>,
}

impl Listed {
    pub fn new() -> Self {
        // A link to a disk of an earlier mount must not lead to another disk of this one.
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let (files, alarms) = Default::default();
        Self { files, added: (nanos as u64 % (1 << 62)).into(), alarms }
    }

    /// Returns the file's inode, a new one unless given, and its name.
    pub fn add(&self, inode: Option<u64>, file: ImageFile) -> (u64, String) {
        let inode = inode.unwrap_or_else(|| self.added.fetch_add(1, Relaxed) + 2);
        let name = file.name(inode);
        self.files.write().entry(inode).or_insert((file, 0)).1 += 1;
        (inode, name)
    }

    pub fn remove(&self, inode: u64) {
        let mut files = self.files.write();
        match files.get_mut(&inode) {
            Some((_, users)) if *users > 1 => *users -= 1,
            _ => drop(files.remove(&inode)),
        }
    }

    pub fn add_alarm(&self, inode: u64, alarm: OwnedFd) {
        let mut alarms = self.alarms.lock();
        alarms.retain(|(_, alarm)| !is_ready(alarm, Some(Duration::ZERO)));
        alarms.push((inode, alarm));
    }

    fn raise_alarms(&self, inode: INodeNo) {
        for (_, alarm) in self.alarms.lock().iter().filter(|(of, _)| *of == inode.0) {
            let _ = rustix::io::write(alarm, b"!");
        }
    }

    fn get(&self, inode: INodeNo) -> Result<ImageFile, Errno> {
        self.files.read().get(&inode.0).map(|(file, _)| file.clone()).ok_or(Errno::ESTALE)
    }

    fn disk(&self, inode: INodeNo) -> Result<Arc<Disk>, Errno> {
        match self.get(inode)? {
            ImageFile::Disk(disk) => Ok(disk),
            ImageFile::ReadOnly(_) => Err(Errno::EROFS),
        }
    }
}

pub(super) struct ImageFs {
    reader: Reader,
    files: Arc<Listed>,
    dir: PathBuf,
    mounted: SystemTime,
}

impl ImageFs {
    pub fn new(reader: Reader, files: Arc<Listed>, dir: PathBuf) -> Self {
        Self { reader, files, dir, mounted: SystemTime::now() }
    }

    fn attributes(&self, ino: INodeNo) -> Result<FileAttr, Errno> {
        let file = (ino != INodeNo::ROOT).then(|| self.files.get(ino)).transpose()?;
        let (kind, perm) = match file {
            None => (FileType::Directory, 0o555),
            Some(ImageFile::ReadOnly(_)) => (FileType::RegularFile, 0o444),
            Some(ImageFile::Disk(_)) => (FileType::RegularFile, 0o666),
        };
        let size = file.map_or(0, |file| file.len());
        Ok(FileAttr {
            ino,
            size,
            blocks: crate::kernel::blocks(size, true),
            atime: self.mounted,
            mtime: self.mounted,
            ctime: self.mounted,
            crtime: self.mounted,
            kind,
            perm,
            nlink: 1,
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            rdev: 0,
            blksize: PAGE_BYTES as u32,
            flags: 0,
        })
    }

    /// Runs `work` on a file, and logs its failure.
    fn on_file<T>(
        &self,
        ino: INodeNo,
        work: impl FnOnce(&ImageFile) -> sbx_store::Result<T>,
    ) -> Result<T, Errno> {
        let file = self.files.get(ino)?;
        work(&file).map_err(|error| errno(file.name(ino.0), &error))
    }

    fn allocate(&self, ino: INodeNo, offset: u64, len: u64, mode: i32) -> Result<(), Errno> {
        let (disk, end) = (self.files.disk(ino)?, offset.saturating_add(len));
        if end > disk.len() && mode & libc::FALLOC_FL_KEEP_SIZE == 0 {
            return Err(Errno::ENOSPC);
        }
        match mode & !libc::FALLOC_FL_KEEP_SIZE {
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
                self.on_file(ino, |_| disk.zero(offset..end))
            }
            _ => Err(Errno::EOPNOTSUPP),
        }
    }
}

impl Filesystem for ImageFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_write(1 << 20);
        let _ = config.set_max_background(64);
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_ASYNC_DIO;
        let _ = config.add_capabilities(wanted & config.capabilities());
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let number = name.to_str().and_then(|name| name.split_once('-'));
        let ino = number.and_then(|(_, number)| u64::from_str_radix(number, 16).ok()).map(INodeNo);
        let ino =
            ino.filter(|ino| self.files.get(*ino).is_ok_and(|file| *name == *file.name(ino.0)));
        match ino.ok_or(Errno::ENOENT).and_then(|ino| self.attributes(ino)) {
            Ok(attr) => reply.entry_with_ttls(&FOREVER, &Duration::ZERO, &attr, Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(ino) {
            Ok(attr) => reply.attr(&FOREVER, &attr),
            Err(errno) => reply.error(errno),
        }
    }

    /// Times are let pass, and are not kept. Nothing else can change.
    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let is_same = |attr: &FileAttr| {
            mode.is_none_or(|mode| mode & 0o7777 == u32::from(attr.perm))
                && uid.is_none_or(|uid| uid == attr.uid)
                && gid.is_none_or(|gid| gid == attr.gid)
                && size.is_none_or(|size| size == attr.size)
        };
        match self.attributes(ino) {
            Ok(attr) if is_same(&attr) => reply.attr(&FOREVER, &attr),
            Ok(_) => reply.error(Errno::EPERM),
            Err(errno) => reply.error(errno),
        }
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.files.get(ino) {
            Ok(ImageFile::ReadOnly(_)) if flags.acc_mode() != OpenAccMode::O_RDONLY => {
                reply.error(Errno::EROFS)
            }
            Ok(_) => reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let bytes = self.on_file(ino, |file| match file {
            ImageFile::ReadOnly(content) => self.reader.read(*content, offset, size),
            ImageFile::Disk(disk) => disk.read(offset, size),
        });
        match bytes {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => {
                self.files.raise_alarms(ino);
                reply.error(errno);
            }
        }
    }

    /// As on a block device, a write stops short at the end.
    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let written = self.files.disk(ino).and_then(|disk| {
            match disk.len().saturating_sub(offset).min(data.len() as u64) as usize {
                0 => Err(Errno::ENOSPC),
                len => self.on_file(ino, |_| disk.write(&data[..len], offset)).map(|()| len),
            }
        });
        match written {
            Ok(len) => reply.written(len as u32),
            Err(errno) => reply.error(errno),
        }
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn fsync(&self, _: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let synced = self.on_file(ino, |file| match file {
            ImageFile::ReadOnly(_) => Ok(()),
            ImageFile::Disk(disk) => disk.sync(),
        });
        match synced {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        match self.allocate(ino, offset, len, mode) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn lseek(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let objects = self.reader.objects();
        let len = self.files.get(ino).map_or(0, |file| file.len());
        reply_seek(reply, offset, whence, len, |offset, wants_data| {
            self.on_file(ino, |file| match (file, wants_data) {
                (ImageFile::Disk(disk), true) => disk.next_data(offset),
                (ImageFile::Disk(disk), false) => disk.next_hole(offset).map(Some),
                (ImageFile::ReadOnly(content), true) => read::next_data(objects, *content, offset),
                (ImageFile::ReadOnly(content), false) => {
                    read::next_hole(objects, *content, offset).map(Some)
                }
            })
        });
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        from: u64,
        mut reply: ReplyDirectory,
    ) {
        let files = self.files.files.read();
        // An offset is signed, and must stay valid while files come and go.
        let position = |inode: u64| if inode >> 63 == 1 { inode >> 1 } else { inode };
        let mut later: Vec<_> =
            files.iter().filter(|(inode, _)| position(**inode) > from).collect();
        later.sort_by_key(|(inode, _)| **inode);
        for (&inode, (file, _)) in later {
            if reply.add(INodeNo(inode), position(inode), FileType::RegularFile, file.name(inode)) {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply_statfs(reply, self.dir.parent());
    }
}

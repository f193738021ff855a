//! The kernel's requests about an overlay.
//!
//! Nothing but these requests changes the upper, so the kernel may cache all that it learns. Data is
//! read, written and copied outside the tree's lock.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{FallocateFlags, FileType, SeekFrom, Timespec, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno as Os;
use sbx_store::objects::Body;

use super::base::Base;
use super::nodes::Name;
use super::tree::{Side, Tree, Wanted};
use super::upper::{New, Upper};
use crate::kernel::{FOREVER, reply_seek, reply_statfs, reply_xattr};
use crate::view::bare_directory;

const MAX_NAME_BYTES: usize = 255;
const READER: FileHandle = FileHandle(0);
const WRITER: FileHandle = FileHandle(1);
const ALL_BYTES: u64 = u64::MAX;

pub(super) struct LayeredFs {
    pub tree: Arc<Mutex<Tree>>,
    pub base: Arc<Base>,
    pub upper: Arc<Upper>,
}

fn named(parent: INodeNo, name: &OsStr) -> Name {
    (parent.0, name.as_bytes().into())
}

fn wanted(Owner { uid, gid }: Owner, mode: u32, umask: u32) -> Wanted {
    Wanted { owner: (uid, gid), mode, umask }
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let nanos = match time {
        None => return Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(TimeOrNow::Now) => return Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        },
    };
    let (seconds, nanos) = (nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000));
    Timespec { tv_sec: seconds as i64, tv_nsec: nanos as _ }
}

fn reply_done(reply: ReplyEmpty, done: io::Result<()>) {
    match done {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_entry(reply: ReplyEntry, shown: io::Result<FileAttr>) {
    match shown {
        Ok(shown) => reply.entry(&FOREVER, &shown, Generation(0)),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_attributes(reply: ReplyAttr, shown: io::Result<FileAttr>) {
    match shown {
        Ok(shown) => reply.attr(&FOREVER, &shown),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_bytes(reply: ReplyData, bytes: io::Result<Vec<u8>>) {
    match bytes {
        Ok(bytes) => reply.data(&bytes),
        Err(error) => reply.error(error.into()),
    }
}

impl LayeredFs {
    /// Locks the tree once the file is in the upper, with at least its first `limit` bytes.
    fn copied_up(&self, id: u64, limit: u64) -> io::Result<MutexGuard<'_, Tree>> {
        let mut tree = self.tree.lock();
        tree.check_writable()?;
        if let Some(stored) = tree.uncopied(id)? {
            let copy =
                MutexGuard::unlocked(&mut tree, || self.upper.copy(&self.base, &stored, limit))?;
            tree.install(id, &copy)?;
        }
        Ok(tree)
    }

    fn make(&self, name: Name, new: New, wanted: Wanted) -> io::Result<FileAttr> {
        let mut tree = self.tree.lock();
        tree.create(name, new, wanted).and_then(|id| tree.attributes(id))
    }

    fn open_file(&self, id: u64, flags: i32) -> io::Result<FileHandle> {
        let truncates = flags & libc::O_TRUNC != 0;
        if flags & libc::O_ACCMODE == libc::O_RDONLY && !truncates {
            return Ok(READER);
        }
        let mut tree = self.copied_up(id, if truncates { 0 } else { ALL_BYTES })?;
        tree.open_to_write(id, truncates).map(|()| WRITER)
    }

    fn sync(&self, id: INodeNo, only_data: bool) -> io::Result<()> {
        let files = self.tree.lock().files_to_sync(id.0)?;
        match &files[..] {
            [file] if only_data => file.sync_data(),
            files => files.iter().try_for_each(std::fs::File::sync_all),
        }
    }

    fn change_xattr(
        &self,
        id: INodeNo,
        name: &[u8],
        value: Option<&[u8]>,
        flags: i32,
    ) -> io::Result<()> {
        match self.tree.lock().meta(id.0)?.xattr(name) {
            Some(_) if flags & libc::XATTR_CREATE != 0 => return Err(Os::EXIST.into()),
            None if flags & libc::XATTR_REPLACE != 0 => return Err(Os::NODATA.into()),
            _ => {}
        }
        let mut tree = self.copied_up(id.0, ALL_BYTES)?;
        tree.copy_up(id.0)?.set_xattr(name, value)
    }
}

impl Filesystem for LayeredFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_POSIX_ACL;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_background(64);
        let _ = config.set_max_write(1 << 20);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if name.len() > MAX_NAME_BYTES {
            return reply.error(Errno::ENAMETOOLONG);
        }
        let mut tree = self.tree.lock();
        let found = tree.look_up(parent.0, name.as_bytes());
        // Inode zero lets the kernel remember that the name is absent.
        let shown = found.and_then(|id| id.map_or(Ok(bare_directory(0)), |id| tree.attributes(id)));
        drop(tree);
        reply_entry(reply, shown);
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        self.tree.lock().nodes.release(id.0, lookups);
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let shown = self.tree.lock().attributes(id.0);
        reply_attributes(reply, shown);
    }

    fn setattr(
        &self,
        _: &Request,
        id: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let set = || {
            let mut tree = self.copied_up(id.0, size.unwrap_or(ALL_BYTES))?;
            let object = tree.copy_up(id.0)?;
            if let Some(size) = size {
                object.file(true)?.set_len(size)?;
            }
            if mode.or(uid).or(gid).is_some() {
                let old = object.status()?.shown();
                let stored = |new: Option<u32>, old| new.map_or(old, |id| tree.stored_id(id));
                let owner = (stored(uid, old.uid), stored(gid, old.gid));
                object.dress(owner, mode.unwrap_or(old.mode) & 0o7777)?;
            }
            if atime.or(mtime).is_some() {
                object.set_times(timespec(atime), timespec(mtime))?;
            }
            tree.attributes(id.0)
        };
        reply_attributes(reply, set());
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        let side = self.tree.lock().side(id.0);
        let target = side.and_then(|side| match side {
            Side::Upper(link) => Ok(rustix::fs::readlinkat(&link, "", Vec::new())?.into_bytes()),
            Side::Stored(stored) => match &stored.entry.body {
                Body::Symlink(target) => Ok(target.to_vec()),
                _ => Err(Os::INVAL.into()),
            },
        });
        reply_bytes(reply, target);
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new = New::Node(FileType::from_raw_mode(mode), device.into());
        reply_entry(reply, self.make(named(parent, name), new, wanted(owner, mode, umask)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        reply_entry(reply, self.make(named(parent, name), New::Dir, wanted(owner, mode, umask)));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new = New::Symlink(target.as_os_str().as_bytes());
        reply_entry(reply, self.make(named(parent, name), new, wanted(owner, 0o777, 0)));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let new = New::Node(FileType::RegularFile, 0);
        let opened = self
            .make(named(parent, name), new, wanted(owner, mode, umask))
            .and_then(|shown| Ok((shown, self.open_file(shown.ino.0, flags & !libc::O_TRUNC)?)));
        match opened {
            Ok((shown, handle)) => {
                reply.created(&FOREVER, &shown, Generation(0), handle, FopenFlags::FOPEN_KEEP_CACHE)
            }
            Err(error) => reply.error(error.into()),
        }
    }

    fn link(&self, _: &Request, id: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let shown = self.copied_up(id.0, ALL_BYTES).and_then(|mut tree| {
            tree.link(id.0, named(parent, name)).and_then(|id| tree.attributes(id))
        });
        reply_entry(reply, shown);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.tree.lock().remove(&named(parent, name));
        reply_done(reply, removed);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (named(parent, name), named(new_parent, new_name));
        let id = self.tree.lock().nodes.named(&from);
        let tree = match id {
            _ if flags.contains(RenameFlags::RENAME_WHITEOUT) => Err(Os::INVAL.into()),
            Some(id) => self.copied_up(id, ALL_BYTES),
            None => Err(Os::NOENT.into()),
        };
        let exchanges = flags.contains(RenameFlags::RENAME_EXCHANGE);
        let change = if exchanges { Tree::exchange } else { Tree::rename };
        reply_done(reply, tree.and_then(|mut tree| change(&mut tree, from, to)));
    }

    fn open(&self, _: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.open_file(id.0, flags.0) {
            Ok(handle) => reply.opened(handle, FopenFlags::FOPEN_KEEP_CACHE),
            Err(error) => reply.error(error.into()),
        }
    }

    fn read(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let data = self.tree.lock().data(id.0);
        let bytes = data.and_then(|data| match data {
            Side::Stored(stored) => self.base.read(&stored, offset, size),
            Side::Upper(file) => {
                // The kernel takes a short answer for the end of the file.
                let (mut bytes, mut len) = (vec![0; size as usize], 0);
                while len < bytes.len()
                    && let more @ 1.. = file.read_at(&mut bytes[len..], offset + len as u64)?
                {
                    len += more;
                }
                bytes.truncate(len);
                Ok(bytes)
            }
        });
        reply_bytes(reply, bytes);
    }

    fn write(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let file = self.tree.lock().sink(id.0);
        match file.and_then(|file| file.write_at(bytes, offset)) {
            Ok(len) => reply.written(len as u32),
            Err(error) => reply.error(error.into()),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (file, mode) =
            (self.tree.lock().sink(id.0), FallocateFlags::from_bits_retain(mode as u32));
        reply_done(
            reply,
            file.and_then(|file| Ok(rustix::fs::fallocate(file, mode, offset, len)?)),
        );
    }

    fn lseek(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let data = self.tree.lock().data(id.0);
        let len = if let Ok(Side::Stored(stored)) = &data { stored.entry.size() } else { u64::MAX };
        reply_seek(reply, offset, whence, len, |offset, wants_data| {
            let next = if wants_data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
            Ok(match data? {
                Side::Stored(stored) => self.base.seek(&stored, offset, wants_data)?,
                Side::Upper(file) => Some(rustix::fs::seek(file, next).map_err(io::Error::from)?),
            })
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn release(
        &self,
        _: &Request,
        id: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.tree.lock().close(id.0, handle == WRITER);
        reply.ok();
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, only_data: bool, reply: ReplyEmpty) {
        reply_done(reply, self.sync(id, only_data));
    }

    fn fsyncdir(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_done(reply, self.sync(id, false));
    }

    /// The kernel then opens directories by itself, and caches their listings.
    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn readdirplus(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.tree.lock().list(id.0, offset, |next, name, shown| {
            reply.add(shown.ino, next, OsStr::from_bytes(name), &FOREVER, shown, Generation(0))
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error.into()),
        }
    }

    fn getxattr(&self, _: &Request, id: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let meta = self.tree.lock().meta(id.0).map_err(Errno::from);
        let value =
            meta.and_then(|meta| Ok(meta.xattr(name.as_bytes()).ok_or(Errno::ENODATA)?.to_vec()));
        reply_xattr(reply, room, value);
    }

    fn listxattr(&self, request: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        let meta = self.tree.lock().meta(id.0).map_err(Errno::from);
        let is_readable = |name: &[u8]| request.uid() == Some(0) || !name.starts_with(b"trusted.");
        let names = meta.map(|meta| {
            let names = meta.xattrs.into_iter().filter(|(name, _)| is_readable(name));
            names.flat_map(|(name, _)| Vec::from(name).into_iter().chain([0])).collect()
        });
        reply_xattr(reply, room, names);
    }

    fn setxattr(
        &self,
        _: &Request,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        reply_done(reply, self.change_xattr(id, name.as_bytes(), Some(value), flags));
    }

    fn removexattr(&self, _: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_done(reply, self.change_xattr(id, name.as_bytes(), None, libc::XATTR_REPLACE));
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        reply_statfs(reply, Some(&self.upper.root.path()));
    }
}

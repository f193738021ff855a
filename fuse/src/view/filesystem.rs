//! The kernel's requests about a read-only view.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bstr::BStr;
use fuser::{
    Errno, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    IoctlFlags, KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs,
    ReplyXattr, Request,
};
use parking_lot::Mutex;
use sbx_store::content::{dir, read};
use sbx_store::objects::{Body, Content};

use super::nodes::{Item, Listed, Node, Nodes, bare_directory, natural_inode};
use super::stored::Listings;
use crate::error::errno;
use crate::kernel::{Access, FOREVER, escape_overlay_xattr, reply_seek, reply_statfs, reply_xattr};
use crate::reader::Reader;

type Answer<T> = Result<T, Errno>;

/// The first offsets of a listing are `.` and `..`.
const DOTS: u64 = 2;

pub(super) struct ViewFs {
    reader: Reader,
    nodes: Nodes,
    listings: Listings,
    checks_permissions: bool,
    /// Some directories change, so their `opendir` is needed.
    shows_repo: bool,
    under_overlays: bool,
    /// What this kernel can do without.
    skips: InitFlags,
    /// The open directories that change, each as it was when opened.
    opened: Mutex<HashMap<FileHandle, Arc<[Listed]>>>,
    handles: AtomicU64,
}

fn failed(node: &Node, name: &[u8]) -> impl FnOnce(sbx_store::Error) -> Errno {
    move |error| {
        let commit = node.stored().map(|stored| stored.commit().short()).unwrap_or_default();
        let inode = natural_inode(node.key);
        errno(format_args!("commit {commit}, inode {inode}, {:?}", BStr::new(name)), &error)
    }
}

impl ViewFs {
    pub fn new(reader: Reader, root: Node, access: Access) -> Self {
        Self {
            reader,
            shows_repo: matches!(root.item, Item::Repo(_)),
            under_overlays: matches!(root.item, Item::Lowers(_)),
            nodes: Nodes::new(root),
            listings: Listings::default(),
            checks_permissions: access.check_permissions,
            skips: InitFlags::empty(),
            opened: Mutex::default(),
            handles: AtomicU64::new(1),
        }
    }

    fn node(&self, inode: INodeNo) -> Answer<Arc<Node>> {
        self.nodes.get(inode).ok_or(Errno::ESTALE)
    }

    fn content(&self, inode: INodeNo) -> Answer<(Arc<Node>, Content)> {
        let node = self.node(inode)?;
        match node.stored().map(|stored| &stored.body) {
            Some(&Body::File(content)) => Ok((node, content)),
            _ => Err(Errno::EINVAL),
        }
    }

    /// What is there, and for how long that holds.
    fn find(&self, parent: INodeNo, name: &[u8]) -> Answer<(Option<Node>, Duration)> {
        let (parent, objects) = (self.node(parent)?, self.reader.objects());
        let found = match &parent.item {
            Item::Stored(stored) => dir::find(objects, stored.dir().ok_or(Errno::ENOTDIR)?, name)
                .and_then(|entry| {
                    entry.map(|entry| stored.child(objects, parent.key, &entry)).transpose()
                })
                .map(|child| (child, FOREVER)),
            Item::Repo(dir) => dir.find(parent.key, name).map(|child| (child, Duration::ZERO)),
            Item::Lowers(commits) => Ok((Some(commits.find(name).ok_or(Errno::ENOENT)?), FOREVER)),
        };
        found.map_err(failed(&parent, name))
    }

    /// Offers `.` and `..` to `is_full`, and returns the index of the entry to go on from.
    fn dots(
        &self,
        inode: INodeNo,
        offset: u64,
        mut is_full: impl FnMut(u64, u64, &str) -> bool,
    ) -> Option<usize> {
        let dots = [(inode.0, 1, "."), (self.nodes.parent(inode), DOTS, "..")];
        let mut left = dots.into_iter().skip(offset as usize);
        let is_full = left.any(|(inode, next, name)| is_full(inode, next, name));
        (!is_full).then_some(offset.saturating_sub(DOTS) as usize)
    }

    /// Offers a stored directory's entries to `is_full`, each with the offset of the next.
    fn entries(
        &self,
        inode: INodeNo,
        first: usize,
        mut is_full: impl FnMut(Node, u64, &OsStr) -> bool,
    ) -> Answer<()> {
        let (node, objects) = (self.node(inode)?, self.reader.objects());
        let Some(stored) = node.stored() else {
            return Ok(());
        };
        let entries = self.listings.load(objects, stored.dir().ok_or(Errno::ENOTDIR)?);
        let entries = entries.map_err(failed(&node, b"."))?;
        for (at, entry) in entries.iter().enumerate().skip(first) {
            let child = stored.child(objects, node.key, entry);
            let child = child.map_err(failed(&node, &entry.name))?;
            if is_full(child, at as u64 + DOTS + 1, OsStr::from_bytes(&entry.name)) {
                break;
            }
        }
        Ok(())
    }

    fn xattr_name(&self, stored: &[u8]) -> Vec<u8> {
        if self.under_overlays { escape_overlay_xattr(stored) } else { stored.to_vec() }
    }
}

impl Filesystem for ViewFs {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS;
        wanted.set(InitFlags::FUSE_POSIX_ACL, self.checks_permissions);
        // Listing `commits/` with attributes would lease every commit.
        wanted.set(InitFlags::FUSE_DO_READDIRPLUS, !self.shows_repo);
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_background(64);
        let _ = config.set_max_write(1 << 20);
        self.skips = config.capabilities();
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.find(parent, name.as_bytes()) {
            Ok((node, ttl)) => {
                // Inode zero lets the kernel remember that the name is absent.
                let attr = node.map_or(bare_directory(0), |node| self.nodes.remember(parent, node));
                reply.entry_with_ttls(&FOREVER, &ttl, &attr, Generation(0));
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.nodes.forget(inode, lookups);
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.node(inode) {
            Ok(node) => reply.attr(&FOREVER, &node.attributes(inode.0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        match self.nodes.get(inode).as_ref().and_then(|node| Some(&node.stored()?.body)) {
            Some(Body::Symlink(target)) => reply.data(target),
            _ => reply.error(Errno::EINVAL),
        }
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.skips.contains(InitFlags::FUSE_NO_OPEN_SUPPORT) {
            true => reply.error(Errno::ENOSYS),
            false => reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE),
        }
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let bytes = self.content(inode).and_then(|(node, content)| {
            self.reader.read(content, offset, size).map_err(failed(&node, b""))
        });
        match bytes {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    fn lseek(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let (objects, (node, content)) = match self.content(inode) {
            Ok(found) => (self.reader.objects(), found),
            Err(errno) => return reply.error(errno),
        };
        reply_seek(reply, offset, whence, content.size(), |offset, wants_data| {
            let found = match wants_data {
                true => read::next_data(objects, content, offset),
                false => read::next_hole(objects, content, offset).map(Some),
            };
            found.map_err(failed(&node, b""))
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if !self.shows_repo && self.skips.contains(InitFlags::FUSE_NO_OPENDIR_SUPPORT) {
            return reply.error(Errno::ENOSYS);
        }
        let changing = self.node(inode).and_then(|node| match &node.item {
            Item::Repo(dir) => dir.list(node.key).map(Some).map_err(failed(&node, b".")),
            _ => Ok(None),
        });
        match changing {
            Ok(Some(listing)) => {
                let handle = FileHandle(self.handles.fetch_add(1, Relaxed));
                self.opened.lock().insert(handle, listing.into());
                reply.opened(handle, FopenFlags::empty());
            }
            Ok(None) => reply
                .opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR),
            Err(errno) => reply.error(errno),
        }
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.opened.lock().remove(&handle);
        reply.ok();
    }

    fn readdir(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let mut add = |inode, next, kind, name: &OsStr| reply.add(INodeNo(inode), next, kind, name);
        let dot = |inode, next, name: &str| add(inode, next, FileType::Directory, name.as_ref());
        let Some(first) = self.dots(inode, offset, dot) else {
            return reply.ok();
        };
        let opened = self.opened.lock().get(&handle).cloned();
        if let Some(listing) = opened {
            for (at, Listed { name, key }) in listing.iter().enumerate().skip(first) {
                let (next, name) = (at as u64 + DOTS + 1, OsStr::from_bytes(name));
                if add(natural_inode(*key), next, FileType::Directory, name) {
                    break;
                }
            }
            return reply.ok();
        }
        let entry =
            |node: Node, next, name: &OsStr| add(natural_inode(node.key), next, node.kind(), name);
        match self.entries(inode, first, entry) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdirplus(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let dot = |inode, next, name: &str| {
            reply.add(INodeNo(inode), next, name, &FOREVER, &bare_directory(inode), Generation(0))
        };
        let Some(first) = self.dots(inode, offset, dot) else {
            return reply.ok();
        };
        let listed = self.entries(inode, first, |node, next, name| {
            let attr = self.nodes.remember(inode, node);
            let is_full = reply.add(attr.ino, next, name, &FOREVER, &attr, Generation(0));
            if is_full {
                self.nodes.forget(attr.ino, 1);
            }
            is_full
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn getxattr(&self, _: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let value = self.node(inode).and_then(|node| {
            let mut all = node.stored().into_iter().flat_map(|stored| &stored.meta.xattrs);
            let found = all.find(|(stored, _)| self.xattr_name(stored) == name.as_bytes());
            found.map(|(_, value)| value.to_vec()).ok_or(Errno::ENODATA)
        });
        reply_xattr(reply, room, value);
    }

    fn listxattr(&self, request: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        // The kernel would refuse to read these for anyone else, which trips up `cp -a`. An
        // overlay does its own filtering.
        let sees_trusted = request.uid() == Some(0) || self.under_overlays;
        let names = self.node(inode).map(|node| {
            let all = node.stored().into_iter().flat_map(|stored| &stored.meta.xattrs);
            all.filter(|(name, _)| sees_trusted || !name.starts_with(b"trusted."))
                .flat_map(|(name, _)| self.xattr_name(name).into_iter().chain([0]))
                .collect()
        });
        reply_xattr(reply, room, names);
    }

    /// An overlay asks for a file's flags before it copies it up, and takes only some refusals.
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
        reply_statfs(reply, None);
    }
}

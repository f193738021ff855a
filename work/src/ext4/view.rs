//! Paths that lead into disks, and guest files in the shape of stored ones.

use std::sync::Arc;

use bstr::BStr;
use bytes::Bytes;
use parking_lot::Mutex;
use sbx_store::content::{Source, dir, path};
use sbx_store::objects::codec::Encode;
use sbx_store::objects::{
    Blob, Body, ChunkId, Content, Data, DirId, Entry, Image, Kind, NodeId, ObjectId, Tree,
};
use sbx_store::storage::Objects;
use sbx_store::{Error, Result, Store, Task};

use super::device::Device;
use super::error::{check_limit, ensure};
use super::filesystem::Filesystem;
use super::handle::Handle;
use super::inode::{FileType, Inode, ROOT};

/// A guest file is shown as chunks of `2^CHUNK_ORDER` bytes, under nodes of `2^FANOUT_ORDER`.
const CHUNK_ORDER: u8 = 17;
const FANOUT_ORDER: u8 = 6;
const MAX_LINK_BYTES: u64 = 4096;
const MAX_LISTING_BYTES: usize = 128 << 20;

/// The store's objects, and beside them the directories and files in the disks that were entered.
///
/// An entry from inside a disk is read like any other, but only through the view that gave it.
pub struct View<'a> {
    pub(super) objects: &'a dyn Objects,
    pub(crate) task: &'a Task,
    disks: Mutex<Vec<Disk<'a>>>,
    kept: Mutex<Vec<Bytes>>,
}

/// A filesystem that a view has opened.
#[derive(Clone)]
pub(super) struct Disk<'a> {
    index: u32,
    pub filesystem: Arc<Filesystem<'a>>,
}

/// Keep the commits held while it is in use.
pub fn view<'a>(store: &'a Store, task: &'a Task) -> View<'a> {
    View::new(store.objects().as_ref(), task)
}

pub(super) fn image_of(entry: &Entry) -> Option<Image> {
    if let Content::Image(image) = entry.content()? { Some(image) } else { None }
}

impl<'a> View<'a> {
    pub(crate) fn new(objects: &'a dyn Objects, task: &'a Task) -> Self {
        Self { objects, task, disks: Mutex::default(), kept: Mutex::default() }
    }

    /// The entry at a normalised path, following no symlink.
    pub(crate) fn lookup(&self, tree: &Tree, path: &[u8]) -> Result<Option<Entry>> {
        let Some((at, image)) = self.image_on(tree, path)?.filter(|(at, _)| at.len() < path.len())
        else {
            return dir::lookup(self.objects, tree, path);
        };
        let disk = self.open(at, image)?;
        let found = disk.resolve(&path[at.len()..])?;
        found.map_or(Ok(None), |(inode, parent)| disk.entry(path::split(path).1, &inode, parent))
    }

    /// Whether a path as a user typed it leads into a disk. With a closing slash, a disk's own
    /// path stands for the root directory in it.
    pub fn is_inside_disk(&self, tree: &Tree, typed: &[u8]) -> Result<bool> {
        let path = path::normalize(typed)?;
        let names_dir = typed.ends_with(b"/") || typed.ends_with(b"/.");
        Ok(self.image_on(tree, &path)?.is_some_and(|(at, _)| names_dir || at.len() < path.len()))
    }

    /// The root directory in the image at `path`, if an image is there.
    pub(crate) fn enter(&self, path: &[u8], entry: &Entry) -> Result<Option<Entry>> {
        let Some(image) = image_of(entry) else { return Ok(None) };
        let disk = self.open(path, image)?;
        disk.entry(&entry.name, &disk.root()?, ROOT)
    }

    /// The image that a normalised path names or passes through, with its own path.
    pub(crate) fn image_on<'p>(
        &self,
        tree: &Tree,
        path: &'p [u8],
    ) -> Result<Option<(&'p [u8], Image)>> {
        let (mut dir, mut end) = (tree.root, 0);
        for name in path::names(path) {
            end += name.len() + 1;
            let Some(entry) = dir::find(self.objects, dir, name)? else { break };
            match entry.dir() {
                Some(inner) => dir = inner,
                None => return Ok(image_of(&entry).map(|image| (&path[..end - 1], image))),
            }
        }
        Ok(None)
    }

    /// `at` is the image's path, for warnings.
    pub(super) fn open(&self, at: &[u8], image: Image) -> Result<Disk<'a>> {
        let mut disks = self.disks.lock();
        if let Some(disk) = disks.iter().find(|disk| disk.filesystem.device.image == image) {
            return Ok(disk.clone());
        }
        let filesystem = Filesystem::open(Device::new(self.objects, self.task, image))?;
        let at = BStr::new(at);
        if filesystem.superblock.was_mounted() {
            self.task.warn(format!(
                "{at} was mounted when it was committed: \
                 writes still in the guest's page cache are not on the disk yet"
            ));
        }
        let disk = Disk { index: disks.len() as u32, filesystem: Arc::new(filesystem) };
        disks.push(disk.clone());
        Ok(disk)
    }

    pub(super) fn disk(&self, index: u32, id: ObjectId) -> Result<Disk<'a>> {
        self.disks.lock().get(index as usize).cloned().ok_or(Error::MissingObject(id))
    }

    /// Makes `bytes` readable as an object.
    pub(super) fn keep(&self, bytes: Vec<u8>) -> ObjectId {
        let mut kept = self.kept.lock();
        kept.push(bytes.into());
        Handle::Kept(kept.len() as u32 - 1).id()
    }
}

impl Objects for View<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        match Handle::of(id) {
            None => self.objects.get(id, kind),
            Some(Handle::Kept(index)) => {
                self.kept.lock().get(index as usize).cloned().ok_or(Error::MissingObject(id))
            }
            Some(Handle::Dir { disk, inode, parent }) => {
                self.disk(disk, id)?.listing(inode, parent).map(Bytes::from)
            }
            Some(Handle::Span { disk, inode, offset, order }) => {
                self.disk(disk, id)?.span_object(inode, offset, order).map(Bytes::from)
            }
        }
    }
}

/// A directory object of one part, from its encoded entries.
pub(super) fn dir_object(count: usize, entries: &[u8]) -> Vec<u8> {
    let mut object = vec![0];
    object.put_number(count as u64);
    object.extend_from_slice(entries);
    object
}

impl Disk<'_> {
    fn root(&self) -> Result<Inode> {
        let root = self.filesystem.inode(ROOT)?;
        ensure(root.is_dir(), "its root is not a directory").map(|()| root)
    }

    /// The inode at a path from the guest's root, and the directory that it was found in.
    pub fn resolve(&self, path: &[u8]) -> Result<Option<(Inode, u32)>> {
        path::check_depth(path::names(path).count())?;
        let (mut inode, mut parent) = (self.root()?, ROOT);
        for name in path::names(path) {
            if !inode.is_dir() {
                return Ok(None);
            }
            let directory = self.filesystem.child_directory(inode.number, parent)?;
            let Some(name) = directory.find(name) else { return Ok(None) };
            (parent, inode) = (inode.number, self.filesystem.named_inode(name)?);
        }
        Ok(Some((inode, parent)))
    }

    /// `None` for a socket, which no tree holds.
    pub fn entry(&self, name: &[u8], inode: &Inode, parent: u32) -> Result<Option<Entry>> {
        let body = match inode.file_type() {
            None | Some(FileType::Socket) => return Ok(None),
            Some(FileType::File) => Body::File(Content::Blob(self.span(inode, 0, inode.size()))),
            Some(FileType::Dir) => {
                Body::Dir(DirId(Handle::Dir { disk: self.index, inode: inode.number, parent }.id()))
            }
            Some(FileType::Symlink) => {
                let target = self.filesystem.short_content(inode, MAX_LINK_BYTES)?;
                ensure(!target.is_empty() && !target.contains(&0), "a symlink is malformed")?;
                Body::Symlink(target.into())
            }
            Some(FileType::Fifo) => Body::Fifo,
            Some(FileType::CharDevice) => Body::CharDevice(inode.device()),
            Some(FileType::BlockDevice) => Body::BlockDevice(inode.device()),
        };
        let mut meta = inode.meta();
        meta.xattrs = self.filesystem.xattrs(inode)?;
        meta.sort_xattrs();
        Ok(Some(Entry { name: name.into(), meta, body }))
    }

    fn listing(&self, number: u32, parent: u32) -> Result<Vec<u8>> {
        let (mut count, mut entries) = (0, Vec::new());
        for name in self.filesystem.child_directory(number, parent)?.names {
            let inode = self.filesystem.named_inode(&name)?;
            if let Some(entry) = self.entry(&name.name, &inode, number)? {
                entry.encode(&mut entries);
                count += 1;
            }
            check_limit(entries.len(), MAX_LISTING_BYTES, "bytes in one directory's entries")?;
        }
        Ok(dir_object(count, &entries))
    }

    fn span(&self, inode: &Inode, offset: u64, len: u64) -> Blob {
        let mut order = CHUNK_ORDER;
        while len > 1 << order {
            order += FANOUT_ORDER;
        }
        let id = Handle::Span { disk: self.index, inode: inode.number, offset, order }.id();
        let data = match order {
            _ if len == 0 => Data::Zeros,
            CHUNK_ORDER => Data::Chunk(ChunkId(id)),
            _ => Data::Node(NodeId(id)),
        };
        Blob { len, data }
    }

    /// A chunk's bytes, or a node's spans.
    fn span_object(&self, number: u32, offset: u64, order: u8) -> Result<Vec<u8>> {
        let inode = self.filesystem.inode(number)?;
        let file = self.filesystem.file(&inode)?;
        let len = inode.size().saturating_sub(offset).min(1 << order);
        if order <= CHUNK_ORDER {
            let mut chunk = vec![0; len as usize];
            return file.read_at(&mut chunk, offset).map(|()| chunk);
        }
        let step = 1 << (order - FANOUT_ORDER);
        let mut node = Vec::new();
        node.put_number(len.div_ceil(step));
        for start in (offset..offset + len).step_by(step as usize) {
            let len = step.min(offset + len - start);
            match file.is_hole(start..start + len) {
                true => Blob { len, data: Data::Zeros }.encode(&mut node),
                false => self.span(&inode, start, len).encode(&mut node),
            }
        }
        Ok(node)
    }
}

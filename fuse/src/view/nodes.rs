//! The files that the kernel knows of, by inode number.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bstr::BString;
use fuser::{FileAttr, FileType, INodeNo};
use parking_lot::RwLock;
use sbx_holder::daemon::Lease;
use sbx_store::content::PAGE_BYTES;
use sbx_store::objects::{Blob, Body, Content, Data, Device, Kind, Meta, ObjectId, Timestamp};

use super::lowers::Commits;
use super::repo::RepoDir;
use super::stored::Stored;
use crate::kernel::blocks;

/// Leaves an overlay the high bits in which it tells its layers apart.
const INODE_BITS: u32 = 56;

/// Says which file this is, the same on every mount: a hash of the way to it.
pub(super) type Key = ObjectId;

pub(super) fn child_key(parent: Key, name: &[u8]) -> Key {
    Kind::Dir.id_of(&[&parent.0, name].concat())
}

/// The inode number of `key`, unless another file has taken it.
pub(super) fn natural_inode(key: Key) -> u64 {
    let bits = u64::from_le_bytes(std::array::from_fn(|at| key.0[at]));
    (bits >> (u64::BITS - INODE_BITS)).max(INodeNo::ROOT.0 + 1)
}

pub(super) struct Node {
    pub key: Key,
    pub item: Item,
}

pub(super) enum Item {
    Stored(Stored),
    /// One of the directories that lead to a repo's commits.
    Repo(RepoDir),
    /// The commits under lazy workspaces, by id.
    Lowers(Commits),
}

/// A name in a listing.
pub(super) struct Listed {
    pub name: BString,
    pub key: Key,
}

impl Node {
    pub fn of_commit(key: Key, commit: Arc<Lease>) -> Self {
        Self { key, item: Item::Stored(Stored::root(key, commit)) }
    }

    pub fn stored(&self) -> Option<&Stored> {
        if let Item::Stored(stored) = &self.item { Some(stored) } else { None }
    }

    pub fn kind(&self) -> FileType {
        self.stored().map_or(FileType::Directory, |stored| kind(&stored.body))
    }

    pub fn attributes(&self, inode: u64) -> FileAttr {
        let Some(Stored { meta, body, links, .. }) = self.stored() else {
            let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
            return FileAttr { uid: uid.as_raw(), gid: gid.as_raw(), ..bare_directory(inode) };
        };
        stored_attributes(inode, meta, body, *links)
    }
}

fn kind(body: &Body) -> FileType {
    match body {
        Body::Dir(_) => FileType::Directory,
        Body::File(_) => FileType::RegularFile,
        Body::Symlink(_) => FileType::Symlink,
        Body::Fifo => FileType::NamedPipe,
        Body::CharDevice(_) => FileType::CharDevice,
        Body::BlockDevice(_) => FileType::BlockDevice,
    }
}

pub(crate) fn stored_attributes(inode: u64, meta: &Meta, body: &Body, links: u32) -> FileAttr {
    let (size, blocks, rdev) = match body {
        Body::File(Content::Blob(Blob { len, data: Data::Zeros })) => (*len, 0, 0),
        Body::File(Content::Blob(Blob { len, data: Data::Chunk(_) })) => {
            (*len, blocks(*len, false), 0)
        }
        Body::File(content) => (content.size(), blocks(content.size(), true), 0),
        Body::Symlink(target) => (target.len() as u64, 0, 0),
        Body::CharDevice(device) | Body::BlockDevice(device) => (0, 0, device_number(*device)),
        Body::Dir(_) | Body::Fifo => (0, 0, 0),
    };
    let time = system_time(meta.mtime);
    FileAttr {
        size,
        blocks,
        atime: time,
        mtime: time,
        ctime: time,
        kind: kind(body),
        perm: meta.mode as u16,
        nlink: links,
        uid: meta.uid,
        gid: meta.gid,
        rdev,
        ..bare_directory(inode)
    }
}

/// Its link count of one tells `find` that subdirectories are not counted.
pub(crate) fn bare_directory(inode: u64) -> FileAttr {
    FileAttr {
        ino: INodeNo(inode),
        size: 0,
        blocks: 0,
        atime: SystemTime::UNIX_EPOCH,
        mtime: SystemTime::UNIX_EPOCH,
        ctime: SystemTime::UNIX_EPOCH,
        crtime: SystemTime::UNIX_EPOCH,
        kind: FileType::Directory,
        perm: 0o555,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: PAGE_BYTES as u32,
        flags: 0,
    }
}

/// The kernel's 32-bit form.
fn device_number(Device { major, minor }: Device) -> u32 {
    (minor & 0xff) | (major & 0xfff) << 8 | (minor & 0xf_ff00) << 12
}

pub(crate) fn system_time(time: Timestamp) -> SystemTime {
    let seconds = Duration::from_secs(time.seconds.unsigned_abs());
    let whole = match time.seconds < 0 {
        true => SystemTime::UNIX_EPOCH.checked_sub(seconds),
        false => SystemTime::UNIX_EPOCH.checked_add(seconds),
    };
    let exact = whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.nanos.into())));
    exact.unwrap_or(SystemTime::UNIX_EPOCH)
}

struct Known {
    node: Arc<Node>,
    parent: u64,
    lookups: u64,
}

/// A node stays until the kernel forgets it, so this is no larger than the kernel's own cache.
pub(super) struct Nodes(RwLock<HashMap<u64, Known>>);

impl Nodes {
    pub fn new(root: Node) -> Self {
        let root = Known { node: Arc::new(root), parent: INodeNo::ROOT.0, lookups: 1 };
        Self(RwLock::new(HashMap::from([(INodeNo::ROOT.0, root)])))
    }

    pub fn get(&self, inode: INodeNo) -> Option<Arc<Node>> {
        self.0.read().get(&inode.0).map(|known| Arc::clone(&known.node))
    }

    pub fn parent(&self, inode: INodeNo) -> u64 {
        self.0.read().get(&inode.0).map_or(INodeNo::ROOT.0, |known| known.parent)
    }

    /// Counts one look-up of `node`.
    pub fn remember(&self, parent: INodeNo, node: Node) -> FileAttr {
        let mut all = self.0.write();
        let mut inode = natural_inode(node.key);
        while all.get(&inode).is_some_and(|other| other.node.key != node.key) {
            inode += 1;
        }
        let new = || Known { node: Arc::new(node), parent: parent.0, lookups: 0 };
        let known = all.entry(inode).or_insert_with(new);
        known.lookups += 1;
        known.node.attributes(inode)
    }

    pub fn forget(&self, inode: INodeNo, lookups: u64) {
        let mut all = self.0.write();
        let Some(known) = all.get_mut(&inode.0).filter(|_| inode != INodeNo::ROOT) else {
            return;
        };
        known.lookups = known.lookups.saturating_sub(lookups);
        if known.lookups == 0 {
            all.remove(&inode.0);
        }
    }
}

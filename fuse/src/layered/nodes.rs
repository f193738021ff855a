//! The files that the kernel knows of, and the directories that lead to them.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::sync::Arc;

use bstr::BString;
use fuser::INodeNo;
use rustix::io::Errno;
use sbx_store::objects::Kind;

use super::base::Stored;
use super::object::Object;

pub(super) const ROOT: u64 = INodeNo::ROOT.0;
/// The first offsets of a listing are `.` and `..`.
pub(super) const DOTS: u64 = 2;

/// A directory's inode number, and a name in it.
pub(super) type Name = (u64, BString);

/// An inode number or a place in a listing, which no other change moves.
pub(super) fn hash(bytes: &[u8]) -> u64 {
    let id = Kind::Dir.id_of(bytes);
    (u64::from_le_bytes(std::array::from_fn(|at| id.0[at])) >> 1).max(DOTS + 1)
}

/// What the names of a hard link have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Identity {
    /// The first path of its group.
    Stored(BString),
    /// A device and an inode.
    Upper(u64, u64),
}

#[derive(Default)]
pub(super) struct Node {
    /// All that it has while it is only in the commit, and otherwise those that are known.
    pub names: Vec<Name>,
    /// What it is until it is in the upper. A directory keeps this, to show its entries.
    pub lower: Option<Arc<Stored>>,
    pub is_in_upper: bool,
    pub is_dir: bool,
    /// The way to it, once no name is known.
    pub nameless: Option<Object>,
    /// Open for writing if it has writers.
    pub file: Option<Arc<File>>,
    pub writers: u32,
    /// It was copied up, so its names are new without its users knowing.
    pub has_unsynced_names: bool,
    /// By offset, while it is being listed. Some of these may be whited out.
    pub listing: Option<BTreeMap<u64, BString>>,
    identity: Option<Identity>,
    /// The kernel's look-ups, and the known names in it.
    holds: u64,
}

impl Node {
    pub fn new(lower: Option<Arc<Stored>>, is_in_upper: bool, is_dir: bool) -> Self {
        Self { lower, is_in_upper, is_dir, holds: 1, ..Self::default() }
    }
}

pub(super) struct Nodes {
    all: HashMap<u64, Node>,
    named: HashMap<Name, u64>,
    identified: HashMap<Identity, u64>,
}

impl Nodes {
    pub fn new(root: Node) -> Self {
        Self { all: [(ROOT, root)].into(), named: HashMap::new(), identified: HashMap::new() }
    }

    pub fn get(&self, id: u64) -> io::Result<&Node> {
        self.all.get(&id).ok_or(Errno::STALE.into())
    }

    pub fn get_mut(&mut self, id: u64) -> io::Result<&mut Node> {
        self.all.get_mut(&id).ok_or(Errno::STALE.into())
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.all.iter().map(|(id, node)| (*id, node))
    }

    pub fn named(&self, name: &Name) -> Option<u64> {
        self.named.get(name).copied()
    }

    pub fn identified(&self, identity: &Identity) -> Option<u64> {
        self.identified.get(identity).copied()
    }

    /// One of its names, that of its directory, and so on up to the root.
    pub fn ancestry(&self, id: u64) -> impl Iterator<Item = &Name> {
        let name_of = |id| self.all.get(&id)?.names.first();
        std::iter::successors(name_of(id), move |(parent, _)| name_of(*parent))
    }

    /// The names that lead to it from the root.
    pub fn path(&self, id: u64) -> Vec<&[u8]> {
        let mut names = Vec::from_iter(self.ancestry(id).map(|(_, name)| name.as_slice()));
        names.reverse();
        names
    }

    /// It gets the first free number from `id` on, and is held once.
    pub fn insert(&mut self, mut id: u64, node: Node) -> u64 {
        while self.all.contains_key(&id) {
            id += 1;
        }
        self.all.insert(id, node);
        id
    }

    pub fn identify(&mut self, id: u64, identity: Identity) -> io::Result<()> {
        let old = self.get_mut(id)?.identity.replace(identity.clone());
        old.inspect(|old| _ = self.identified.remove(old));
        self.identified.insert(identity, id);
        Ok(())
    }

    pub fn add_name(&mut self, id: u64, name: Name) -> io::Result<()> {
        let parent = self.get_mut(name.0)?;
        parent.holds += 1;
        if let Some(listing) = &mut parent.listing {
            listing.insert(hash(&name.1), name.1.clone());
        }
        let node = self.get_mut(id)?;
        node.names.push(name.clone());
        node.nameless = None;
        self.named.insert(name, id);
        Ok(())
    }

    /// `object` is the way to it, should this be the last.
    pub fn remove_name(&mut self, name: &Name, object: Option<Object>) -> io::Result<()> {
        let id = self.named.remove(name).ok_or(Errno::NOENT)?;
        let node = self.get_mut(id)?;
        node.names.retain(|other| other != name);
        node.nameless = object.filter(|_| node.names.is_empty());
        if let Some(listing) = &mut self.get_mut(name.0)?.listing {
            listing.remove(&hash(&name.1));
        }
        self.release(name.0, 1);
        Ok(())
    }

    pub fn hold(&mut self, id: u64) -> io::Result<u64> {
        self.get_mut(id)?.holds += 1;
        Ok(id)
    }

    pub fn release(&mut self, id: u64, holds: u64) {
        let mut released = vec![(id, holds)];
        while let Some((id, holds)) = released.pop() {
            let Some(node) = self.all.get_mut(&id).filter(|_| id != ROOT) else { continue };
            node.holds = node.holds.saturating_sub(holds);
            if node.holds == 0
                && let Some(gone) = self.all.remove(&id)
            {
                gone.identity.inspect(|identity| _ = self.identified.remove(identity));
                for name in gone.names {
                    self.named.remove(&name);
                    released.push((name.0, 1));
                }
            }
        }
    }
}

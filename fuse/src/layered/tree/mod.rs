//! The merged tree: finding, listing and reading what is in it.

mod changes;

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use bstr::BString;
use fuser::{FileAttr, FileType};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use sbx_store::content::path;
use sbx_store::objects::{Meta, Timestamp};

pub(super) use self::changes::Wanted;
use super::base::{Base, Stored};
use super::nodes::{DOTS, Identity, Name, Node, Nodes, ROOT, hash};
use super::object::Object;
use super::upper::{self, Origin, Upper};
use crate::view::{bare_directory, stored_attributes, system_time};

pub(super) struct Tree {
    base: Arc<Base>,
    upper: Arc<Upper>,
    pub nodes: Nodes,
    /// Everything shows as this process's own, and what is new is stored as root's.
    has_one_user: bool,
    pub is_read_only: bool,
}

/// The two sides of a directory.
struct Dir {
    id: u64,
    upper: Option<Object>,
    lower: Option<Arc<Stored>>,
}

struct Found {
    upper: Option<Metadata>,
    lower: Option<Arc<Stored>>,
}

/// Where a file is now.
pub(super) enum Side<T> {
    Upper(T),
    Stored(Arc<Stored>),
}

impl Tree {
    pub fn new(base: Arc<Base>, upper: Arc<Upper>, has_one_user: bool) -> Self {
        let nodes = Nodes::new(Node::new(Some(base.root()), true, true));
        Self { base, upper, nodes, has_one_user, is_read_only: false }
    }

    pub fn in_upper(&self, id: u64) -> io::Result<Option<Object>> {
        match self.nodes.get(id)? {
            Node { is_in_upper: false, .. } => Ok(None),
            Node { nameless: Some(object), .. } => object.try_clone().map(Some),
            _ => self.upper.at(&self.nodes.path(id)).map(Some),
        }
    }

    pub fn side(&self, id: u64) -> io::Result<Side<Object>> {
        let stored = self.nodes.get(id)?.lower.clone().map(Side::Stored);
        self.in_upper(id)?.map(Side::Upper).or(stored).ok_or(Errno::STALE.into())
    }

    fn dir(&self, id: u64) -> io::Result<Dir> {
        Ok(Dir { id, upper: self.in_upper(id)?, lower: self.nodes.get(id)?.lower.clone() })
    }

    /// What would show at `name` if the upper had nothing there.
    fn below(&self, dir: &Dir, name: &[u8]) -> io::Result<Option<Arc<Stored>>> {
        let Some(lower) = &dir.lower else { return Ok(None) };
        Ok(match (self.base.child(lower, name)?, &dir.upper) {
            (Some(_), Some(upper)) if upper::is_shielded(upper, name)? => None,
            (found, _) => found,
        })
    }

    fn find(&self, dir: &Dir, name: &[u8]) -> io::Result<Option<Found>> {
        let upper = dir.upper.as_ref().filter(|_| !upper::is_reserved(name));
        let Some(object) = upper.map_or(Ok(None), |upper| upper.child(name))? else {
            return Ok(self.below(dir, name)?.map(|it| Found { upper: None, lower: Some(it) }));
        };
        let status = object.status()?;
        if upper::is_whiteout(&status) {
            return Ok(None);
        }
        let lower =
            match status.real.is_dir().then(|| upper::origin(&object, &status)).transpose()? {
                None | Some(Origin::None) => None,
                Some(Origin::SameName) => self.below(dir, name)?,
                Some(Origin::Path(path)) => self.base.at(path)?,
            };
        let lower = lower.filter(|lower| lower.entry.dir().is_some());
        Ok(Some(Found { upper: Some(status.real), lower }))
    }

    /// What it finds is held once more.
    pub fn look_up(&mut self, parent: u64, name: &[u8]) -> io::Result<Option<u64>> {
        self.look_up_in(&self.dir(parent)?, name)
    }

    fn look_up_in(&mut self, dir: &Dir, name: &[u8]) -> io::Result<Option<u64>> {
        let name: Name = (dir.id, name.into());
        if let Some(id) = self.nodes.named(&name) {
            return self.nodes.hold(id).map(Some);
        }
        self.find(dir, &name.1)?.map(|found| self.remember(name, found)).transpose()
    }

    fn remember(&mut self, name: Name, Found { upper, lower }: Found) -> io::Result<u64> {
        let stored_path = lower.as_ref().map(|lower| &lower.path);
        let group = match stored_path.filter(|_| upper.is_none()) {
            Some(path) => self.base.links()?.get(path).cloned(),
            None => None,
        };
        let is_dir = upper.as_ref().is_some_and(Metadata::is_dir)
            || lower.as_ref().is_some_and(|lower| lower.entry.dir().is_some());
        let identity = match &upper {
            Some(real) => (!is_dir).then(|| Identity::Upper(real.dev(), real.ino())),
            None => group.as_ref().map(|group| Identity::Stored(group[0].clone())),
        };
        if let Some(id) = identity.as_ref().and_then(|identity| self.nodes.identified(identity)) {
            self.nodes.add_name(id, name)?;
            return self.nodes.hold(id);
        }
        let number = match group.as_ref().map(|group| &group[0]).or(stored_path) {
            Some(path) => hash(path),
            None => hash(&upper.as_ref().map_or(0, Metadata::ino).to_le_bytes()),
        };
        let id = self.nodes.insert(number, Node::new(lower, upper.is_some(), is_dir));
        identity.into_iter().try_for_each(|identity| self.nodes.identify(id, identity))?;
        self.nodes.add_name(id, name)?;
        // Its other names are where the commit has them, or gone: see `make_movable`.
        let mut others = group.iter().flat_map(|group| group.iter());
        let visited = others.try_for_each(|path| self.visit(path, |_, _| Ok(())));
        visited.inspect_err(|_| self.nodes.release(id, 1)).map(|()| id)
    }

    /// Runs `action` on what is at `path`, if anything is.
    fn visit(
        &mut self,
        path: &[u8],
        action: impl FnOnce(&mut Self, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut id = ROOT;
        for name in path::names(path) {
            let child = if self.nodes.get(id)?.is_dir { self.look_up(id, name) } else { Ok(None) };
            self.nodes.release(id, 1);
            let Some(child) = child? else { return Ok(()) };
            id = child;
        }
        let done = action(self, id);
        self.nodes.release(id, 1);
        done
    }

    pub fn meta(&self, id: u64) -> io::Result<Meta> {
        match self.side(id)? {
            Side::Upper(object) => Ok(object.status()?.shown()),
            Side::Stored(stored) => Ok(stored.entry.meta.clone()),
        }
    }

    pub fn attributes(&self, id: u64) -> io::Result<FileAttr> {
        let node = self.nodes.get(id)?;
        let names = if id == ROOT { 1 } else { node.names.len() as u32 };
        let mut shown = match self.side(id)? {
            Side::Stored(it) => stored_attributes(id, &it.entry.meta, &it.entry.body, names),
            Side::Upper(object) => {
                let status = object.status()?;
                let (meta, real) = (status.shown(), status.real);
                let time = |seconds, nanos| system_time(Timestamp { seconds, nanos: nanos as u32 });
                FileAttr {
                    size: real.len(),
                    blocks: real.blocks(),
                    atime: time(real.atime(), real.atime_nsec()),
                    mtime: time(real.mtime(), real.mtime_nsec()),
                    ctime: time(real.ctime(), real.ctime_nsec()),
                    kind: FileType::from_std(real.file_type()).ok_or(Errno::IO)?,
                    perm: meta.mode as u16,
                    nlink: if node.is_dir { names } else { real.nlink() as u32 },
                    uid: meta.uid,
                    gid: meta.gid,
                    rdev: real.rdev() as u32,
                    ..bare_directory(id)
                }
            }
        };
        if self.has_one_user {
            (shown.uid, shown.gid) = (geteuid().as_raw(), getegid().as_raw());
        }
        Ok(shown)
    }

    /// Those that are whited out too, by their offsets.
    fn all_names(&self, dir: &Dir) -> io::Result<BTreeMap<u64, BString>> {
        let mut names = dir.upper.as_ref().map_or(Ok(Vec::new()), Object::names)?;
        if let Some(lower) = &dir.lower {
            names.extend(self.base.entries(lower)?.iter().map(|entry| entry.name.clone()));
        }
        Ok(names.into_iter().map(|name| (hash(&name), name)).collect())
    }

    /// Offers the entries after `offset` to `is_full`. Those that it takes are held once more.
    pub fn list(
        &mut self,
        id: u64,
        offset: u64,
        mut is_full: impl FnMut(u64, &[u8], &FileAttr) -> bool,
    ) -> io::Result<()> {
        let parent = self.nodes.ancestry(id).next().map_or(ROOT, |(parent, _)| *parent);
        let mut dots = [(1, &b"."[..], id), (DOTS, b"..", parent)].into_iter();
        if dots.any(|(at, name, id)| at > offset && is_full(at, name, &bare_directory(id))) {
            return Ok(());
        }
        let dir = self.dir(id)?;
        let listing =
            self.nodes.get_mut(id)?.listing.take().map_or_else(|| self.all_names(&dir), Ok)?;
        let mut is_at_end = offset >= DOTS;
        for (at, name) in listing.range(offset.saturating_add(1)..) {
            let Some(child) = self.look_up_in(&dir, name)? else { continue };
            is_at_end = false;
            let is_left_out = self.attributes(child).map(|shown| is_full(*at, name, &shown));
            if !matches!(is_left_out, Ok(false)) {
                self.nodes.release(child, 1);
                is_left_out?;
                break;
            }
        }
        self.nodes.get_mut(id)?.listing = (!is_at_end).then_some(listing);
        Ok(())
    }

    /// For a file that is open.
    pub fn data(&mut self, id: u64) -> io::Result<Side<Arc<File>>> {
        if let Some(file) = &self.nodes.get(id)?.file {
            return Ok(Side::Upper(Arc::clone(file)));
        }
        Ok(match self.side(id)? {
            Side::Stored(stored) => Side::Stored(stored),
            Side::Upper(object) => {
                let file = Arc::new(object.file(false)?);
                Side::Upper(Arc::clone(self.nodes.get_mut(id)?.file.insert(file)))
            }
        })
    }

    pub fn close(&mut self, id: u64, was_writer: bool) {
        if let Ok(node) = self.nodes.get_mut(id) {
            node.writers = node.writers.saturating_sub(was_writer.into());
            node.file.take_if(|_| node.writers == 0);
        }
    }

    /// The path of each file that is open for writing, if it has one.
    pub fn being_written(&self) -> impl Iterator<Item = Option<PathBuf>> {
        let path = |id| self.nodes.path(id).into_iter().map(path::as_host).collect();
        let written = self.nodes.iter().filter(|(_, node)| node.writers > 0);
        written.map(move |(id, node)| node.names.first().map(|_| path(id)))
    }

    /// What `fsync` has to sync: itself, and after a copy the directories on the way to it.
    pub fn files_to_sync(&mut self, id: u64) -> io::Result<Vec<File>> {
        let mut ids = vec![id];
        let node = self.nodes.get(id)?;
        for (parent, _) in node.names.iter().filter(|_| node.has_unsynced_names) {
            ids.push(*parent);
            ids.extend(self.nodes.ancestry(*parent).map(|(above, _)| *above));
        }
        ids[1..].sort_unstable();
        ids.dedup();
        let objects = ids.into_iter().filter_map(|id| self.in_upper(id).transpose());
        let files = objects.map(|object| object?.file(false)).collect::<io::Result<_>>()?;
        self.nodes.get_mut(id)?.has_unsynced_names = false;
        Ok(files)
    }
}

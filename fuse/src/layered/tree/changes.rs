//! Changing the merged tree. The kernel has checked permissions and types, and has looked up every
//! name that a change is about.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bstr::BString;
use rustix::fs::{self, AtFlags, RenameFlags};
use rustix::io::Errno;

use super::{Found, Tree};
use crate::layered::base::Stored;
use crate::layered::nodes::{Identity, Name};
use crate::layered::object::{ACCESS_ACL, DEFAULT_ACL, Object};
use crate::layered::upper::{self, Draft, New, Spot};

const SET_GID: u32 = 0o2000;

/// What a program asks of a new file.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub owner: (u32, u32),
    pub mode: u32,
    pub umask: u32,
}

/// Runs `change`, of which the directory's users must see nothing.
fn unnoticed(dir: &Object, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let before = dir.real()?;
    change()?;
    let _ = dir.set_mtime(before.mtime(), before.mtime_nsec());
    Ok(())
}

impl Tree {
    pub fn check_writable(&self) -> io::Result<()> {
        if self.is_read_only { Err(Errno::ROFS.into()) } else { Ok(()) }
    }

    /// The id that is stored for one that a program gives.
    pub fn stored_id(&self, id: u32) -> u32 {
        if self.has_one_user { 0 } else { id }
    }

    /// What it is in the commit, unless it is in the upper.
    pub fn uncopied(&self, id: u64) -> io::Result<Option<Arc<Stored>>> {
        let node = self.nodes.get(id)?;
        Ok(node.lower.clone().filter(|_| !node.is_in_upper))
    }

    /// Brings it into the upper, with the directories that lead to it.
    pub fn copy_up(&mut self, id: u64) -> io::Result<Object> {
        self.check_writable()?;
        let is_below = |id: &u64| self.nodes.get(*id).is_ok_and(|node| !node.is_in_upper);
        let way = [id].into_iter().chain(self.nodes.ancestry(id).map(|(parent, _)| *parent));
        for id in Vec::from_iter(way.take_while(is_below)).into_iter().rev() {
            if let Some(stored) = self.uncopied(id)? {
                self.install(id, &self.upper.copy(&self.base, &stored, u64::MAX)?)?;
            }
        }
        self.in_upper(id)?.ok_or(Errno::STALE.into())
    }

    /// Gives `copy` all the names of `id`, unless another copy came first.
    pub fn install(&mut self, id: u64, copy: &Draft) -> io::Result<()> {
        if self.nodes.get(id)?.is_in_upper {
            return Ok(());
        }
        let (names, object) = (self.nodes.get(id)?.names.clone(), copy.object()?);
        for (at, (parent, name)) in names.iter().enumerate() {
            let placed = self.dir_for(*parent, name).and_then(|dir| {
                let is_last = at + 1 == names.len();
                let link = (!is_last).then(|| self.upper.draft(New::Link(&object))).transpose()?;
                unnoticed(&dir, || link.as_ref().unwrap_or(copy).move_to(&dir, name))
            });
            if placed.is_err() {
                for (parent, name) in &names[..at] {
                    let dir = self.copy_up(*parent)?;
                    unnoticed(&dir, || Ok(fs::unlinkat(&dir, &name[..], AtFlags::empty())?))?;
                }
                return placed;
            }
        }
        let (real, node) = (object.real()?, self.nodes.get_mut(id)?);
        (node.is_in_upper, node.has_unsynced_names) = (true, true);
        node.nameless = names.is_empty().then_some(object);
        if node.is_dir {
            return Ok(());
        }
        node.lower = None;
        self.nodes.identify(id, Identity::Upper(real.dev(), real.ino()))
    }

    /// The upper's directory in which `name` is to change.
    fn dir_for(&mut self, parent: u64, name: &[u8]) -> io::Result<Object> {
        if upper::is_reserved(name) { Err(Errno::INVAL.into()) } else { self.copy_up(parent) }
    }

    fn spot<'a>(&self, dir: &'a Object, (parent, name): &'a Name) -> io::Result<Spot<'a>> {
        Ok(Spot { dir, name, covers: self.below(&self.dir(*parent)?, name)?.is_some() })
    }

    /// What it makes is held once.
    pub fn create(&mut self, name: Name, new: New, wanted: Wanted) -> io::Result<u64> {
        let dir = self.dir_for(name.0, &name.1)?;
        let (parent, is_dir) = (dir.status()?.shown(), matches!(new, New::Dir));
        let draft = self.upper.draft(new)?;
        let (object, spot) = (draft.object()?, self.spot(&dir, &name)?);
        let mut owner = (self.stored_id(wanted.owner.0), self.stored_id(wanted.owner.1));
        let mut mode = wanted.mode & 0o7777;
        if parent.mode & SET_GID != 0 {
            owner.1 = parent.gid;
            mode |= if is_dir { SET_GID } else { 0 };
        }
        match parent.xattr(DEFAULT_ACL).filter(|_| !matches!(new, New::Symlink(_))) {
            Some(acl) => {
                if is_dir {
                    object.set_xattr(DEFAULT_ACL, Some(acl))?;
                }
                object.set_xattr(ACCESS_ACL, Some(acl))?;
                mode &= 0o7000 | object.status()?.shown().mode;
            }
            None => mode &= !wanted.umask,
        }
        object.dress(owner, mode)?;
        if is_dir && spot.covers {
            upper::fix_origin(&object, None)?;
        }
        self.upper.replace(spot, is_dir, || draft.move_to(&dir, &name.1))?;
        self.remember(name, Found { upper: Some(object.real()?), lower: None })
    }

    /// It is held once more.
    pub fn link(&mut self, id: u64, name: Name) -> io::Result<u64> {
        let (object, dir) = (self.copy_up(id)?, self.dir_for(name.0, &name.1)?);
        self.upper.draft(New::Link(&object))?.move_to(&dir, &name.1)?;
        self.nodes.add_name(id, name)?;
        self.nodes.hold(id)
    }

    fn check_replaceable(&self, id: u64) -> io::Result<()> {
        if self.nodes.get(id)?.is_dir {
            let dir = self.dir(id)?;
            for name in self.all_names(&dir)?.values() {
                self.find(&dir, name)?.map_or(Ok(()), |_| Err(Errno::NOTEMPTY))?;
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, name: &Name) -> io::Result<()> {
        let id = self.nodes.named(name).ok_or(Errno::NOENT)?;
        self.check_replaceable(id)?;
        let (dir, object) = (self.dir_for(name.0, &name.1)?, self.in_upper(id)?);
        let is_dir_here = object.is_some() && self.nodes.get(id)?.is_dir;
        self.upper.remove(self.spot(&dir, name)?, is_dir_here)?;
        self.nodes.remove_name(name, object)
    }

    /// Returns whether it is a directory.
    fn make_movable(&mut self, id: u64) -> io::Result<bool> {
        let (object, node) = (self.copy_up(id)?, self.nodes.get(id)?);
        if !node.is_dir {
            return Ok(false);
        }
        let (lower, base) = (node.lower.clone(), Arc::clone(&self.base));
        if let Some(lower) = &lower {
            // Nothing leads from a path of the commit to where that has gone. So the hard links in
            // here are copied now, while all their names can still be found.
            let inside = |end: &[u8]| BString::from([&lower.path[..], end].concat());
            for (path, _) in base.links()?.range(inside(b"/")..inside(b"0")) {
                self.visit(path, |tree, id| match tree.nodes.get(id)?.names.len() {
                    0 | 1 => Ok(()),
                    _ => tree.copy_up(id).map(drop),
                })?;
            }
        }
        upper::fix_origin(&object, lower.as_deref()).map(|()| true)
    }

    pub fn rename(&mut self, from: Name, to: Name) -> io::Result<()> {
        let (id, old) = (self.nodes.named(&from).ok_or(Errno::NOENT)?, self.nodes.named(&to));
        old.into_iter().try_for_each(|old| self.check_replaceable(old))?;
        let (source, target) = (self.dir_for(from.0, &from.1)?, self.dir_for(to.0, &to.1)?);
        let is_dir = self.make_movable(id)?;
        let replaced = old.map(|old| self.in_upper(old)).transpose()?;
        let (left, taken) = (self.spot(&source, &from)?, self.spot(&target, &to)?);
        let rename = || Ok(fs::renameat(&source, left.name, &target, taken.name)?);
        self.upper.shielding(left, || self.upper.replace(taken, is_dir, rename))?;
        replaced.into_iter().try_for_each(|object| self.nodes.remove_name(&to, object))?;
        self.nodes.add_name(id, to)?;
        self.nodes.remove_name(&from, None)
    }

    pub fn exchange(&mut self, one: Name, other: Name) -> io::Result<()> {
        let ids = [self.nodes.named(&one), self.nodes.named(&other)];
        let [Some(first), Some(second)] = ids else { return Err(Errno::NOENT.into()) };
        let (source, target) = (self.dir_for(one.0, &one.1)?, self.dir_for(other.0, &other.1)?);
        self.make_movable(first)?;
        self.make_movable(second)?;
        fs::renameat_with(&source, &one.1[..], &target, &other.1[..], RenameFlags::EXCHANGE)?;
        self.nodes.remove_name(&one, None)?;
        self.nodes.remove_name(&other, None)?;
        self.nodes.add_name(first, other)?;
        self.nodes.add_name(second, one)
    }

    /// Counts a writer, until [`close`](Self::close).
    pub fn open_to_write(&mut self, id: u64, truncates: bool) -> io::Result<()> {
        let file = self.copy_up(id)?.file(true)?;
        if truncates {
            file.set_len(0)?;
        }
        let node = self.nodes.get_mut(id)?;
        (node.file, node.writers) = (Some(Arc::new(file)), node.writers + 1);
        Ok(())
    }

    /// For a file that is open for writing.
    pub fn sink(&self, id: u64) -> io::Result<Arc<File>> {
        self.check_writable()?;
        self.nodes.get(id)?.file.clone().ok_or(Errno::BADF.into())
    }
}

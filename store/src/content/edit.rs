//! Building a tree path by path, from nothing or from another tree.

use std::collections::BTreeMap;

use bstr::BString;

use super::links::{self, Group};
use super::{dir, path};
use crate::objects::{Blob, Body, DirId, Entry, Meta, Tree};
use crate::storage::Writer;
use crate::{Result, parallel};

/// Only the directories on the way to an edit are loaded and written again.
pub struct TreeEditor<'a> {
    writer: &'a Writer<'a>,
    /// The loaded directories, flat so that no depth needs recursion. The root is first.
    open: Vec<OpenDir>,
    groups: Vec<Group>,
}

struct OpenDir {
    meta: Meta,
    was: Option<DirId>,
    children: BTreeMap<BString, Child>,
}

enum Child {
    Stored(Meta, Body),
    Open(usize),
}

/// For directories that are only implied by a path.
fn implied_meta() -> Meta {
    Meta { mode: 0o755, ..Meta::default() }
}

impl<'a> TreeEditor<'a> {
    pub fn new(writer: &'a Writer<'a>, from: Option<&Tree>) -> Result<Self> {
        let groups = from.map_or(Ok(Vec::new()), |tree| links::load(writer, tree))?;
        let mut editor = Self { writer, open: Vec::new(), groups };
        editor.load(
            from.map_or_else(implied_meta, |tree| tree.meta.clone()),
            from.map(|tree| tree.root),
        )?;
        Ok(editor)
    }

    /// Puts an entry at a normalised `path`, in place of whatever is there.
    pub fn set(&mut self, path: &[u8], meta: Meta, body: Body) -> Result<()> {
        let (parent, name) = path::split(path);
        let parent = self.descend(parent)?;
        self.open[parent].children.insert(name.into(), Child::Stored(meta, body));
        Ok(())
    }

    /// Makes `path` a directory with `meta`. One that is there keeps its contents.
    pub fn set_dir(&mut self, path: &[u8], meta: Meta) -> Result<()> {
        let dir = self.descend(path)?;
        self.open[dir].meta = meta;
        Ok(())
    }

    pub fn remove(&mut self, path: &[u8]) -> Result<()> {
        let (parent, name) = path::split(path);
        if let Some(parent) = self.existing(parent)? {
            self.open[parent].children.remove(name);
        }
        Ok(())
    }

    /// The entry at `path`, unless that is a directory.
    pub fn file(&mut self, path: &[u8]) -> Result<Option<(Meta, Body)>> {
        let (parent, name) = path::split(path);
        Ok(match self.existing(parent)?.and_then(|parent| self.open[parent].children.get(name)) {
            None | Some(Child::Open(_) | Child::Stored(_, Body::Dir(_))) => None,
            Some(Child::Stored(meta, body)) => Some((meta.clone(), body.clone())),
        })
    }

    /// Where the directory `path` is or would be, following up to `symlinks` inside the tree. If
    /// something else is in the way: its path, and what it is.
    pub fn resolve_dir(
        &mut self,
        path: &[u8],
        mut symlinks: usize,
    ) -> Result<Result<BString, (BString, Body)>> {
        let mut ahead = Vec::from_iter(path::names(path).rev().map(BString::from));
        // The names behind, each with its directory if that exists.
        let (mut names, mut dirs) = (Vec::new(), Vec::new());
        while let Some(name) = ahead.pop() {
            let parent = dirs.last().copied().unwrap_or(Some(0));
            match parent.and_then(|parent: usize| self.open[parent].children.get(&name)) {
                _ if name == "." => {}
                _ if name == ".." => drop((names.pop(), dirs.pop())),
                None | Some(Child::Open(_) | Child::Stored(_, Body::Dir(_))) => {
                    dirs.push(parent.map_or(Ok(None), |parent| self.step(parent, &name, false))?);
                    names.push(name);
                }
                Some(Child::Stored(_, Body::Symlink(target))) if symlinks > 0 => {
                    symlinks -= 1;
                    if target.starts_with(b"/") {
                        (names, dirs) = Default::default();
                    }
                    ahead.extend(path::names(target).rev().map(BString::from));
                }
                Some(Child::Stored(_, body)) => {
                    names.push(name);
                    return Ok(Err((bstr::join("/", names).into(), body.clone())));
                }
            }
        }
        Ok(Ok(bstr::join("/", names).into()))
    }

    /// Makes these paths share an inode, and leave the groups that they were in. A path that ends
    /// up missing, or unlike the others, drops out.
    pub fn link(&mut self, group: Group) {
        self.groups.push(group);
    }

    pub fn finish(mut self) -> Result<Tree> {
        let writer = self.writer;
        parallel::run(move || {
            let root = self.store(0)?;
            let tree = Tree { meta: self.open[0].meta.clone(), root, links: Blob::default() };
            let mut taken = std::collections::HashSet::new();
            self.groups
                .iter_mut()
                .rev()
                .for_each(|group| group.retain(|path| taken.insert(path.clone())));
            Ok(Tree {
                links: links::write(writer, links::regroup(writer, &tree, self.groups)?)?,
                ..tree
            })
        })
    }

    fn load(&mut self, meta: Meta, was: Option<DirId>) -> Result<usize> {
        let entries = dir::load(self.writer, was)?.into_iter();
        let children =
            entries.map(|entry| (entry.name, Child::Stored(entry.meta, entry.body))).collect();
        self.open.push(OpenDir { meta, was, children });
        Ok(self.open.len() - 1)
    }

    /// Opens the directory `name` of `parent`, if it is one or `create` is set.
    fn step(&mut self, parent: usize, name: &[u8], create: bool) -> Result<Option<usize>> {
        let dir = match self.open[parent].children.get(name) {
            Some(Child::Open(dir)) => return Ok(Some(*dir)),
            Some(Child::Stored(meta, Body::Dir(id))) => self.load(meta.clone(), Some(*id))?,
            _ if create => self.load(implied_meta(), None)?,
            _ => return Ok(None),
        };
        self.open[parent].children.insert(name.into(), Child::Open(dir));
        Ok(Some(dir))
    }

    fn descend(&mut self, path: &[u8]) -> Result<usize> {
        path::check_depth(path::names(path).count())?;
        path::names(path).try_fold(0, |dir, name| Ok(self.step(dir, name, true)?.unwrap_or(dir)))
    }

    fn existing(&mut self, path: &[u8]) -> Result<Option<usize>> {
        path::names(path)
            .try_fold(Some(0), |dir, name| dir.map_or(Ok(None), |dir| self.step(dir, name, false)))
    }

    fn store(&mut self, dir: usize) -> Result<DirId> {
        let mut entries = Vec::new();
        for (name, child) in std::mem::take(&mut self.open[dir].children) {
            let (meta, body) = match child {
                Child::Stored(meta, body) => (meta, body),
                Child::Open(child) => {
                    (self.open[child].meta.clone(), Body::Dir(self.store(child)?))
                }
            };
            entries.push(Entry { name, meta, body });
        }
        dir::write(self.writer, &entries, self.open[dir].was)
    }
}

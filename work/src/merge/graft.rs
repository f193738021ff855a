//! Moving entries between trees, with the directories that lead to them.

use sbx_store::Result;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::{TreeEditor, dir, path};
use sbx_store::objects::{Blob, DirId, Entry, Meta, Tree};
use sbx_store::storage::{Objects, Writer};

/// Edits a tree's entries. Hard links are left to [`links`](super::links).
pub(super) struct Grafter<'a> {
    writer: &'a Writer<'a>,
    editor: TreeEditor<'a>,
    before: Tree,
}

pub(super) fn tree_of(meta: &Meta, root: DirId) -> Tree {
    Tree { meta: meta.clone(), root, links: Blob::default() }
}

/// The directories above `path`, from the top, without the root.
pub(super) fn parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (0..path.len()).filter(|at| path[*at] == b'/').map(|at| &path[..at])
}

/// What differs between two directories, mtimes aside.
pub(super) fn dir_changes(objects: &dyn Objects, old: DirId, new: DirId) -> Result<Vec<Change>> {
    let [old, new] = [old, new].map(|root| tree_of(&Meta::default(), root));
    diff::trees(objects, Some(&old), &new, &[])
}

/// The first thing above `path` that is not a directory.
pub(super) fn obstacle<'a>(
    objects: &dyn Objects,
    tree: &Tree,
    path: &'a [u8],
) -> Result<Option<&'a [u8]>> {
    let mut dir = tree.root;
    for parent in parents(path) {
        match dir::find(objects, dir, path::split(parent).1)?.map(|entry| entry.dir()) {
            Some(Some(inner)) => dir = inner,
            Some(None) => return Ok(Some(parent)),
            None => break,
        }
    }
    Ok(None)
}

impl<'a> Grafter<'a> {
    pub fn new(writer: &'a Writer<'a>, tree: &Tree) -> Result<Self> {
        let before = tree_of(&tree.meta, tree.root);
        Ok(Self { writer, editor: TreeEditor::new(writer, Some(&before))?, before })
    }

    /// Makes `path` hold `entry`, or nothing. A missing directory above it is made as the first of
    /// `models` has it, or else like the root.
    pub fn put(&mut self, path: &[u8], entry: Option<&Entry>, models: &[&Tree]) -> Result<()> {
        let Some(entry) = entry else { return self.editor.remove(path) };
        if let (b"", Some(root)) = (path, entry.dir()) {
            *self = Self::new(self.writer, &tree_of(&entry.meta, root))?;
            return Ok(());
        }
        let meta_at = |tree: &Tree, path| -> Result<Option<Meta>> {
            let found = dir::lookup(self.writer, tree, path)?;
            Ok(found.filter(|entry| entry.dir().is_some()).map(|entry| entry.meta))
        };
        for parent in parents(path) {
            if meta_at(&self.before, parent)?.is_none() {
                let model = models.iter().find_map(|tree| meta_at(tree, parent).transpose());
                let meta = model.transpose()?.unwrap_or_else(|| self.before.meta.clone());
                self.editor.set_dir(parent, meta)?;
            }
        }
        self.editor.set(path, entry.meta.clone(), entry.body.clone())
    }

    /// Makes `path` what it is in `from`.
    pub fn copy(&mut self, path: &[u8], from: &Tree) -> Result<()> {
        self.put(path, dir::lookup(self.writer, from, path)?.as_ref(), &[from])
    }

    /// Does here what turned `old` into `new`.
    pub fn replay(&mut self, old: &Tree, new: &Tree) -> Result<()> {
        for change in diff::trees(self.writer, Some(old), new, &[])? {
            match change.new {
                Some(entry) if entry.dir().is_some() => {
                    self.editor.set_dir(&change.path, entry.meta)?
                }
                entry => self.put(&change.path, entry.as_ref(), &[new])?,
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Tree> {
        self.editor.finish()
    }
}

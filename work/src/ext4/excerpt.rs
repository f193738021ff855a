//! The guest files in which some commits of a sandbox differ, as ordinary trees. Merging those
//! costs what has changed, whatever the size of the disk. A gVisor sandbox has no disk, and its
//! excerpt is all of `files/`.

use std::collections::HashSet;

use bstr::{BString, ByteSlice};
use sbx_store::content::{TreeEditor, dir, links, path};
use sbx_store::objects::{Body, FILES, Image, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result};

use super::view::image_of;
use super::{GUEST_ROOT, View};
use crate::generated::{DATABASE_MARKS, without_sqlite_suffix};

/// They decide how the files beside them are merged.
const RULES: [&str; 5] = [".git", ".gitignore", ".sbxignore", "CACHEDIR.TAG", "pyvenv.cfg"];

pub(crate) struct Excerpt<'a> {
    writer: &'a Writer<'a>,
    view: View<'a>,
    /// Where the guest's `/` is.
    root: &'static str,
    /// From the top of the commit, with all of their parents.
    paths: HashSet<BString>,
}

impl<'a> Excerpt<'a> {
    /// Of the paths at or under `within` in which any of `others` differs from `ours`. With
    /// none named, of all.
    pub fn of(
        writer: &'a Writer<'a>,
        ours: &Tree,
        others: &[&Tree],
        within: &[BString],
    ) -> Result<Self> {
        let has_disk = dir::lookup(writer, ours, GUEST_ROOT.as_bytes())?.is_some();
        let (root, view) =
            (if has_disk { GUEST_ROOT } else { FILES }, View::new(writer, writer.task()));
        let (mut excerpt, all) =
            (Self { writer, view, root, paths: HashSet::new() }, [root.into()]);
        for wanted in if within.is_empty() { &all } else { within } {
            let outside = || Error::invalid("path", wanted, "it is not one of the guest's files");
            let inner = path::below(root.as_bytes(), wanted).ok_or_else(outside)?;
            excerpt.add(wanted);
            for other in others.iter().filter(|_| has_disk) {
                let disks = [Some(excerpt.disk(ours)?), Some(excerpt.disk(other)?)];
                let changes = excerpt.view.diff_disk(GUEST_ROOT.as_bytes(), disks, inner, false)?;
                changes.iter().for_each(|change| excerpt.add(&change.path));
            }
        }
        Ok(excerpt)
    }

    /// Has it take in `path` too, though that may be the same everywhere.
    pub fn add(&mut self, mut path: &[u8]) {
        self.paths.insert(without_sqlite_suffix(path).into());
        while !path.is_empty() {
            self.paths.insert(path.into());
            path = path::split(path).0;
        }
    }

    fn disk(&self, tree: &Tree) -> Result<Image> {
        let entry = dir::lookup(self.writer, tree, GUEST_ROOT.as_bytes())?;
        let lacking = || Error::invalid("commit", "", "it is not of a VM that `sbx run` made");
        entry.as_ref().and_then(image_of).ok_or_else(lacking)
    }

    /// Asked only of what lies in a directory that was wanted.
    fn wants(&self, path: &[u8]) -> bool {
        let in_git = path.split_once_str("/.git/").map(|(_, inner)| inner);
        self.paths.contains(without_sqlite_suffix(path).as_bstr())
            || RULES.iter().chain(DATABASE_MARKS.into_iter().flatten()).any(|name| path::split(path).1 == name.as_bytes())
            // A repository's state is merged as a whole, and its objects one by one.
            || in_git.is_some_and(|inner| !inner.contains_str("objects/"))
    }

    /// What `commit` has of those paths, with a directory in the place of the disk.
    pub fn take_from(&self, commit: &Tree) -> Result<Tree> {
        let root = self.root.as_bytes();
        let files = if self.root == FILES {
            let lacking = || Error::invalid("commit", "", "it is not of a gVisor sandbox");
            links::subtree(self.writer, commit, root)?.ok_or_else(lacking)?
        } else {
            self.disk(commit)?;
            let wanted = |inner: &[u8]| self.wants(&path::join(root, inner));
            self.view.copy_some(self.writer, commit, &[root, b"/"].concat(), &wanted)?
        };
        self.writer.flush()?;
        let mut editor = TreeEditor::new(self.writer, None)?;
        editor.set(root, files.meta.clone(), Body::Dir(files.root))?;
        for group in links::load(self.writer, &files)? {
            editor.link(group.iter().map(|link| path::join(root, link)).collect());
        }
        editor.finish()
    }

    /// An excerpt as its guest sees it.
    pub fn inside(&self, excerpt: &Tree) -> Result<Tree> {
        let files = links::subtree(self.writer, excerpt, self.root.as_bytes())?;
        self.writer.flush()?;
        files.ok_or_else(|| Error::invalid("path", self.root, "a guest keeps its root"))
    }

    /// Whether `commit` has anything at `path`.
    pub fn exists(&self, commit: &Tree, path: &[u8]) -> Result<bool> {
        self.view.lookup(commit, path).map(|entry| entry.is_some())
    }
}

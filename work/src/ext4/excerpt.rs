//! The guest files in which some commits of a sandbox differ, as ordinary trees. Merging those
//! costs what has changed, whatever the size of the disk.

use std::collections::HashSet;

use bstr::{BString, ByteSlice};
use sbx_store::content::{TreeEditor, dir, links, path};
use sbx_store::objects::{Body, Image, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result};

use super::view::image_of;
use super::{GUEST_ROOT, View};

/// They decide how the files beside them are merged.
const RULES: [&str; 7] =
    [".git", ".gitignore", ".sbxignore", "CACHEDIR.TAG", "PG_VERSION", "global", "pyvenv.cfg"];
/// A database is merged together with these.
const COMPANIONS: [&str; 3] = ["-wal", "-shm", "-journal"];

pub(crate) struct Excerpt<'a> {
    writer: &'a Writer<'a>,
    view: View<'a>,
    /// From the top of the commit, with all of their parents.
    paths: HashSet<BString>,
}

impl<'a> Excerpt<'a> {
    /// Of the paths at or under `within` in which any of `others` differs from `ours`.
    pub fn of(
        writer: &'a Writer<'a>,
        ours: &Tree,
        others: &[&Tree],
        within: &[BString],
    ) -> Result<Self> {
        let mut excerpt =
            Self { writer, view: View::new(writer, writer.task()), paths: HashSet::new() };
        for wanted in within {
            let outside = || Error::invalid("path", wanted, "it is not one of the guest's files");
            let inner = path::below(GUEST_ROOT.as_bytes(), wanted).ok_or_else(outside)?;
            excerpt.add(wanted);
            for other in others {
                let disks = [Some(excerpt.disk(ours)?), Some(excerpt.disk(other)?)];
                let changes = excerpt.view.diff_disk(GUEST_ROOT.as_bytes(), disks, inner, false)?;
                changes.iter().for_each(|change| excerpt.add(&change.path));
            }
        }
        Ok(excerpt)
    }

    /// Has it take in `path` too, though that may be the same everywhere.
    pub fn add(&mut self, mut path: &[u8]) {
        self.paths.insert(database_of(path).into());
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
        self.paths.contains(database_of(path).as_bstr())
            || RULES.iter().any(|name| path::split(path).1 == name.as_bytes())
            // A repository's state is merged as a whole, and its objects one by one.
            || in_git.is_some_and(|inner| !inner.contains_str("objects/"))
    }

    /// What `commit` has of those paths, with a directory in the place of the disk.
    pub fn take_from(&self, commit: &Tree) -> Result<Tree> {
        self.disk(commit)?;
        let root = GUEST_ROOT.as_bytes();
        let wanted = |inner: &[u8]| self.wants(&path::join(root, inner));
        let files = self.view.copy_some(self.writer, commit, &[root, b"/"].concat(), &wanted)?;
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
        let top = GUEST_ROOT.as_bytes();
        let entry = dir::lookup(self.writer, excerpt, top)?;
        let found = entry.and_then(|entry| Some((entry.dir()?, entry.meta)));
        let (root, meta) =
            found.ok_or_else(|| Error::invalid("path", top, "a guest keeps its root"))?;
        let inner = |group: links::Group| {
            group.iter().filter_map(|link| path::below(top, link).map(BString::from)).collect()
        };
        let groups = links::load(self.writer, excerpt)?.into_iter().map(inner).collect();
        let links = links::write(self.writer, groups)?;
        self.writer.flush().map(|_| Tree { meta, root, links })
    }

    /// Whether `commit` has anything at `path`.
    pub fn exists(&self, commit: &Tree, path: &[u8]) -> Result<bool> {
        self.view.lookup(commit, path).map(|entry| entry.is_some())
    }
}

fn database_of(path: &[u8]) -> &[u8] {
    COMPANIONS.iter().find_map(|suffix| path.strip_suffix(suffix.as_bytes())).unwrap_or(path)
}

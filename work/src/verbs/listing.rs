//! Reading a commit's files without checking it out.

use bstr::BString;
use sbx_store::content::{dir, path};
use sbx_store::history::Held;
use sbx_store::objects::{Content, DirId, Entry, Tree};
use sbx_store::storage::Objects;
use sbx_store::{Error, Result, Store, parallel};

use crate::ext4::{self, DiskError, View};

/// Far more than one message holds.
const MAX_LISTED_BYTES: usize = 32 << 20;

/// The entry at a path as a user typed it, from the root. It does not look into disks.
pub(crate) fn entry_at(store: &Store, commit: &Held, path: &[u8]) -> Result<Entry> {
    let found = dir::lookup(store.objects().as_ref(), &commit.tree, &path::normalize(path)?)?;
    found.ok_or_else(|| Error::not_found("path", path))
}

impl View<'_> {
    /// The entry at a path as a user typed it, from the root.
    pub fn entry(&self, tree: &Tree, path: &[u8]) -> Result<Entry> {
        self.lookup(tree, &path::normalize(path)?)?.ok_or_else(|| Error::not_found("path", path))
    }

    /// The regular file at `path`.
    pub fn content(&self, tree: &Tree, path: &[u8]) -> Result<Content> {
        self.entry(tree, path)?
            .content()
            .ok_or_else(|| Error::invalid("path", path, "it is not a regular file"))
    }

    /// Up to `limit` entries of the directory or the disk at `typed`, or that one entry if it is
    /// neither, each with its whole path. They come depth first, starting after the path `after`,
    /// and end early once they take 32 MiB.
    pub fn list(
        &self,
        tree: &Tree,
        typed: &[u8],
        recursive: bool,
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(BString, Entry)>> {
        let (entry, path) = (self.entry(tree, typed)?, path::normalize(typed)?);
        let entry = match self.enter(&path, &entry) {
            Err(error)
                if matches!(error.fault(), Some(DiskError::Unknown))
                    && !self.is_inside_disk(tree, typed)? =>
            {
                entry
            }
            root => root?.unwrap_or(entry),
        };
        let Some(dir) = entry.dir() else {
            return Ok(Vec::from_iter(after.is_empty().then_some((path, entry))));
        };
        let mut lister = Lister { objects: self, recursive, limit, found: Vec::new(), bytes: 0 };
        let after: Vec<_> = path::names(path::below(&path, after).unwrap_or_default()).collect();
        parallel::run(|| lister.list(dir, &path, &after, 0))?;
        Ok(lister.found)
    }
}

struct Lister<'a> {
    objects: &'a dyn Objects,
    recursive: bool,
    limit: usize,
    found: Vec<(BString, Entry)>,
    bytes: usize,
}

impl Lister<'_> {
    fn list(&mut self, dir: DirId, at: &[u8], after: &[&[u8]], depth: usize) -> Result<()> {
        path::check_depth(depth)?;
        for entry in dir::load(self.objects, dir)? {
            if self.found.len() >= self.limit || self.bytes > MAX_LISTED_BYTES {
                break;
            }
            let (path, inner) =
                (path::join(at, &entry.name), entry.dir().filter(|_| self.recursive));
            if ext4::is_guest(&entry.body) {
                ext4::check_path(&path)?;
            }
            let rest = match after.split_first() {
                Some((first, _)) if entry.name.as_slice() < *first => continue,
                Some((first, rest)) if entry.name == *first => rest,
                _ => {
                    let xattrs =
                        entry.meta.xattrs.iter().map(|xattr| xattr.0.len() + xattr.1.len());
                    self.bytes += path.len() + xattrs.sum::<usize>();
                    self.found.push((path.clone(), entry));
                    &[]
                }
            };
            inner.map_or(Ok(()), |inner| self.list(inner, &path, rest, depth + 1))?;
        }
        Ok(())
    }
}

//! The commit underneath.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use bstr::{BString, ByteSlice};
use sbx_holder::daemon::Lease;
use sbx_store::IoContext;
use sbx_store::content::links::{self, Group};
use sbx_store::content::{dir, path, read};
use sbx_store::objects::{Content, Entry};

use crate::error::errno;
use crate::reader::Reader;
use crate::view::Listings;

/// An entry of the commit, and its path there.
pub(super) struct Stored {
    pub path: BString,
    pub entry: Entry,
}

pub(super) struct Base {
    reader: Reader,
    commit: Arc<Lease>,
    listings: Listings,
    /// By each of their names. Read at the first need, so that mounting costs the same for any tree.
    links: OnceLock<BTreeMap<BString, Arc<Group>>>,
}

impl Base {
    pub fn new(reader: Reader, commit: Arc<Lease>) -> Self {
        Self { reader, commit, listings: Listings::default(), links: OnceLock::new() }
    }

    fn failure(&self, path: &[u8]) -> impl FnOnce(sbx_store::Error) -> io::Error {
        move |error| {
            let (commit, path) = (self.commit.id.short(), path.as_bstr());
            let errno = errno(format_args!("commit {commit}, {path:?}"), &error);
            io::Error::from_raw_os_error(errno.code())
        }
    }

    pub fn root(&self) -> Arc<Stored> {
        Arc::new(Stored { path: BString::default(), entry: self.commit.tree.root_entry() })
    }

    pub fn at(&self, path: &[u8]) -> io::Result<Option<Arc<Stored>>> {
        let found = dir::lookup(self.reader.objects(), &self.commit.tree, path);
        let found = found.map_err(self.failure(path))?;
        Ok(found.map(|entry| Arc::new(Stored { path: path.into(), entry })))
    }

    pub fn entries(&self, of: &Stored) -> io::Result<Arc<[Entry]>> {
        let Some(dir) = of.entry.dir() else { return Ok(Arc::default()) };
        self.listings.load(self.reader.objects(), dir).map_err(self.failure(&of.path))
    }

    pub fn child(&self, of: &Stored, name: &[u8]) -> io::Result<Option<Arc<Stored>>> {
        let entry = dir::named(&self.entries(of)?, name).cloned();
        Ok(entry.map(|entry| Arc::new(Stored { path: path::join(&of.path, name), entry })))
    }

    pub fn links(&self) -> io::Result<&BTreeMap<BString, Arc<Group>>> {
        if let Some(links) = self.links.get() {
            return Ok(links);
        }
        let groups = links::load(self.reader.objects(), &self.commit.tree);
        let mut all = BTreeMap::new();
        for group in groups.map_err(self.failure(b""))?.into_iter().map(Arc::new) {
            all.extend(group.iter().map(|path| (path.clone(), Arc::clone(&group))));
        }
        Ok(self.links.get_or_init(|| all))
    }

    pub fn read(&self, file: &Stored, offset: u64, len: u32) -> io::Result<Vec<u8>> {
        self.reader.read(content(file)?, offset, len).map_err(self.failure(&file.path))
    }

    /// The next data, or else the next hole.
    pub fn seek(&self, file: &Stored, offset: u64, wants_data: bool) -> io::Result<Option<u64>> {
        let (objects, content) = (self.reader.objects(), content(file)?);
        let found = match wants_data {
            true => read::next_data(objects, content, offset),
            false => read::next_hole(objects, content, offset).map(Some),
        };
        found.map_err(self.failure(&file.path))
    }

    /// Writes the first `len` bytes to the empty file `to`, and leaves their holes.
    pub fn copy(&self, file: &Stored, len: u64, to: &File) -> io::Result<()> {
        to.set_len(len)?;
        let write = |offset, bytes: &[u8]| {
            to.write_all_at(bytes, offset).context("copy", path::as_host(&file.path))
        };
        read::for_each_part(self.reader.objects(), content(file)?, 0..len, write)
            .map_err(self.failure(&file.path))
    }
}

fn content(file: &Stored) -> io::Result<Content> {
    file.entry.content().ok_or(rustix::io::Errno::INVAL.into())
}

//! Bringing files out of a disk.

use std::collections::{BTreeMap, HashMap};

use bstr::BString;
use sbx_store::content::{blob, dir, links, path};
use sbx_store::objects::codec::Encode;
use sbx_store::objects::{Blob, Body, ChunkId, Content, Data, DirId, Meta, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result, parallel};

use super::View;
use super::error::{check_limit, check_path};
use super::handle::Handle;
use super::view::dir_object;

const MAX_LINKED_BYTES: usize = 128 << 20;

impl View<'_> {
    /// What lies at a path inside a disk, as a tree to read through this view. A directory becomes
    /// the root, and anything else the root's only entry.
    pub fn extract(&self, tree: &Tree, typed: &[u8]) -> Result<Tree> {
        let found = self.top(tree, typed)?;
        Ok(Tree { links: self.hard_links(found.root)?, ..found })
    }

    fn top(&self, tree: &Tree, typed: &[u8]) -> Result<Tree> {
        if !self.is_inside_disk(tree, typed)? {
            return Err(Error::invalid("path", typed, "it is not inside a disk"));
        }
        let entry = self.entry(tree, typed)?;
        let entry = self.enter(&path::normalize(typed)?, &entry)?.unwrap_or(entry);
        let Some(root) = entry.dir() else {
            let mut encoded = Vec::new();
            entry.encode(&mut encoded);
            let meta = Meta { mode: 0o755, mtime: entry.meta.mtime, ..Meta::default() };
            let root = DirId(self.keep(dir_object(1, &encoded)));
            return Ok(Tree { meta, root, links: Blob::default() });
        };
        Ok(Tree { meta: entry.meta, root, links: Blob::default() })
    }

    /// As [`extract`](Self::extract), but written to the store like any other tree.
    pub fn copy(&self, writer: &Writer, tree: &Tree, typed: &[u8]) -> Result<Tree> {
        self.copy_some(writer, tree, typed, &|_| true)
    }

    /// Leaves out the paths, from the new root, that are not `wanted`.
    pub(super) fn copy_some(
        &self,
        writer: &Writer,
        tree: &Tree,
        typed: &[u8],
        wanted: Wanted,
    ) -> Result<Tree> {
        let found = self.top(tree, typed)?;
        let mut copier =
            Copier { view: self, writer, wanted, linked: HashMap::new(), linked_bytes: 0 };
        let root = parallel::run(|| copier.dir(b"", found.root))?;
        let groups = copier.linked.into_values().map(|(_, paths)| paths).collect();
        Ok(Tree { root, links: links::write(writer, groups)?, ..found })
    }

    /// The table of hard links under a guest's directory.
    fn hard_links(&self, root: DirId) -> Result<Blob> {
        let Some(Handle::Dir { disk, inode, parent }) = Handle::of(root.0) else {
            return Ok(Blob::default());
        };
        let filesystem = self.disk(disk, root.0)?.filesystem;
        let (mut groups, mut bytes) = (BTreeMap::<u32, links::Group>::new(), 0);
        let mut pending = vec![(BString::default(), inode, parent)];
        while let Some((at, number, parent)) = pending.pop() {
            check_path(&at)?;
            bytes -= at.len();
            for name in filesystem.child_directory(number, parent)?.names {
                let path = path::join(&at, &name.name);
                if name.is_dir {
                    bytes += path.len();
                    pending.push((path, name.inode, number));
                } else if filesystem.inode(name.inode)?.is_linked() {
                    bytes += path.len() + size_of::<BString>();
                    groups.entry(name.inode).or_default().push(path);
                }
                check_limit(bytes, MAX_LINKED_BYTES, "bytes in the paths of hard links")?;
            }
        }
        let mut groups = Vec::from_iter(groups.into_values().filter(|group| group.len() > 1));
        groups.iter_mut().for_each(|group| group.sort());
        groups.sort();
        let mut table = Vec::new();
        for group in &groups {
            table.put_number(group.len() as u64);
            group.iter().for_each(|path| table.put_bytes(path));
        }
        Ok(match table.len() as u64 {
            0 => Blob::default(),
            len => Blob { len, data: Data::Chunk(ChunkId(self.keep(table))) },
        })
    }
}

type Wanted<'a> = &'a (dyn Fn(&[u8]) -> bool + Sync);

struct Copier<'a, 'v> {
    view: &'a View<'v>,
    writer: &'a Writer<'a>,
    wanted: Wanted<'a>,
    /// By inode, the files with several names. Each is read once.
    linked: HashMap<u32, (Blob, links::Group)>,
    linked_bytes: usize,
}

impl Copier<'_, '_> {
    fn dir(&mut self, at: &[u8], dir: DirId) -> Result<DirId> {
        check_path(at)?;
        let mut entries = dir::load(self.view, dir)?;
        entries.retain(|entry| (self.wanted)(&path::join(at, &entry.name)));
        for entry in &mut entries {
            let path = path::join(at, &entry.name);
            match Handle::of_body(&entry.body) {
                Some(handle @ Handle::Dir { .. }) => {
                    entry.body = Body::Dir(self.dir(&path, DirId(handle.id()))?)
                }
                Some(handle @ Handle::Span { disk, inode, .. }) => {
                    let filesystem = self.view.disk(disk, handle.id())?.filesystem;
                    let inode = filesystem.inode(inode)?;
                    let blob = match self.linked.get(&inode.number) {
                        Some((blob, _)) => *blob,
                        None => blob::write(self.writer, &filesystem.file(&inode)?, None)?,
                    };
                    if inode.is_linked() {
                        self.linked_bytes += path.len() + size_of::<BString>();
                        check_limit(
                            self.linked_bytes,
                            MAX_LINKED_BYTES,
                            "bytes in the paths of hard links",
                        )?;
                        self.linked.entry(inode.number).or_insert((blob, Vec::new())).1.push(path);
                    }
                    entry.body = Body::File(Content::Blob(blob));
                }
                _ => {}
            }
        }
        dir::write(self.writer, &entries, None)
    }
}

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
        Ok(Tree { meta: entry.meta, root, links: self.hard_links(root)? })
    }

    /// As [`extract`](Self::extract), but written to the store like any other tree.
    pub(crate) fn copy(&self, writer: &Writer, tree: &Tree, typed: &[u8]) -> Result<Tree> {
        let found = self.extract(tree, typed)?;
        let root = parallel::run(|| self.copy_dir(writer, found.root, &mut HashMap::new(), 0))?;
        Ok(Tree { root, links: links::write(writer, links::load(self, &found)?)?, ..found })
    }

    /// `copied` keeps a file with several names from being read once for each.
    fn copy_dir(
        &self,
        writer: &Writer,
        dir: DirId,
        copied: &mut HashMap<u32, Blob>,
        depth: usize,
    ) -> Result<DirId> {
        path::check_depth(depth)?;
        let mut entries = dir::load(self, dir)?;
        for entry in &mut entries {
            match Handle::of_body(&entry.body) {
                Some(handle @ Handle::Dir { .. }) => {
                    let inner = self.copy_dir(writer, DirId(handle.id()), copied, depth + 1)?;
                    entry.body = Body::Dir(inner);
                }
                Some(handle @ Handle::Span { disk, inode, .. }) => {
                    let filesystem = self.disk(disk, handle.id())?.filesystem;
                    let inode = filesystem.inode(inode)?;
                    let blob = match copied.get(&inode.number) {
                        Some(blob) => *blob,
                        None => blob::write(writer, &filesystem.file(&inode)?, None)?,
                    };
                    copied.extend((inode.links() > 1).then_some((inode.number, blob)));
                    entry.body = Body::File(Content::Blob(blob));
                }
                _ => {}
            }
        }
        dir::write(writer, &entries, None)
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

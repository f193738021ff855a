//! From a tree's entries to inodes and directories.

use std::collections::HashMap;
use std::ops::Range;

use bstr::BString;
use sbx_store::Result;
use sbx_store::content::{dir, links, path, read};
use sbx_store::objects::{Body, Content, Entry, Meta, Tree};

use super::blocks::Blocks;
use super::groups::{Geometry, Inodes, JOURNAL, LAST_RESERVED};
use super::inode::{BODY, BODY_BYTES, INODE_BYTES, Inode, Run};
use super::{BLOCK, Put, xattrs};
use crate::error::BootError;

const ROOT: u64 = 2;
const MAX_NAME_BYTES: usize = 255;
const MAX_LINKS: u64 = 65_000;
const MAX_FILE_BYTES: u64 = u32::MAX as u64 * BLOCK as u64;
const JOURNAL_BLOCKS: u64 = 8192;

/// A type, as a directory entry and as a mode have it.
#[derive(Clone, Copy)]
struct Type(u8, u32);

const FILE: Type = Type(1, 0o100_000);
const DIR: Type = Type(2, 0o040_000);

fn type_of(body: &Body) -> Type {
    match body {
        Body::File(_) => FILE,
        Body::Dir(_) => DIR,
        Body::CharDevice(_) => Type(3, 0o020_000),
        Body::BlockDevice(_) => Type(4, 0o060_000),
        Body::Fifo => Type(5, 0o010_000),
        Body::Symlink(_) => Type(7, 0o120_000),
    }
}

pub(super) struct Files<'a, 'b> {
    blocks: &'a mut Blocks<'b>,
    inodes: Inodes,
    max_inodes: u64,
    /// For each path with a hard link: its group, and the group's size.
    groups: HashMap<BString, (usize, u64)>,
    /// The inode of each group that has one so far.
    linked: HashMap<usize, u64>,
}

impl<'a, 'b> Files<'a, 'b> {
    pub fn lay_out(blocks: &'a mut Blocks<'b>, geometry: &Geometry, tree: &Tree) -> Result<Inodes> {
        let mut groups = HashMap::new();
        let table = links::regroup(blocks.writer, tree, links::load(blocks.writer, tree)?)?;
        for (index, group) in table.into_iter().enumerate() {
            let size = group.len() as u64;
            groups.extend(group.into_iter().map(|path| (path, (index, size))));
        }
        let inodes = Inodes { table: vec![0; LAST_RESERVED * INODE_BYTES], dirs: Vec::new() };
        let max_inodes = geometry.inodes();
        let mut files = Self { blocks, inodes, max_inodes, groups, linked: HashMap::new() };
        files.add_journal()?;
        files.add(b"", &tree.root_entry(), ROOT, ROOT)?;
        Ok(files.inodes)
    }

    fn add_journal(&mut self) -> Result<()> {
        let meta = Meta { mode: 0o600, ..Meta::default() };
        let mut inode = Inode::new(FILE.1, &meta, JOURNAL_BLOCKS * BLOCK as u64);
        let physical = self.blocks.reserve(JOURNAL_BLOCKS)?;
        // Its magic and type, the block size, its length, its first block and first transaction.
        let fields = [0xc03b_3998, 4, 0, BLOCK as u32, JOURNAL_BLOCKS as u32, 1, 1];
        self.blocks.fill(physical, fields.map(u32::to_be_bytes).concat());
        inode.set_runs(self.blocks, &[Run { logical: 0, physical, count: JOURNAL_BLOCKS }])?;
        self.inodes.set(JOURNAL, &inode);
        Ok(())
    }

    fn next_number(&mut self) -> Result<u64> {
        if self.inodes.count() == self.max_inodes {
            return Err(self.blocks.full().into());
        }
        self.inodes.table.extend([0; INODE_BYTES]);
        Ok(self.inodes.count())
    }

    fn add(&mut self, path: &[u8], entry: &Entry, number: u64, parent: u64) -> Result<()> {
        self.blocks.writer.task().check()?;
        let unfit = |why| BootError::Unfit { path: path.into(), why };
        let links = self.groups.get(path).map_or(1, |(_, size)| *size);
        let mut inode = Inode::new(type_of(&entry.body).1, &entry.meta, entry.size());
        inode.set_links(links);
        match &entry.body {
            _ if entry.name.len() > MAX_NAME_BYTES => {
                return Err(unfit("its name is too long").into());
            }
            _ if links > MAX_LINKS => return Err(unfit("it has too many hard links").into()),
            _ if entry.size() > MAX_FILE_BYTES => return Err(unfit("it is too large").into()),
            Body::File(content) => {
                let runs = self.place(*content)?;
                inode.set_runs(self.blocks, &runs)?;
            }
            Body::Dir(id) => {
                let entries = dir::load(self.blocks.writer, *id)?;
                inode = self.add_dir(path, &entry.meta, entries, number, parent)?;
            }
            Body::Symlink(target) if !(1..BLOCK).contains(&target.len()) => {
                return Err(unfit("its target is empty or too long").into());
            }
            Body::Symlink(target) if target.len() < BODY_BYTES => inode.raw.put(BODY, target),
            Body::Symlink(target) => inode.set_bytes(self.blocks, target.to_vec())?,
            Body::CharDevice(device) | Body::BlockDevice(device) => inode.set_device(*device),
            Body::Fifo => {}
        }
        if !entry.meta.xattrs.is_empty() {
            let block = xattrs::block(&entry.meta).map_err(unfit)?;
            inode.set_xattr_block(self.blocks.add(block)?);
        }
        self.inodes.set(number, &inode);
        Ok(())
    }

    /// Holes get no blocks.
    fn place(&mut self, content: Content) -> Result<Vec<Run>> {
        let mut data: Vec<Range<u64>> = Vec::new();
        read::for_each(self.blocks.writer, content, 0..content.size(), |piece| {
            let (start, end) = (piece.offset, piece.offset + piece.len);
            let run = start / BLOCK as u64..end.div_ceil(BLOCK as u64);
            match data.last_mut() {
                Some(last) if run.start <= last.end => last.end = run.end,
                _ => data.push(run),
            }
            Ok(())
        })?;
        let place = |run: &Range<u64>| {
            let physical = self.blocks.add_file(content, run)?;
            Ok(Run { logical: run.start, physical, count: run.end - run.start })
        };
        data.iter().map(place).collect()
    }

    fn add_dir(
        &mut self,
        path: &[u8],
        meta: &Meta,
        mut entries: Vec<Entry>,
        number: u64,
        parent: u64,
    ) -> Result<Inode> {
        path::check_depth(path::names(path).count())?;
        let name = BString::from("lost+found");
        if number == ROOT && dir::named(&entries, &name).is_none() {
            let body = Body::Dir(dir::write(self.blocks.writer, &[], None)?);
            entries.push(Entry { name, meta: Meta { mode: 0o700, ..Meta::default() }, body });
        }
        let mut listing = Listing::default();
        listing.add(b".", number, DIR);
        listing.add(b"..", parent, DIR);
        for entry in &entries {
            let path = path::join(path, &entry.name);
            let group = self.groups.get(&path).map(|(group, _)| *group);
            let child = match group.and_then(|group| self.linked.get(&group)) {
                Some(child) => *child,
                None => {
                    let child = self.next_number()?;
                    self.linked.extend(group.map(|group| (group, child)));
                    self.add(&path, entry, child, number)?;
                    child
                }
            };
            listing.add(&entry.name, child, type_of(&entry.body));
        }
        listing.end_block();
        let mut inode = Inode::new(DIR.1, meta, listing.bytes.len() as u64);
        let links = 2 + entries.iter().filter_map(Entry::dir).count() as u64;
        // One stands for more than can be counted.
        inode.set_links(if links > MAX_LINKS { 1 } else { links });
        inode.set_bytes(self.blocks, listing.bytes)?;
        self.inodes.dirs.push(number);
        Ok(inode)
    }
}

/// A directory's blocks, without an index.
#[derive(Default)]
struct Listing {
    bytes: Vec<u8>,
    /// Where the last entry starts.
    last: usize,
}

impl Listing {
    fn add(&mut self, name: &[u8], inode: u64, kind: Type) {
        let length = (8 + name.len()).next_multiple_of(4);
        if self.bytes.len() % BLOCK + length > BLOCK {
            self.end_block();
        }
        self.last = self.bytes.len();
        self.bytes.resize(self.last + length, 0);
        let record = &mut self.bytes[self.last..];
        record.put32(0, inode);
        record.put16(4, length as u64);
        record.put(6, &[name.len() as u8, kind.0]);
        record.put(8, name);
    }

    /// A block's last entry takes up the rest of it.
    fn end_block(&mut self) {
        let end = self.bytes.len().next_multiple_of(BLOCK);
        self.bytes.resize(end, 0);
        self.bytes.put16(self.last + 4, (end - self.last) as u64);
    }
}

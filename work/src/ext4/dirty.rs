//! From the blocks that differ between two versions of a disk to the inodes that may differ.
//!
//! Changed inode tables name nearly all of them. A block that is in use, changed, and belongs to
//! none of those was overwritten in place; only then are all inodes searched for its owner.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;

use sbx_store::Result;
use sbx_store::content::image;

use super::error::check_limit;
use super::filesystem::{Filesystem, Group};
use super::inode::{Inode, ROOT};
use super::{DiskError, superblock};

const MAX_DIRTY_INODES: usize = 4 << 20;
/// ext4 puts a file's inode near its directory's, and usually after it.
const NEIGHBOURS: u32 = 256;

/// A set of blocks, as the end of each run by its start.
#[derive(Clone, Default)]
struct Blocks(BTreeMap<u64, u64>);

impl Blocks {
    fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.0.range(..range.end).rev();
        runs.take_while(move |(_, end)| **end > range.start).map(|(start, end)| *start..*end)
    }

    fn touches(&self, range: Range<u64>) -> bool {
        self.within(range).next().is_some()
    }

    fn remove(&mut self, range: Range<u64>) {
        for run in Vec::from_iter(self.within(range.clone())) {
            self.0.remove(&run.start);
            let rest = [(run.start, range.start), (range.end, run.end)];
            self.0.extend(rest.into_iter().filter(|(start, end)| start < end));
        }
    }

    fn insert(&mut self, range: Range<u64>) {
        self.remove(range.clone());
        self.0.insert(range.start, range.end);
    }
}

/// The inodes in use in the new version that may not be what they were in the old.
pub(super) struct Dirty {
    pub inodes: HashSet<u32>,
    /// The directories among them.
    dirs: BTreeSet<u32>,
    /// The others that the old version also had, each with its number of names.
    files: BTreeMap<u32, u16>,
    changed: Blocks,
}

/// `None` where the bytes make no sense. What no name leads to must not fail a comparison.
fn tolerate<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.fault::<DiskError>().is_some() => Ok(None),
        result => result.map(Some),
    }
}

fn changed_blocks(old: &Filesystem, new: &Filesystem) -> Result<Blocks> {
    let (size, mut changed) = (new.block_bytes(), Blocks::default());
    let window = &new.device.window;
    for bytes in image::changed_ranges(&new.device, old.device.image, new.device.image)? {
        let [start, end] =
            [bytes.start, bytes.end].map(|at| at.clamp(window.start, window.end) - window.start);
        if start < end {
            changed.insert(start / size..end.div_ceil(size));
        }
    }
    let (before, after) = (&old.journal.blocks, &new.journal.blocks);
    let mut replayed = Vec::new();
    for block in before.keys().chain(after.keys()).filter(|block| **block < new.superblock.blocks) {
        let is_same = before.get(block).is_some_and(|logged| {
            after.get(block) == Some(logged)
                && !changed.touches(logged.physical..logged.physical + 1)
        });
        replayed.extend((!is_same).then_some(*block));
    }
    replayed.into_iter().for_each(|block| changed.insert(block..block + 1));
    Ok(changed)
}

/// Every block that has a say in what the inode holds.
fn blocks_of(filesystem: &Filesystem, inode: &Inode) -> Result<Option<Vec<Range<u64>>>> {
    Ok(tolerate(filesystem.map(inode))?.map(|map| {
        let single = map.nodes.into_iter().chain(inode.xattr_block()).map(|at| at..at + 1);
        single.chain(map.extents.iter().map(|extent| extent.blocks())).collect()
    }))
}

/// Visits the inodes in use in those blocks of a group's table that are `wanted`.
fn scan_table(
    filesystem: &Filesystem,
    number: u32,
    group: &Group,
    wanted: impl Fn(u64) -> bool,
    mut each: impl FnMut(Inode) -> Result<()>,
) -> Result<()> {
    let superblock = &filesystem.superblock;
    let used = filesystem.bitmap(group.inode_bitmap)?;
    let per_block = superblock.block_bytes / superblock.inode_bytes as u64;
    let is_used = |slot: &u64| *slot < superblock.inodes_per_group.into() && used.has(*slot);
    for (first, block) in (0..).step_by(per_block as usize).zip(group.inode_table.clone()) {
        if !(first..first + per_block).any(|slot| is_used(&slot)) || !wanted(block) {
            continue;
        }
        let table = filesystem.block(block)?;
        let slots = (first..).zip(table.chunks(superblock.inode_bytes));
        for (slot, raw) in slots.filter(|(slot, _)| is_used(slot)) {
            let number = number * superblock.inodes_per_group + slot as u32 + 1;
            each(Inode { number, raw: raw.to_vec() })?;
        }
    }
    Ok(())
}

impl Dirty {
    /// The two must be laid out alike.
    pub fn find(old: &Filesystem, new: &Filesystem) -> Result<Self> {
        let changed = changed_blocks(old, new)?;
        let mut unexplained = changed.clone();
        let mut dirty =
            Self { inodes: HashSet::new(), dirs: BTreeSet::new(), files: BTreeMap::new(), changed };
        let mut found = Vec::new();
        for number in 0..new.superblock.groups {
            let group = new.group(number)?;
            let before = (number < old.superblock.groups).then(|| old.group(number)).transpose()?;
            let has_moved = before.is_none_or(|before| before.inode_table != group.inode_table);
            explain_group(new, number, &group, &mut unexplained)?;
            if !has_moved && !dirty.changed.touches(group.inode_table.clone()) {
                continue;
            }
            let wanted = |block| has_moved || dirty.changed.touches(block..block + 1);
            scan_table(new, number, &group, wanted, |inode| {
                found.push(inode);
                Ok(())
            })?;
            for inode in found.drain(..) {
                let before = tolerate(old.inode(inode.number))?.filter(|old| old.links() > 0);
                if before.as_ref().is_none_or(|before| !before.equal_but_for_atime(&inode)) {
                    dirty.add(new, &inode, before.is_some(), &mut unexplained)?;
                }
            }
        }
        for number in
            BTreeSet::from_iter(old.journal.fast.edited().chain(new.journal.fast.edited()))
        {
            if let Some(inode) = tolerate(new.inode(number))? {
                dirty.add(new, &inode, tolerate(old.inode(number))?.is_some(), &mut unexplained)?;
            }
        }
        if let Some(journal) = tolerate(new.inode(new.superblock.journal_inode()))? {
            blocks_of(new, &journal)?.into_iter().flatten().for_each(|run| unexplained.remove(run));
        }
        for number in 0..new.superblock.groups {
            if unexplained.0.is_empty() {
                break;
            }
            let each = |inode: Inode| {
                let blocks = blocks_of(new, &inode)?.unwrap_or_default();
                match blocks.into_iter().any(|run| dirty.changed.touches(run)) {
                    true => dirty.add(new, &inode, true, &mut unexplained),
                    false => Ok(()),
                }
            };
            scan_table(new, number, &new.group(number)?, |_| true, each)?;
        }
        Ok(dirty)
    }

    fn add(
        &mut self,
        new: &Filesystem,
        inode: &Inode,
        existed: bool,
        unexplained: &mut Blocks,
    ) -> Result<()> {
        blocks_of(new, inode)?.into_iter().flatten().for_each(|run| unexplained.remove(run));
        let is_named = inode.number == ROOT || inode.number >= new.superblock.first_inode;
        if !self.inodes.insert(inode.number) || !is_named || inode.links() == 0 {
            return Ok(());
        }
        if inode.is_dir() {
            self.dirs.insert(inode.number);
        } else if existed {
            self.files.insert(inode.number, inode.links());
        }
        check_limit(self.inodes.len(), MAX_DIRTY_INODES, "changed inodes")
    }

    /// Whether two versions of a file lie in the same blocks, none of which changed.
    pub fn is_untouched(&self, sides: [(&Filesystem, &Inode); 2]) -> Result<bool> {
        let [(old, before), (new, after)] = sides;
        if !before.has_blocks() || !after.has_blocks() || before.size() != after.size() {
            return Ok(false);
        }
        let extents = new.map(after)?.extents;
        Ok(!extents.iter().any(|extent| self.changed.touches(extent.blocks()))
            && extents == old.map(before)?.extents)
    }

    /// The directories that lead to a dirty inode, of which all under `top` are sure to be there.
    ///
    /// A file does not know its directories. So these are searched until each has all its names:
    /// the dirty ones, then those with inodes nearby, and only then the rest.
    pub fn trail(&self, new: &Filesystem, top: u32) -> Result<HashSet<u32>> {
        let mut search =
            Search { new, missing: self.files.clone(), parents: HashMap::new(), found: Vec::new() };
        for dir in &self.dirs {
            search.found.push(*dir);
            search.read(*dir)?;
        }
        let mut tried = 0;
        for file in self.files.keys() {
            for number in (file.saturating_sub(NEIGHBOURS).max(tried)..*file).rev() {
                if !search.missing.contains_key(file) {
                    break;
                }
                if tolerate(new.inode(number))?.is_some_and(|it| it.is_dir() && it.links() > 0) {
                    search.read(number)?;
                }
                tried = *file;
            }
        }
        let (mut pending, mut seen) = (VecDeque::from([top]), HashSet::from([top]));
        while let Some(dir) = pending.pop_front().filter(|_| !search.missing.is_empty()) {
            pending.extend(search.read(dir)?.into_iter().filter(|inner| seen.insert(*inner)));
        }
        let mut trail = HashSet::new();
        while let Some(dir) = search.found.pop() {
            if trail.insert(dir) {
                if !search.parents.contains_key(&dir) {
                    search.read(dir)?;
                }
                search.found.extend(search.parents.get(&dir));
            }
        }
        Ok(trail)
    }
}

/// Takes out of `unexplained` the group's own bookkeeping, and its free blocks.
fn explain_group(
    new: &Filesystem,
    number: u32,
    group: &Group,
    unexplained: &mut Blocks,
) -> Result<()> {
    let superblock = &new.superblock;
    let start = superblock.first_block + u64::from(number) * superblock.blocks_per_group;
    let end = start + superblock.blocks_per_group;
    let places = [superblock::OFFSET, superblock.descriptor_offset(number)];
    let own = places.map(|offset| offset / superblock.block_bytes);
    for block in own.into_iter().chain(group.block_bitmap).chain(group.inode_bitmap) {
        unexplained.remove(block..block.saturating_add(1));
    }
    unexplained.remove(group.inode_table.clone());
    let runs = Vec::from_iter(unexplained.within(start..end));
    if runs.is_empty() {
        return Ok(());
    }
    let used = new.bitmap(group.block_bitmap)?;
    for block in runs.into_iter().flat_map(|run| run.start.max(start)..run.end.min(end)) {
        if !used.has((block - start) / superblock.blocks_per_cluster) {
            unexplained.remove(block..block + 1);
        }
    }
    Ok(())
}

struct Search<'a> {
    new: &'a Filesystem<'a>,
    /// How many names of each file are still to be found.
    missing: BTreeMap<u32, u16>,
    /// Of each directory that was read.
    parents: HashMap<u32, u32>,
    /// The directories that are dirty, or name a dirty file.
    found: Vec<u32>,
}

impl Search<'_> {
    /// Returns the directories in `dir`.
    fn read(&mut self, dir: u32) -> Result<Vec<u32>> {
        let directory = self.new.inode(dir).and_then(|inode| self.new.directory(&inode));
        let Some(directory) = tolerate(directory)? else { return Ok(Vec::new()) };
        if self.parents.insert(dir, directory.parent).is_none() {
            for name in &directory.names {
                let Some(left) = self.missing.get_mut(&name.inode) else { continue };
                self.found.push(dir);
                *left -= 1;
                if *left == 0 {
                    self.missing.remove(&name.inode);
                }
            }
        }
        Ok(directory.names.iter().filter(|name| name.is_dir).map(|name| name.inode).collect())
    }
}

//! The files that differ between two versions of a disk.

use std::collections::{BTreeSet, HashMap, HashSet};

use bstr::BString;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::path;
use sbx_store::objects::{Entry, Image};
use sbx_store::{Result, parallel};

use super::View;
use super::directory::Directory;
use super::dirty::Dirty;
use super::error::{check_limit, check_path};
use super::inode::Inode;
use super::view::Disk;

/// About a million changes.
const MAX_CHANGE_BYTES: usize = 512 << 20;

/// An inode, and the directory that it was found in.
type Side = Option<(Inode, u32)>;

impl View<'_> {
    /// The changes at or under `inner`, a path in the disk at `at`, in no order.
    pub(super) fn diff_disk(
        &self,
        at: &[u8],
        images: [Option<Image>; 2],
        inner: &[u8],
        mtimes: bool,
    ) -> Result<Vec<Change>> {
        let [old, new] = images.map(|image| image.map(|image| self.open(at, image)).transpose());
        let disks = [old?, new?];
        let [old, new] =
            disks.each_ref().map(|disk| disk.as_ref().map_or(Ok(None), |disk| disk.resolve(inner)));
        let sides = [old?, new?];
        let mut shortcut = None;
        if let ([Some(old), Some(new)], [Some((before, _)), Some((after, _))]) = (&disks, &sides)
            && old.filesystem.is_laid_out_like(&new.filesystem)
            && (before.is_dir() && after.is_dir())
        {
            let dirty = Dirty::find(&old.filesystem, &new.filesystem)?;
            shortcut = Some(Shortcut { trail: dirty.trail(&new.filesystem, after.number)?, dirty });
        }
        let sizes = images.into_iter().flatten().map(|image| image.len);
        let allowance = sizes.fold(0, u64::saturating_add);
        let (changes, verdicts) = Default::default();
        let mut differ = Differ { disks, shortcut, mtimes, changes, bytes: 0, verdicts, allowance };
        parallel::run(|| differ.compare(path::join(at, inner), sides))?;
        // That path is the image's own.
        differ.changes.retain(|change| change.path != at);
        Ok(differ.changes)
    }
}

/// What the changed blocks say. Without it, all that lies under the path is compared.
struct Shortcut {
    dirty: Dirty,
    trail: HashSet<u32>,
}

struct Differ<'a> {
    disks: [Option<Disk<'a>>; 2],
    shortcut: Option<Shortcut>,
    mtimes: bool,
    changes: Vec<Change>,
    bytes: usize,
    /// Whether two inodes hold the same bytes, so that hard links are read once.
    verdicts: HashMap<[u32; 2], bool>,
    /// The bytes that may still be compared. Only files that share blocks can use them up.
    allowance: u64,
}

impl<'a> Differ<'a> {
    /// Calls `read` for each side that has something.
    fn both<S, T>(
        &self,
        sides: [Option<S>; 2],
        read: impl Fn(&Disk<'a>, S) -> Result<Option<T>>,
    ) -> Result<[Option<T>; 2]> {
        let one = |disk: &Option<Disk<'a>>, side: Option<S>| {
            disk.as_ref().zip(side).map_or(Ok(None), |(disk, side)| read(disk, side))
        };
        let [old, new] = sides;
        Ok([one(&self.disks[0], old)?, one(&self.disks[1], new)?])
    }

    fn compare(&mut self, path: BString, sides: [Side; 2]) -> Result<()> {
        check_path(&path)?;
        let present = sides.each_ref().map(Option::as_ref);
        let name = path::split(&path).1;
        let [mut old, new] =
            self.both(present, |disk, (inode, parent)| disk.entry(name, inode, *parent))?;
        if let (Some(old), Some(new)) = (&mut old, &new)
            && old.content().zip(new.content()).is_some()
            && self.same_content(&sides)?
        {
            old.body = new.body.clone();
        }
        let mtime = |entry: &Option<Entry>| entry.as_ref().map(|entry| entry.meta.mtime);
        if !diff::alike(old.as_ref(), new.as_ref()) || (self.mtimes && mtime(&old) != mtime(&new)) {
            self.push(Change { path: path.clone(), old, new, relinked: false })?;
        }
        let dirs = self.both(present, |disk, (inode, parent)| {
            let read = || disk.filesystem.child_directory(inode.number, *parent);
            inode.is_dir().then(read).transpose()
        })?;
        let numbers = present.map(|side| side.map_or(0, |(inode, _)| inode.number));
        self.compare_names(&path, dirs.map(Option::unwrap_or_default), numbers)
    }

    fn compare_names(
        &mut self,
        path: &[u8],
        dirs: [Directory; 2],
        numbers: [u32; 2],
    ) -> Result<()> {
        for name in BTreeSet::from_iter(dirs.iter().flat_map(|dir| &dir.names).map(|it| &it.name)) {
            let found = [0, 1].map(|side| dirs[side].find(name).map(|it| (it, numbers[side])));
            if let ([Some((old, _)), Some((new, _))], Some(shortcut)) = (found, &self.shortcut)
                && old.inode == new.inode
                && !shortcut.dirty.inodes.contains(&new.inode)
                && !shortcut.trail.contains(&new.inode)
            {
                continue;
            }
            let sides = self.both(found, |disk, (name, parent)| {
                Ok(Some((disk.filesystem.named_inode(name)?, parent)))
            })?;
            self.compare(path::join(path, name), sides)?;
        }
        Ok(())
    }

    fn same_content(&mut self, sides: &[Side; 2]) -> Result<bool> {
        let ([Some(old), Some(new)], [Some((before, _)), Some((after, _))]) = (&self.disks, sides)
        else {
            return Ok(false);
        };
        let (old, new, pair) = (&*old.filesystem, &*new.filesystem, [before.number, after.number]);
        if before.size() != after.size() {
            return Ok(false);
        }
        if let Some(verdict) = self.verdicts.get(&pair) {
            return Ok(*verdict);
        }
        let is_untouched = |it: &Shortcut| it.dirty.is_untouched([(old, before), (new, after)]);
        let verdict = self.shortcut.as_ref().map_or(Ok(false), is_untouched)?
            || old.file(before)?.equals(&new.file(after)?, &mut self.allowance)?;
        self.verdicts.insert(pair, verdict);
        Ok(verdict)
    }

    fn push(&mut self, change: Change) -> Result<()> {
        let entries = change.old.iter().chain(&change.new);
        let xattrs = entries.clone().flat_map(|entry| &entry.meta.xattrs);
        let targets = entries.filter(|entry| entry.content().is_none()).map(Entry::size);
        self.bytes += size_of::<Change>() + change.path.len() + targets.sum::<u64>() as usize;
        self.bytes += xattrs.map(|xattr| size_of_val(xattr) + xattr.1.len()).sum::<usize>();
        self.changes.push(change);
        check_limit(self.bytes, MAX_CHANGE_BYTES, "bytes in a list of changes")
    }
}

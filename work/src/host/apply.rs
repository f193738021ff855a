//! Turning a directory that holds one tree into another, touching only what differs.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bstr::{BString, ByteSlice};
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sbx_store::content::{dir, links, path};
use sbx_store::objects::{Body, Content, DirId, Entry, Meta, Timestamp, Tree};
use sbx_store::storage::Objects;
use sbx_store::{Error, Result, Task, parallel};

use super::attributes::{DEFAULT_ACL, Handle, Present, is_beyond_us};
use super::fill::Filler;
use super::listing::Listing;
use super::privileges::Privileges;
use super::read_file::MappedWrites;
use super::stat::{Settling, Stamp, Stat};
use super::stat_cache::{Seen, StatCache, path_key};
use super::way::Way;
use super::written_pages::WrittenPages;
use super::{beneath, logs, mounts};
use crate::builds::Retimed;

#[derive(Default)]
pub(crate) struct ApplyOptions {
    /// Overwrite even what changed since the directory was read.
    pub discard: bool,
    pub way: Way,
    pub retimed: Retimed,
    /// The directory is a mount that sbx made, whose files lie in the store.
    pub is_own_mount: bool,
}

pub(crate) struct Applied {
    /// Whether every owner, device and xattr could be restored.
    pub is_complete: bool,
    /// Drop it before the files are handed to their user, and no sooner than need be.
    pub settling: Settling,
}

/// `cache` goes from describing `from` to `to`.
pub(crate) fn apply(
    objects: &dyn Objects,
    task: &Task,
    root: &Path,
    from: Option<&Tree>,
    to: &Tree,
    cache: &mut StatCache,
    options: ApplyOptions,
) -> Result<Applied> {
    let root_dir = beneath::open_reachable(task, root)?;
    if from == Some(to) {
        return Ok(Applied { is_complete: true, settling: Settling(Timestamp::default()) });
    }
    let groups = links::load(objects, to)?;
    let applier = Applier {
        objects: &WrittenPages::new(objects),
        task,
        root,
        root_dir: root_dir.as_fd(),
        privileges: Privileges::of(task, root_dir.as_fd(), options.is_own_mount),
        options,
        hides_mapped_writes: mounts::filesystem(root_dir.as_fd())
            .is_none_or(|it| matches!(it.mapped, MappedWrites::Unseen)),
        creator: (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
        relinked: links::regrouped(objects, from, to)?,
        group_of: groups
            .iter()
            .zip(0..)
            .flat_map(|(group, at)| group.iter().map(move |path| (path, at)))
            .collect(),
        first_made: groups.iter().map(|_| Mutex::default()).collect(),
        late_links: Mutex::default(),
        cache: Mutex::new(cache),
        incomplete: AtomicBool::new(false),
        newest_ctime: Mutex::default(),
    };
    parallel::run(|| {
        let ApplyOptions { way, discard, .. } = &applier.options;
        let place = (root, root_dir.as_fd());
        logs::put_back(applier.objects, task, place, way, *discard, applier.privileges)?;
        applier.dir(root_dir.as_fd(), b"", from.map(|tree| tree.root), Some(to.root), 0)?;
        applier.finish_dir(root_dir.as_fd(), b"", &to.meta)?;
        applier.make_late_links()
    })?;
    let settling = Settling(*applier.newest_ctime.lock());
    Ok(Applied { is_complete: !applier.incomplete.load(Relaxed), settling })
}

struct Applier<'a> {
    objects: &'a WrittenPages<'a>,
    task: &'a Task,
    root: &'a Path,
    root_dir: BorrowedFd<'a>,
    privileges: Privileges,
    options: ApplyOptions,
    hides_mapped_writes: bool,
    creator: (u32, u32),
    /// Paths whose hard links change, sorted. They are made anew even if their entries are equal.
    relinked: Vec<BString>,
    group_of: HashMap<&'a BString, usize>,
    /// For each group of hard links, the path that gets the data.
    first_made: Vec<Mutex<Option<BString>>>,
    /// The other paths, each with that first one.
    late_links: Mutex<Vec<(BString, BString)>>,
    cache: Mutex<&'a mut StatCache>,
    incomplete: AtomicBool,
    newest_ctime: Mutex<Timestamp>,
}

/// A name in an open directory.
#[derive(Clone, Copy)]
struct Spot<'a> {
    dir: BorrowedFd<'a>,
    name: &'a [u8],
    path: &'a BString,
    /// What a file created here starts out with.
    fresh: Present,
}

fn temporary_name(path: &[u8]) -> Vec<u8> {
    format!(".sbx-{}-{}", std::process::id(), hex::encode(path_key(path))).into_bytes()
}

/// Removes a file that could not be finished.
fn abandon(dir: BorrowedFd, name: &[u8]) {
    let _ = fs::unlinkat(dir, name, AtFlags::empty());
}

impl Applier<'_> {
    fn dir(
        &self,
        dir: BorrowedFd,
        path: &[u8],
        from: Option<DirId>,
        to: Option<DirId>,
        depth: usize,
    ) -> Result<()> {
        path::check_depth(depth)?;
        let (old, new) = (dir::load(self.objects, from)?, dir::load(self.objects, to)?);
        let key = path_key(path);
        let seen = self.cache.lock().0.remove(&key).filter(|seen| Some(seen.dir) == from);
        let stat = self.unlock(dir).map_err(self.failure("write to", path))?;
        let inherits_acl = fs::fgetxattr(dir, DEFAULT_ACL, &mut [0u8; 0]).is_ok();
        let owner = (stat.mode & 0o2000 == 0).then_some(self.creator);
        let fresh = Present { owner, may_have_xattrs: inherits_acl };

        let mut old_stamps = seen.iter().flat_map(|seen| seen.stamps.iter().copied());
        let mut pairs: Vec<_> = dir::pair(&old, &new)
            .map(|(old, new)| (old, new, old.and_then(|_| old_stamps.next())))
            .collect();
        let is_image = |entry: &Entry| matches!(entry.body, Body::File(Content::Image(_)));
        let (images, others): (Vec<_>, Vec<_>) = pairs
            .iter_mut()
            .filter(|(old, new, _)| old != new || !self.relinked.is_empty())
            .partition(|(_, new, _)| new.is_some_and(is_image));
        let update = |(old, new, stamp): &mut (Option<&Entry>, Option<&Entry>, Option<Stamp>)| {
            let Some(Entry { name, .. }) = old.or(*new) else { return Ok(()) };
            let spot = Spot { dir, name, path: &path::join(path, name), fresh };
            let updated = self.entry(spot, *old, *new, stamp.unwrap_or(Stamp::UNTRUSTED), depth);
            updated.map(|updated| *stamp = updated)
        };
        others.into_par_iter().try_for_each(update)?;
        // Last and in turn, so that a guest's memory finds the pages of its disks written.
        images.into_iter().try_for_each(update)?;
        let stamps = pairs.iter().filter(|(_, new, _)| new.is_some());
        let stamps = stamps.map(|(_, _, stamp)| stamp.unwrap_or(Stamp::UNTRUSTED)).collect();
        let seen = to.map(|dir| Arc::new(Seen { dir, stamps, listing: Listing::UNKNOWN }));
        self.cache.lock().0.extend(seen.map(|seen| (key, seen)));
        Ok(())
    }

    /// Returns the stamp of `new`.
    fn entry(
        &self,
        spot: Spot,
        mut old: Option<&Entry>,
        new: Option<&Entry>,
        stamp: Stamp,
        depth: usize,
    ) -> Result<Option<Stamp>> {
        let relinked = self.relinked.binary_search(spot.path).is_ok();
        let inside = [spot.path.as_slice(), b"/"].concat();
        let first_inside = self.relinked.get(self.relinked.partition_point(|path| *path < inside));
        let relinked_inside = first_inside.is_some_and(|path| path.starts_with(&inside));
        if old == new && !relinked && !relinked_inside {
            return Ok(Some(stamp));
        }
        self.task.advance(0, 1)?;
        let Way { mounts, logs, ignored, .. } = &self.options.way;
        if ignored.contains(spot.path) {
            return Ok(None);
        }
        if mounts.contains(spot.path) {
            self.task.warn(format!("{:?} is a mount, and is left as it is", spot.path));
        }
        if mounts.contains(spot.path) || logs.iter().any(|log| log.path == *spot.path) {
            return Ok(Some(Stamp::UNTRUSTED));
        }
        let is_dir = |entry: Option<&Entry>| entry.map(|entry| entry.dir().is_some());
        if let Some(gone) = old.take_if(|old| is_dir(Some(old)) != is_dir(new)) {
            self.remove(spot, gone, depth)?;
        }
        let Some(new) = new else { return Ok(None) };
        Ok(Some(match (old, new.dir()) {
            (_, Some(contents)) => self.subdir(spot, old, new, contents, relinked_inside, depth)?,
            (Some(old), None) if old.body == new.body && !relinked && stamp != Stamp::ABSENT => {
                self.reattribute(spot, old, new, stamp)?
            }
            _ => self.make(spot, old, new, relinked)?,
        }))
    }

    fn subdir(
        &self,
        spot: Spot,
        old: Option<&Entry>,
        new: &Entry,
        contents: DirId,
        relinked_inside: bool,
        depth: usize,
    ) -> Result<Stamp> {
        if old.is_none() {
            self.create(spot, || fs::mkdirat(spot.dir, spot.name, Mode::RWXU))?;
        }
        let dir =
            beneath::open_dir(spot.dir, spot.name).map_err(self.failure("open", spot.path))?;
        let from = old.and_then(Entry::dir);
        if from != Some(contents) || relinked_inside {
            self.dir(dir.as_fd(), spot.path, from, Some(contents), depth + 1)?;
        }
        self.finish_dir(dir.as_fd(), spot.path, &new.meta)?;
        self.stamp(Handle::Open(dir.as_fd()), spot, Some(contents))
    }

    fn finish_dir(&self, dir: BorrowedFd, path: &[u8], meta: &Meta) -> Result<()> {
        let stat = Stat::of(dir).map_err(self.failure("read", path))?;
        self.set_attributes(Handle::Open(dir), path, meta, Present::existing(&stat))
    }

    fn reattribute(&self, spot: Spot, old: &Entry, new: &Entry, stamp: Stamp) -> Result<Stamp> {
        let handle = Handle::Named(spot.dir, spot.name);
        let keeps_mtime = self.options.retimed.get(spot.path) == Some(&old.meta.mtime);
        if keeps_mtime && old.meta.equal_but_for_mtime(&new.meta) {
            return Ok(Stamp::UNTRUSTED);
        }
        let stat = match handle.stat() {
            Err(Errno::NOENT) => return self.make(spot, None, new, false),
            stat => stat.map_err(self.failure("read", spot.path))?,
        };
        // The inode's other names may lie outside the workspace, as in a package manager's cache.
        if stat.links > 1 || self.group_of.contains_key(spot.path) {
            return self.make(spot, Some(old), new, true);
        }
        self.restore(handle, spot.path, &new.meta, Present::existing(&stat))?;
        // The data was not written here, so only an unbroken chain of stamps vouches for it.
        if stat.stamp(spot.name, None) == stamp {
            self.stamp(handle, spot, None)
        } else {
            Ok(Stamp::UNTRUSTED)
        }
    }

    /// Makes anything but a directory. What it replaces stays until the new file is whole.
    fn make(&self, spot: Spot, old: Option<&Entry>, new: &Entry, relinked: bool) -> Result<Stamp> {
        if let Some(group) = self.group_of.get(spot.path) {
            let first =
                self.first_made[*group].lock().get_or_insert_with(|| spot.path.clone()).clone();
            if first != *spot.path {
                old.map_or(Ok(()), |old| self.remove(spot, old, 0))?;
                self.late_links.lock().push((first, spot.path.clone()));
                return Ok(Stamp::UNTRUSTED);
            }
        }
        if let Some(old) = old.filter(|_| !relinked)
            && let Some(stamp) = self.patch_image(spot, old, new)?
        {
            return Ok(stamp);
        }
        let Some(old) = old else { return self.make_new(spot, new) };
        let temporary = temporary_name(spot.path);
        let made = self.make_new(Spot { name: &temporary, ..spot }, new).and_then(|stamp| {
            if stamp == Stamp::ABSENT {
                return self.remove(spot, old, 0).map(|()| stamp);
            }
            self.check_unchanged(spot, old)?;
            fs::renameat(spot.dir, temporary.as_slice(), spot.dir, spot.name)
                .map_err(self.failure("replace", spot.path))?;
            self.stamp(Handle::Named(spot.dir, spot.name), spot, None)
        });
        made.inspect_err(|_| abandon(spot.dir, &temporary))
    }

    fn make_new(&self, spot: Spot, new: &Entry) -> Result<Stamp> {
        let node = |kind, device| {
            self.create(spot, || {
                fs::mknodat(spot.dir, spot.name, kind, Mode::RUSR | Mode::WUSR, device)
            })
        };
        let mut file = None;
        match &new.body {
            Body::File(content) => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
                let file = file
                    .insert(self.create(spot, || beneath::open_file(spot.dir, spot.name, flags))?);
                let filled = Filler {
                    objects: self.objects,
                    task: self.task,
                    file,
                    path: &self.host_path(spot.path),
                }
                .fill(*content);
                filled.inspect_err(|_| abandon(spot.dir, spot.name))?;
            }
            Body::Symlink(target) => {
                self.create(spot, || fs::symlinkat(target.as_slice(), spot.dir, spot.name))?
            }
            Body::Fifo => node(FileType::Fifo, 0)?,
            Body::CharDevice(device) | Body::BlockDevice(device) => {
                let kind = if matches!(new.body, Body::CharDevice(_)) {
                    FileType::CharacterDevice
                } else {
                    FileType::BlockDevice
                };
                let made = match self.privileges.are_allowed {
                    true => node(kind, fs::makedev(device.major, device.minor)),
                    false => Err(self.failure("create", spot.path)(Errno::PERM)),
                };
                match made {
                    Err(Error::Io { source, .. })
                        if Errno::from_io_error(&source).is_some_and(is_beyond_us) =>
                    {
                        self.incomplete.store(true, Relaxed);
                        return Ok(Stamp::ABSENT);
                    }
                    made => made?,
                }
            }
            Body::Dir(_) => return Ok(Stamp::UNTRUSTED),
        }
        let handle = file
            .as_ref()
            .map_or(Handle::Named(spot.dir, spot.name), |file| Handle::Open(file.as_fd()));
        self.restore(handle, spot.path, &new.meta, spot.fresh)?;
        self.stamp(handle, spot, None)
    }

    /// `None` when the file has to be written anew.
    fn patch_image(&self, spot: Spot, old: &Entry, new: &Entry) -> Result<Option<Stamp>> {
        let (Some(Content::Image(from)), Some(Content::Image(to))) = (old.content(), new.content())
        else {
            return Ok(None);
        };
        let Ok(file) = beneath::open_file(spot.dir, spot.name, OFlags::WRONLY) else {
            return Ok(None);
        };
        let stat = Stat::of(&file).map_err(self.failure("read", spot.path))?;
        if (stat.kind, stat.links, stat.size, stat.mtime)
            != (FileType::RegularFile, 1, from.len, old.meta.mtime)
        {
            return Ok(None);
        }
        Filler {
            objects: self.objects,
            task: self.task,
            file: &file,
            path: &self.host_path(spot.path),
        }
        .patch(from, to)?;
        let handle = Handle::Open(file.as_fd());
        self.restore(handle, spot.path, &new.meta, Present::existing(&stat))?;
        self.stamp(handle, spot, None).map(Some)
    }

    /// Links come last, when every first name exists; each directory is then put back as it was.
    fn make_late_links(&self) -> Result<()> {
        for (first, path) in std::mem::take(&mut *self.late_links.lock()) {
            let link = || -> std::io::Result<()> {
                let (source, source_name) = beneath::open_parent(self.root_dir, &first)?;
                let (parent, name) = beneath::open_parent(self.root_dir, &path)?;
                let dir = beneath::open_dir(parent.as_fd(), b".")?;
                let stat = self.unlock(dir.as_fd())?;
                match fs::linkat(source, source_name, &dir, name, AtFlags::empty()) {
                    // A device that could not be made.
                    Err(Errno::NOENT) if self.incomplete.load(Relaxed) => {}
                    linked => linked?,
                }
                let present = Present { may_have_xattrs: false, ..Present::existing(&stat) };
                Ok(Handle::Open(dir.as_fd())
                    .restore(&stat.meta(Vec::new()), present, true)
                    .map(drop)?)
            };
            link().map_err(self.failure("link", &path))?;
        }
        Ok(())
    }

    fn remove(&self, spot: Spot, old: &Entry, depth: usize) -> Result<()> {
        let flags = if let Some(contents) = old.dir() {
            match beneath::open_dir(spot.dir, spot.name) {
                Err(Errno::NOENT) => return Ok(()),
                dir => self.dir(
                    dir.map_err(self.failure("open", spot.path))?.as_fd(),
                    spot.path,
                    Some(contents),
                    None,
                    depth + 1,
                )?,
            }
            if self.options.way.kept_dirs.contains(spot.path) {
                return Ok(());
            }
            AtFlags::REMOVEDIR
        } else {
            self.check_unchanged(spot, old)?;
            AtFlags::empty()
        };
        match fs::unlinkat(spot.dir, spot.name, flags) {
            Err(Errno::NOENT) => {}
            Err(Errno::NOTEMPTY | Errno::BUSY) if old.dir().is_some() => {
                self.task.warn(format!(
                    "{:?} is kept, since it holds files that are not stored",
                    spot.path
                ));
            }
            removed => removed.map_err(self.failure("remove", spot.path))?,
        }
        Ok(())
    }

    /// Refuses to destroy bytes written since the scan that saved `old`.
    fn check_unchanged(&self, spot: Spot, old: &Entry) -> Result<()> {
        let Ok(stat) = Stat::at(spot.dir, spot.name) else { return Ok(()) };
        let is_saved = stat.kind != FileType::RegularFile
            || (stat.size, stat.mtime) == (old.size(), old.meta.mtime);
        if is_saved || self.options.discard {
            Ok(())
        } else {
            Err(Error::ChangedMeanwhile(spot.path.clone()))
        }
    }

    /// Runs `create`, making way only if a socket, which no commit holds, has the name.
    fn create<T>(&self, spot: Spot, create: impl Fn() -> rustix::io::Result<T>) -> Result<T> {
        match create() {
            Err(Errno::EXIST)
                if Stat::at(spot.dir, spot.name)
                    .is_ok_and(|stat| stat.kind == FileType::Socket) =>
            {
                fs::unlinkat(spot.dir, spot.name, AtFlags::empty()).and_then(|()| create())
            }
            Err(Errno::EXIST) => return Err(Error::ChangedMeanwhile(spot.path.clone())),
            created => created,
        }
        .map_err(self.failure("create", spot.path))
    }

    /// Makes a read-only directory writable, and returns its status from before.
    fn unlock(&self, dir: BorrowedFd) -> rustix::io::Result<Stat> {
        let stat = Stat::of(dir)?;
        if stat.mode & 0o700 != 0o700 && stat.uid == self.creator.0 {
            Handle::Open(dir).set_mode(stat.mode | 0o700)?;
        }
        Ok(stat)
    }

    /// For anything but a directory.
    fn restore(&self, handle: Handle, path: &[u8], meta: &Meta, present: Present) -> Result<()> {
        let cut = self.privileges.cut(meta);
        self.incomplete.fetch_or(cut.is_some(), Relaxed);
        self.set_attributes(handle, path, cut.as_ref().unwrap_or(meta), present)
    }

    fn set_attributes(
        &self,
        handle: Handle,
        path: &[u8],
        meta: &Meta,
        present: Present,
    ) -> Result<()> {
        let retimed = self.options.retimed.get(path.as_bstr());
        let retimed = retimed.map(|&mtime| Meta { mtime, ..meta.clone() });
        let complete = handle
            .restore(retimed.as_ref().unwrap_or(meta), present, true)
            .map_err(self.failure("set the attributes of", path))?;
        self.incomplete.fetch_or(!complete, Relaxed);
        Ok(())
    }

    fn stamp(&self, handle: Handle, spot: Spot, contents: Option<DirId>) -> Result<Stamp> {
        let stat = handle.stat().map_err(self.failure("read", spot.path))?;
        let may_change_unseen =
            self.hides_mapped_writes && stat.kind == FileType::RegularFile && stat.size > 0;
        if stat.has_coarse_times()
            || may_change_unseen
            || self.options.retimed.contains_key(spot.path)
        {
            return Ok(Stamp::UNTRUSTED);
        }
        let mut newest = self.newest_ctime.lock();
        *newest = stat.ctime.max(*newest);
        drop(newest);
        Ok(stat.stamp(spot.name, contents))
    }

    fn host_path(&self, path: &[u8]) -> PathBuf {
        self.root.join(path::as_host(path))
    }

    fn failure<E: Into<std::io::Error>>(
        &self,
        action: &'static str,
        path: &[u8],
    ) -> impl FnOnce(E) -> Error {
        move |error| Error::Io { action, path: self.host_path(path), source: error.into() }
    }
}

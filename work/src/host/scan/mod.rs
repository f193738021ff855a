//! Reading a directory into a tree, on all cores, without writing anything inside it.

mod entry;
mod file;
mod instant;
mod unfinished;

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bstr::{BString, ByteSlice};
use foldhash::HashMap;
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use sbx_store::content::{diff, dir, links, path, read};
use sbx_store::objects::{Body, DirId, Entry, Meta, Timestamp, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, IoContext, Result, parallel, unless_lost};

use self::instant::{Manner, Pass};
use self::unfinished::{Slot, Unfinished};
use super::attributes::Handle;
use super::ignore_rules::{self, Rules};
use super::lazy_dir::LazyDir;
use super::listing::Listing;
use super::mounts::Filesystem;
use super::stat::{Stamp, Stat, file_clock};
use super::stat_cache::{PathKey, Seen, StatCache, path_key};
use super::{Owners, beneath, mounts};
use crate::capture::Standstill;

/// The names that one thread glances at in a row.
const GLANCES: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct ScanOptions<'a> {
    /// What the directory held before. It says which files are images.
    pub previous: Option<&'a Tree>,
    /// Whether all of `previous` is known to be in the store.
    pub reusable: bool,
    /// What the directory is about to become. Whatever is in its way is read even if ignored.
    pub target: Option<&'a Tree>,
    /// What an operation that is being undone wrote. It is read even if ignored.
    pub undone: Option<&'a Tree>,
    /// From [`coming_ignore_files`]. What they ignore is left out too, unless `previous` has it.
    pub coming_ignore_files: &'a HashMap<BString, Vec<u8>>,
    /// For an overlay's upper: the tree whose `.sbxignore` files show through.
    pub below: Option<&'a Tree>,
    pub use_ignore_files: bool,
    pub allow_changing: bool,
    /// The files are about to be thrown away, so modes that bar reading may be changed.
    pub discarding: bool,
    /// Owners, devices and xattrs that could not be restored are carried over from `previous`.
    pub lossy: bool,
    pub owners: &'a Owners,
    pub standstill: Option<&'a dyn Standstill>,
    pub flush: Flush<'a>,
    pub store: &'a Path,
    /// Where programs see the files: for an overlay's upper, the mount.
    pub seen_at: &'a Path,
}

/// Brings into the files what programs have stored through mappings that do not share their pages.
pub(crate) type Flush<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub(crate) struct Scanned {
    pub tree: Tree,
    pub unsettled: Vec<BString>,
    pub cache: StatCache,
    /// For how long its writers stood still.
    pub pause: Duration,
    /// Whether anything was left out by an ignore file.
    pub has_ignored: bool,
}

/// Reads the directory as it was at one instant, unless `writer` is dry.
pub(crate) fn scan(
    writer: &Writer,
    root: &Path,
    cache: &StatCache,
    options: ScanOptions,
) -> Result<Scanned> {
    if options.store.starts_with(root.canonicalize().context("open", root)?) {
        return Err(Error::StoreInside { store: options.store.into(), dir: root.into() });
    }
    parallel::run(|| instant::scan(writer, root, cache, options))
}

/// The text of each `.sbxignore` that `target` brings back or changes, by its directory.
pub(crate) fn coming_ignore_files(
    writer: &Writer,
    head: &Tree,
    target: &Tree,
) -> Result<HashMap<BString, Vec<u8>>> {
    let mut files = HashMap::default();
    for change in
        unless_lost(diff::trees(writer, Some(head), target, &[]), true)?.unwrap_or_default()
    {
        let (dir, name) = path::split(&change.path);
        let new = change.new.as_ref().filter(|_| name == ignore_rules::FILE_NAME);
        if let Some(content) = new.and_then(Entry::content) {
            let text = read::to_vec(writer, content, ignore_rules::MAX_BYTES)?;
            files.extend(text.map(|text| (dir.into(), text)));
        }
    }
    Ok(files)
}

/// One pass over the directory.
struct Scanner<'a> {
    writer: &'a Writer<'a>,
    root: &'a Path,
    cache: &'a StatCache,
    /// What the last pass read and could not store.
    unfinished: &'a HashMap<PathKey, Unfinished>,
    options: ScanOptions<'a>,
    pass: Pass,
    is_first: bool,
    store: (u64, u64),
    gathered: Gathered,
}

#[derive(Default)]
struct Gathered {
    seen: Mutex<HashMap<PathKey, Arc<Seen>>>,
    unfinished: Mutex<HashMap<PathKey, Unfinished>>,
    inodes: Mutex<HashMap<(u64, u64), Names>>,
    /// The bytes of files that were copied aside.
    copied: AtomicU64,
    has_ignored: AtomicBool,
}

/// The paths of one inode with several links.
struct Names {
    paths: Vec<BString>,
    stat: Stat,
    /// Whether it had one status under every name.
    consistent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Everything,
    Ruled,
    /// Inside an ignored directory: only what the target would overwrite.
    OnlyInTheWay,
}

#[derive(Clone, Copy)]
struct Status {
    stat: Stat,
    /// Read just before `stat`.
    clock: Timestamp,
}

impl Status {
    /// `None` while a change could still leave it as it is.
    fn stamp(&self, name: &[u8], contents: Option<DirId>) -> Option<Stamp> {
        self.stat.was_settled_at(self.clock).then(|| self.stat.stamp(name, contents))
    }
}

/// The directory being read, and the same place in the stored trees.
#[derive(Clone, Copy)]
struct Place<'a> {
    dir: BorrowedFd<'a>,
    path: &'a [u8],
    depth: usize,
    status: Status,
    filesystem: Filesystem,
    rules: Option<&'a Rules<'a>>,
    coming_rules: Option<&'a Rules<'a>>,
    scope: Scope,
    previous: &'a LazyDir<'a>,
    target: &'a LazyDir<'a>,
    undone: &'a LazyDir<'a>,
    below: &'a LazyDir<'a>,
}

/// Finds a stamp among those that a directory had.
struct Known<'a> {
    stamps: &'a [Stamp],
    positions: OnceLock<HashMap<Stamp, usize>>,
    unstored: HashMap<Stamp, &'a Slot>,
}

impl Known<'_> {
    fn find(&self, likely: usize, stamp: Stamp) -> Option<Found> {
        if self.stamps.get(likely) == Some(&stamp) {
            return Some(Found::Unchanged(likely));
        }
        let positions =
            self.positions.get_or_init(|| self.stamps.iter().copied().zip(0..).collect());
        let stored = positions.get(&stamp).copied().map(Found::Unchanged);
        stored.or_else(|| Some(Found::Read(Box::new(Slot::clone(self.unstored.get(&stamp)?)))))
    }
}

enum Found {
    Nothing,
    /// The entry at this position in the cached directory.
    Unchanged(usize),
    Read(Box<Slot>),
}

impl Scanner<'_> {
    fn store_inode(store: &Path) -> Result<(u64, u64)> {
        let stat = Stat::at(rustix::fs::CWD, store.as_os_str().as_encoded_bytes());
        Ok(stat.context("read", store)?.inode)
    }

    /// Reads everything, and returns the root's attributes and contents.
    fn top(&self) -> Result<(Meta, Option<DirId>)> {
        let Self { writer, root, options, .. } = *self;
        let dir = beneath::open_reachable(writer.task(), root)?;
        let clock = file_clock();
        let stat = Stat::of(&dir).context("read", root)?;
        let side = |tree: Option<&Tree>, may_lack| {
            LazyDir::new(writer, tree.map(|tree| tree.root), may_lack)
        };
        let contents = self.dir(Place {
            dir: dir.as_fd(),
            path: b"",
            depth: 0,
            status: Status { stat, clock },
            filesystem: mounts::filesystem(dir.as_fd()).unwrap_or(Filesystem::UNTRUSTED),
            rules: None,
            coming_rules: None,
            scope: if options.use_ignore_files { Scope::Ruled } else { Scope::Everything },
            previous: &side(options.previous, !options.reusable),
            target: &side(options.target, false),
            undone: &side(options.undone, true),
            below: &side(options.below, false),
        })?;
        let meta = stat.meta(self.dir_xattrs(dir.as_fd(), b"")?);
        Ok((self.adjust(meta, options.previous.map(|tree| &tree.meta)), contents))
    }

    /// Stores what a good pass has left unstored.
    fn finish(self, (meta, root): (Meta, Option<DirId>), pause: Duration) -> Result<Scanned> {
        let root = root.map_or_else(|| self.finish_dir(b""), Ok)?;
        let Gathered { seen, inodes, has_ignored, .. } = self.gathered;
        let mut tree = Tree { meta, root, links: Default::default() };
        let (groups, racy): (Vec<_>, Vec<_>) =
            inodes.into_inner().into_values().partition(|names| names.consistent);
        let mut groups: Vec<_> = groups.into_iter().map(|names| names.paths).collect();
        let racy = racy.into_iter().map(|names| names.paths).collect();
        groups.extend(links::regroup(self.writer, &tree, racy)?);
        tree.links = links::write(self.writer, groups)?;
        let is_exact = self.pass.manner != Manner::Once || self.writer.is_dry();
        Ok(Scanned {
            tree,
            unsettled: if is_exact { Vec::new() } else { self.pass.changing() },
            cache: StatCache(seen.into_inner()),
            pause,
            has_ignored: has_ignored.into_inner(),
        })
    }

    /// `None` if it is left unfinished.
    fn dir(&self, place: Place) -> Result<Option<DirId>> {
        path::check_depth(place.depth)?;
        let key = path_key(place.path);
        let cached = self.cache.0.get(&key);
        let listing = self.list(&place, cached.map(|seen| &seen.listing))?;
        let names = listing.names();
        let rules = self.rules(&place, &names)?;
        let coming = self.options.coming_ignore_files.get(place.path.as_bstr());
        let parse =
            |text: &Vec<u8>| Rules::parse(self.writer.task(), place.path, text, place.coming_rules);
        let coming = coming.map(parse).transpose()?;
        let place = Place {
            rules: rules.as_ref().or(place.rules),
            coming_rules: coming.as_ref().or(place.coming_rules),
            ..place
        };
        let unstored = self.unfinished.get(&key).into_iter().flat_map(|dir| &dir.slots);
        let known = Known {
            stamps: cached.map_or(&[], |seen| &seen.stamps),
            positions: OnceLock::new(),
            unstored: unstored.map(|slot| (slot.stamp, slot)).collect(),
        };
        let mut found = self.entries(&place, &names, &known)?;
        found.retain(|found| !matches!(found, Found::Nothing));
        self.writer.task().advance(0, if self.is_first { found.len() as u64 } else { 0 })?;

        let on_disk = known.stamps.iter().filter(|stamp| **stamp != Stamp::ABSENT).count();
        let unchanged = found.len() == on_disk
            && found.iter().all(|found| matches!(found, Found::Unchanged(_)));
        if let Some(seen) = cached.filter(|_| unchanged) {
            let now = match seen.listing.stamp == listing.stamp {
                true => Arc::clone(seen),
                false => Arc::new(Seen { listing, ..Seen::clone(seen) }),
            };
            self.gathered.seen.lock().insert(key, now);
            return Ok(Some(seen.dir));
        }
        let like = match cached {
            Some(seen) => Some(seen.dir),
            None if self.options.reusable => place.previous.id()?,
            None => None,
        };
        let slots = self.slots(&place, &names, cached.map(Arc::as_ref), found)?;
        let dir = Unfinished { slots, listing, like };
        if dir.slots.iter().all(|slot| slot.later.is_none()) {
            return self.store_dir(place.path, dir).map(Some);
        }
        self.gathered.unfinished.lock().insert(key, dir);
        Ok(None)
    }

    fn list(&self, place: &Place, cached: Option<&Listing>) -> Result<Listing> {
        let stamp = place.status.stamp(b"", None).filter(|_| place.filesystem.is_local);
        if let Some(cached) = cached.filter(|cached| stamp == Some(cached.stamp)) {
            return Ok(cached.clone());
        }
        let listing = Listing::read(place.dir, stamp.unwrap_or(Stamp::UNTRUSTED));
        self.recheck(place.dir, place.path)?;
        listing.map_err(|error| self.failure("list", place.path, error))
    }

    /// Notices a change of the directory since its status was taken.
    fn recheck(&self, dir: BorrowedFd, path: &[u8]) -> Result<()> {
        let stat = Stat::of(dir).map_err(|error| self.failure("read", path, error))?;
        self.pass.notice(&stat, || path.into());
        Ok(())
    }

    fn dir_xattrs(&self, dir: BorrowedFd, path: &[u8]) -> Result<Vec<(BString, BString)>> {
        let xattrs = Handle::Open(dir).xattrs();
        self.recheck(dir, path)?;
        xattrs.map_err(|error| self.failure("read the xattrs of", path, error))
    }

    /// Most entries need one `stat` and nothing more, which is less than handing them to another
    /// thread costs. So those are done in rows, and only the rest are shared out one by one.
    fn entries(&self, place: &Place, names: &[&[u8]], known: &Known) -> Result<Vec<Found>> {
        let mut found: Vec<_> = names.iter().map(|_| Found::Nothing).collect();
        let row = |(row, found): (usize, &mut [Found])| {
            let (clock, mut rest) = (file_clock(), Vec::new());
            for (at, found) in (row * GLANCES..).zip(found) {
                let name = names[at];
                let stat = (!known.stamps.is_empty()).then(|| Stat::at(place.dir, name).ok());
                let stat = stat.flatten();
                match stat.filter(|stat| stat.kind != FileType::Directory && stat.links == 1) {
                    Some(stat)
                        if self.scope(place, name, &stat)?.is_some()
                            && let Some(unchanged) = known.find(at, stat.stamp(name, None)) =>
                    {
                        *found = unchanged;
                    }
                    _ => rest.push((at, stat.map(|stat| Status { stat, clock }), found)),
                }
            }
            rest.into_par_iter().try_for_each(|(at, status, found)| {
                let entry = self.entry(place, names[at], status, &|stamp| known.find(at, stamp));
                entry.map(|entry| *found = entry)
            })
        };
        found.par_chunks_mut(GLANCES).enumerate().try_for_each(row)?;
        Ok(found)
    }

    fn slots(
        &self,
        place: &Place,
        names: &[&[u8]],
        cached: Option<&Seen>,
        found: Vec<Found>,
    ) -> Result<Vec<Slot>> {
        let before = dir::load(self.writer, cached.map(|seen| seen.dir))?;
        let whole = |entry: &Entry, stamp| Slot { entry: entry.clone(), stamp, later: None };
        let mut slots = Vec::with_capacity(found.len());
        for found in found {
            slots.extend(match found {
                Found::Nothing => None,
                Found::Unchanged(at) => {
                    before.get(at).zip(cached).map(|(entry, seen)| whole(entry, seen.stamps[at]))
                }
                Found::Read(slot) => Some(*slot),
            });
        }
        if self.options.lossy {
            let is_device =
                |entry: &&Entry| matches!(entry.body, Body::CharDevice(_) | Body::BlockDevice(_));
            let devices = place.previous.entries()?.iter().filter(is_device);
            let absent = devices.filter(|entry| names.binary_search(&&entry.name[..]).is_err());
            slots.extend(absent.map(|entry| whole(entry, Stamp::ABSENT)));
            slots.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));
        }
        Ok(slots)
    }

    fn rules<'a>(&self, place: &Place<'a>, names: &[&[u8]]) -> Result<Option<Rules<'a>>> {
        let name = ignore_rules::FILE_NAME;
        let text = if place.scope != Scope::Ruled {
            return Ok(None);
        } else if names.binary_search(&name).is_ok() {
            if !Stat::at(place.dir, name).is_ok_and(|stat| stat.kind == FileType::RegularFile) {
                return Ok(None);
            }
            let mut text = Vec::new();
            let file =
                beneath::open_file(place.dir, name, OFlags::RDONLY).map_err(std::io::Error::from);
            file.and_then(|file| {
                file.take(ignore_rules::MAX_BYTES as u64 + 1).read_to_end(&mut text)
            })
            .context("read", self.host_path(&path::join(place.path, name)))?;
            Some(text).filter(|text| text.len() <= ignore_rules::MAX_BYTES)
        } else if let Some(content) = place.below.get(name)?.and_then(Entry::content) {
            read::to_vec(self.writer, content, ignore_rules::MAX_BYTES)?
        } else {
            return Ok(None);
        };
        let text = text.ok_or_else(|| ignore_rules::too_large(place.path))?;
        Rules::parse(self.writer.task(), place.path, &text, place.rules).map(Some)
    }

    fn host_path(&self, path: &[u8]) -> PathBuf {
        self.root.join(path::as_host(path))
    }

    fn failure(&self, action: &'static str, path: &[u8], error: Errno) -> Error {
        Error::Io { action, path: self.host_path(path), source: error.into() }
    }

    fn store_inside(&self) -> Error {
        Error::StoreInside { store: self.options.store.into(), dir: self.root.into() }
    }
}

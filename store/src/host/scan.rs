//! Reading a directory into a tree, on all cores, without writing anything inside it.

use std::collections::HashMap;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use bstr::BString;
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::attributes::{Handle, SET_ID_BITS};
use super::ignore_rules::{self, Rules};
use super::lazy_dir::LazyDir;
use super::read_file::{self, MappedWrites, Outcome};
use super::stat::{Stamp, Stat, file_clock};
use super::stat_cache::{PathKey, Seen, StatCache, path_key};
use super::{Owners, beneath, mounts};
use crate::content::{dir, links, path, read};
use crate::objects::{Body, DirId, Entry, Meta, Tree};
use crate::storage::Writer;
use crate::{Error, IoContext, Result, parallel};

/// Readings of a file that keeps changing; the pause between them doubles from a millisecond.
const ATTEMPTS: u32 = 8;

#[derive(Clone, Copy)]
pub(crate) struct ScanOptions<'a> {
    /// What the directory held before. It says which files are images.
    pub previous: Option<&'a Tree>,
    /// Whether all of `previous` is known to be in the store.
    pub reusable: bool,
    /// What the directory is about to become. Whatever is in its way is read even if ignored.
    pub target: Option<&'a Tree>,
    /// For an overlay's upper: the tree whose `.sbxignore` files show through.
    pub below: Option<&'a Tree>,
    pub use_ignore_files: bool,
    pub allow_changing: bool,
    /// The files are about to be thrown away, so modes that bar reading may be changed.
    pub discarding: bool,
    /// Owners, devices and xattrs that could not be restored are carried over from `previous`.
    pub lossy: bool,
    pub owners: &'a Owners,
    pub store: &'a Path,
}

pub(crate) struct Scanned {
    pub tree: Tree,
    pub unsettled: Vec<BString>,
    pub cache: StatCache,
}

pub(crate) fn scan(
    writer: &Writer,
    root: &Path,
    cache: &StatCache,
    options: ScanOptions,
) -> Result<Scanned> {
    let root_dir = beneath::open_reachable(writer.task(), root)?;
    let stat = Stat::of(&root_dir).context("read", root)?;
    let store = Stat::at(rustix::fs::CWD, options.store.as_os_str().as_encoded_bytes())
        .context("read", options.store)?
        .inode;
    let scanner = Scanner { writer, root, cache, options, store, gathered: Gathered::default() };
    if options.store.starts_with(root.canonicalize().context("open", root)?) {
        return Err(scanner.store_inside());
    }
    let side =
        |tree: Option<&Tree>, may_lack| LazyDir::new(writer, tree.map(|tree| tree.root), may_lack);
    let place = Place {
        dir: root_dir.as_fd(),
        path: b"",
        depth: 0,
        device: stat.inode.0,
        mapped: mounts::mapped_writes(root_dir.as_fd()).unwrap_or(MappedWrites::Unseen),
        rules: None,
        scope: if options.use_ignore_files { Scope::Ruled } else { Scope::Everything },
        previous: &side(options.previous, !options.reusable),
        target: &side(options.target, false),
        below: &side(options.below, false),
    };
    let root_id = parallel::run(|| scanner.dir(place))?;
    let meta =
        stat.meta(Handle::Open(root_dir.as_fd()).xattrs().context("read the xattrs of", root)?);
    let meta = scanner.adjust(meta, options.previous.map(|tree| &tree.meta));
    let Gathered { seen, inodes, unsettled } = scanner.gathered;
    let mut tree = Tree { meta, root: root_id, links: Default::default() };
    let (groups, racy): (Vec<_>, Vec<_>) =
        inodes.into_inner().into_values().partition(|names| names.consistent);
    let mut groups: Vec<_> = groups.into_iter().map(|names| names.paths).collect();
    groups.extend(links::regroup(
        writer,
        &tree,
        racy.into_iter().map(|names| names.paths).collect(),
    )?);
    tree.links = links::write(writer, groups)?;
    let mut unsettled = unsettled.into_inner();
    unsettled.sort();
    Ok(Scanned { tree, unsettled, cache: StatCache(seen.into_inner()) })
}

struct Scanner<'a> {
    writer: &'a Writer<'a>,
    root: &'a Path,
    cache: &'a StatCache,
    options: ScanOptions<'a>,
    store: (u64, u64),
    gathered: Gathered,
}

#[derive(Default)]
struct Gathered {
    seen: Mutex<HashMap<PathKey, Seen>>,
    inodes: Mutex<HashMap<(u64, u64), Names>>,
    unsettled: Mutex<Vec<BString>>,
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

/// The directory being read, and the same place in the stored trees.
#[derive(Clone, Copy)]
struct Place<'a> {
    dir: BorrowedFd<'a>,
    path: &'a [u8],
    depth: usize,
    device: u64,
    mapped: MappedWrites,
    rules: Option<&'a Rules<'a>>,
    scope: Scope,
    previous: &'a LazyDir<'a>,
    target: &'a LazyDir<'a>,
    below: &'a LazyDir<'a>,
}

/// Finds a stamp among those that a directory had.
struct Known<'a> {
    stamps: &'a [Stamp],
    positions: OnceLock<HashMap<Stamp, usize>>,
}

impl Known<'_> {
    fn find(&self, likely: usize, stamp: Stamp) -> Option<Found> {
        let at = if self.stamps.get(likely) == Some(&stamp) {
            likely
        } else {
            *self
                .positions
                .get_or_init(|| self.stamps.iter().copied().zip(0..).collect())
                .get(&stamp)?
        };
        Some(Found::Unchanged(at))
    }
}

enum Found {
    Nothing,
    /// The entry at this position in the cached directory.
    Unchanged(usize),
    Read(Box<Entry>, Stamp),
}

impl Scanner<'_> {
    fn dir(&self, place: Place) -> Result<DirId> {
        path::check_depth(place.depth)?;
        let names =
            beneath::list(place.dir).map_err(|error| self.failure("list", place.path, error))?;
        let rules = self.rules(&place, &names)?;
        let place = Place { rules: rules.as_ref().or(place.rules), ..place };
        let key = path_key(place.path);
        let cached = self.cache.0.get(&key);
        let known =
            Known { stamps: cached.map_or(&[], |seen| &seen.stamps), positions: OnceLock::new() };
        let found = names
            .par_iter()
            .enumerate()
            .map(|(at, name)| self.entry(&place, name, &|stamp| known.find(at, stamp)));
        let mut found = found.collect::<Result<Vec<_>>>()?;
        found.retain(|found| !matches!(found, Found::Nothing));
        self.writer.task().advance(0, found.len() as u64)?;

        let on_disk = known.stamps.iter().filter(|stamp| **stamp != Stamp::ABSENT).count();
        let unchanged = found.len() == on_disk
            && found.iter().all(|found| matches!(found, Found::Unchanged(_)));
        let seen = match cached {
            Some(seen) if unchanged => seen.clone(),
            _ => self.store_dir(&place, &names, cached, found)?,
        };
        let id = seen.dir;
        self.gathered.seen.lock().insert(key, seen);
        Ok(id)
    }

    fn store_dir(
        &self,
        place: &Place,
        names: &[Vec<u8>],
        cached: Option<&Seen>,
        found: Vec<Found>,
    ) -> Result<Seen> {
        let before = dir::load(self.writer, cached.map(|seen| seen.dir))?;
        let mut entries = Vec::with_capacity(found.len());
        for found in found {
            entries.extend(match found {
                Found::Nothing => None,
                Found::Unchanged(at) => {
                    before.get(at).cloned().zip(cached.map(|seen| seen.stamps[at]))
                }
                Found::Read(entry, stamp) => Some((*entry, stamp)),
            });
        }
        if self.options.lossy {
            let is_device =
                |entry: &&Entry| matches!(entry.body, Body::CharDevice(_) | Body::BlockDevice(_));
            let devices = place.previous.entries()?.iter().filter(is_device);
            let absent = devices.filter(|entry| names.binary_search(&entry.name).is_err());
            entries.extend(absent.map(|entry| (entry.clone(), Stamp::ABSENT)));
            entries.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        }
        let (entries, stamps): (Vec<_>, _) = entries.into_iter().unzip();
        let like = match cached {
            Some(seen) => Some(seen.dir),
            None if self.options.reusable => place.previous.id()?,
            None => None,
        };
        Ok(Seen { dir: dir::write(self.writer, &entries, like)?, stamps })
    }

    fn rules<'a>(&self, place: &Place<'a>, names: &[Vec<u8>]) -> Result<Option<Rules<'a>>> {
        let name = ignore_rules::FILE_NAME;
        let text = if place.scope != Scope::Ruled {
            return Ok(None);
        } else if names.binary_search_by(|found| found.as_slice().cmp(name)).is_ok() {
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

    fn entry(
        &self,
        place: &Place,
        name: &[u8],
        known: &dyn Fn(Stamp) -> Option<Found>,
    ) -> Result<Found> {
        for attempt in 1..=ATTEMPTS {
            let mut stat = match Stat::at(place.dir, name) {
                Err(Errno::NOENT) => return Ok(Found::Nothing),
                stat => stat
                    .map_err(|error| self.failure("read", &path::join(place.path, name), error))?,
            };
            let Some(scope) = self.scope(place, name, &stat)? else { return Ok(Found::Nothing) };
            let found = match stat.kind {
                FileType::Directory => self.subdir(place, name, stat, scope, known)?,
                _ if let Some(found) = known(stat.stamp(name, None)) => Some(found),
                FileType::RegularFile => self.file(place, name, &mut stat, attempt == ATTEMPTS)?,
                _ => self.special(place, name, stat)?,
            };
            if let Some(found) = found {
                if stat.links > 1
                    && stat.kind != FileType::Directory
                    && !matches!(found, Found::Nothing)
                {
                    let mut inodes = self.gathered.inodes.lock();
                    let names = inodes.entry(stat.inode).or_insert(Names {
                        paths: Vec::new(),
                        stat,
                        consistent: true,
                    });
                    names.consistent &=
                        names.stat == stat && !matches!(found, Found::Read(_, Stamp::UNTRUSTED));
                    names.paths.push(path::join(place.path, name));
                }
                return Ok(found);
            }
            std::thread::sleep(Duration::from_micros(500 << attempt));
        }
        Err(Error::Unsettled(path::join(place.path, name)))
    }

    /// `None` when `name` is to be left out.
    fn scope(&self, place: &Place, name: &[u8], stat: &Stat) -> Result<Option<Scope>> {
        let is_dir = stat.kind == FileType::Directory;
        let ignored = match (place.scope, place.rules) {
            (Scope::OnlyInTheWay, _) => true,
            (Scope::Ruled, Some(rules)) => rules.exclude(&path::join(place.path, name), is_dir),
            _ => false,
        };
        let may_hide_files = is_dir && self.options.target.is_some() && place.rules.is_some();
        if !ignored && !may_hide_files {
            return Ok(Some(place.scope));
        }
        Ok(match place.target.get(name)? {
            // All of a directory is in the way of a file.
            Some(entry) if entry.dir().is_none() => Some(Scope::Everything),
            _ if !ignored => Some(place.scope),
            Some(_) => Some(Scope::OnlyInTheWay),
            None => None,
        })
    }

    /// This and the next two give `None` when the entry changed under them.
    fn subdir(
        &self,
        place: &Place,
        name: &[u8],
        stat: Stat,
        scope: Scope,
        known: &dyn Fn(Stamp) -> Option<Found>,
    ) -> Result<Option<Found>> {
        if stat.inode == self.store {
            return Err(self.store_inside());
        }
        let (clock, path) = (file_clock(), path::join(place.path, name));
        let Some(dir) =
            self.open(place, name, stat, 0o700, || beneath::open_dir(place.dir, name))?
        else {
            return Ok(None);
        };
        let mapped = if stat.inode.0 == place.device {
            Some(place.mapped)
        } else {
            mounts::mapped_writes(dir.as_fd())
        };
        let contents = match mapped {
            Some(mapped) => self.dir(Place {
                dir: dir.as_fd(),
                path: &path,
                depth: place.depth + 1,
                device: stat.inode.0,
                mapped,
                rules: place.rules,
                scope,
                previous: &place.previous.child(name),
                target: &place.target.child(name),
                below: &place.below.child(name),
            })?,
            None => {
                self.writer.task().warn(format!(
                    "{path:?} is a kernel filesystem, and is stored as an empty directory"
                ));
                dir::write(self.writer, &[], None)?
            }
        };
        let stamp = stat.stamp(name, Some(contents));
        if let Some(found) = known(stamp) {
            return Ok(Some(found));
        }
        let xattrs = Handle::Open(dir.as_fd())
            .xattrs()
            .map_err(|error| self.failure("read the xattrs of", &path, error))?;
        self.found(
            place,
            name,
            stat.meta(xattrs),
            Body::Dir(contents),
            stat.was_settled_at(clock).then_some(stamp),
        )
    }

    fn file(
        &self,
        place: &Place,
        name: &[u8],
        stat: &mut Stat,
        is_last_try: bool,
    ) -> Result<Option<Found>> {
        let path = path::join(place.path, name);
        let opened = self.open(place, name, *stat, 0o400, || {
            beneath::open_file(place.dir, name, OFlags::RDONLY)
        })?;
        let Some(file) =
            opened.filter(|file| Stat::of(file).is_ok_and(|now| now.kind == FileType::RegularFile))
        else {
            return Ok(None);
        };
        let previous = place.previous.get(name)?.and_then(Entry::content);
        let reusable = self.options.reusable && previous.is_some();
        let earlier = if previous.is_some() {
            previous
        } else {
            place.target.get(name)?.and_then(Entry::content)
        };
        let reading = read_file::read(
            self.writer,
            &file,
            &self.host_path(&path),
            earlier,
            reusable,
            place.mapped,
        )?;
        *stat = reading.stat;
        let stamp = match reading.outcome {
            Outcome::Steady { trusted } => trusted.then(|| stat.stamp(name, None)),
            Outcome::Grew => None,
            Outcome::Changed
                if self.options.allow_changing
                    && reading.content.is_some()
                    && (is_last_try || self.writer.is_dry()) =>
            {
                self.gathered.unsettled.lock().push(path);
                None
            }
            Outcome::Changed => return Ok(None),
        };
        let Some(content) = reading.content else { return Ok(None) };
        self.found(place, name, reading.meta, Body::File(content), stamp)
    }

    fn special(&self, place: &Place, name: &[u8], stat: Stat) -> Result<Option<Found>> {
        let (clock, path) = (file_clock(), path::join(place.path, name));
        let body = match stat.kind {
            FileType::Symlink => rustix::fs::readlinkat(place.dir, name, Vec::new())
                .map(|target| Body::Symlink(target.into_bytes().into())),
            FileType::Fifo => Ok(Body::Fifo),
            FileType::CharacterDevice => Ok(Body::CharDevice(stat.device)),
            FileType::BlockDevice => Ok(Body::BlockDevice(stat.device)),
            _ => {
                self.writer.task().warn(format!("{path:?} is a socket, and is skipped"));
                return Ok(Some(Found::Nothing));
            }
        };
        let read = body.and_then(|body| Ok((body, Handle::Named(place.dir, name).xattrs()?)));
        if Stat::at(place.dir, name) != Ok(stat) {
            return Ok(None);
        }
        let (body, xattrs) = read.map_err(|error| self.failure("read", &path, error))?;
        self.found(
            place,
            name,
            stat.meta(xattrs),
            body,
            stat.was_settled_at(clock).then(|| stat.stamp(name, None)),
        )
    }

    /// `None` when `name` is gone or has another type by now. `needs` are the mode bits to read it.
    fn open<T>(
        &self,
        place: &Place,
        name: &[u8],
        stat: Stat,
        needs: u32,
        open: impl Fn() -> rustix::io::Result<T>,
    ) -> Result<Option<T>> {
        let mut opened = open();
        let barred =
            matches!(opened, Err(Errno::ACCESS)) || (needs == 0o700 && stat.mode & 0o100 == 0);
        if self.options.discarding
            && barred
            && Handle::Named(place.dir, name).set_mode(stat.mode | needs).is_ok()
        {
            opened = open();
        }
        match opened {
            Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::NXIO) => Ok(None),
            opened => opened
                .map(Some)
                .map_err(|error| self.failure("read", &path::join(place.path, name), error)),
        }
    }

    fn found(
        &self,
        place: &Place,
        name: &[u8],
        meta: Meta,
        body: Body,
        stamp: Option<Stamp>,
    ) -> Result<Option<Found>> {
        let previous = if self.options.lossy { place.previous.get(name)? } else { None };
        let entry = Entry {
            name: name.into(),
            meta: self.adjust(meta, previous.map(|entry| &entry.meta)),
            body,
        };
        Ok(Some(Found::Read(Box::new(entry), stamp.unwrap_or(Stamp::UNTRUSTED))))
    }

    /// `meta` as it is to be stored.
    fn adjust(&self, mut meta: Meta, previous: Option<&Meta>) -> Meta {
        if let Some(previous) = previous.filter(|_| self.options.lossy) {
            if meta.uid == rustix::process::geteuid().as_raw()
                && (meta.uid, meta.gid) != (previous.uid, previous.gid)
            {
                (meta.uid, meta.gid) = (previous.uid, previous.gid);
                meta.mode |= previous.mode & SET_ID_BITS;
            }
            let privileged = |(key, _): &&(BString, BString)| {
                key.starts_with(b"trusted.") || key.starts_with(b"security.")
            };
            meta.xattrs.extend(previous.xattrs.iter().filter(privileged).cloned());
            meta.sort_xattrs();
        }
        self.options.owners.map(&mut meta);
        meta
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

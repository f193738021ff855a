//! Reading one entry of a directory, again if it changes meanwhile.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bstr::BString;
use rustix::fs::FileType;
use rustix::io::Errno;
use sbx_store::content::{dir, path};
use sbx_store::objects::{Body, Entry, Meta};
use sbx_store::{Error, Result};

use super::unfinished::{Later, Slot};
use super::{Found, Names, Place, Scanner, Scope, Status};
use crate::host::attributes::{Handle, SET_ID_BITS};

use crate::host::ignore_rules::Rules;
use crate::host::stat::{Stamp, Stat, file_clock};
use crate::host::{beneath, mounts};

/// Readings of an entry that keeps being replaced; the pause between them doubles from a millisecond.
const ATTEMPTS: u32 = 8;

impl Scanner<'_> {
    pub(super) fn entry(
        &self,
        place: &Place,
        name: &[u8],
        mut glanced: Option<Status>,
        known: &dyn Fn(Stamp) -> Option<Found>,
    ) -> Result<Found> {
        let look = || {
            let clock = file_clock();
            Stat::at(place.dir, name).map(|stat| Status { stat, clock })
        };
        for attempt in 1..=ATTEMPTS {
            let status = match glanced.take().map_or_else(look, Ok) {
                Err(Errno::NOENT) => {
                    return self.recheck(place.dir, place.path).map(|()| Found::Nothing);
                }
                status => status
                    .map_err(|error| self.failure("read", &path::join(place.path, name), error))?,
            };
            let mut stat = status.stat;
            let Some(scope) = self.scope(place, name, &stat)? else { return Ok(Found::Nothing) };
            let found = match stat.kind {
                FileType::Directory => self.subdir(place, name, status, scope, known)?,
                _ if let Some(found) = known(stat.stamp(name, None)) => Some(found),
                FileType::RegularFile => self.file(place, name, &mut stat)?,
                _ => self.special(place, name, status)?,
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
                    names.consistent &= names.stat == stat
                        && !matches!(&found, Found::Read(slot) if slot.stamp == Stamp::UNTRUSTED);
                    names.paths.push(path::join(place.path, name));
                }
                return Ok(found);
            }
            std::thread::sleep(Duration::from_micros(500 << attempt));
        }
        Err(Error::Unsettled(path::join(place.path, name)))
    }

    /// `None` when `name` is to be left out.
    pub(super) fn scope(&self, place: &Place, name: &[u8], stat: &Stat) -> Result<Option<Scope>> {
        let is_dir = stat.kind == FileType::Directory;
        let at = || path::join(place.path, name);
        // The scan enters a directory that is about to be ignored, for what `previous` has there.
        let will_exclude = |rules: &Rules| {
            let mut above = path::ancestors(place.path).filter(|dir| !dir.is_empty());
            rules.exclude(&at(), is_dir) || above.any(|dir| rules.exclude(dir, true))
        };
        let is_ignored = match place.scope {
            Scope::Everything => false,
            Scope::OnlyInTheWay => true,
            Scope::Ruled => {
                place.rules.is_some_and(|rules| rules.exclude(&at(), is_dir))
                    || (place.coming_rules.is_some_and(will_exclude)
                        && place.previous.get(name)?.is_none())
            }
        };
        if !is_ignored {
            return Ok(Some(place.scope));
        }
        // All of a directory is in the way of a file.
        if place.target.child(name).is_under_a_file()? {
            return Ok(Some(Scope::Everything));
        }
        let is_wanted = place.target.get(name)?.or(place.undone.get(name)?).is_some();
        self.gathered.has_ignored.fetch_or(!is_wanted, Relaxed);
        Ok(is_wanted.then_some(Scope::OnlyInTheWay))
    }

    /// This and the next give `None` when the entry changed under them.
    fn subdir(
        &self,
        place: &Place,
        name: &[u8],
        glanced: Status,
        scope: Scope,
        known: &dyn Fn(Stamp) -> Option<Found>,
    ) -> Result<Option<Found>> {
        let path = path::join(place.path, name);
        let Some(dir) =
            self.open(place, name, glanced.stat, 0o700, || beneath::open_dir(place.dir, name))?
        else {
            return Ok(None);
        };
        // Its siblings may have taken long, and another directory may have its name by now.
        let clock = file_clock();
        let status = match clock == glanced.clock {
            true => glanced,
            false => {
                let stat = Stat::of(&dir).map_err(|error| self.failure("read", &path, error))?;
                Status { stat, clock }
            }
        };
        let stat = status.stat;
        if stat.inode == self.store {
            return Err(self.store_inside());
        }
        let filesystem = if stat.inode.0 == place.status.stat.inode.0 {
            Some(place.filesystem)
        } else {
            mounts::filesystem(dir.as_fd())
        };
        let contents = match filesystem {
            Some(filesystem) => {
                self.pass.notice(&stat, || path.clone());
                self.dir(Place {
                    dir: dir.as_fd(),
                    path: &path,
                    depth: place.depth + 1,
                    status,
                    filesystem,
                    rules: place.rules,
                    coming_rules: place.coming_rules,
                    scope,
                    previous: &place.previous.child(name),
                    target: &place.target.child(name),
                    undone: &place.undone.child(name),
                    below: &place.below.child(name),
                })?
            }
            None => {
                self.writer.task().warn(format!(
                    "{path:?} is a kernel filesystem, and is stored as an empty directory"
                ));
                Some(dir::write(self.writer, &[], None)?)
            }
        };
        if let Some(found) = contents.and_then(|_| known(stat.stamp(name, contents))) {
            return Ok(Some(found));
        }
        let meta = stat.meta(self.dir_xattrs(dir.as_fd(), &path)?);
        let stamp = contents.and_then(|_| status.stamp(name, contents));
        let mut slot =
            self.slot(place, name, meta, contents.map_or(Body::Fifo, Body::Dir), stamp)?;
        slot.later = contents.is_none().then_some(Later::Dir(status));
        Ok(Some(Found::Read(slot)))
    }

    fn special(&self, place: &Place, name: &[u8], status: Status) -> Result<Option<Found>> {
        let (stat, path) = (status.stat, path::join(place.path, name));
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
        self.pass.notice(&stat, || path.clone());
        let read = body.and_then(|body| Ok((body, Handle::Named(place.dir, name).xattrs()?)));
        if Stat::at(place.dir, name) != Ok(stat) {
            return Ok(None);
        }
        let (body, xattrs) = read.map_err(|error| self.failure("read", &path, error))?;
        let slot = self.slot(place, name, stat.meta(xattrs), body, status.stamp(name, None))?;
        Ok(Some(Found::Read(slot)))
    }

    /// `None` when `name` is gone or has another type by now. `needs` are the mode bits to read it.
    pub(super) fn open<T>(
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

    pub(super) fn slot(
        &self,
        place: &Place,
        name: &[u8],
        meta: Meta,
        body: Body,
        stamp: Option<Stamp>,
    ) -> Result<Box<Slot>> {
        let previous = if self.options.lossy { place.previous.get(name)? } else { None };
        let entry = Entry {
            name: name.into(),
            meta: self.adjust(meta, previous.map(|entry| &entry.meta)),
            body,
        };
        Ok(Box::new(Slot { entry, stamp: stamp.unwrap_or(Stamp::UNTRUSTED), later: None }))
    }

    /// `meta` as it is to be stored.
    pub(super) fn adjust(&self, mut meta: Meta, previous: Option<&Meta>) -> Meta {
        if let Some(previous) = previous.filter(|_| self.options.lossy) {
            let user = rustix::process::geteuid();
            let lost_owner =
                meta.uid == user.as_raw() && (meta.uid, meta.gid) != (previous.uid, previous.gid);
            if lost_owner {
                (meta.uid, meta.gid) = (previous.uid, previous.gid);
            }
            // Root's workspace is lossy because a token, which may not set them, wrote it.
            if lost_owner || user.is_root() || !self.writer.task().may_make_privileged() {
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
}

//! The upper directory: its markers, and changing its names with no step in between to be seen.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode};
use rustix::io::Errno;
use sbx_store::objects::{Body, Device};

use super::base::{Base, Stored};
use super::object::{DIALECT, Object, Status};

const WHITEOUT: &[u8] = b"user.overlay.whiteout";
const OPAQUE: &[u8] = b"user.overlay.opaque";
const REDIRECT: &[u8] = b"user.overlay.redirect";
/// The file `.wh.NAME` hides what the commit has at NAME, whatever the upper has there.
const SHIELD: &[u8] = b".wh.";
const OPAQUE_FILE: &[u8] = b".wh..wh..opq";
/// So many names always fit in one path.
const NAMES_AT_ONCE: usize = 15;

/// Whether the upper cannot hold a file of this name.
pub(super) fn is_reserved(name: &[u8]) -> bool {
    name.starts_with(SHIELD)
}

pub(super) fn is_shielded(dir: &Object, name: &[u8]) -> io::Result<bool> {
    Ok(dir.child(&[SHIELD, name].concat())?.is_some())
}

pub(super) fn is_whiteout(Status { real, stored }: &Status) -> bool {
    (real.file_type().is_char_device() && real.rdev() == 0)
        || (real.is_file() && real.len() == 0 && DIALECT.marker(stored, "whiteout").is_some())
}

/// Which of the commit's directories shows through one of the upper.
pub(super) enum Origin<'a> {
    None,
    SameName,
    Path(&'a [u8]),
}

pub(super) fn origin<'a>(dir: &Object, status: &'a Status) -> io::Result<Origin<'a>> {
    let marker = |name| DIALECT.marker(&status.stored, name);
    if marker("opaque") == Some(b"y") || dir.child(OPAQUE_FILE)?.is_some() {
        return Ok(Origin::None);
    }
    Ok(marker("redirect")
        .and_then(|to| to.strip_prefix(b"/"))
        .map_or(Origin::SameName, Origin::Path))
}

/// Has `dir` show `lower`, or nothing of the commit, wherever it goes.
pub(super) fn fix_origin(dir: &Object, lower: Option<&Stored>) -> io::Result<()> {
    match lower {
        // With a path too long for an xattr, programs copy as they do between filesystems.
        Some(lower) => {
            dir.mark(REDIRECT, &[b"/", &lower.path[..]].concat()).or(Err(Errno::XDEV.into()))
        }
        None => dir.mark(OPAQUE, b"y"),
    }
}

#[derive(Clone, Copy)]
pub(super) enum New<'a> {
    Dir,
    Symlink(&'a [u8]),
    Node(FileType, u64),
    Link(&'a Object),
}

/// A name in a directory of the upper.
#[derive(Clone, Copy)]
pub(super) struct Spot<'a> {
    pub dir: &'a Object,
    pub name: &'a [u8],
    /// Whether something of the commit would show here if the upper had nothing.
    pub covers: bool,
}

/// A name in the work directory. Dropping it removes whatever still has it.
pub(super) struct Draft {
    work: Arc<Object>,
    name: String,
}

impl Draft {
    pub fn object(&self) -> io::Result<Object> {
        self.work.at(self.name.as_bytes())
    }

    pub fn move_to(&self, dir: &Object, name: &[u8]) -> io::Result<()> {
        Ok(fs::renameat(&*self.work, &self.name, dir, name)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if fs::unlinkat(&*self.work, &self.name, AtFlags::empty()) == Err(Errno::ISDIR) {
            let _ = std::fs::remove_dir_all(self.work.path().join(&self.name));
        }
    }
}

pub(super) struct Upper {
    pub root: Object,
    work: Arc<Object>,
}

impl Upper {
    /// Fails with `EOPNOTSUPP` on a filesystem without xattrs.
    pub fn open(root: &Path, work: &Path) -> io::Result<Self> {
        // What a killed holder was preparing.
        let _ = std::fs::remove_dir_all(work);
        std::fs::create_dir_all(work)?;
        let upper = Self { root: Object::open(root)?, work: Arc::new(Object::open(work)?) };
        upper.work.mark(OPAQUE, b"y")?;
        let root = upper.root.status()?.shown();
        upper.root.dress((root.uid, root.gid), root.mode).map(|()| upper)
    }

    pub fn at(&self, names: &[&[u8]]) -> io::Result<Object> {
        let mut found = None;
        for part in names.chunks(NAMES_AT_ONCE) {
            found = Some(found.as_ref().unwrap_or(&self.root).at(&part.join(&b'/'))?);
        }
        found.map_or_else(|| self.root.try_clone(), Ok)
    }

    fn reserve(&self) -> Draft {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let name = format!("{}-{}", std::process::id(), MADE.fetch_add(1, Relaxed));
        Draft { work: Arc::clone(&self.work), name }
    }

    pub fn draft(&self, new: New) -> io::Result<Draft> {
        let draft = self.reserve();
        let (work, name) = (&*self.work, &draft.name);
        match new {
            New::Dir => fs::mkdirat(work, name, Mode::RWXU),
            New::Symlink(target) => fs::symlinkat(target, work, name),
            // It would be taken for a whiteout.
            New::Node(FileType::CharacterDevice, 0) => Err(Errno::PERM),
            New::Node(kind, device) => {
                fs::mknodat(work, name, kind, Mode::RUSR | Mode::WUSR, device)
            }
            New::Link(to) => fs::linkat(CWD, to.path(), work, name, AtFlags::SYMLINK_FOLLOW),
        }?;
        Ok(draft)
    }

    /// Of a file it copies no more than `limit` bytes, and of a directory no entries.
    pub fn copy(&self, base: &Base, stored: &Stored, limit: u64) -> io::Result<Draft> {
        let node = |kind, Device { major, minor }| New::Node(kind, fs::makedev(major, minor));
        let draft = self.draft(match &stored.entry.body {
            Body::Dir(_) => New::Dir,
            Body::Symlink(target) => New::Symlink(target),
            Body::File(_) => New::Node(FileType::RegularFile, 0),
            Body::Fifo => New::Node(FileType::Fifo, 0),
            Body::CharDevice(device) => node(FileType::CharacterDevice, *device),
            Body::BlockDevice(device) => node(FileType::BlockDevice, *device),
        })?;
        let (object, len) = (draft.object()?, stored.entry.content().map_or(0, |it| it.size()));
        if len.min(limit) > 0 {
            let file = object.file(true)?;
            base.copy(stored, len.min(limit), &file)?;
            // Or a power cut could leave it empty, in place of data that nobody has changed.
            file.sync_data()?;
        }
        object.adopt(&stored.entry.meta).map(|()| draft)
    }

    fn white_out(&self, spot: Spot) -> io::Result<()> {
        let draft = self.draft(New::Node(FileType::RegularFile, 0))?;
        draft.object()?.mark(WHITEOUT, b"")?;
        draft.move_to(spot.dir, spot.name)
    }

    /// Runs `change`, which may take away what the upper has at `spot`. Nothing shows through there,
    /// meanwhile or afterwards.
    pub fn shielding(&self, spot: Spot, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if !spot.covers {
            return change();
        }
        let shield = [SHIELD, spot.name].concat();
        let has_shield =
            match fs::mknodat(spot.dir, &shield[..], FileType::RegularFile, Mode::RUSR, 0) {
                Err(Errno::NAMETOOLONG) => false,
                made => made.map(|()| true)?,
            };
        let changed = change();
        let is_taken = spot.dir.child(spot.name).map(|found| found.is_some());
        let covered =
            is_taken.and_then(|is_taken| if is_taken { Ok(()) } else { self.white_out(spot) });
        // A shield that stays does the job too, but an ignore file could match its name.
        if has_shield && covered.is_ok() {
            let _ = fs::unlinkat(spot.dir, &shield[..], AtFlags::empty());
        }
        if has_shield { changed } else { changed.and(covered) }
    }

    /// Runs `rename` onto `spot`, after clearing it of what a rename cannot replace.
    pub fn replace(
        &self,
        spot: Spot,
        by_dir: bool,
        rename: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        match spot.dir.child(spot.name)? {
            Some(old) if by_dir || old.real()?.is_dir() => self.shielding(spot, || {
                // A directory may be full of whiteouts.
                let old = self.reserve();
                fs::renameat(spot.dir, spot.name, &*self.work, &old.name)?;
                rename().inspect_err(|_| drop(old.move_to(spot.dir, spot.name)))
            }),
            _ => rename(),
        }
    }

    pub fn remove(&self, spot: Spot, is_dir_here: bool) -> io::Result<()> {
        match (is_dir_here, spot.covers) {
            (true, _) => self.replace(spot, false, || Ok(())),
            (false, true) => self.white_out(spot),
            (false, false) => Ok(fs::unlinkat(spot.dir, spot.name, AtFlags::empty())?),
        }
    }
}

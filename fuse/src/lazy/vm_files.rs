//! A VM commit as a directory: each disk is copy-on-write, and all else is read-only.
//!
//! An overlay would copy a whole disk at its first write, and would not let forks share their
//! memory's pages. So each entry is a bind mount of a file on the images mount, or without the
//! privilege a symlink to it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::BString;
use sbx_holder::Handle;
use sbx_holder::protocol::DiskStart;
use sbx_store::content::{dir, path};
use sbx_store::history::{Held, Workspace, WorkspaceError};
use sbx_store::objects::{Body, Content, DISKS, Entry, Image, Tree};
use sbx_store::storage::Objects;
use sbx_store::{IoContext, Result, Store};
use sbx_work::capture::VmParts;
use sbx_work::processes::check_unwritten;

use super::{ALLOW_OTHER, Folder, Host};
use crate::cow::sync_dir;
use crate::handles::{CowDisk, MemoryFile, StoredImage};
use crate::kernel;

/// Names the commit that all but the disks come from.
const SHOWN: &str = "shown";

pub(super) fn is_vm(objects: &dyn Objects, tree: &Tree) -> Result<bool> {
    VmParts::of(objects, tree).map(|parts| parts.memory.is_some() || !parts.disks.is_empty())
}

/// The entries of `tree`'s root by path, with those of `disks/` in place of that directory.
pub(super) fn parts(objects: &dyn Objects, tree: &Tree) -> Result<BTreeMap<BString, Entry>> {
    let mut parts = BTreeMap::new();
    for entry in dir::load(objects, tree.root)? {
        match entry.dir().filter(|_| entry.name == DISKS) {
            Some(disks) => parts.extend(
                dir::load(objects, disks)?
                    .into_iter()
                    .map(|disk| (path::join(DISKS.as_bytes(), &disk.name), disk)),
            ),
            None => drop(parts.insert(entry.name.clone(), entry)),
        }
    }
    Ok(parts)
}

/// The image of the part at `at`, if that is a disk.
pub(super) fn disk_image(at: &[u8], entry: &Entry) -> Option<Image> {
    match entry.body {
        Body::File(Content::Image(image)) if at.contains(&b'/') => Some(image),
        _ => None,
    }
}

enum Part {
    Disk(CowDisk),
    File(MemoryFile),
    /// Anything else, in its commit's view.
    Other(Handle, PathBuf),
}

impl Part {
    fn source(&self) -> (&Handle, &Path) {
        match self {
            Self::Disk(disk) => (&disk.handle, disk.path()),
            Self::File(file) => (&file.handle, file.path()),
            Self::Other(lower, path) => (lower, path),
        }
    }
}

pub(crate) struct VmFiles {
    pub(super) host: Arc<Host>,
    pub(super) dir: PathBuf,
    pub(super) shown: Held,
    folder: Folder,
    parts: BTreeMap<BString, Part>,
    is_closed: bool,
}

impl VmFiles {
    pub(super) fn mount(host: Arc<Host>, workspace: &Workspace, folder: Folder) -> Result<Self> {
        let (store, dir) = (&host.store, workspace.dir.clone());
        let recorded = fs::read_to_string(folder.0.join(SHOWN)).ok().and_then(|id| id.parse().ok());
        let shown = recorded.or(workspace.head.commit).ok_or(WorkspaceError::NoCommit)?;
        let shown = store.hold(shown)?;
        if recorded.is_none() {
            fs::write(folder.0.join(SHOWN), shown.id.to_string()).context("write to", &folder.0)?;
        }
        let parts = parts(store.objects().as_ref(), &shown.tree)?;
        clear(store, &dir, &Vec::from_iter(parts.keys().map(|at| dir.join(path::as_host(at)))))?;
        // Whoever reaches the files may use them.
        let mode = if folder.flag(ALLOW_OTHER) { 0o755 } else { 0o700 };
        fs::set_permissions(&dir, Permissions::from_mode(mode)).context("set the mode of", &dir)?;
        let mut files = Self {
            host,
            dir,
            shown: shown.clone(),
            folder,
            parts: BTreeMap::new(),
            is_closed: false,
        };
        let shown = parts.iter().try_for_each(|(at, entry)| files.show(at, entry, &shown, true));
        shown.inspect_err(|_| drop(files.unmount())).map(|()| files)
    }

    pub(super) fn disks(&self) -> impl Iterator<Item = (&BString, &CowDisk)> {
        self.parts.iter().filter_map(|(at, part)| match part {
            Part::Disk(disk) => Some((at, disk)),
            _ => None,
        })
    }

    pub(super) fn close_disks(&mut self) -> Result<()> {
        check_unwritten(self.disks().map(|(at, disk)| (disk.path().into(), at.clone())))?;
        self.is_closed = true;
        self.disks().try_for_each(|(_, disk)| disk.flush_mappings())?;
        self.disks().try_for_each(|(_, disk)| disk.close_unless_written(None).map(drop))
    }

    fn disk_folder(&self, at: &[u8]) -> PathBuf {
        self.folder.0.join(path::as_host(at))
    }

    /// Puts `entry` of `commit` at `at`, in place of what is there. A disk starts out clean,
    /// unless `resume` finds an earlier one, which programs may still have open.
    pub(super) fn show(
        &mut self,
        at: &BString,
        entry: &Entry,
        commit: &Held,
        resume: bool,
    ) -> Result<()> {
        if !resume {
            self.hide(at)?;
        }
        let Host { store, images, .. } = &*self.host;
        let part = match (disk_image(at, entry), entry.content()) {
            (Some(image), _) => {
                let folder = self.disk_folder(at);
                let earlier =
                    if resume { images.start_disk(&folder, DiskStart::Earlier)? } else { None };
                let base = StoredImage { commit: commit.clone(), image };
                let disk = earlier.map_or_else(|| images.disk(&folder, base), Ok)?;
                if !resume {
                    disk.sync()?;
                }
                Part::Disk(disk)
            }
            (None, Some(content)) => Part::File(images.read_only(commit, content)?),
            (None, None) => {
                let lower = self.host.lower(&self.folder, commit.id)?;
                Part::Other(lower.handle, lower.dir.join(path::as_host(at)))
            }
        };
        let ((_, source), place) = (part.source(), self.dir.join(path::as_host(at)));
        if !leads_to(&place, source) {
            unexpose(store, &place)?;
            expose(source, &place, entry)?;
        }
        self.parts.insert(at.clone(), part);
        Ok(())
    }

    /// Also removes the empty file that a reboot leaves of a bind mount.
    fn hide(&mut self, at: &BString) -> Result<()> {
        let _part = self.parts.remove(at);
        unexpose(&self.host.store, &self.dir.join(path::as_host(at)))
    }

    /// Ends a switch to `commit`, whose parts are `kept`.
    pub(super) fn settle_on(
        &mut self,
        commit: &Held,
        kept: &BTreeMap<BString, Entry>,
    ) -> Result<()> {
        let (draft, record) = (self.folder.0.join("shown.new"), self.folder.0.join(SHOWN));
        let mut file = File::create(&draft).context("create", &draft)?;
        write!(file, "{}", commit.id).and_then(|()| file.sync_data()).context("write", &draft)?;
        fs::rename(&draft, &record).context("replace", &record)?;
        sync_dir(&self.folder.0)?;
        self.shown = commit.clone();
        let gone: Vec<_> =
            self.parts.keys().filter(|at| !kept.contains_key(*at)).cloned().collect();
        for at in gone {
            self.hide(&at)?;
            if at.contains(&b'/') {
                let _ = fs::remove_dir_all(self.disk_folder(&at));
            }
        }
        Ok(())
    }

    /// Something that a program has put beside the parts.
    pub(super) fn stray(&self) -> Option<PathBuf> {
        let known: Vec<_> = self.parts.keys().map(|at| self.dir.join(path::as_host(at))).collect();
        entries(&self.dir).find(|found| !known.contains(found) && *found != self.dir.join(DISKS))
    }

    pub(super) fn is_alive(&self) -> bool {
        let is_alive = |(at, part): (&BString, &Part)| {
            part.source().0.is_alive()
                && is_exposed(&self.host.store, &self.dir.join(path::as_host(at)))
        };
        !self.is_closed && self.parts.iter().all(is_alive)
    }

    pub(super) fn unmount(&mut self) -> Result<()> {
        self.parts.clear();
        clear(&self.host.store, &self.dir, &[])
    }
}

fn expose(source: &Path, at: &Path, entry: &Entry) -> Result<()> {
    if let Some(parent) = at.parent() {
        kernel::prepare_mount_point(parent)?;
    }
    match entry.body {
        Body::File(_) if kernel::may_mount() => File::create_new(at).map(drop),
        Body::Dir(_) if kernel::may_mount() => fs::create_dir(at),
        _ => return symlink(source, at).context("create", at),
    }
    .context("create", at)?;
    rustix::mount::mount_bind(source, at).context("mount", at)
}

fn leads_to(at: &Path, source: &Path) -> bool {
    let inode = |path: &Path| path.symlink_metadata().ok().map(|it| (it.dev(), it.ino()));
    fs::read_link(at).is_ok_and(|to| to == source)
        || inode(at).is_some_and(|at| Some(at) == inode(source))
}

fn is_exposed(store: &Store, at: &Path) -> bool {
    kernel::mount_at(at).is_some() || fs::read_link(at).is_ok_and(|to| to.starts_with(store.path()))
}

/// Removes a link or a mount of ours and the empty thing under it, and nothing that holds data.
fn unexpose(store: &Store, at: &Path) -> Result<()> {
    kernel::clear_stale(at)?;
    let removed = match at.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir(at),
        Ok(found) if found.len() == 0 || is_exposed(store, at) => fs::remove_file(at),
        found => found.map(drop),
    };
    match removed {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) =>
        {
            Ok(())
        }
        removed => removed.context("remove", at),
    }
}

/// What lies in `dir/disks`, then in `dir`.
fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let is_real = |dir: &PathBuf| dir.canonicalize().is_ok_and(|real| real == *dir);
    let dirs = [dir.join(DISKS), dir.to_owned()].into_iter().filter(is_real);
    dirs.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
}

/// Empties `dir` of all that [`expose`] put there, but for `kept`.
fn clear(store: &Store, dir: &Path, kept: &[PathBuf]) -> Result<()> {
    let is_ours =
        |at: &PathBuf| !kept.contains(at) && (is_exposed(store, at) || *at == dir.join(DISKS));
    entries(dir).filter(is_ours).try_for_each(|at| unexpose(store, &at))
}

/// The same after a kill, which may have come between making an empty file and mounting on it.
pub(super) fn clear_stale(store: &Store, folder: &Folder, dir: &Path) -> Result<()> {
    let id = fs::read_to_string(folder.0.join(SHOWN)).ok().and_then(|id| id.parse().ok());
    let shown = id.and_then(|id| store.hold(id).ok());
    let parts = shown.and_then(|shown| parts(store.objects().as_ref(), &shown.tree).ok());
    let names = parts.into_iter().flat_map(BTreeMap::into_keys);
    let known: Vec<_> = names.map(|at| dir.join(path::as_host(&at))).collect();
    entries(dir).filter(|at| known.contains(at)).try_for_each(|at| unexpose(store, &at))?;
    clear(store, dir, &[])
}

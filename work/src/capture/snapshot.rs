//! A VM as a tree: `memory`, `vmstate`, `disks/NAME` and perhaps `files/`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use sbx_store::content::{FileSource, blob, dir, image, links, path};
use sbx_store::history::check_text;
use sbx_store::objects::{
    Blob, Body, CommitId, Content, DISKS, Entry, FILES, Image, MEMORY, Meta, Timestamp, Tree,
    VMSTATE, check_name,
};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Error, ErrorKind, Fault, IoContext, Result, Store, unless_lost};

use super::{Capture, Captured, DirectorySource, Goal, check_base};
use crate::host::ImageCache;

const MAX_MACHINE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum SnapshotError {
    #[error("a diff does not name its parent, and none was given")]
    ParentUnnamed,
    #[error("the parent has no {0:?} for the diff to apply to")]
    NothingBelow(String),
    #[error("the diff of {name:?} has {diff} bytes, but the parent's has {parent}")]
    OtherSize { name: String, diff: u64, parent: u64 },
    #[error("the parent has the disk {0:?}, which is left out")]
    DiskLeftOut(String),
}

impl Fault for SnapshotError {
    fn kind(&self) -> ErrorKind {
        if matches!(self, Self::ParentUnnamed) { ErrorKind::Invalid } else { ErrorKind::Refused }
    }

    fn hint(&self) -> Option<String> {
        Some(match self {
            Self::DiskLeftOut(name) => format!("pass --disk {name}=FILE, or --drop-disk {name}"),
            _ => "pass --expect with the commit of this VM's previous snapshot, or commit a Full with --memory".into(),
        })
    }
}

/// The parts of a VM's tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VmParts {
    pub memory: Option<Image>,
    pub vmstate: Option<Content>,
    pub disks: BTreeMap<String, Image>,
    pub files: Option<Tree>,
}

impl VmParts {
    /// Whichever parts `tree` has.
    pub fn of(objects: &dyn Objects, tree: &Tree) -> Result<Self> {
        let find = |name: &str| dir::find(objects, tree.root, name.as_bytes());
        let image = |entry: &Entry| {
            if let Some(Content::Image(image)) = entry.content() { Some(image) } else { None }
        };
        let disks = dir::load(objects, find(DISKS)?.and_then(|entry| entry.dir()))?;
        let files = find(FILES)?.and_then(|entry| {
            Some(Tree { root: entry.dir()?, meta: entry.meta, links: Blob::default() })
        });
        Ok(Self {
            memory: find(MEMORY)?.as_ref().and_then(image),
            vmstate: find(VMSTATE)?.and_then(|entry| entry.content()),
            disks: disks
                .iter()
                .filter_map(|entry| Some((entry.name.to_string(), image(entry)?)))
                .collect(),
            files,
        })
    }

    /// Stores the tree. A part that is the same in `parent` keeps its time and mode from there.
    pub fn write(&self, writer: &Writer, parent: Option<&Tree>) -> Result<Tree> {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let fresh = |mode| Meta { mode, uid, gid, mtime: Timestamp::now(), xattrs: Vec::new() };
        let entry =
            |before: &[Entry], name: &str, body: Body| match dir::named(before, name.as_bytes()) {
                Some(old) if old.body == body => old.clone(),
                _ => Entry {
                    name: name.into(),
                    meta: fresh(if matches!(body, Body::Dir(_)) { 0o755 } else { 0o600 }),
                    body,
                },
            };
        let top = dir::load(writer, parent.map(|tree| tree.root))?;
        let old_disks = dir::load(writer, dir::named(&top, DISKS.as_bytes()).and_then(Entry::dir))?;
        let disks: Vec<_> = self
            .disks
            .iter()
            .map(|(name, image)| entry(&old_disks, name, Body::File(Content::Image(*image))))
            .collect();

        let mut entries = Vec::new();
        if !disks.is_empty() {
            entries.push(entry(&top, DISKS, Body::Dir(dir::write(writer, &disks, None)?)));
        }
        let mut groups = Vec::new();
        if let Some(files) = &self.files {
            entries.push(Entry { name: FILES.into(), ..files.root_entry() });
            groups = links::load(writer, files)?;
            groups.iter_mut().flatten().for_each(|link| *link = path::join(FILES.as_bytes(), link));
        }
        entries.extend(
            self.memory.map(|memory| entry(&top, MEMORY, Body::File(Content::Image(memory)))),
        );
        entries.extend(self.vmstate.map(|vmstate| entry(&top, VMSTATE, Body::File(vmstate))));
        let meta = parent
            .filter(|_| entries == top)
            .map_or_else(|| fresh(0o755), |tree| tree.meta.clone());
        Ok(Tree {
            meta,
            root: dir::write(writer, &entries, None)?,
            links: links::write(writer, groups)?,
        })
    }
}

/// One open file of a snapshot.
pub struct ImageInput {
    pub file: File,
    /// For messages.
    pub path: PathBuf,
    /// Its holes mean "as in the parent", not zeros.
    pub is_diff: bool,
}

impl ImageInput {
    /// A regular file or a block device.
    pub fn open(path: &Path, is_diff: bool) -> Result<Self> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)
            .context("open", path)?;
        let kind = file.metadata().context("read", path)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Error::invalid(
                "snapshot file",
                path.as_os_str().as_encoded_bytes(),
                "it is not a regular file",
            ));
        }
        Ok(Self { file, path: path.into(), is_diff })
    }

    fn source(&self) -> Result<FileSource<'_>> {
        let size = (&self.file).seek(SeekFrom::End(0)).context("read", &self.path)?;
        Ok(FileSource { file: &self.file, path: &self.path, size })
    }

    fn state(&self) -> Result<(u64, i64, i64)> {
        let meta = self.file.metadata().context("read", &self.path)?;
        Ok((meta.len(), meta.mtime(), meta.mtime_nsec()))
    }

    /// Refuses a diff that does not fit, before anything is read.
    fn check(&self, name: &str, old: Option<Image>, goal: &Goal) -> Result<()> {
        let diff = self.source()?.size;
        Err(match old {
            _ if !self.is_diff => return Ok(()),
            _ if !goal.parent_is_named => SnapshotError::ParentUnnamed,
            None => SnapshotError::NothingBelow(name.into()),
            Some(old) if old.len != diff => {
                SnapshotError::OtherSize { name: name.into(), diff, parent: old.len }
            }
            Some(_) => return Ok(()),
        }
        .into())
    }

    fn store(&self, writer: &Writer, old: Option<Image>, goal: &Goal) -> Result<Image> {
        match old.filter(|_| self.is_diff) {
            Some(old) => image::write_over(writer, &self.source()?, old),
            None => image::write(writer, &self.source()?, old.filter(|_| goal.reusable)),
        }
    }
}

/// Firecracker's snapshot files, with the disks of the same instant.
pub struct SnapshotSource<'a> {
    pub store: &'a Store,
    pub memory: ImageInput,
    pub vmstate: ImageInput,
    pub disks: Vec<(String, ImageInput)>,
    /// Disks of the parent that are left out on purpose.
    pub drop_disks: Vec<String>,
    pub files: Option<DirectorySource<'a>>,
    /// JSON.
    pub machine: Option<String>,
}

impl SnapshotSource<'_> {
    fn check(&self, old: &VmParts, goal: &Goal) -> Result<()> {
        if let Some(machine) = &self.machine {
            check_text("a machine record", machine, MAX_MACHINE_BYTES)?;
            serde_json::from_str::<serde_json::Map<_, _>>(machine)
                .map_err(|error| Error::invalid("machine record", "JSON", error))?;
        }
        for (at, (name, disk)) in self.disks.iter().enumerate() {
            if !check_name(name.as_bytes()) || name.len() > 255 {
                return Err(Error::invalid("disk name", name, "it cannot be a file's name"));
            }
            if self.disks[..at].iter().any(|(other, _)| other == name)
                || self.drop_disks.contains(name)
            {
                return Err(Error::invalid("disk name", name, "it is given twice"));
            }
            disk.check(name, old.disks.get(name).copied(), goal)?;
        }
        self.memory.check(MEMORY, old.memory, goal)?;
        let is_named = |name: &String| {
            self.drop_disks.contains(name) || self.disks.iter().any(|(given, _)| given == name)
        };
        old.disks
            .keys()
            .find(|name| !is_named(name))
            .map_or(Ok(()), |name| Err(SnapshotError::DiskLeftOut(name.clone()).into()))
    }

    fn store_disk(
        &self,
        writer: &Writer,
        disk: &ImageInput,
        old: Option<Image>,
        goal: &Goal,
    ) -> Result<Image> {
        let folder = self.store.path().join("cache");
        let cache = (!disk.is_diff).then(|| ImageCache::watch(&disk.file, &folder)).flatten();
        let Some(cache) = cache else { return disk.store(writer, old, goal) };
        match old.filter(|old| goal.reusable && cache.holds(*old)) {
            Some(old) => Ok(old),
            None => disk.store(writer, old, goal).inspect(|image| cache.remember(*image)),
        }
    }

    fn inputs(&self) -> impl Iterator<Item = &ImageInput> {
        self.disks.iter().map(|(_, disk)| disk).chain([&self.memory, &self.vmstate])
    }
}

impl Capture for SnapshotSource<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let parent = goal.parent.as_ref().map(|parent| &parent.tree);
        let old =
            unless_lost(parent.map(|tree| VmParts::of(writer, tree)).transpose(), !goal.reusable)?
                .flatten();
        let parent = parent.filter(|_| old.is_some());
        let old = old.unwrap_or_default();
        self.check(&old, goal)?;
        if let Some(parent) = goal
            .parent
            .as_ref()
            .filter(|_| !goal.reusable && self.inputs().any(|input| input.is_diff))
        {
            check_base(self.store, parent)?;
        }
        let states = self.inputs().map(ImageInput::state).collect::<Result<Vec<_>>>()?;
        let allocated = self
            .inputs()
            .filter_map(|input| input.file.metadata().ok())
            .map(|meta| meta.len().min(meta.blocks() * 512));
        writer.task().begin("reading", allocated.sum());
        if goal.parent.is_none() {
            writer.hurry();
        }

        // Disks go first: their files lie in order, and the guest's cached copies then refer to them.
        let mut parts = VmParts::default();
        for (name, disk) in &self.disks {
            let image = self.store_disk(writer, disk, old.disks.get(name).copied(), goal)?;
            parts.disks.insert(name.clone(), image);
        }
        parts.memory = Some(self.memory.store(writer, old.memory, goal)?);
        parts.vmstate = Some(Content::Blob(blob::write(
            writer,
            &self.vmstate.source()?,
            old.vmstate.filter(|_| goal.reusable),
        )?));
        for (input, before) in self.inputs().zip(states) {
            if input.state()? != before {
                return Err(Error::Unsettled(input.path.as_os_str().as_encoded_bytes().into()));
            }
        }
        let files = self
            .files
            .as_mut()
            .map(|files| files.scan(writer, goal, old.files.as_ref()))
            .transpose()?;
        if files.is_none() && old.files.is_some() {
            writer
                .task()
                .warn("the parent has files/, which this commit leaves out; pass --dir to keep it");
        }
        let unsettled = files
            .iter()
            .flat_map(|files| &files.unsettled)
            .map(|file| path::join(FILES.as_bytes(), file))
            .collect();
        parts.files = files.map(|files| files.tree);
        Ok(Captured {
            machine: self.machine.clone(),
            unsettled,
            ..parts.write(writer, parent)?.into()
        })
    }

    fn stored(&mut self, commit: CommitId) {
        self.files.iter_mut().for_each(|files| files.stored(commit));
    }
}

//! A tree as a pax archive, or the difference between two as an OCI layer.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Write};
use std::ops::Range;

use bstr::BString;
use sbx_store::content::{dir, links, path, read};
use sbx_store::objects::{Body, Content, Device, DirId, Entry, Meta, Tree};
use sbx_store::storage::Objects;
use sbx_store::{Error, Result, Task};
use tar::{EntryType, Header};

use super::tar_reader::BLOCK;
use super::tar_source::WHITEOUT_PREFIX;
use super::{ArchiveError, pax};

/// What fits the header's octal fields.
const MAX_SHORT: u64 = 0o7777777;
const MAX_LONG: u64 = 0o77777777777;
const NAME_BYTES: usize = 100;
/// Fewer zeros than this are not worth a form that some readers lack.
const MIN_HOLE_BYTES: u64 = 64 << 10;

/// Writes what is at `path` in `tree`: a directory's contents under `./`, or one file by its name.
pub fn write_tar(
    objects: &dyn Objects,
    task: &Task,
    tree: &Tree,
    path: &[u8],
    out: &mut dyn Write,
) -> Result<()> {
    let path = path::normalize(path)?;
    let top = dir::lookup(objects, tree, &path)?.ok_or_else(|| Error::not_found("path", &path))?;
    let mut tar = TarWriter::new(objects, task, tree, out, false)?;
    match top.dir() {
        Some(dir) => {
            tar.entry(&path, b".", &top)?;
            tar.contents(&path, b".", None, dir, &BTreeSet::new())?;
        }
        None => tar.entry(&path, &top.name, &top)?,
    }
    tar.zeros(2 * BLOCK as u64)
}

/// Writes the OCI layer that turns `base` into `tree`.
pub fn write_layer(
    objects: &dyn Objects,
    task: &Task,
    base: Option<&Tree>,
    tree: &Tree,
    out: &mut dyn Write,
) -> Result<()> {
    let mut tar = TarWriter::new(objects, task, tree, out, true)?;
    // Files whose hard links changed go in with their directories, though their entries are equal.
    let mut forced = BTreeSet::new();
    for relinked in links::regrouped(objects, base, tree)? {
        let mut path = relinked.as_slice();
        while !path.is_empty() && forced.insert(BString::from(path)) {
            path = path::split(path).0;
        }
    }
    tar.entry(b"", b".", &tree.root_entry())?;
    tar.contents(b"", b"", base.map(|base| base.root), tree.root, &forced)?;
    tar.zeros(2 * BLOCK as u64)
}

struct TarWriter<'a> {
    objects: &'a dyn Objects,
    task: &'a Task,
    out: &'a mut dyn Write,
    is_layer: bool,
    group_of: HashMap<BString, usize>,
    /// The name under which each group of hard links was written first.
    written: HashMap<usize, BString>,
}

impl<'a> TarWriter<'a> {
    fn new(
        objects: &'a dyn Objects,
        task: &'a Task,
        tree: &Tree,
        out: &'a mut dyn Write,
        is_layer: bool,
    ) -> Result<Self> {
        task.begin("writing", 0);
        let groups = links::load(objects, tree)?.into_iter().enumerate();
        let group_of = groups.flat_map(|(at, group)| group.into_iter().map(move |path| (path, at)));
        Ok(Self {
            objects,
            task,
            out,
            is_layer,
            group_of: group_of.collect(),
            written: HashMap::new(),
        })
    }

    /// Writes what differs under the directory `top` of the tree, which the archive calls `prefix`.
    fn contents(
        &mut self,
        top: &[u8],
        prefix: &[u8],
        old: Option<DirId>,
        new: DirId,
        forced: &BTreeSet<BString>,
    ) -> Result<()> {
        let mut stack = vec![self.open(BString::default(), old, new, forced)?];
        while let Some((dir, entries)) = stack.last_mut() {
            let Some((old, new)) = entries.next() else {
                stack.pop();
                continue;
            };
            let below = path::join(dir, &new.name);
            if self.is_layer && new.name.starts_with(WHITEOUT_PREFIX) {
                let reason = "in an OCI layer, a name that starts with .wh. means a deletion";
                return Err(Error::invalid("path", below, reason));
            }
            self.entry(&path::join(top, &below), &path::join(prefix, &below), &new)?;
            if let Some(new) = new.dir() {
                path::check_depth(stack.len())?;
                stack.push(self.open(below, old, new, forced)?);
            }
        }
        Ok(())
    }

    /// Writes a directory's whiteouts, and returns the entries still to write, each with the
    /// directory that it was.
    fn open(
        &mut self,
        dir: BString,
        old: Option<DirId>,
        new: DirId,
        forced: &BTreeSet<BString>,
    ) -> Result<(BString, impl Iterator<Item = (Option<DirId>, Entry)> + use<>)> {
        let (old, new) = (dir::load(self.objects, old)?, dir::load(self.objects, new)?);
        let mut changed = Vec::new();
        for pair in dir::pair(&old, &new) {
            match pair {
                (Some(gone), None) => {
                    let name = path::join(&dir, &[WHITEOUT_PREFIX, &gone.name].concat());
                    self.header(
                        &name,
                        &Meta::default(),
                        Shape::of(EntryType::Regular),
                        Vec::new(),
                    )?;
                }
                (old, Some(new))
                    if old != Some(new) || forced.contains(&path::join(&dir, &new.name)) =>
                {
                    changed.push((old.and_then(Entry::dir), new.clone()));
                }
                _ => {}
            }
        }
        Ok((dir, changed.into_iter()))
    }

    fn entry(&mut self, path: &[u8], name: &[u8], entry: &Entry) -> Result<()> {
        self.task.advance(0, 1)?;
        if let Some(&group) = self.group_of.get(path) {
            let first = self.written.entry(group).or_insert_with(|| name.into()).clone();
            if first != name {
                let shape = Shape { target: &first, ..Shape::of(EntryType::Link) };
                return self.header(name, &entry.meta, shape, Vec::new());
            }
        }
        let shape = match &entry.body {
            Body::File(content) => return self.file(name, &entry.meta, *content),
            Body::Dir(_) => Shape::of(EntryType::Directory),
            Body::Symlink(target) => Shape { target, ..Shape::of(EntryType::Symlink) },
            Body::Fifo => Shape::of(EntryType::Fifo),
            &Body::CharDevice(device) => Shape { device, ..Shape::of(EntryType::Char) },
            &Body::BlockDevice(device) => Shape { device, ..Shape::of(EntryType::Block) },
        };
        let slash: &[u8] = if shape.kind.is_dir() { b"/" } else { b"" };
        self.header(&[name, slash].concat(), &entry.meta, shape, Vec::new())
    }

    fn file(&mut self, name: &[u8], meta: &Meta, content: Content) -> Result<()> {
        let size = content.size();
        let sparse = self.sparse_extents(content)?;
        let (mut records, mut map, mut stored, mut name) =
            (Vec::new(), Vec::new(), size, name.to_vec());
        if let Some(extents) = &sparse {
            pax::put(&mut records, "GNU.sparse.major", "1");
            pax::put(&mut records, "GNU.sparse.minor", "0");
            pax::put(&mut records, "GNU.sparse.name", &name);
            pax::put(&mut records, "GNU.sparse.realsize", size.to_string());
            // A reader that knows no sparse files must not take the map for the file.
            name = [b"GNUSparseFile.0/", path::split(&name).1].concat();
            name.truncate(NAME_BYTES);
            map.extend(format!("{}\n", extents.len() + 1).bytes());
            for extent in extents.iter().chain([&(size..size)]) {
                map.extend(format!("{}\n{}\n", extent.start, extent.end - extent.start).bytes());
            }
            map.resize(map.len().next_multiple_of(BLOCK), 0);
            stored = map.len() as u64 + total(extents);
        }
        self.header(&name, meta, Shape { size: stored, ..Shape::of(EntryType::Regular) }, records)?;
        self.write(&map)?;
        let (objects, mut end) = (self.objects, 0);
        read::for_each(objects, content, 0..size, |piece| {
            if sparse.is_none() {
                self.zeros(piece.offset - end)?;
            }
            end = size.min(piece.offset + piece.len);
            self.write(&piece.load(objects)?[..(end - piece.offset) as usize])?;
            self.task.advance(piece.len, 0)
        })?;
        if sparse.is_none() {
            self.zeros(size - end)?;
        }
        self.pad(stored)
    }

    /// The ranges with data, if the file is to be written as a sparse one.
    fn sparse_extents(&self, content: Content) -> Result<Option<Vec<Range<u64>>>> {
        let size = content.size();
        // The OCI format advises against sparse files.
        if self.is_layer || size < MIN_HOLE_BYTES {
            return Ok(None);
        }
        let mut extents: Vec<Range<u64>> = Vec::new();
        read::for_each(self.objects, content, 0..size, |piece| {
            let end = size.min(piece.offset + piece.len);
            match extents.last_mut() {
                Some(last) if last.end == piece.offset => last.end = end,
                _ => extents.push(piece.offset..end),
            }
            Ok(())
        })?;
        Ok((size - total(&extents) >= MIN_HOLE_BYTES).then_some(extents))
    }

    fn header(
        &mut self,
        name: &[u8],
        meta: &Meta,
        shape: Shape,
        mut records: Vec<u8>,
    ) -> Result<()> {
        let mut header = Header::new_ustar();
        let mut text = |key, value: &[u8], field: &mut [u8; NAME_BYTES]| {
            let fitting = value.len().min(NAME_BYTES);
            field[..fitting].copy_from_slice(&value[..fitting]);
            if fitting < value.len() {
                pax::put(&mut records, key, value);
            }
        };
        text("path", name, &mut header.as_old_mut().name);
        text("linkpath", shape.target, &mut header.as_old_mut().linkname);
        let mut number = |key, value: u64, most: u64| {
            if value <= most {
                return value;
            }
            pax::put(&mut records, key, value.to_string());
            0
        };
        header.set_uid(number("uid", meta.uid.into(), MAX_SHORT));
        header.set_gid(number("gid", meta.gid.into(), MAX_SHORT));
        header.set_size(number("size", shape.size, MAX_LONG));
        let seconds = meta.mtime.seconds.clamp(0, MAX_LONG as i64);
        header.set_mtime(seconds as u64);
        if meta.mtime != (seconds, 0).into() {
            pax::put(&mut records, "mtime", pax::format_time(meta.mtime));
        }
        header.set_mode(meta.mode);
        header.set_entry_type(shape.kind);
        header.set_device_major(shape.device.major).map_err(ArchiveError::writing)?;
        header.set_device_minor(shape.device.minor).map_err(ArchiveError::writing)?;
        header.set_cksum();
        for (name, value) in &meta.xattrs {
            pax::put(&mut records, pax::xattr_key(name), value);
        }
        if !records.is_empty() {
            let shape = Shape { size: records.len() as u64, ..Shape::of(EntryType::XHeader) };
            self.header(b"PaxHeader", &Meta { mode: 0o644, ..Meta::default() }, shape, Vec::new())?;
            self.write(&records)?;
            self.pad(records.len() as u64)?;
        }
        self.write(header.as_bytes())
    }

    fn pad(&mut self, len: u64) -> Result<()> {
        self.zeros(len.next_multiple_of(BLOCK as u64) - len)
    }

    fn zeros(&mut self, mut len: u64) -> Result<()> {
        while len > 0 {
            self.task.check()?;
            let step = io::copy(&mut io::repeat(0).take(len.min(16 << 20)), self.out);
            len -= step.map_err(ArchiveError::writing)?;
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).map_err(ArchiveError::writing)
    }
}

fn total(extents: &[Range<u64>]) -> u64 {
    extents.iter().map(|extent| extent.end - extent.start).sum()
}

/// What a header says beside the name and the [`Meta`].
struct Shape<'a> {
    kind: EntryType,
    size: u64,
    target: &'a [u8],
    device: Device,
}

impl Shape<'_> {
    fn of(kind: EntryType) -> Self {
        Self { kind, size: 0, target: b"", device: Device::default() }
    }
}

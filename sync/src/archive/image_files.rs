//! The files of a container image, in a directory or inside a tar archive.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bstr::BString;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use sbx_store::content::path;
use sbx_store::objects::Body;
use sbx_store::{Error, Result, Store, Task};

use super::ArchiveError;
use super::compression::decompressed;
use super::image::{Blobs, Digest, Document, Layer, MAX_DOCUMENT_BYTES};
use super::tar_reader::{BLOCK, TarReader, What, is_header};

const MAX_FILES: usize = 100_000;
/// How far an archive is searched for a first blob. A layout that starts with more than this is
/// noticed only when it has been read as a tree.
const GLANCE_MEMBERS: usize = 200;
const GLANCE_BYTES: u64 = 8 << 20;
const MAX_LINKS: usize = 8;

/// Part of a file, read without moving the file's own position.
pub(super) struct Section<F> {
    pub file: F,
    pub range: Range<u64>,
}

impl<F: Borrow<File>> Read for Section<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.range.end - self.range.start).min(buffer.len() as u64) as usize;
        self.file
            .borrow()
            .read_at(&mut buffer[..len], self.range.start)
            .inspect(|len| self.range.start += *len as u64)
    }
}

pub(super) struct ImageFiles {
    file: File,
    /// `None` for a directory.
    members: Option<HashMap<BString, Member>>,
}

enum Member {
    Data(Range<u64>),
    Link(BString),
}

/// What makes a tree an OCI layout, whatever else it holds.
pub(super) const LAYOUT_PARTS: [&str; 3] = ["oci-layout", "index.json", BLOBS];
const BLOBS: &str = "blobs/sha256";

/// Whether a `docker save` archive may have this at its top.
fn belongs(name: &[u8]) -> bool {
    let stem = name
        .strip_prefix(b"sha256:")
        .unwrap_or(name)
        .split(|byte| *byte == b'.')
        .next()
        .unwrap_or_default();
    matches!(name, b"blobs" | b"oci-layout" | b"index.json" | b"manifest.json" | b"repositories")
        || (stem.len() == 64 && stem.iter().all(u8::is_ascii_hexdigit))
}

impl ImageFiles {
    /// `None` for a tar that is no image. Unless it `must_be` one, only its start may be looked at.
    pub fn open(store: &Store, task: &Task, file: &File, must_be: bool) -> Result<Option<Self>> {
        let whole = || Section { file, range: 0..u64::MAX };
        let mut file = file.try_clone().map_err(ArchiveError::Read)?;
        if file.metadata().map_err(ArchiveError::Read)?.is_dir() {
            return Ok(Some(Self { file, members: None }));
        }
        let (mut reader, mut members) =
            (TarReader::new(decompressed(whole())?, task, false), HashMap::new());
        let (mut has_strangers, mut has_layout_blob) = (false, false);
        while let Some(member) = reader.next()? {
            let name = path::normalize(&member.path).unwrap_or(member.path);
            has_strangers |= !path::names(&name).next().is_none_or(belongs);
            has_layout_blob |= path::below(BLOBS.as_bytes(), &name).is_some();
            let is_far = members.len() > GLANCE_MEMBERS || reader.data_range().end > GLANCE_BYTES;
            if !must_be && has_strangers && !has_layout_blob && is_far {
                return Ok(None);
            }
            let target = |target: &[u8]| path::normalize(target).unwrap_or_default();
            let member = match member.what {
                What::File { .. } => Member::Data(reader.data_range()),
                What::HardLink(to) => Member::Link(target(&to)),
                What::Special(Body::Symlink(to)) => {
                    Member::Link(target(&path::join(path::split(&name).0, &to)))
                }
                _ => continue,
            };
            members.insert(name, member);
            if members.len() > MAX_FILES {
                return if must_be {
                    Err(Error::limit("the number of files in an image", MAX_FILES))
                } else {
                    Ok(None)
                };
            }
        }
        let has = |name: &str| members.contains_key(name.as_bytes());
        let has_blob = members.keys().any(|name| name.len() > 64);
        let is_layout = has_layout_blob && has("oci-layout") && has("index.json");
        if !(must_be || is_layout || (has_blob && has("manifest.json") && !has_strangers)) {
            return Ok(None);
        }
        let mut first = [0; BLOCK];
        if !(whole().read_exact(&mut first).is_ok() && is_header(&first)) {
            file = store.spool()?;
            io::copy(&mut decompressed(whole())?, &mut file).map_err(ArchiveError::reading)?;
        }
        Ok(Some(Self { file, members: Some(members) }))
    }

    pub fn read(&self, name: &str) -> Result<Option<Section<File>>> {
        let mut name = path::normalize(name.as_bytes())?;
        let Some(members) = &self.members else {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            return match rustix::fs::openat2(
                &self.file,
                name.as_slice(),
                flags,
                Mode::empty(),
                ResolveFlags::BENEATH,
            ) {
                Ok(file) => {
                    let file = File::from(file);
                    let meta = file.metadata().map_err(ArchiveError::Read)?;
                    Ok(meta.is_file().then(|| Section { file, range: 0..meta.len() }))
                }
                Err(rustix::io::Errno::NOENT) => Ok(None),
                Err(rustix::io::Errno::XDEV) => {
                    Err(ArchiveError::Image(format!("{name:?} leads out of its directory")).into())
                }
                Err(error) => Err(ArchiveError::Read(error.into()).into()),
            };
        };
        for _ in 0..MAX_LINKS {
            match members.get(&name) {
                Some(Member::Link(target)) => name = target.clone(),
                Some(Member::Data(range)) => {
                    return Ok(Some(Section {
                        file: self.file.try_clone().map_err(ArchiveError::Read)?,
                        range: range.clone(),
                    }));
                }
                None => break,
            }
        }
        Ok(None)
    }

    pub fn require(&self, name: &str) -> Result<Section<File>> {
        self.read(name)?.ok_or_else(|| ArchiveError::Image(format!("it lacks {name:?}")).into())
    }

    pub fn small(&self, name: &str) -> Result<Vec<u8>> {
        let (mut section, mut bytes) = (self.require(name)?, Vec::new());
        if section.range.end - section.range.start > MAX_DOCUMENT_BYTES as u64 {
            return Err(Error::limit(format!("the size in bytes of {name:?}"), MAX_DOCUMENT_BYTES));
        }
        section.read_to_end(&mut bytes).map(|_| bytes).map_err(ArchiveError::reading)
    }
}

fn blob_name(digest: &Digest) -> String {
    format!("{BLOBS}/{}", digest.hex())
}

impl Blobs for ImageFiles {
    fn document(&self, digest: &Digest, _: Document) -> Result<Vec<u8>> {
        self.small(&blob_name(digest))
    }

    fn layer(&self, layer: &Layer) -> Result<Box<dyn Read + Send + '_>> {
        let name = layer.saved_as.clone().unwrap_or_else(|| blob_name(&layer.digest));
        Ok(Box::new(self.require(&name)?))
    }
}

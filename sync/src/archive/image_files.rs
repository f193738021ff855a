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
use super::tar_reader::{BLOCK, TarReader, What, is_header};

const MAX_FILES: usize = 100_000;
const MAX_JSON_BYTES: usize = 16 << 20;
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

/// Whether an image's archive may have this at its top.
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
    /// `None` for a tar that is no image. Unless it `must_be` one, the first stranger in it decides.
    pub fn open(store: &Store, task: &Task, file: &File, must_be: bool) -> Result<Option<Self>> {
        let whole = || Section { file, range: 0..u64::MAX };
        let mut file = file.try_clone().map_err(ArchiveError::Read)?;
        if file.metadata().map_err(ArchiveError::Read)?.is_dir() {
            return Ok(Some(Self { file, members: None }));
        }
        let (mut reader, mut members) =
            (TarReader::new(decompressed(whole())?, task, false), HashMap::new());
        while let Some(member) = reader.next()? {
            let name = path::normalize(&member.path).unwrap_or(member.path);
            if !must_be && !path::names(&name).next().is_none_or(belongs) {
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
        if !(must_be
            || (has_blob && (has("manifest.json") || (has("oci-layout") && has("index.json")))))
        {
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
        if section.range.end - section.range.start > MAX_JSON_BYTES as u64 {
            return Err(Error::limit(format!("the size in bytes of {name:?}"), MAX_JSON_BYTES));
        }
        section.read_to_end(&mut bytes).map(|_| bytes).map_err(ArchiveError::reading)
    }
}

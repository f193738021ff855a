//! One file of the operation log, which reads the same whether it is plain or sealed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::layout::Layout;
use super::log::{self, MARK};
use super::sealed::{self, Unsealed};
use crate::{IoContext, Result};

/// A segment ends with the record that takes it to this size. Reading an old operation unseals
/// this much.
pub(super) const FULL_BYTES: u64 = 1 << 20;

/// `segment` is the number of its first operation.
pub(super) fn name(segment: u64) -> String {
    format!("{segment:012}.log")
}

pub(crate) fn path(layout: &Layout, segment: u64) -> PathBuf {
    layout.root.join("log").join(name(segment))
}

pub(super) fn list(layout: &Layout) -> Result<Vec<u64>> {
    layout.numbered("log", ".log")
}

fn starts_plain(file: &File) -> io::Result<bool> {
    let mut first = [MARK];
    file.read_at(&mut first, 0).map(|_| first == [MARK])
}

pub(super) enum Segment {
    Plain(File),
    Sealed(Unsealed),
}

impl Segment {
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        if !starts_plain(&file)? {
            file.read_to_end(&mut bytes)?;
        }
        Ok(Arc::new(sealed::unseal(&bytes).map_or(Self::Plain(file), Self::Sealed)))
    }

    /// The records' bytes from `offset` on, at most `len` of them; `None` if it is past their end.
    pub fn read(&self, offset: u64, len: usize) -> io::Result<Option<Vec<u8>>> {
        match self {
            Self::Sealed(Unsealed { records, .. }) => {
                Ok(records.get(offset as usize..).map(|rest| rest[..len.min(rest.len())].to_vec()))
            }
            Self::Plain(file) => {
                let Some(rest) = file.metadata()?.len().checked_sub(offset) else {
                    return Ok(None);
                };
                let (mut bytes, mut filled) = (vec![0; len.min(rest as usize)], 0);
                // An append that failed may be taken back meanwhile.
                while filled < bytes.len() {
                    match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
                        0 => bytes.truncate(filled),
                        count => filled += count,
                    }
                }
                Ok(Some(bytes))
            }
        }
    }
}

/// As much of a segment's records as damage has left.
pub(super) fn salvage(layout: &Layout, segment: u64) -> Result<Vec<u8>> {
    let path = path(layout, segment);
    let bytes = fs::read(&path).context("read", &path)?;
    let unsealed = log::parse(&bytes, None).err().and_then(|_| sealed::unseal(&bytes));
    Ok(unsealed.map_or(bytes, |unsealed| unsealed.records))
}

/// Compresses a segment that is never appended to again, unless that has been done.
pub(super) fn seal(layout: &Layout, segment: u64) -> Result<()> {
    let path = path(layout, segment);
    if !File::open(&path).and_then(|file| starts_plain(&file)).context("read", &path)? {
        return Ok(());
    }
    let records = fs::read(&path).context("read", &path)?;
    let bytes = sealed::seal(&records).context("compress", &path)?;
    // One that starts with damage is left for a repair, since it may be sealed already.
    let is_safe = log::parse(&records, None).is_ok()
        && sealed::unseal(&bytes).is_some_and(|back| back.records == records);
    if is_safe { layout.replace(&path, &bytes) } else { Ok(()) }
}

use sbx_store::{Error, ErrorKind, Fault, Result};

const MAX_PATH_BYTES: usize = 16 << 10;

/// Why the files in a disk cannot be read. The store itself is sound.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DiskError {
    #[error("the image holds no ext2, ext3 or ext4 filesystem")]
    Unknown,
    #[error("the guest's filesystem uses {0}, which sbx cannot read")]
    Unsupported(&'static str),
    #[error("the guest's filesystem is corrupt: {0}")]
    Corrupt(&'static str),
    #[error("the guest's filesystem is past the limit of {1} {0}")]
    Limit(&'static str, usize),
}

impl Fault for DiskError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Unknown => ErrorKind::NotFound,
            _ => ErrorKind::Failed,
        }
    }

    fn hint(&self) -> Option<String> {
        Some("`sbx checkout REV --to DIR` gives the whole image, for other tools".to_owned())
    }
}

pub(super) fn corrupt(what: &'static str) -> Error {
    DiskError::Corrupt(what).into()
}

pub(super) fn ensure(sound: bool, what: &'static str) -> Result<()> {
    if sound { Ok(()) } else { Err(corrupt(what)) }
}

/// Without it, the paths in a deep tree would take memory by the square of its depth.
pub(crate) fn check_path(path: &[u8]) -> Result<()> {
    check_limit(path.len(), MAX_PATH_BYTES, "bytes in one path")
}

pub(super) fn check_limit(count: usize, limit: usize, what: &'static str) -> Result<()> {
    if count > limit { Err(DiskError::Limit(what, limit).into()) } else { Ok(()) }
}

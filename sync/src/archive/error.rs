use std::io;

use bstr::BString;
use sbx_store::{Error, ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ArchiveError {
    #[error("the archive is cut short")]
    Truncated,
    #[error("cannot read the archive: {0}")]
    Read(io::Error),
    #[error("cannot write the archive: {0}")]
    Write(io::Error),
    #[error("the input is not a tar archive")]
    NotTar,
    #[error("the archive is compressed with {0}, which sbx does not read")]
    Compression(&'static str),
    #[error("the archive is malformed at byte {offset}: {reason}")]
    Malformed { offset: u64, reason: &'static str },
    #[error("the archive's entry {path:?} is refused: {reason}")]
    Entry { path: BString, reason: String },
    #[error("the image is malformed: {0}")]
    Image(String),
    #[error("the archive is an OCI image layout")]
    IsImage,
    #[error("the image is for {0:?}, which this host does not run")]
    OtherPlatform(String),
    #[error("the image's blob {0} does not match its digest")]
    Digest(String),
    #[error("{}; the choices are: {}", if wanted.is_some() { "there is no such image" } else { "there are several images" }, names.join(", "))]
    WhichImage { wanted: Option<String>, names: Vec<String> },
}

impl ArchiveError {
    pub(super) fn entry(path: &[u8], reason: impl ToString) -> Error {
        Self::Entry { path: path.into(), reason: reason.to_string() }.into()
    }

    pub(crate) fn reading(error: io::Error) -> Error {
        match error.downcast::<Error>() {
            Ok(own) => own,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::Truncated.into(),
            Err(error) => Self::Read(error).into(),
        }
    }

    pub(super) fn writing(error: io::Error) -> Error {
        error.downcast::<Error>().unwrap_or_else(|error| Self::Write(error).into())
    }
}

impl Fault for ArchiveError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Write(error) if error.kind() == io::ErrorKind::StorageFull => ErrorKind::NoSpace,
            Self::Digest(_) => ErrorKind::Damaged,
            Self::WhichImage { wanted: Some(_), .. } => ErrorKind::NotFound,
            Self::WhichImage { .. } => ErrorKind::Invalid,
            _ => ErrorKind::Failed,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::WhichImage { .. } => "choose one with --image",
            Self::Truncated | Self::Digest(_) => "copy or download it again; nothing was committed",
            Self::NotTar => {
                "give a tar (plain, gzip or zstd); `sbx import` also takes images and bundles"
            }
            Self::Compression(_) => "decompress it first; plain, gzip and zstd are read",
            Self::Entry { .. } => "make the archive with `tar -C DIR -c .`; nothing was committed",
            _ => return None,
        };
        Some(hint.into())
    }
}

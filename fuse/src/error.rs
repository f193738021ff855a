//! Why a mount cannot be made, and what the kernel is told when a request fails.

use std::io;
use std::path::PathBuf;

use fuser::Errno;
use sbx_store::objects::CommitId;
use sbx_store::{Error, ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(crate) enum MountError {
    #[error("FUSE is not available: cannot open /dev/fuse: {0}")]
    NoDevice(io::Error),
    #[error("FUSE is not available: this user may not mount, and fusermount3 is not installed")]
    NoFusermount,
    #[error("{program} failed: {message}")]
    Helper { program: &'static str, message: String },
    #[error("other users cannot be let in: /etc/fuse.conf lacks `user_allow_other`")]
    OthersForbidden,
    #[error("an overlay cannot keep its upper on the filesystem of {}", .0.display())]
    UpperRefused(PathBuf),
    #[error("nothing is mounted at {}", .0.display())]
    NotMounted(PathBuf),
    #[error("something else is mounted at {} already", .0.display())]
    AlreadyMounted(PathBuf),
    #[error("{} now leads elsewhere, through a symlink", .0.display())]
    Diverted(PathBuf),
    #[error("{} got files while it was not mounted, and mounting would hide them", .0.display())]
    WouldHide(PathBuf),
    #[error("commit {} is not a VM's, and this lazy workspace can only hold one", .0.short())]
    NotAVm(CommitId),
}

impl Fault for MountError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotMounted(_) => ErrorKind::NotFound,
            Self::AlreadyMounted(_) | Self::Diverted(_) | Self::WouldHide(_) | Self::NotAVm(_) => {
                ErrorKind::Refused
            }
            _ => ErrorKind::Failed,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoDevice(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                "have /dev/fuse opened to this user (its usual mode is 0666), or copy with `sbx checkout --to`"
            }
            Self::NoDevice(_) => {
                "load the fuse module, or give the container /dev/fuse; `sbx checkout --to` needs neither"
            }
            Self::NoFusermount => "install the fuse3 package, or run as root",
            Self::UpperRefused(_) => {
                "keep the store on a local filesystem such as ext4 or XFS, or leave out --lazy"
            }
            Self::NotMounted(_) => "`sbx mount` with no arguments lists what is",
            Self::AlreadyMounted(_) => "remove it first with `sbx unmount`",
            Self::Diverted(_) => "remove the symlink",
            Self::WouldHide(_) => "move them out, and back in once it is mounted",
            Self::NotAVm(_) => "make another workspace with `sbx checkout REV --to DIR`",
            Self::Helper { .. } => "`sbx doctor` shows what this host can do",
            Self::OthersForbidden => "add that line, run as root, or leave out --allow-other",
        };
        Some(hint.to_owned())
    }
}

/// Logs a failed request about `what`, since its caller only gets a number.
pub(crate) fn errno(what: impl std::fmt::Debug, error: &Error) -> Errno {
    tracing::error!(file = ?what, "a request to a mount failed: {error}");
    match error.kind() {
        ErrorKind::NoSpace => Errno::ENOSPC,
        _ => Errno::EIO,
    }
}

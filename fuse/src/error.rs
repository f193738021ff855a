//! Why a mount cannot be made, and what the kernel is told when a request fails.

use std::io;

use fuser::Errno;
use sbx_store::{Error, ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(crate) enum MountError {
    #[error("FUSE is not available: cannot open /dev/fuse: {0}")]
    NoDevice(io::Error),
    #[error("FUSE is not available: this user may not mount, and fusermount3 is not installed")]
    NoFusermount,
    #[error("this user may not mount a kernel overlay, and fuse-overlayfs is not installed")]
    NoOverlay,
    #[error("{program} failed: {message}")]
    Helper {
        program: &'static str,
        message: String,
    },
    #[error("other users cannot be let in: /etc/fuse.conf lacks `user_allow_other`")]
    OthersForbidden,
}

impl Fault for MountError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoDevice(_) => {
                "load the fuse module, or give the container /dev/fuse; `sbx checkout --to` needs neither"
            }
            Self::NoFusermount => "install the fuse3 package, or run as root",
            Self::NoOverlay => "install fuse-overlayfs, run as root, or leave out --lazy",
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

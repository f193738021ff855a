//! What can go wrong between sbx and a Firecracker process.

use std::io;
use std::path::{Path, PathBuf};

use sbx_store::objects::CommitId;
use sbx_store::{ErrorKind, Fault};

use crate::live::VmState;

/// For the steps that involve no store. The others carry this inside the store's error.
pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, named by the step that failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot {action} {path:?}: {source}")]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot {action}: {source}")]
    Os { action: &'static str, source: io::Error },
    #[error("no answer from Firecracker to {request}: {source}")]
    NoAnswer { request: String, source: io::Error },
    #[error("Firecracker refused {request}: {}", printable(.message))]
    Rejected { request: String, message: String },
    #[error("Firecracker ended ({status}): {}", printable(.last_words))]
    Exited { status: String, last_words: String },
    #[error("cannot find the program {name:?}")]
    NoProgram { name: PathBuf },
    #[error("invalid {what}: {}", printable(.why))]
    Invalid { what: &'static str, why: String },
    #[error("{0}")]
    Unsupported(String),
    #[error("this snapshot does not fit here: {}", .misfits.join("; "))]
    Incompatible { misfits: Vec<String> },
    #[error("{capture}; the VM is still paused, because {resume}")]
    LeftPaused { capture: Box<Error>, resume: Box<Error> },
    #[error("{0:?} is not a VM's workspace")]
    NotAVmWorkspace(PathBuf),
    #[error("commit {} is not a VM: it lacks memory or vmstate", .0.short())]
    NotAVmCommit(CommitId),
    #[error("the snapshot has the drive {0:?}, and the commit has no disk of that name")]
    DiskMissing(String),
    #[error("{0}; the commit has no machine record of its drives' paths")]
    DrivesUnrecorded(Box<Error>),
    #[error("the VM is not running: it is {0}")]
    NotRunning(VmState),
    #[error("that Firecracker runs the VM of the workspace {0:?}")]
    OwnVm(PathBuf),
    #[error("{0:?} is there already")]
    SocketTaken(PathBuf),
    #[error(transparent)]
    Store(Box<sbx_store::Error>),
}

impl Fault for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { source, .. } | Self::Os { source, .. } => match source.kind() {
                io::ErrorKind::NotFound => ErrorKind::NotFound,
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::NoSpace,
                _ => ErrorKind::Failed,
            },
            Self::NoProgram { .. } | Self::DiskMissing(_) => ErrorKind::NotFound,
            Self::Invalid { .. } | Self::NotAVmWorkspace(_) | Self::NotAVmCommit(_) => {
                ErrorKind::Invalid
            }
            Self::Incompatible { .. }
            | Self::NotRunning(_)
            | Self::OwnVm(_)
            | Self::SocketTaken(_) => ErrorKind::Refused,
            Self::Store(error) => error.kind(),
            _ => ErrorKind::Failed,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoProgram { .. } => {
                "install it, or name Firecracker with SBX_FIRECRACKER; see `sbx doctor`"
            }
            Self::Exited { .. } => "`sbx doctor` says whether this host can run VMs",
            Self::Incompatible { .. } => {
                "use a host and a Firecracker that fit, or try anyway with --force"
            }
            Self::Rejected { message, .. } if message.to_lowercase().contains("tap device") => {
                "each VM needs a tap of its own: start it with --net 'IFACE=tap{n}' or --netns"
            }
            Self::LeftPaused { .. } => "resume it with Firecracker's PATCH /vm",
            Self::NotAVmWorkspace(_) => "see `sbx vm list`, and pass -C DIR",
            Self::NotAVmCommit(_) => "get its files with `sbx checkout REV --to DIR`",
            Self::DiskMissing(_) => {
                "commit the snapshot again, with --disk ID=FILE for each drive id"
            }
            Self::DrivesUnrecorded(_) => {
                r#"commit it again with --machine '{"drives": [{"id": "ID", "path": "RECORDED PATH"}]}'"#
            }
            Self::NotRunning(_) => "start it with `sbx vm resume`",
            Self::OwnVm(_) => "run `sbx commit` in that workspace",
            Self::SocketTaken(_) => {
                "choose another path, or end its server with `sbx vm serve-memory --stop`"
            }
            Self::Store(error) => return error.hint(),
            _ => return None,
        };
        Some(hint.to_owned())
    }
}

impl From<sbx_store::Error> for Error {
    fn from(error: sbx_store::Error) -> Self {
        Self::Store(error.into())
    }
}

impl Error {
    pub(crate) fn invalid(what: &'static str, why: impl ToString) -> Self {
        let why = why.to_string();
        Self::Invalid { what, why }
    }
}

/// Firecracker's messages can quote a guest or a snapshot, so they must not steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.trim().chars() {
        match c {
            '\n' => safe.push(' '),
            c if c.is_control() => safe.extend(c.escape_default()),
            c => safe.push(c),
        }
    }
    safe
}

/// Attaches the step, and the path if there is one, to a system call's error.
pub(crate) trait Context<T> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn at(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::Io {
            action,
            path: path.as_ref().to_owned(),
            source: source.into(),
        })
    }

    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::Os { action, source: source.into() })
    }
}

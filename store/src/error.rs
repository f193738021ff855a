//! What can go wrong, sorted into the few kinds that callers act on.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::BString;

use crate::objects::{CommitId, ObjectId};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Decides the exit code and the gRPC status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Failed,
    /// The request makes no sense, whatever the store holds.
    Invalid,
    /// The request would lose work, or lost a race.
    Refused,
    NotFound,
    Damaged,
    Denied,
    Cancelled,
    NoSpace,
}

/// An error type of one feature, carried by [`Error::Feature`].
pub trait Fault: std::error::Error + Send + Sync + 'static {
    fn kind(&self) -> ErrorKind;

    /// The next thing to try.
    fn hint(&self) -> Option<String> {
        None
    }

    /// Whether the same call may well work later, as after an outage.
    fn is_passing(&self) -> bool {
        false
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("the store {} is in use by another process", .0.display())]
    Busy(PathBuf),
    #[error("{} is not an sbx store, and is not empty", .0.display())]
    NotAStore(PathBuf),
    #[error("the store {} needs a newer sbx: it uses {needs}", path.display())]
    NewerFormat { path: PathBuf, needs: String },
    #[error("the store's index failed: {0}")]
    Index(String),
    #[error("an earlier write to the operation log failed and could not be taken back")]
    LogUnusable,
    #[error("{} is damaged at byte {offset}: {reason}", path.display())]
    DamagedFile { path: PathBuf, offset: u64, reason: &'static str },
    #[error("object {id} is damaged: {reason}")]
    DamagedObject { id: ObjectId, reason: &'static str },
    #[error("object {0} is missing from the store")]
    MissingObject(ObjectId),
    #[error("a record of the {table} table cannot be read: {reason}")]
    DamagedRecord { table: &'static str, reason: String },
    #[error("{what} is past the limit of {limit}")]
    Limit { what: String, limit: u64 },
    #[error("invalid {what} {value:?}: {reason}")]
    Invalid { what: &'static str, value: BString, reason: String },
    #[error("no {what} {name:?}")]
    NotFound { what: &'static str, name: BString },
    #[error("{what} {name:?} already exists")]
    Exists { what: &'static str, name: BString },
    #[error("branch {branch:?} is at {}, not at {}", or_nothing(actual), or_nothing(expected))]
    BranchMoved { branch: String, expected: Option<CommitId>, actual: Option<CommitId> },
    #[error("{0:?} kept changing while it was read")]
    Unsettled(BString),
    #[error("{0:?} changed after it was saved, so it was left as it is")]
    ChangedMeanwhile(BString),
    #[error("the store {} is inside {}, the directory to capture", store.display(), dir.display())]
    StoreInside { store: PathBuf, dir: PathBuf },
    #[error("{} is outside the directories that this caller may name", .0.display())]
    OutOfReach(PathBuf),
    #[error("cancelled")]
    Cancelled,
    #[error("{0}")]
    Feature(Box<dyn Fault>),
}

fn or_nothing(commit: &Option<CommitId>) -> String {
    commit.map_or_else(|| "no commit".to_owned(), |id| id.short())
}

impl<F: Fault> From<F> for Error {
    fn from(fault: F) -> Self {
        Self::Feature(Box::new(fault))
    }
}

impl Error {
    pub fn invalid(what: &'static str, value: impl AsRef<[u8]>, reason: impl ToString) -> Self {
        Self::Invalid { what, value: value.as_ref().into(), reason: reason.to_string() }
    }

    pub fn not_found(what: &'static str, name: impl AsRef<[u8]>) -> Self {
        Self::NotFound { what, name: name.as_ref().into() }
    }

    pub fn exists(what: &'static str, name: impl AsRef<[u8]>) -> Self {
        Self::Exists { what, name: name.as_ref().into() }
    }

    pub fn limit(what: impl ToString, limit: usize) -> Self {
        Self::Limit { what: what.to_string(), limit: limit as u64 }
    }

    /// The feature's own error, if it is an `F`.
    pub fn fault<F: Fault>(&self) -> Option<&F> {
        let Self::Feature(fault) = self else { return None };
        (fault.as_ref() as &dyn std::error::Error).downcast_ref()
    }

    /// See [`Fault::is_passing`].
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Feature(fault) if fault.is_passing())
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io { source, .. } => match source.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::NoSpace,
                io::ErrorKind::NotFound => ErrorKind::NotFound,
                _ => ErrorKind::Failed,
            },
            Self::Busy(_)
            | Self::NotAStore(_)
            | Self::NewerFormat { .. }
            | Self::Index(_)
            | Self::LogUnusable
            | Self::Limit { .. } => ErrorKind::Failed,
            Self::DamagedFile { .. }
            | Self::DamagedObject { .. }
            | Self::MissingObject(_)
            | Self::DamagedRecord { .. } => ErrorKind::Damaged,
            Self::Invalid { .. } => ErrorKind::Invalid,
            Self::NotFound { .. } => ErrorKind::NotFound,
            Self::Exists { .. }
            | Self::BranchMoved { .. }
            | Self::Unsettled(_)
            | Self::ChangedMeanwhile(_)
            | Self::StoreInside { .. } => ErrorKind::Refused,
            Self::OutOfReach(_) => ErrorKind::Denied,
            Self::Cancelled => ErrorKind::Cancelled,
            Self::Feature(fault) => fault.kind(),
        }
    }

    /// The next thing to try.
    pub fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Feature(fault) => return fault.hint(),
            Self::NotAStore(_) | Self::StoreInside { .. } => {
                "name another directory with --store or SBX_STORE"
            }
            Self::NewerFormat { .. } => "upgrade sbx",
            Self::Index(_) => "run the command again; a damaged index is rebuilt on the next start",
            Self::LogUnusable => "restart sbx; no acknowledged commit is lost",
            Self::BranchMoved { .. } => {
                "keep your work with `sbx commit -b NEW`, or see what moved it with `sbx log`"
            }
            Self::Unsettled(_) => "stop the program that writes it, or pass --allow-changing",
            Self::ChangedMeanwhile(_) => {
                "stop the program that writes it, then run the command again"
            }
            Self::NotFound { what, .. } => match *what {
                "repo" => "list them with `sbx repo list`",
                "branch" => "list them with `sbx branch`",
                "tag" => "list them with `sbx tag`",
                "revision" => "see `sbx branch`, `sbx tag` and `sbx log`",
                "path" => "see what the commit holds with `sbx ls REV`",
                "operation" => "list them with `sbx op log`",
                "workspace" => "list them with `sbx workspace list`, or make one with `sbx init`",
                _ => return None,
            },
            Self::Exists { .. } => "choose another name",
            _ => match self.kind() {
                ErrorKind::Damaged => {
                    "`sbx verify` shows what is affected, and `sbx repair` salvages the rest"
                }
                ErrorKind::NoSpace => "space ran out: free some, or run `sbx gc`, then try again",
                _ => return None,
            },
        };
        Some(hint.to_owned())
    }
}

/// `None` for data that is damaged or missing.
pub fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    unless_lost(result, true)
}

/// The same, if its commit `may_lack` some: a capture then does without.
pub fn unless_lost<T>(result: Result<T>, may_lack: bool) -> Result<Option<T>> {
    match result {
        Err(error) if may_lack && error.kind() == ErrorKind::Damaged => Ok(None),
        result => result.map(Some),
    }
}

/// Runs `read` until a remote's outage has passed, for up to a quarter of an hour. It is for the reads behind
/// a mount or a sandbox, whose programs can wait but cannot try again.
pub fn patiently<T>(mut read: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match read() {
            Err(error) if error.is_passing() && start.elapsed() < Duration::from_secs(900) => {
                tracing::warn!(%error, "a read waits for its remote");
                std::thread::sleep(Duration::from_secs(1));
            }
            result => return result,
        }
    }
}

/// Gives an I/O error its action and path.
pub trait IoContext<T> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|source| Error::Io {
            action,
            path: path.as_ref().into(),
            source: source.into(),
        })
    }
}

use std::path::PathBuf;

use sbx_store::history::Kind;
use sbx_store::objects::Commit;
use sbx_store::{Error, ErrorKind, Fault};

use crate::Spec;

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("this host cannot run a sandbox of the kind {kind}: {detail}")]
    Lacking { kind: Kind, detail: String, fix: String },
    #[error("{} is not the workspace of a sandbox", .0.display())]
    NotOne(PathBuf),
    #[error("the VM of {} has no agent, so nothing can be run in it", .0.display())]
    NoAgent(PathBuf),
    #[error("the sandbox of {} is not running: its state is {state}", dir.display())]
    NotRunning { dir: PathBuf, state: String },
    #[error("this sbx runs no sandbox of the kind {0}")]
    NoSuchKind(Kind),
    #[error("that commit is of the kind {found}, and this sandbox of the kind {own}")]
    OtherKind { found: Kind, own: Kind },
    #[error("the sandbox did not start: {0}")]
    DidNotStart(String),
    #[error("{0}")]
    Agent(sbx_guest::Error),
}

impl SandboxError {
    /// Refuses the commit of another kind of sandbox, whose tree is laid out otherwise.
    pub fn check_kind(commit: &Commit, own: Kind) -> sbx_store::Result<()> {
        match Spec::of(commit) {
            Some(spec) if spec.kind != own => Err(Self::OtherKind { found: spec.kind, own }.into()),
            _ => Ok(()),
        }
    }
}

impl Fault for SandboxError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoAgent(_) | Self::NotRunning { .. } | Self::OtherKind { .. } => {
                ErrorKind::Refused
            }
            Self::NotOne(_) | Self::NoSuchKind(_) => ErrorKind::Invalid,
            Self::Lacking { .. } | Self::DidNotStart(_) | Self::Agent(_) => ErrorKind::Failed,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Lacking { fix, .. } => {
                return Some(format!("{fix}; `sbx doctor` shows which kinds this host can run"));
            }
            Self::NotOne(_) | Self::NoAgent(_) => "make a sandbox with `sbx run IMAGE --to DIR`",
            Self::NotRunning { .. } => "start it with `sbx sandbox resume`",
            Self::Agent(sbx_guest::Error::Silent(_) | sbx_guest::Error::Malformed) => {
                "`sbx commit` and `sbx rollback` work without the agent"
            }
            Self::OtherKind { .. } => "start a sandbox from its files with `sbx run REV --to DIR`",
            Self::NoSuchKind(_) | Self::DidNotStart(_) | Self::Agent(_) => return None,
        };
        Some(hint.into())
    }
}

pub fn from_agent(error: sbx_guest::Error) -> Error {
    match error {
        sbx_guest::Error::Cancelled => Error::Cancelled,
        error => SandboxError::Agent(error).into(),
    }
}

use std::path::PathBuf;

use sbx_store::history::Kind;
use sbx_store::{Error, ErrorKind, Fault};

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
    #[error("the sandbox did not start: {0}")]
    DidNotStart(String),
    #[error("{0}")]
    Agent(sbx_guest::Error),
}

impl Fault for SandboxError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotOne(_) | Self::NoAgent(_) | Self::NotRunning { .. } => ErrorKind::Refused,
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
            Self::DidNotStart(_) | Self::Agent(_) => return None,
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

use sbx_store::{ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(super) enum GvisorError {
    #[error("the commit's processes were saved {saved}, and here they would run {here}")]
    Unfit { saved: String, here: String },
    #[error("that commit is not of a gVisor sandbox")]
    OtherLayout,
    #[error(
        "gVisor cannot save the sandbox, since a process still uses the deleted or replaced {0:?}"
    )]
    DeletedInUse(String),
    #[error("runsc {call} failed: {said}")]
    Failed { call: &'static str, said: String },
}

impl Fault for GvisorError {
    fn kind(&self) -> ErrorKind {
        if matches!(self, Self::Failed { .. }) { ErrorKind::Failed } else { ErrorKind::Refused }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Unfit { .. } => "start from its files with `sbx run REV --from-files --to DIR`",
            Self::OtherLayout => "start a sandbox from its files with `sbx run REV --to DIR`",
            Self::DeletedInUse(_) => {
                "the sandbox runs on; end or restart that process, and try again"
            }
            Self::Failed { .. } => return None,
        };
        Some(hint.into())
    }
}

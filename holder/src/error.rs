use std::io;

use sbx_store::{Error, ErrorKind, Fault};
use serde::{Deserialize, Serialize};

use crate::protocol::VERSION;

#[derive(Debug, thiserror::Error)]
pub(crate) enum HolderError {
    #[error("the process that holds this store's mounts and sandboxes has ended: {0}")]
    Lost(io::Error),
    #[error("the holder did not start ({0})")]
    NoStart(String),
    #[error(
        "this store's mounts and sandboxes are held by another sbx, whose protocol is \
         version {0} and not {VERSION}"
    )]
    OtherVersion(u16),
    #[error("a message between the server and the holder cannot be read: {0}")]
    Garbled(String),
    #[error("another server has taken over")]
    Superseded,
    #[error("the server was killed, and has not ended")]
    ServerStuck,
}

impl Fault for HolderError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Lost(_) => "run the command again; holder.log in the store may name the cause",
            Self::NoStart(_) | Self::Garbled(_) => "see holder.log in the store",
            Self::OtherVersion(_) => "run `sbx serve --stop --all` with that sbx first",
            Self::Superseded | Self::ServerStuck => return None,
        };
        Some(hint.to_owned())
    }
}

/// An error of the other process.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub(crate) struct Failure {
    kind: String,
    message: String,
    hint: Option<String>,
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        Self { kind: format!("{:?}", error.kind()), message: error.to_string(), hint: error.hint() }
    }
}

impl Fault for Failure {
    fn kind(&self) -> ErrorKind {
        use ErrorKind::{Damaged, Denied, Failed, Invalid, NoSpace, NotFound, Refused};
        let mut known = [Invalid, Refused, NotFound, Damaged, Denied, NoSpace].into_iter();
        known.find(|kind| format!("{kind:?}") == self.kind).unwrap_or(Failed)
    }

    fn hint(&self) -> Option<String> {
        self.hint.clone()
    }
}

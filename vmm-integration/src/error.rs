//! What can go wrong between sbx and a Firecracker process.

use std::io;
use std::path::{Path, PathBuf};

/// The result of everything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, named by the step that failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path:?}: {source}")]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("cannot {action}: {source}")]
    Os {
        action: &'static str,
        source: io::Error,
    },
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
    LeftPaused {
        capture: Box<Error>,
        resume: Box<Error>,
    },
}

impl Error {
    pub(crate) fn invalid(what: &'static str, why: impl ToString) -> Self {
        let why = why.to_string();
        Self::Invalid { what, why }
    }
}

/// Firecracker's messages can quote a guest or a snapshot, so they must not steer a terminal.
fn printable(text: &str) -> String {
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
        self.map_err(|source| Error::Os {
            action,
            source: source.into(),
        })
    }
}

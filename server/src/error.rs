//! The one error that crosses the service's boundary, unchanged by a trip through gRPC.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use sbx_store as store;
use sbx_work::driver::NeedsServer;
use serde::Serialize;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::service::NEEDS_SERVER;

pub type Result<T, E = Error> = std::result::Result<T, E>;

const DOMAIN: &str = "sbx";
/// Errors travel in HTTP/2 headers, of which common clients accept 8 KiB.
const MAX_MESSAGE_BYTES: usize = 1200;
const MAX_HINT_BYTES: usize = 600;

/// Decides the gRPC status code and the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    Failed,
    Invalid,
    /// It would lose work, or the state is not right for it.
    Refused,
    /// It lost a race.
    Conflict,
    Exists,
    NotFound,
    Damaged,
    Unauthenticated,
    Denied,
    Cancelled,
    TimedOut,
    /// Out of space, or past a limit.
    Exhausted,
    Unsupported,
    Unavailable,
}

const KINDS: [(ErrorKind, Code, &str); 14] = [
    (ErrorKind::Failed, Code::Internal, "FAILED"),
    (ErrorKind::Invalid, Code::InvalidArgument, "INVALID"),
    (ErrorKind::Refused, Code::FailedPrecondition, "REFUSED"),
    (ErrorKind::Conflict, Code::Aborted, "CONFLICT"),
    (ErrorKind::Exists, Code::AlreadyExists, "EXISTS"),
    (ErrorKind::NotFound, Code::NotFound, "NOT_FOUND"),
    (ErrorKind::Damaged, Code::DataLoss, "DAMAGED"),
    (ErrorKind::Unauthenticated, Code::Unauthenticated, "UNAUTHENTICATED"),
    (ErrorKind::Denied, Code::PermissionDenied, "DENIED"),
    (ErrorKind::Cancelled, Code::Cancelled, "CANCELLED"),
    (ErrorKind::TimedOut, Code::DeadlineExceeded, "TIMED_OUT"),
    (ErrorKind::Exhausted, Code::ResourceExhausted, "LIMIT"),
    (ErrorKind::Unsupported, Code::Unimplemented, "UNSUPPORTED"),
    (ErrorKind::Unavailable, Code::Unavailable, "UNAVAILABLE"),
];

impl ErrorKind {
    fn row(self) -> (Self, Code, &'static str) {
        KINDS.into_iter().find(|row| row.0 == self).unwrap_or(KINDS[0])
    }

    pub(crate) fn code(self) -> Code {
        self.row().1
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Error(Box<Fields>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
struct Fields {
    kind: ErrorKind,
    reason: String,
    message: String,
    hint: String,
    details: BTreeMap<String, String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Fields {
            kind,
            reason: kind.row().2.to_owned(),
            message: shorten(message.to_string(), MAX_MESSAGE_BYTES),
            hint: String::new(),
            details: BTreeMap::new(),
        }))
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn refused(message: impl Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn denied(message: impl Display) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    /// Names the next thing to try.
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = shorten(hint.into(), MAX_HINT_BYTES);
        self
    }

    /// Gives programs a stable name to branch on, in upper snake case.
    pub fn with_reason(mut self, reason: &str) -> Self {
        reason.clone_into(&mut self.0.reason);
        self
    }

    pub fn with_detail(mut self, key: &str, value: impl Display) -> Self {
        self.0.details.insert(key.to_owned(), shorten(value.to_string(), MAX_HINT_BYTES));
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn hint(&self) -> &str {
        &self.0.hint
    }

    pub fn detail(&self, key: &str) -> Option<&str> {
        self.0.details.get(key).map(String::as_str)
    }
}

/// Drops the middle, since a message ends with its cause.
fn shorten(text: String, limit: usize) -> String {
    const GAP: &str = " ... ";
    if text.len() <= limit {
        return text;
    }
    let half = (limit - GAP.len()) / 2;
    let (head, tail) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    [&text[..head], &text[tail..]].join(GAP)
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}

impl From<store::Error> for Error {
    fn from(source: store::Error) -> Self {
        let kind = match (&source, source.kind()) {
            _ if source.fault::<NeedsServer>().is_some() => ErrorKind::Unavailable,
            _ if source.is_passing() => ErrorKind::Unavailable,
            (store::Error::BranchMoved { .. }, _) => ErrorKind::Conflict,
            (store::Error::Exists { .. }, _) => ErrorKind::Exists,
            (store::Error::Limit { .. }, _) | (_, store::ErrorKind::NoSpace) => {
                ErrorKind::Exhausted
            }
            (_, store::ErrorKind::Failed) => ErrorKind::Failed,
            (_, store::ErrorKind::Invalid) => ErrorKind::Invalid,
            (_, store::ErrorKind::Refused) => ErrorKind::Refused,
            (_, store::ErrorKind::NotFound) => ErrorKind::NotFound,
            (_, store::ErrorKind::Damaged) => ErrorKind::Damaged,
            (_, store::ErrorKind::Denied) => ErrorKind::Denied,
            (_, store::ErrorKind::Cancelled) => ErrorKind::Cancelled,
        };
        let error = Self::new(kind, &source).with_hint(source.hint().unwrap_or_default());
        match source {
            store::Error::BranchMoved { branch, expected, actual } => error
                .with_reason("BRANCH_MOVED")
                .with_detail("branch", branch)
                .with_detail("expected", expected.map(|id| id.to_string()).unwrap_or_default())
                .with_detail("actual", actual.map(|id| id.to_string()).unwrap_or_default()),
            store::Error::NotFound { what, name } | store::Error::Exists { what, name } => {
                error.with_detail("what", what).with_detail("name", name)
            }
            store::Error::Unsettled(path) | store::Error::ChangedMeanwhile(path) => {
                error.with_reason("FILE_CHANGING").with_detail("path", path)
            }
            store::Error::OutOfReach(_) => error.with_reason("PATH_DENIED"),
            store::Error::Limit { limit, .. } => error.with_detail("limit", limit),
            _ if source.fault::<NeedsServer>().is_some() => error.with_reason(NEEDS_SERVER),
            _ if source.is_passing() => error.with_reason("REMOTE_UNAVAILABLE"),
            _ if source.kind() == store::ErrorKind::NoSpace => error.with_reason("NO_SPACE"),
            _ => error,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let Fields { kind, reason, message, hint, mut details } = *error.0;
        if !hint.is_empty() {
            details.insert("hint".to_owned(), hint);
        }
        let metadata: std::collections::HashMap<_, _> = details.into_iter().collect();
        Self::with_error_details(
            kind.code(),
            message,
            ErrorDetails::with_error_info(reason, DOMAIN, metadata),
        )
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let Some(mut info) = status.get_details_error_info().filter(|info| info.domain == DOMAIN)
        else {
            return Self::new(
                ErrorKind::Unavailable,
                format!("lost the server: {}", status.message()),
            )
            .with_hint("`sbx op log` shows whether the command took effect");
        };
        let row = KINDS.into_iter().find(|row| row.1 == status.code()).unwrap_or(KINDS[0]);
        Self(Box::new(Fields {
            kind: row.0,
            reason: info.reason,
            message: status.message().to_owned(),
            hint: info.metadata.remove("hint").unwrap_or_default(),
            details: info.metadata.into_iter().collect(),
        }))
    }
}

/// Carries an error of ours through store code that calls back, which can only pass on its own.
#[derive(Default)]
pub(crate) struct Relay(Option<Error>);

impl Relay {
    /// In the callback: keeps the error, and makes the store stop.
    pub fn pass<T>(&mut self, result: Result<T>) -> store::Result<T> {
        result.map_err(|error| {
            self.0.get_or_insert(error);
            store::Error::Cancelled
        })
    }

    /// Afterwards: the error that was kept, else the store's result.
    pub fn finish<T>(self, result: store::Result<T>) -> Result<T> {
        self.0.map_or_else(|| Ok(result?), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_a_trip_through_grpc() {
        for (kind, ..) in KINDS {
            let error = Error::new(kind, "é\n".repeat(5000)).with_hint("try").with_detail("a", 1);
            assert!(error.message().len() <= MAX_MESSAGE_BYTES);
            assert_eq!(Error::from(Status::from(error.clone())), error);
        }
    }
}

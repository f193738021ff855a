use std::error::Error as _;

use oci_client::errors::{OciDistributionError, OciErrorCode};
use sbx_store::{ErrorKind, Fault};

const MAX_DETAIL_CHARS: usize = 500;

#[derive(Debug, thiserror::Error)]
#[error("cannot pull {image}: {}", self.explanation())]
pub(super) struct RegistryError {
    pub image: String,
    pub registry: String,
    pub cause: Cause,
}

#[derive(Debug)]
pub(super) enum Cause {
    Absent,
    Denied,
    Mismatch(String),
    /// It may pass.
    Unreachable(String),
    Other(String),
}

impl RegistryError {
    fn explanation(&self) -> String {
        match &self.cause {
            Cause::Absent => "the registry does not have it".into(),
            Cause::Denied => "the registry refuses access, or has no such image".into(),
            Cause::Mismatch(detail) => format!("what came does not match its digest: {detail}"),
            Cause::Unreachable(detail) | Cause::Other(detail) => {
                detail.chars().take(MAX_DETAIL_CHARS).collect()
            }
        }
    }
}

impl From<OciDistributionError> for Cause {
    fn from(error: OciDistributionError) -> Self {
        use OciDistributionError as Oci;
        use OciErrorCode as Code;
        match &error {
            Oci::UnauthorizedError { .. }
            | Oci::AuthenticationFailure(_)
            | Oci::ServerError { code: 403, .. } => Self::Denied,
            Oci::ServerError { code: 404, .. } => Self::Absent,
            Oci::ServerError { code: 408 | 429 | 500.., .. } => {
                Self::Unreachable(error.to_string())
            }
            Oci::RegistryError { envelope, .. } => match envelope.errors.first() {
                Some(first) => match first.code {
                    Code::Denied | Code::Unauthorized => Self::Denied,
                    Code::ManifestUnknown | Code::NameUnknown | Code::NotFound => Self::Absent,
                    _ => Self::Other(format!("the registry says: {}", first.message)),
                },
                None => Self::Other(error.to_string()),
            },
            Oci::DigestError(error) => Self::Mismatch(error.to_string()),
            Oci::RequestError(_) | Oci::IoError(_) => {
                let causes = std::iter::successors(error.source(), |cause| (*cause).source());
                let deepest = causes.last().map(|cause| format!(": {cause}"));
                Self::Unreachable(format!("{error}{}", deepest.unwrap_or_default()))
            }
            _ => Self::Other(error.to_string()),
        }
    }
}

impl Fault for RegistryError {
    fn kind(&self) -> ErrorKind {
        match self.cause {
            Cause::Absent => ErrorKind::NotFound,
            Cause::Denied => ErrorKind::Denied,
            Cause::Mismatch(_) => ErrorKind::Damaged,
            Cause::Unreachable(_) | Cause::Other(_) => ErrorKind::Failed,
        }
    }

    fn hint(&self) -> Option<String> {
        Some(match self.cause {
            Cause::Absent => "check the name and the tag".into(),
            Cause::Denied => format!("check the name, or run `docker login {}`", self.registry),
            Cause::Mismatch(_) | Cause::Unreachable(_) => "try again; nothing was committed".into(),
            Cause::Other(_) => return None,
        })
    }
}

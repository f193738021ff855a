use std::io;
use std::net::SocketAddr;

use sbx_store::{ErrorKind, Fault};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a kind of network: there are `none` and `public`")]
    BadAccess(String),
    #[error("cannot allow {text:?}: {reason}")]
    BadAllow { text: String, reason: &'static str },
    #[error("cannot publish {text:?}: {reason}")]
    BadPublish { text: String, reason: &'static str },
    #[error("`--allow` narrows `--net public`, and cannot go with `--net none`")]
    AllowWithoutAccess,
    #[error("a sandbox can have at most {limit} {what}")]
    TooMany { what: &'static str, limit: usize },
    #[error("cannot publish on {0}: the port is in use")]
    PortInUse(SocketAddr),
    #[error("a sandbox's network needs /dev/net/tun: {0}")]
    NoTun(io::Error),
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
    /// What the gateway answered.
    #[error("{0}")]
    Gateway(String),
}

impl Fault for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::PortInUse(_) => ErrorKind::Refused,
            Self::NoTun(_) | Self::Io { .. } | Self::Gateway(_) => ErrorKind::Failed,
            _ => ErrorKind::Invalid,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::BadAllow { .. } => {
                "write NAME, *.DOMAIN or a public ADDRESS[/BITS], then any :PORT"
            }
            Self::BadPublish { .. } => "write [ADDR:]PORT:INSIDE, as in 8080:80",
            Self::PortInUse(_) => "stop what listens there, or publish port 0 to get a free one",
            Self::NoTun(_) => "as root, run `modprobe tun && chmod 666 /dev/net/tun`",
            _ => return None,
        };
        Some(hint.into())
    }
}

/// For `map_err`.
pub(crate) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |source| Error::Io { action, source: source.into() }
}

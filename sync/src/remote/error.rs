use sbx_store::objects::{CommitId, ObjectId};
use sbx_store::{Error, ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(super) enum RemoteError {
    #[error("repo {0:?} has no remote")]
    NoRemote(String),
    #[error("no remote {0:?}")]
    UnknownRemote(String),
    #[error("there are several remotes, and none is called origin")]
    Ambiguous,
    #[error("there are no keys for {0}")]
    NoCredentials(String),
    #[error("{url} refused the keys: {reason}")]
    Denied { url: String, reason: String, is_expired: bool },
    #[error("cannot get keys from {from}: {reason}")]
    NoRenewal { from: &'static str, reason: String },
    #[error("cannot {action} {url} for now: {reason}")]
    Unavailable { action: &'static str, url: String, reason: String },
    #[error("{0} is encrypted, and no key was given for it")]
    NeedsKey(String),
    #[error("{0} is not encrypted")]
    NotEncrypted(String),
    #[error("the key {given} does not open {origin}, which takes {wanted:.200}")]
    WrongKey { origin: String, given: String, wanted: String },
    #[error("that is the key which this store uses")]
    OwnKey,
    #[error("{0} holds data, and has lost the file sbx-remote that goes with it")]
    NoMarker(String),
    #[error("{url} has gone back from its state {seen} to {now}")]
    WentBack { url: String, seen: u64, now: u64 },
    #[error("{url} {}", if *is_shared { "is shared by many repos" } else { "holds one repo, and is not shared" })]
    OtherKind { url: String, is_shared: bool },
    #[error("{url} has no {}", repo.as_ref().map_or("branch".into(), |repo| format!("repo {repo:?}")))]
    Empty { url: String, repo: Option<String> },
    #[error("{url} holds several repos, among them {names:?}")]
    SeveralRepos { url: String, names: Vec<String> },
    #[error(
        "branch {branch:?} on {remote:?} holds another host's work, so this store's goes to the branch {aside:?} there"
    )]
    Aside { remote: String, branch: String, aside: String },
    #[error("{0} no longer holds this repo")]
    Emptied(String),
    #[error("cannot {action} {url}: {reason}")]
    Request { action: &'static str, url: String, reason: String },
    #[error("{0} does not honour create-only writes, so two hosts could overwrite each other")]
    IgnoresConditions(String),
    #[error("{origin} needs a newer sbx: it has format version {version}")]
    Newer { origin: String, version: u32 },
    #[error("{origin} is damaged: {reason}")]
    Damaged { origin: String, reason: String },
    #[error("{origin} is incomplete: it lacks object {id}")]
    Lacks { origin: String, id: ObjectId },
    #[error("{url} has no {file}")]
    Gone { url: String, file: String },
    #[error("remote {remote:?} has no branch {branch:?}")]
    NoBranch { remote: String, branch: String },
    #[error("branch {branch:?} on {remote:?} is at {}, which yours does not contain", at.short())]
    Behind { remote: String, branch: String, at: CommitId },
    #[error("branch {branch:?} on {remote:?} has moved since this store last saw it")]
    StaleLease { remote: String, branch: String },
    #[error(
        "branch {branch:?} has diverged from the one on {remote:?}, which is now the branch {theirs:?} here"
    )]
    Diverged { remote: String, branch: String, theirs: String },
    #[error("{0} kept changing")]
    Contended(String),
    #[error("the bundle builds on commit {}, which repo {repo:?} does not have", id.short())]
    NeedsBase { repo: String, id: CommitId },
    #[error("branch {0:?} has commits that the bundle does not contain")]
    BundleDiverged(String),
    #[error("{0} takes access to every repo")]
    Restricted(&'static str),
}

impl RemoteError {
    pub(super) fn damaged(origin: &str, reason: impl ToString) -> Error {
        Self::Damaged { origin: origin.to_owned(), reason: reason.to_string() }.into()
    }

    pub(super) fn forged(origin: &str, file: &str) -> Error {
        Self::damaged(origin, format!("{file} is not what was written with the key"))
    }

    /// Whether a newer manifest may know where the data went.
    pub(super) fn is_stale(error: &Error) -> bool {
        matches!(error.fault(), Some(Self::Gone { .. }))
    }
}

impl Fault for RemoteError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoRemote(_)
            | Self::UnknownRemote(_)
            | Self::NoBranch { .. }
            | Self::Empty { .. }
            | Self::NeedsBase { .. } => ErrorKind::NotFound,
            Self::Ambiguous | Self::SeveralRepos { .. } => ErrorKind::Invalid,
            Self::NoCredentials(_)
            | Self::Denied { .. }
            | Self::Request { .. }
            | Self::NoRenewal { .. }
            | Self::Unavailable { .. }
            | Self::NeedsKey(_)
            | Self::NotEncrypted(_)
            | Self::WrongKey { .. }
            | Self::Emptied(_)
            | Self::OtherKind { .. }
            | Self::IgnoresConditions(_)
            | Self::Newer { .. } => ErrorKind::Failed,
            Self::Damaged { .. }
            | Self::Lacks { .. }
            | Self::Gone { .. }
            | Self::NoMarker(_)
            | Self::WentBack { .. } => ErrorKind::Damaged,
            Self::Behind { .. }
            | Self::Aside { .. }
            | Self::OwnKey
            | Self::StaleLease { .. }
            | Self::Diverged { .. }
            | Self::BundleDiverged(_)
            | Self::Contended(_) => ErrorKind::Refused,
            Self::Restricted(_) => ErrorKind::Denied,
        }
    }

    fn is_passing(&self) -> bool {
        matches!(
            self,
            Self::Unavailable { .. }
                | Self::NoRenewal { .. }
                | Self::Denied { is_expired: true, .. }
        )
    }

    fn hint(&self) -> Option<String> {
        Some(match self {
            Self::NoRemote(_) => "add one with `sbx remote add origin URL`".into(),
            Self::UnknownRemote(_) | Self::Ambiguous => "name one that `sbx remote list` shows".into(),
            Self::NoCredentials(_) | Self::Denied { .. } => {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; a server that reads on its own needs them too".into()
            }
            Self::Request { .. } => "check the address, the endpoint and the region with `sbx remote list`".into(),
            Self::Unavailable { .. } => {
                "check the address with `sbx remote list`, and run again: a transfer goes on where it stopped".into()
            }
            Self::NeedsKey(_) => "give its key file with --key".into(),
            Self::NotEncrypted(_) => "leave out --key; to encrypt a remote, push to a new place".into(),
            Self::WrongKey { .. } => "give another key file; a store takes up a remote's new key with `sbx key change FILE`".into(),
            Self::Emptied(_) => "mount it again, or fill it anew with `sbx push --all`".into(),
            Self::OwnKey => "change to another first, with `sbx key change FILE`".into(),
            Self::NoMarker(_) => "a push from any store that has used the remote puts it back".into(),
            Self::WentBack { .. } => "if it was restored on purpose, remove the remote and add it again".into(),
            Self::OtherKind { is_shared: true, .. } => "remove the remote, and add it again with --shared".into(),
            Self::OtherKind { .. } => "remove the remote, and add it again without --shared".into(),
            Self::SeveralRepos { .. } => "name one with --repo".into(),
            Self::Aside { remote, branch, .. } => format!(
                "join them with `sbx pull {remote} {branch}` and a merge, or replace theirs with `sbx push --force-with-lease`"
            ),
            Self::IgnoresConditions(_) => "use a server with atomic `If-None-Match` on PUT".into(),
            Self::Newer { .. } => "upgrade sbx".into(),
            Self::Damaged { .. } | Self::Lacks { .. } | Self::Gone { .. } => {
                "nothing bad was stored; push or export again, to a new place, from a store that has the data".into()
            }
            Self::NoBranch { remote, .. } => format!("list them with `sbx remote show {remote}`, or take all with `sbx pull {remote} --all`"),
            Self::Behind { remote, branch, .. } => format!(
                "get its commits with `sbx pull {remote} {branch}`, or after a rollback push with --force-with-lease"
            ),
            Self::StaleLease { remote, branch } => {
                format!("see what moved it with `sbx pull {remote} {branch}`")
            }
            Self::Diverged { theirs, .. } => {
                format!("join them with `sbx merge {theirs}`, or take theirs with `sbx rollback {theirs}`")
            }
            Self::Contended(_) => "run the command again".into(),
            Self::NeedsBase { .. } => "import the earlier bundle first".into(),
            Self::BundleDiverged(_) => "import it to another branch with --branch".into(),
            Self::Restricted(_) | Self::NoRenewal { .. } | Self::Empty { .. } => return None,
        })
    }
}

//! What a caller may do.

use std::io::ErrorKind::NotFound;
use std::path::{Component, Path, PathBuf};

use globset::{Glob, GlobSet, GlobSetBuilder};
use sbx_proto::Access;
use sbx_store::objects::Timestamp;

use crate::sandboxes::Rights;
use crate::{Error, Result};

/// What an RPC asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Read,
    Write,
    /// Admin of the repo that the request names.
    Admin,
    /// Admin of every repo.
    Store,
    /// The store's owner, on the Unix socket or in process. No token is enough.
    Owner,
}

/// The rights of one token.
pub(crate) struct Grant {
    pub name: String,
    access: Access,
    /// `None` for every repo.
    repos: Option<GlobSet>,
    /// Canonical.
    dirs: Vec<PathBuf>,
    pub created: Timestamp,
    pub first_glob: String,
    pub sandboxes: Rights,
}

impl Grant {
    pub fn new(name: String, access: Access, repos: &[String], dirs: Vec<PathBuf>) -> Result<Self> {
        let invalid = |error| Error::invalid(format!("invalid repo glob: {error}"));
        let mut globs = GlobSetBuilder::new();
        for repo in repos {
            globs.add(Glob::new(repo).map_err(invalid)?);
        }
        let globs = globs.build().map_err(invalid)?;
        let everything = repos.iter().any(|glob| glob == "*" || glob == "**");
        Ok(Self {
            name,
            access,
            repos: (!everything).then_some(globs),
            dirs,
            created: Timestamp::now(),
            first_glob: repos.first().cloned().unwrap_or_default(),
            sandboxes: Rights::default(),
        })
    }

    pub fn covers_every_repo(&self) -> bool {
        self.repos.is_none()
    }

    pub fn covers(&self, repo: &str) -> bool {
        self.repos.as_ref().is_none_or(|globs| globs.is_match(repo))
    }

    pub fn require(&self, need: Need) -> Result<()> {
        let held = match self.access {
            Access::Unspecified | Access::Read => Need::Read,
            Access::Write => Need::Write,
            Access::Admin if self.covers_every_repo() => Need::Store,
            Access::Admin => Need::Admin,
        };
        let wanted = match need {
            _ if need <= held => return Ok(()),
            Need::Read | Need::Write => "write access",
            Need::Admin => "admin access",
            Need::Store => "admin access to every repo",
            Need::Owner => "to be the store's owner, on its Unix socket",
        };
        Err(Error::denied(format!("token {:?} needs {wanted} for this", self.name)))
    }

    pub fn may_name(&self, canonical: &Path) -> bool {
        self.dirs.iter().any(|dir| canonical.starts_with(dir))
    }
}

/// A path with the links and `..` of its existing part resolved.
pub(crate) struct Resolved {
    pub path: PathBuf,
    /// The rest is plain names that do not exist yet, so the path leads where it says.
    pub certain: bool,
}

pub(crate) fn resolve(path: &Path) -> Resolved {
    let mut certain = true;
    for ancestor in path.ancestors() {
        match ancestor.canonicalize() {
            Ok(mut resolved) => {
                for name in path.components().skip(ancestor.components().count()) {
                    certain &= matches!(name, Component::Normal(_));
                    resolved.push(name);
                }
                return Resolved { path: resolved, certain };
            }
            // A dangling link is not found either, but would be followed by whoever creates it.
            Err(error) => {
                certain &= error.kind() == NotFound && !ancestor.components().as_path().is_symlink()
            }
        }
    }
    Resolved { path: path.to_owned(), certain: false }
}

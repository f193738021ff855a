//! Each repo's remotes, and where this store last saw their branches.

use std::collections::BTreeMap;

use bstr::ByteSlice;

use super::address::Target;
use super::graph::beyond;
use super::lazy::Lender;
use super::manifest::Manifest;
use super::notes::TRACKED_NOTES;
use super::peer::{Folder, Peer};
use super::{Address, Credentials, RemoteError};
use crate::history::{RefKind, check_ref_name, ensure_repo};
use crate::objects::CommitId;
use crate::storage::{Intent, Lookup, Table, key};
use crate::{Error, Result, Store, Task};

const DEFAULT_REMOTE: &str = "origin";

/// By repo and name.
pub(super) const REMOTES: Table<Address> = Table::new("remote");
/// By repo, remote and branch.
pub(super) const TRACKED: Table<CommitId> = Table::new("tracked");

pub(super) fn tracked_key(repo: &str, remote: &str, branch: &str) -> Vec<u8> {
    key(&[repo.as_bytes(), remote.as_bytes(), branch.as_bytes()])
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub name: String,
    pub address: Address,
}

/// What a remote has now.
pub struct RemoteRefs {
    pub remote: Remote,
    pub branches: BTreeMap<String, CommitId>,
    pub tags: BTreeMap<String, CommitId>,
}

pub(super) fn check_remote_name(name: &str) -> Result<()> {
    if check_ref_name(name).is_err() || name.contains('/') {
        // It may be a URL in the wrong place, with keys in it.
        return Err(Error::invalid("remote name", "...", "give one word, such as origin"));
    }
    Ok(())
}

impl Store {
    /// Makes the repo if it is new. Nothing is contacted.
    pub fn add_remote(&self, task: &Task, repo: &str, remote: &Remote) -> Result<()> {
        let Remote { name, address } = remote;
        check_remote_name(name)?;
        if let Target::Directory(dir) = address.target()
            && Self::canonical(dir)?.starts_with(self.path())
        {
            return Err(Error::invalid("URL", &address.url, "it lies inside the store"));
        }
        let (key, intent) =
            (key(&[repo.as_bytes(), name.as_bytes()]), Intent::new("remote add", Some(repo), name));
        self.records().transact(task, intent, |transaction| {
            ensure_repo(transaction, repo)?;
            if transaction.get(&REMOTES, &key)?.is_some_and(|known| known != *address) {
                return Err(Error::exists("remote", name));
            }
            transaction.set(&REMOTES, &key, address)
        })
    }

    /// Data that was left on it is still fetched from it.
    pub fn remove_remote(&self, task: &Task, repo: &str, name: &str) -> Result<Remote> {
        let remote = self.remote(task, repo, Some(name))?;
        let _guard = self.lock_remote(task, &remote.address)?;
        self.records().transact(
            task,
            Intent::new("remote rm", Some(repo), name),
            |transaction| {
                transaction.remove(&REMOTES, &key(&[repo.as_bytes(), name.as_bytes()]));
                let prefix = tracked_key(repo, name, "");
                for table in [TRACKED.name, TRACKED_NOTES.name] {
                    for (key, _) in transaction.page_raw(table, &prefix, &prefix, usize::MAX)? {
                        transaction.set_raw(table, &key, None);
                    }
                }
                Ok(())
            },
        )?;
        if self.is_borrowing(&remote.address)? {
            task.warn(format!(
                "some data is only on {}, and is still fetched from there; a pull without --lazy brings it here",
                remote.address.url
            ));
        } else {
            Folder::of(self.layout(), &remote.address).remove("");
        }
        Ok(remote)
    }

    pub fn remotes(&self, task: &Task, repo: &str) -> Result<Vec<Remote>> {
        self.repo(task, repo)?;
        let prefix = key(&[repo.as_bytes(), b""]);
        let found = self.records().list(&REMOTES, &prefix)?.into_iter();
        Ok(found
            .map(|(key, address)| Remote {
                name: key[prefix.len()..].to_str_lossy().into(),
                address,
            })
            .collect())
    }

    /// The one named, else the only one, else `origin`.
    pub(super) fn remote(&self, task: &Task, repo: &str, name: Option<&str>) -> Result<Remote> {
        name.map(check_remote_name).transpose()?;
        let remotes = self.remotes(task, repo)?;
        let count = remotes.len();
        let is_wanted = |remote: &Remote| {
            (name.is_none() && count == 1) || remote.name == name.unwrap_or(DEFAULT_REMOTE)
        };
        remotes.into_iter().find(is_wanted).ok_or_else(|| {
            match name {
                _ if count == 0 => RemoteError::NoRemote(repo.into()),
                Some(name) => RemoteError::UnknownRemote(name.into()),
                None => RemoteError::Ambiguous,
            }
            .into()
        })
    }

    pub fn remote_refs(
        &self,
        task: &Task,
        repo: &str,
        name: Option<&str>,
        credentials: &Credentials,
    ) -> Result<RemoteRefs> {
        let remote = self.remote(task, repo, name)?;
        let manifest = Manifest::newest(&self.connect(&remote.address, credentials)?.bucket, task)?;
        let [branches, tags] = [manifest.branches, manifest.tags]
            .map(|refs| refs.into_iter().map(|(name, tip)| (name, tip.0)).collect());
        Ok(RemoteRefs { remote, branches, tags })
    }

    /// For each remote, how many of the branch's commits it lacked when it was last seen.
    pub fn unpushed(&self, task: &Task, repo: &str, branch: &str) -> Result<Vec<(String, u64)>> {
        let Some(tip) = self.read_ref(repo, RefKind::Branch, branch)? else {
            return Ok(Vec::new());
        };
        let count = |remote: Remote| {
            if self.is_pushed(repo, &remote.name, branch)? {
                return Ok((remote.name, 0));
            }
            let seen = self.records().list(&TRACKED, &tracked_key(repo, &remote.name, ""))?;
            let seen: Vec<_> = seen
                .into_iter()
                .map(|(_, id)| id)
                .filter(|id| self.read_commit(*id).is_ok())
                .collect();
            Ok((remote.name, beyond(self.objects().as_ref(), tip, &seen)?.len() as u64))
        };
        self.remotes(task, repo)?.into_iter().map(count).collect()
    }

    /// Whether the branch is where it was last seen on the remote.
    pub(super) fn is_pushed(&self, repo: &str, remote: &str, branch: &str) -> Result<bool> {
        Ok(self.records().get(&TRACKED, &tracked_key(repo, remote, branch))?
            == self.read_ref(repo, RefKind::Branch, branch)?)
    }

    /// One transfer at a time uses a remote's folder.
    pub(super) fn lock_remote(
        &self,
        task: &Task,
        address: &Address,
    ) -> Result<impl Drop + use<'_>> {
        self.locks.take(task, key(&[b"remote", address.key().as_bytes()]))
    }

    /// With `given` if that has keys, and else with those that the process has.
    pub(super) fn connect(&self, address: &Address, given: &Credentials) -> Result<Peer> {
        let credentials = if given.has_keys() {
            given.clone()
        } else {
            self.extension::<Lender>().credentials(address)
        };
        Peer::open(self.layout(), address, credentials)
    }
}

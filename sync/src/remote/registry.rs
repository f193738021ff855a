//! Each repo's remotes, and where this store last saw their branches.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use sbx_store::history::{Guard, RefKind, check_ref_name, ensure_repo};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Lookup, Table, key};
use sbx_store::{Error, Result, Store, Task};

use super::address::Target;
use super::graph::beyond;
use super::lazy::{Lender, is_borrowing};
use super::manifest::Manifest;
use super::notes::TRACKED_NOTES;
use super::peer::{Folder, Peer};
use super::{Address, Credentials, RemoteError};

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

/// Makes the repo if it is new. Nothing is contacted.
pub fn add_remote(store: &Store, task: &Task, repo: &str, remote: &Remote) -> Result<()> {
    let Remote { name, address } = remote;
    check_remote_name(name)?;
    if let Target::Directory(dir) = address.target()
        && Store::canonical(dir)?.starts_with(store.path())
    {
        return Err(Error::invalid("URL", &address.url, "it lies inside the store"));
    }
    let (key, intent) =
        (key(&[repo.as_bytes(), name.as_bytes()]), Intent::new("remote add", Some(repo), name));
    store.records().transact(task, intent, |transaction| {
        ensure_repo(transaction, repo)?;
        if transaction.get(&REMOTES, &key)?.is_some_and(|known| known != *address) {
            return Err(Error::exists("remote", name));
        }
        transaction.set(&REMOTES, &key, address)
    })
}

/// Data that was left on it is still fetched from it.
pub fn remove_remote(store: &Store, task: &Task, repo: &str, name: &str) -> Result<Remote> {
    let remote = remote(store, task, repo, Some(name))?;
    let _guard = lock_remote(store, task, &remote.address)?;
    store.records().transact(task, Intent::new("remote rm", Some(repo), name), |transaction| {
        transaction.remove(&REMOTES, &key(&[repo.as_bytes(), name.as_bytes()]));
        let prefix = tracked_key(repo, name, "");
        for table in [TRACKED.name, TRACKED_NOTES.name] {
            for (key, _) in transaction.page_raw(table, &prefix, &prefix, usize::MAX)? {
                transaction.set_raw(table, &key, None);
            }
        }
        Ok(())
    })?;
    if is_borrowing(store, &remote.address)? {
        task.warn(format!(
            "some data is only on {}, and is still fetched from there; a pull without --lazy brings it here",
            remote.address.url
        ));
    } else {
        Folder::of(store.layout(), &remote.address).remove("");
    }
    Ok(remote)
}

pub fn remotes(store: &Store, task: &Task, repo: &str) -> Result<Vec<Remote>> {
    store.repo(task, repo)?;
    let prefix = key(&[repo.as_bytes(), b""]);
    let found = store.records().list(&REMOTES, &prefix)?.into_iter();
    Ok(found
        .map(|(key, address)| Remote { name: key[prefix.len()..].to_str_lossy().into(), address })
        .collect())
}

/// The one named, else the only one, else `origin`.
pub(super) fn remote(store: &Store, task: &Task, repo: &str, name: Option<&str>) -> Result<Remote> {
    name.map(check_remote_name).transpose()?;
    let remotes = remotes(store, task, repo)?;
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
    store: &Store,
    task: &Task,
    repo: &str,
    name: Option<&str>,
    credentials: &Credentials,
) -> Result<RemoteRefs> {
    let remote = remote(store, task, repo, name)?;
    let manifest = Manifest::newest(&connect(store, &remote.address, credentials)?.bucket, task)?;
    let [branches, tags] = [manifest.branches, manifest.tags]
        .map(|refs| refs.into_iter().map(|(name, tip)| (name, tip.0)).collect());
    Ok(RemoteRefs { remote, branches, tags })
}

/// For each remote, how many of the branch's commits it lacked when it was last seen.
pub fn unpushed(
    store: &Store,
    task: &Task,
    repo: &str,
    branch: &str,
) -> Result<Vec<(String, u64)>> {
    let Some(tip) = store.read_ref(repo, RefKind::Branch, branch)? else {
        return Ok(Vec::new());
    };
    let count = |remote: Remote| {
        if is_pushed(store, repo, &remote.name, branch)? {
            return Ok((remote.name, 0));
        }
        let seen = store.records().list(&TRACKED, &tracked_key(repo, &remote.name, ""))?;
        let seen: Vec<_> = seen
            .into_iter()
            .map(|(_, id)| id)
            .filter(|id| store.read_commit(*id).is_ok())
            .collect();
        Ok((remote.name, beyond(store.objects().as_ref(), tip, &seen)?.len() as u64))
    };
    remotes(store, task, repo)?.into_iter().map(count).collect()
}

/// Whether the branch is where it was last seen on the remote.
pub(super) fn is_pushed(store: &Store, repo: &str, remote: &str, branch: &str) -> Result<bool> {
    Ok(store.records().get(&TRACKED, &tracked_key(repo, remote, branch))?
        == store.read_ref(repo, RefKind::Branch, branch)?)
}

/// One transfer at a time uses a remote's folder.
pub(super) fn lock_remote<'a>(
    store: &'a Store,
    task: &Task,
    address: &Address,
) -> Result<Guard<'a>> {
    store.locks.take(task, key(&[b"remote", address.key().as_bytes()]))
}

/// With `given` if that has keys, and else with those that the process has.
pub(super) fn connect(store: &Store, address: &Address, given: &Credentials) -> Result<Peer> {
    let credentials = if given.has_keys() {
        given.clone()
    } else {
        store.extension::<Lender>().credentials(address)
    };
    Peer::open(store.layout(), address, credentials)
}

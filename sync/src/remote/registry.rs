//! Each repo's remotes, and where this store last saw their branches.

use std::collections::BTreeMap;
use std::path::Path;

use bstr::ByteSlice;
use sbx_store::history::{Guard, REPOS, RefKind, check_ref_name, ensure_repo};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Intent, Lookup, Table, key};
use sbx_store::{Error, Result, Store, Task};
use serde::{Deserialize, Serialize};

use super::address::Target;
use super::backend::PATIENCE;
use super::cipher::Key;
use super::graph::beyond;
use super::jumps::{FOLLOWED, PULLED};
use super::lazy::{Lender, SOURCES, is_borrowing, is_pool_borrowed};
use super::notes::TRACKED_NOTES;
use super::peer::{Folder, Peer};
use super::{Address, Credentials, RemoteError};

const DEFAULT_REMOTE: &str = "origin";

/// By repo and name.
pub(super) const REMOTES: Table<Address> = Table::new("remote");
/// By repo, remote and branch.
pub(super) const TRACKED: Table<CommitId> = Table::new("tracked");
/// The remote that repos get which are made after an operation, by its inverted number.
const DEFAULTS: Table<Option<Remote>> = Table::new("default-remote");
/// By repo and name: it does not have that one after all.
pub(super) const DECLINED: Table<bool> = Table::new("declined-remote");

pub(super) fn tracked_key(repo: &str, remote: &str, branch: &str) -> Vec<u8> {
    key(&[repo.as_bytes(), remote.as_bytes(), branch.as_bytes()])
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

pub(super) fn remote_key(repo: &str, name: &str) -> Vec<u8> {
    key(&[repo.as_bytes(), name.as_bytes()])
}

fn check(store: &Store, Remote { name, address }: &Remote) -> Result<()> {
    check_remote_name(name)?;
    let reason = match address.target() {
        Target::Directory(dir) if Store::canonical(dir)?.starts_with(store.path()) => {
            "it lies inside the store"
        }
        Target::Directory(_) if address.virtual_hosted => "only s3:// can be virtual-hosted",
        _ => return address.key_file.as_deref().map_or(Ok(()), |file| Key::read(file).map(drop)),
    };
    Err(Error::invalid("URL", &address.url, reason))
}

/// Makes the repo if it is new. Nothing is contacted.
pub fn add_remote(store: &Store, task: &Task, repo: &str, remote: &Remote) -> Result<()> {
    check(store, remote)?;
    let Remote { name, address } = remote;
    let (key, seen) = (remote_key(repo, name), tracked_key(repo, name, ""));
    store.records().transact(task, Intent::new("remote add", Some(repo), name), |transaction| {
        ensure_repo(transaction, repo)?;
        // The store's default gives way until it has been used.
        let is_used = !transaction.page(&TRACKED, &seen, &seen, 1)?.is_empty();
        let default = inherited(transaction, repo)?.filter(|it| it.name == *name && is_used);
        let known = transaction.get(&REMOTES, &key)?.or(default.map(|it| it.address));
        if known.is_some_and(|known| known != *address) {
            return Err(Error::exists("remote", name));
        }
        transaction.set(&REMOTES, &key, address)
    })
}

/// Names the shared remote that each new repo gets, or with `None` leaves them without.
pub fn set_default_remote(store: &Store, task: &Task, remote: Option<&Remote>) -> Result<()> {
    remote.map_or(Ok(()), |remote| check(store, remote))?;
    let intent = Intent::new("remote", None, "default for new repos");
    store.records().transact(task, intent, |transaction| {
        if default_at(transaction, u64::MAX)?.as_ref() == remote {
            return Ok(());
        }
        transaction.set(&DEFAULTS, &(!transaction.number).to_be_bytes(), &remote.cloned())
    })
}

pub fn default_remote(store: &Store) -> Result<Option<Remote>> {
    default_at(store.records(), u64::MAX)
}

fn default_at(records: &impl Lookup, operation: u64) -> Result<Option<Remote>> {
    Ok(records.page(&DEFAULTS, b"", &(!operation).to_be_bytes(), 1)?.pop().and_then(|(_, it)| it))
}

/// The default of the time when the repo was made. The store's own images are no repo to back up.
fn inherited(records: &impl Lookup, repo: &str) -> Result<Option<Remote>> {
    let found = records.get(&REPOS, repo.as_bytes())?.filter(|_| repo != crate::images::REPO);
    let Some(mut remote) = found.map_or(Ok(None), |it| default_at(records, it.born))? else {
        return Ok(None);
    };
    remote.address.repo = Some(repo.into());
    Ok(records.get(&DECLINED, &remote_key(repo, &remote.name))?.is_none().then_some(remote))
}

/// Makes the repo if it is new, and would then have a remote to pull from.
pub(super) fn inherit_default(store: &Store, task: &Task, repo: &str) -> Result<()> {
    if !task.sees(repo) || store.repo(task, repo).is_ok() || default_remote(store)?.is_none() {
        return Ok(());
    }
    let intent = Intent::new("pull", Some(repo), "new repo");
    store.records().transact(task, intent, |transaction| ensure_repo(transaction, repo).map(drop))
}

/// Makes every repo open the remote at `address` with this key file.
pub(super) fn use_key(store: &Store, task: &Task, address: &Address, file: &Path) -> Result<()> {
    let switch = |other: &mut Address| {
        if other.key_file.is_some() && other.pool_key() == address.pool_key() {
            other.key_file = Some(file.into());
        }
    };
    store.records().transact(
        task,
        Intent::new("key change", None, &address.url),
        |transaction| {
            for (key, mut address) in transaction.list(&REMOTES, b"")? {
                switch(&mut address);
                transaction.set(&REMOTES, &key, &address)?;
            }
            for (key, mut source) in transaction.list(&SOURCES, b"")? {
                switch(&mut source.address);
                transaction.set(&SOURCES, &key, &source)?;
            }
            for (key, mut default) in transaction.list(&DEFAULTS, b"")? {
                default.iter_mut().for_each(|remote| switch(&mut remote.address));
                transaction.set(&DEFAULTS, &key, &default)?;
            }
            Ok(())
        },
    )?;
    store.extension::<Lender>().reload();
    Ok(())
}

/// Data that was left on it is still fetched from it.
pub fn remove_remote(store: &Store, task: &Task, repo: &str, name: &str) -> Result<Remote> {
    let remote = remote(store, task, repo, Some(name))?;
    let _guard = lock_remote(store, task, &remote.address)?;
    store.records().transact(task, Intent::new("remote rm", Some(repo), name), |transaction| {
        transaction.remove(&REMOTES, &remote_key(repo, name));
        if inherited(transaction, repo)?.is_some_and(|default| default.name == name) {
            transaction.set(&DECLINED, &remote_key(repo, name), &true)?;
        }
        let prefix = tracked_key(repo, name, "");
        for table in [TRACKED.name, TRACKED_NOTES.name, FOLLOWED.name, PULLED.name] {
            for (key, _) in transaction.page_raw(table, &prefix, &prefix, usize::MAX)? {
                transaction.set_raw(table, &key, None);
            }
        }
        Ok(())
    })?;
    let folder = Folder::of(store.layout(), &remote.address);
    if !is_pool_borrowed(store, &remote.address)? {
        folder.pool().iter().for_each(|pool| pool.remove(""));
    }
    if is_borrowing(store, &remote.address)? {
        task.warn(format!(
            "some data is only on {}, and is still fetched from there; a pull without --lazy brings it here",
            remote.address.url
        ));
    } else {
        folder.remove("");
    }
    Ok(remote)
}

pub fn remotes(store: &Store, task: &Task, repo: &str) -> Result<Vec<Remote>> {
    store.repo(task, repo)?;
    let prefix = key(&[repo.as_bytes(), b""]);
    let mut all =
        BTreeMap::from_iter(inherited(store.records(), repo)?.map(|it| (it.name, it.address)));
    let own = store.records().list(&REMOTES, &prefix)?.into_iter();
    all.extend(
        own.map(|(key, address)| (key[prefix.len()..].to_str_lossy().into_owned(), address)),
    );
    Ok(all.into_iter().map(|(name, address)| Remote { name, address }).collect())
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
    let manifest = connect(store, task, &remote.address, credentials)?.newest(task)?;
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

/// Whether the repo has a tag that the remote lacked when it was last seen, on a commit that it had.
pub(super) fn has_new_tags(store: &Store, repo: &str, remote: &Remote) -> Result<bool> {
    let mut tags = store.refs(repo, RefKind::Tag, "", "", usize::MAX)?;
    if tags.is_empty() {
        return Ok(false);
    }
    let folder = Folder::of(store.layout(), &remote.address);
    let Some(manifest) = folder.manifest() else { return Ok(false) };
    tags.retain(|(name, _)| !manifest.tags.contains_key(name));
    let view = (!tags.is_empty()).then(|| folder.view()).flatten();
    Ok(view.is_some_and(|view| tags.iter().any(|(_, id)| view.catalog.has(id.0))))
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
pub(super) fn connect(
    store: &Store,
    task: &Task,
    address: &Address,
    given: &Credentials,
) -> Result<Peer> {
    let backend = store.extension::<Lender>().backend(store.objects(), address, given, PATIENCE)?;
    Peer::open(store.layout(), task, backend, false)
}

/// The same, and makes the remote if it is new.
pub(super) fn connect_to_write(
    store: &Store,
    task: &Task,
    address: &Address,
    given: &Credentials,
) -> Result<Peer> {
    let backend = store.extension::<Lender>().backend(store.objects(), address, given, PATIENCE)?;
    Peer::open(store.layout(), task, backend, true)
}

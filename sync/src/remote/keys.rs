//! Changing the keys that open an encrypted remote. Its data stays as it is.

use std::path::Path;

use sbx_store::{Error, Result, Store, Task};

use super::cipher::Key;
use super::marker::Marker;
use super::registry::{connect_to_write, lock_remote, remote, use_key};
use super::{Address, OnRemote, RemoteError};

#[derive(Clone, Copy, Debug, Default)]
pub struct KeyChange<'a> {
    /// A key file for this store to use from now on.
    pub new: Option<&'a Path>,
    /// Whether the key that it used before goes on working.
    pub keep_old: bool,
    /// The id of a key that is to stop working.
    pub remove: Option<&'a str>,
}

#[derive(Clone, Debug)]
pub struct RemoteKeys {
    pub remote: String,
    pub ids: Vec<String>,
    /// The one that this store uses.
    pub own: String,
}

/// Lists the remote's keys, after making the `change`.
pub fn remote_keys(
    store: &Store,
    task: &Task,
    OnRemote { repo, remote: name, credentials }: OnRemote,
    change: KeyChange,
) -> Result<RemoteKeys> {
    let remote = remote(store, task, repo, name)?;
    let (address, _guard) = (&remote.address, lock_remote(store, task, &remote.address)?);
    let not_encrypted = || RemoteError::NotEncrypted(address.url.clone());
    let old = address.key_file.as_deref().ok_or_else(not_encrypted)?;
    let key = Key::read(change.new.unwrap_or(old))?;
    // Another host may have made the change already.
    let with_new = Address { key_file: Some(change.new.unwrap_or(old).into()), ..address.clone() };
    let peer = connect_to_write(store, task, address, credentials).or_else(|error| {
        match change.new.is_some() && !error.is_passing() {
            true => connect_to_write(store, task, &with_new, credentials).map_err(|_| error),
            false => Err(error),
        }
    })?;
    let (bucket, removed) = (&peer.bucket, change.remove.map(|id| id.trim().to_lowercase()));
    if let Some(id) = removed.as_ref().filter(|id| !bucket.marker.keys.contains_key(*id)) {
        return Err(Error::not_found("key", id));
    } else if removed == Some(key.id()) {
        return Err(RemoteError::OwnKey.into());
    }
    let (old, backend) = (Key::read(old).ok(), &bucket.backend);
    let unlock = |marker: &Marker, key| -> Result<Key> {
        Ok(marker.unlock(address, Some(key))?.ok_or_else(not_encrypted)?)
    };
    // Wherever this is cut short, the key that the store names opens the remote.
    let marker = bucket.marker.change(backend, task, |marker| match &old {
        Some(old) if !marker.keys.contains_key(&key.id()) => {
            marker.add_key(&unlock(marker, old)?, &key)
        }
        _ => Ok(()),
    })?;
    change.new.map_or(Ok(()), |new| use_key(store, task, address, new))?;
    let replaced = old.as_ref().map(Key::id).filter(|_| change.new.is_some() && !change.keep_old);
    let marker = marker.change(backend, task, |marker| {
        let own = &unlock(marker, &key)?;
        let doomed = removed.iter().chain(&replaced).filter(|id| **id != key.id());
        doomed.for_each(|id| marker.remove_key(own, id));
        Ok(())
    })?;
    if replaced == Some(key.id()) && marker.keys.len() > 1 {
        task.warn("this store had that key already, so none was removed; see `sbx key rm`");
    }
    peer.folder.keep_marker(&marker)?;
    Ok(RemoteKeys {
        remote: remote.name.clone(),
        ids: marker.keys.into_keys().collect(),
        own: key.id(),
    })
}

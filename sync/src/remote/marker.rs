//! `sbx-remote`: the file that says whether a remote is shared, and which keys open it.
//!
//! Each change of keys is first a numbered file that can be made only once, so that of two hosts
//! one sees the other's.

use std::collections::BTreeMap;

use bytes::Bytes;
use sbx_store::{Result, Task};
use serde::{Deserialize, Serialize};

use super::backend::{Backend, Listed};
use super::cipher::Key;
use super::manifest::ATTEMPTS;
use super::names::{Name, seal, unseal};
use super::{Address, RemoteError};

pub(super) const FILE: &str = "sbx-remote";
/// That of a remote which is neither shared nor encrypted.
const PLAIN: &[u8] = b"sbx remote\n";
const MAX_BYTES: u64 = 1 << 20;
const CHANGES: &str = "keys";

fn change_file(number: u64) -> String {
    format!("{CHANGES}/{number:020}")
}

/// Their numbers, each with whether it has been emptied.
fn changes(backend: &Backend, task: &Task) -> Result<BTreeMap<u64, bool>> {
    let numbered = |listed: Listed| {
        let number = listed.file.rsplit('/').next()?.parse().ok().filter(|it| *it < u64::MAX)?;
        Some((number, listed.bytes == 0))
    };
    Ok(backend.list(task, CHANGES)?.into_iter().filter_map(numbered).collect())
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Marker {
    /// Tells it from an earlier remote in the same place.
    pub id: Name,
    pub shared: bool,
    /// By each key's id, the remote's own key sealed under it, in hex.
    pub keys: BTreeMap<String, String>,
    /// Of all the above, under the remote's own key.
    mac: Option<Name>,
}

impl Marker {
    /// For a new remote.
    pub fn new(address: &Address, key: Option<&Key>) -> Result<Self> {
        let mut marker = Self { shared: address.repo.is_some(), ..Self::default() };
        if marker.shared || key.is_some() {
            marker.id = Name::random()?;
        }
        key.map_or(Ok(()), |key| marker.add_key(&Key::random()?, key)).map(|()| marker)
    }

    pub fn fetch(backend: &Backend, task: &Task) -> Result<Option<Self>> {
        let bytes = backend.get(task, FILE, MAX_BYTES)?;
        bytes.map(|bytes| Self::decode(&backend.address.url, &bytes)).transpose()
    }

    /// What the last change of keys made of this marker, and that change's number.
    pub fn latest(&self, backend: &Backend, task: &Task) -> Result<(u64, Self)> {
        let mut tried = 0;
        loop {
            let number = changes(backend, task)?.pop_last().map_or(0, |(number, _)| number);
            // Otherwise it was emptied for a later one.
            if number <= std::mem::replace(&mut tried, number) {
                return Ok((number, self.clone()));
            }
            let bytes = backend.get(task, &change_file(number), MAX_BYTES)?;
            if let Some(bytes) = bytes.filter(|bytes| !bytes.is_empty()) {
                let latest = Self::decode(&backend.address.url, &bytes)?;
                // An earlier remote in this place may have left it.
                return Ok((number, if latest.id == self.id { latest } else { self.clone() }));
            }
        }
    }

    /// Makes `change` to the remote's keys as they are now. `self` is what its marker held.
    pub fn change(
        &self,
        backend: &Backend,
        task: &Task,
        change: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            let (number, mut next) = self.latest(backend, task)?;
            let before = next.clone();
            change(&mut next)?;
            if next == before || backend.create(task, &change_file(number + 1), next.encode()?)? {
                return next.settle(backend, task).map(|()| next);
            }
        }
        Err(RemoteError::Contended(backend.address.url.clone()).into())
    }

    /// Copies the last change to the marker, again if another host's came meanwhile. The earlier
    /// ones hold keys that were removed, and their numbers must stay taken.
    fn settle(&self, backend: &Backend, task: &Task) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let (last, latest) = self.latest(backend, task)?;
            if last == 0 {
                return Ok(());
            } else if Self::fetch(backend, task)?.as_ref() != Some(&latest) {
                backend.put(task, FILE, latest.encode()?)?;
                continue;
            }
            let mut earlier = changes(backend, task)?;
            earlier.retain(|number, is_empty| *number < last && !*is_empty);
            let empty = |number| backend.put(task, &change_file(number), Bytes::new());
            return earlier.into_keys().try_for_each(empty);
        }
        Err(RemoteError::Contended(backend.address.url.clone()).into())
    }

    pub fn decode(origin: &str, bytes: &[u8]) -> Result<Self> {
        if bytes == PLAIN { Ok(Self::default()) } else { unseal(origin, "remote", bytes) }
    }

    pub fn encode(&self) -> Result<Bytes> {
        if *self == Self::default() {
            Ok(PLAIN.into())
        } else {
            seal("remote", self).map(Into::into)
        }
    }

    /// The remote's own key, if it has one. Fails unless the remote is what `address` takes it for.
    pub fn unlock(&self, address: &Address, key: Option<&Key>) -> Result<Option<Key>> {
        let url = || address.url.clone();
        let own = match (key, self.keys.is_empty()) {
            (None, true) => None,
            (None, false) => return Err(RemoteError::NeedsKey(url()).into()),
            (Some(_), true) => return Err(RemoteError::NotEncrypted(url()).into()),
            (Some(key), false) => Some(self.own_key(&address.url, key)?),
        };
        if self.shared != address.repo.is_some() {
            return Err(RemoteError::OtherKind { url: url(), is_shared: self.shared }.into());
        }
        Ok(own)
    }

    fn own_key(&self, origin: &str, key: &Key) -> Result<Key> {
        let sealed = self.keys.get(&key.id()).ok_or_else(|| {
            let wanted = Vec::from_iter(self.keys.keys().map(String::as_str)).join(", ");
            RemoteError::WrongKey { origin: origin.into(), given: key.id(), wanted }
        })?;
        let opened = key.open(origin, FILE, &hex::decode(sealed).unwrap_or_default())?;
        let own = opened.try_into().ok().map(Key).filter(|own| Some(self.mac(own)) == self.mac);
        own.ok_or_else(|| RemoteError::forged(origin, FILE))
    }

    pub fn add_key(&mut self, own: &Key, key: &Key) -> Result<()> {
        self.keys.insert(key.id(), hex::encode(key.seal(FILE, &own.0)?));
        self.mac = Some(self.mac(own));
        Ok(())
    }

    pub fn remove_key(&mut self, own: &Key, id: &str) {
        self.keys.remove(id);
        self.mac = Some(self.mac(own));
    }

    fn mac(&self, own: &Key) -> Name {
        let keys =
            String::from_iter(self.keys.iter().map(|(id, sealed)| format!(" {id}={sealed}")));
        own.name("marker", format!("{} {}{keys}", self.id, self.shared).as_bytes())
    }
}

//! A repo's recorded working set, which travels beside its history. It is only a hint: failing to
//! move it fails nothing, and its reader must bear any contents.

use std::fs;
use std::path::PathBuf;

use sbx_store::{Store, Task};

use super::names::Name;
use super::peer::Peer;

const FILE: &str = "working-set";
const MAX_BYTES: u64 = 4 << 20;

/// A push uploads this file, and a pull brings it.
pub fn working_set_file(store: &Store, repo: &str) -> PathBuf {
    // That of a deleted namesake is not this repo's.
    let born = store.repo(&Task::new(""), repo).map_or(0, |repo| repo.born);
    store.path().join(format!("cache/{}-{born}.{FILE}", Name::of_contents(repo.as_bytes())))
}

pub(super) fn send_working_set(store: &Store, task: &Task, repo: &str, peer: &Peer) {
    let Ok(bytes) = fs::read(working_set_file(store, repo)) else { return };
    let hash = Name::of_contents(&bytes).0;
    if bytes.len() as u64 <= MAX_BYTES
        && peer.folder.read(FILE).is_none_or(|sent| *sent != hash)
        && peer.bucket.put(task, FILE, bytes.into()).is_ok()
    {
        let _ = peer.folder.write(FILE, &hash);
    }
}

pub(super) fn receive_working_set(store: &Store, task: &Task, repo: &str, peer: &Peer) {
    let Ok(Some(bytes)) = peer.bucket.get(task, FILE, MAX_BYTES) else { return };
    let hash = Name::of_contents(&bytes).0;
    // One recorded here since is better than the same old one.
    if peer.folder.read(FILE).is_none_or(|seen| *seen != hash)
        && fs::write(working_set_file(store, repo), bytes).is_ok()
    {
        let _ = peer.folder.write(FILE, &hash);
    }
}

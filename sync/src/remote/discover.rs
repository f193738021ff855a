//! Finding out what lies at a URL, for `clone`.

use sbx_store::{Result, Store, Task};

use super::backend::PATIENCE;
use super::lazy::Lender;
use super::manifest::Manifest;
use super::marker::Marker;
use super::registry::connect;
use super::{Address, Credentials, RemoteError};

/// How many of a shared remote's repos an error names.
const NAMED: usize = 10;

pub struct Discovered {
    /// With the repo's name, if the remote is shared.
    pub address: Address,
    /// Never empty.
    pub branches: Vec<String>,
}

/// On a shared remote it takes `repo`, or else the only one.
pub fn discover(
    store: &Store,
    task: &Task,
    mut address: Address,
    repo: Option<&str>,
    credentials: &Credentials,
) -> Result<Discovered> {
    let backend =
        store.extension::<Lender>().backend(store.objects(), &address, credentials, PATIENCE)?;
    if Marker::fetch(&backend, task)?.is_some_and(|marker| marker.shared) {
        address.repo = Some(
            repo.map_or_else(|| only_repo(store, task, &address, credentials), |it| Ok(it.into()))?,
        );
    }
    let manifest = connect(store, task, &address, credentials)?.newest(task)?;
    if manifest.branches.is_empty() {
        return Err(RemoteError::Empty { url: address.url, repo: address.repo }.into());
    }
    Ok(Discovered { address, branches: manifest.branches.into_keys().collect() })
}

fn only_repo(
    store: &Store,
    task: &Task,
    address: &Address,
    credentials: &Credentials,
) -> Result<String> {
    let peer = connect(
        store,
        task,
        &Address { repo: Some(String::new()), ..address.clone() },
        credentials,
    )?;
    peer.folder.remove("");
    let (mut names, url) = (Vec::new(), address.url.clone());
    for bucket in peer.bucket.neighbours(task)? {
        let manifest = Manifest::newest(&bucket, task)?;
        names.extend(manifest.repo.filter(|_| !manifest.branches.is_empty()));
        if names.len() == NAMED {
            break;
        }
    }
    names.sort();
    match names.len() {
        0 => Err(RemoteError::Empty { url, repo: None }.into()),
        1 => Ok(names.remove(0)),
        _ => Err(RemoteError::SeveralRepos { url, names }.into()),
    }
}

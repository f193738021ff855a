//! What sandboxes keep in the store's directory while they exist.

use std::ffi::OsString;
use std::fs::{DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sbx_net::Network;
use sbx_store::history::Workspace;
use sbx_store::{IoContext, Result, Store};

const FOLDERS: &str = "sandboxes";

/// One sandbox's own, by its workspace's id. Its driver removes it with the workspace.
pub fn folder(store: &Store, id: u64) -> PathBuf {
    store.path().join(FOLDERS).join(format!("{id:016x}"))
}

pub fn create_folder(store: &Store, id: u64) -> Result<PathBuf> {
    let folder = folder(store, id);
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).context("create", &folder)?;
    Ok(folder)
}

pub fn network_of(store: &Store, workspace: &Workspace) -> Network {
    Network::at(folder(store, workspace.tie.id))
}

/// What a connection to a suspended sandbox's port runs.
pub fn wake_command(store: &Store, dir: &Path) -> Result<Vec<OsString>> {
    let sbx = std::env::current_exe().context("find", "sbx")?;
    let words =
        [&sbx, Path::new("--store"), store.path(), "sandbox".as_ref(), "resume".as_ref(), dir];
    Ok(words.map(OsString::from).into())
}

/// The agent as a file, for a sandbox that has a [`folder`].
pub fn agent_program(store: &Store) -> Result<PathBuf> {
    static NAME: LazyLock<String> =
        LazyLock::new(|| format!("agent-{:.16}", blake3::hash(sbx_guest::PROGRAM).to_hex()));
    let dir = store.path().join(FOLDERS);
    let path = dir.join(&*NAME);
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&dir)?;
        file.write_all(sbx_guest::PROGRAM)?;
        file.as_file().set_permissions(Permissions::from_mode(0o555))?;
        file.as_file().sync_data()?;
        Ok(file.into_temp_path().persist(&path)?)
    };
    if !path.exists() {
        write().context("write", &path)?;
    }
    Ok(path)
}
